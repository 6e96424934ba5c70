//! Times, joules and timelines, for the commands that run a model.

use std::path::{Path, PathBuf};

use isobit::energy::{Detail, Energy, Joules, Profile, Recording};
use isobit::extend::Hardware;
use isobit::internal::files::output::OutputFile;
use isobit::{Device, Result};
use serde_json::{Value, json};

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

    /// Records totals.
    pub(crate) fn record(&self, device: &Device) -> Result<Option<Recording>> {
        self.is_on().then(|| device.record(Detail::Totals)).transpose()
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

/// The energy of some tokens, steps or calls.
pub(crate) struct Spent {
    pub(crate) energy: Energy,
    unit: &'static str,
    pub(crate) count: usize,
    pub(crate) each: Joules,
}

impl Spent {
    pub(crate) fn new(energy: Energy, count: usize, unit: &'static str) -> Option<Self> {
        Some(Self { each: energy.total.per(count)?, energy, unit, count })
    }

    pub(crate) fn of(
        recording: Option<Recording>,
        count: usize,
        unit: &'static str,
    ) -> Option<Self> {
        Self::new(recording?.finish().energy, count, unit)
    }

    pub(crate) fn json(&self) -> Value {
        let mut object = json!(self.energy);
        object[format!("{}s", self.unit)] = self.count.into();
        object[format!("per_{}", self.unit)] = json!(self.each);
        object
    }

    /// A line for each part, in the same unit.
    pub(crate) fn parts(&self) -> String {
        let mut energy = self.energy.clone();
        for part in energy.parts.iter_mut().chain(&mut energy.apart) {
            part.joules = part.joules.per(self.count).unwrap_or(part.joules);
        }
        energy.to_string().lines().skip(1).map(|line| format!("\n{line}")).collect()
    }
}

/// The mean, and then its parts.
impl std::fmt::Display for Spent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} a {}{}", self.each, self.unit, self.parts())
    }
}

/// Sorts some times or rates, and gives their median.
pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
