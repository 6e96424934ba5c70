use std::path::{Path, PathBuf};
use std::process::ExitCode;

use isobit::internal::files::output::OutputFile;
use isobit::internal::{Calibration, calibrate};
use isobit::{Device, Result};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::output;

/// Show a device's energy meters and idle power, or fit the estimate to them
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  sudo isobit energy --fit model.json\n  ISOBIT_ENERGY_MODEL=model.json isobit bench"
)]
pub(crate) struct Energy {
    /// Run a few loads, and write the coefficients that best match the meter
    #[arg(long, value_name = "F.json")]
    fit: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Energy {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let device = self.device.open()?;
        match &self.fit {
            Some(path) => self.fit(&device, path)?,
            None => self.show_meters(&device)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn show_meters(&self, device: &Device) -> Result<()> {
        let meter = device.meter()?;
        let statuses = meter.status();
        let idle = meter.idle();
        let window = meter.shortest_window();
        let mut text = format!("{device}: idle {idle}");
        for status in &statuses {
            text += &format!("\n  {status}");
        }
        if !window.is_zero() {
            text += &format!("\nruns shorter than {window:.1?} are estimated");
        }
        let object = json!({
            "device": device.to_string(), "meters": statuses, "idle": idle, "shortest_seconds": window.as_secs_f64(),
        });
        output::print_line(if self.json { object.to_string() } else { text })
    }

    fn fit(&self, device: &Device, path: &Path) -> Result<()> {
        let file = OutputFile::new(path)?;
        let on_load = |name: &str| output::note(format_args!("metering a {name}"));
        let Calibration { fit, loads } = calibrate(device, &self.device.compile(), on_load)?;
        let processor = fit.processor.name();
        file.write_text(&fit.model.to_json(&format!("{processor} was fitted on {device}")))?;

        let coefficients = fit.model.get(fit.processor);
        let mut text = format!("{processor}: {}", json!(coefficients));
        let mut rows = Vec::new();
        for ((name, energy), error) in loads.iter().zip(&fit.errors) {
            let power = energy.power();
            text += &format!("\n  {name:<18} {power:8}; the fit is off by {:+.1}%", 100.0 * error);
            rows.push(json!({ "name": name, "power": power, "error": error }));
        }
        text += &format!("\nto use it, set ISOBIT_ENERGY_MODEL={}", path.display());
        let object = json!({ "processor": processor, "coefficients": coefficients, "loads": rows });
        output::print_line(if self.json { object.to_string() } else { text })
    }
}
