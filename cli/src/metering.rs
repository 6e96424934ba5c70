//! Joules and timelines, for the commands that run a model.

use std::path::{Path, PathBuf};

use isobit::energy::{Detail, Profile, Recording};
use isobit::extend::Hardware;
use isobit::internal::files::output::OutputFile;
use isobit::{Device, Result};

use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Energy")]
pub(crate) struct MeterArgs {
    /// Write a timeline that ui.perfetto.dev opens; on a GPU this waits for each launch, which is slow
    #[arg(long, value_name = "F")]
    trace: Option<PathBuf>,
    /// Do not meter or estimate energy
    #[arg(long, conflicts_with = "trace")]
    no_energy: bool,
}

impl MeterArgs {
    pub(crate) fn is_on(&self) -> bool {
        !self.no_energy
    }

    pub(crate) fn trace_path(&self) -> Option<&Path> {
        self.trace.as_deref()
    }

    /// Opens the meter, and finds a bad path or energy model before the work starts.
    pub(crate) fn prepare(&self, device: Device) -> Result<Device> {
        self.trace_path().map(OutputFile::new).transpose()?;
        self.is_on().then(|| device.meter()).transpose()?;
        Ok(device)
    }

    /// Records the timeline, if one was asked for.
    pub(crate) fn trace(&self, device: &Device) -> Result<Option<Recording>> {
        if self.trace.is_some() && !matches!(device.info().hardware(), Hardware::Cpu { .. }) {
            output::note(
                "note: --trace waits for each launch, so the traced steps take more time and energy than usual",
            );
        }
        self.trace.as_ref().map(|_| device.record(Detail::Timeline)).transpose()
    }

    pub(crate) fn write_trace(&self, profile: Option<Profile>) -> Result<()> {
        let Some((path, profile)) = self.trace_path().zip(profile) else { return Ok(()) };
        isobit::internal::files::write(OutputFile::new(path)?.path(), |file| {
            profile.write_timeline(file)
        })?;
        output::note(format_args!("wrote {}", path.display()));
        Ok(())
    }
}
