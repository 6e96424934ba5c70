use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use isobit::energy::Meter;
use isobit::internal::files::output::OutputFile;
use isobit::{Attrs, DType, Device, Graph, Instance, Result, TensorType};
use serde_json::json;

use super::bench_op::ordinary;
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

/// Loads that are bound by arithmetic, by memory, by both and by neither: a name, an op and its inputs' shapes.
const LOADS: [(&str, &str, [[usize; 2]; 2]); 6] = [
    ("large product", "matmul", [[1024, 1024], [1024, 1024]]),
    ("small product", "matmul", [[96, 256], [256, 256]]),
    ("thin product", "matmul", [[8, 4096], [4096, 8192]]),
    ("matrix and vector", "matmul", [[1, 4096], [4096, 8192]]),
    ("large sum", "add", [[4096, 4096], [4096, 4096]]),
    ("small quotient", "div", [[64, 1024], [1, 1024]]),
];

impl Energy {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let device = self.device.open()?;
        let meter = device.meter()?;
        if let Some(path) = &self.fit {
            return self.fit(&device, &meter, path).map(|()| ExitCode::SUCCESS);
        }
        let (meters, idle, window) = (meter.status(), meter.idle(), meter.shortest_window());
        let mut text = format!("{device}: idle {idle}");
        text.extend(meters.iter().map(|meter| format!("\n  {meter}")));
        text.extend(
            (!window.is_zero()).then(|| format!("\nruns shorter than {window:.1?} are estimated")),
        );
        let object = json!({ "device": device.to_string(), "meters": meters, "idle": idle, "shortest_seconds": window.as_secs_f64() });
        output::print_line(if self.json { object.to_string() } else { text })?;
        Ok(ExitCode::SUCCESS)
    }

    fn fit(&self, device: &Device, meter: &Meter, path: &Path) -> Result<()> {
        let draft = OutputFile::new(path)?;
        let own = meter.status().pop().map(|status| status.description).transpose();
        own.map_err(|error| error.about("fitting needs a meter"))?;
        let mut samples = Vec::new();
        for (name, op, shapes) in LOADS {
            output::note(format_args!("metering a {name}"));
            let mut instance = self.load(device, op, shapes)?;
            instance.step()?;
            let (cost, time) = (instance.cost()?, Duration::from_secs(1));
            samples.push(meter.repeat(time, cost, || instance.step())?.1);
        }
        let fit = meter.fit(&samples)?;
        let note = format!("{} was fitted on {device}", fit.processor.name());
        draft.write_text(&fit.model.to_json(&note))?;

        let (processor, found) = (fit.processor.name(), fit.model.get(fit.processor));
        let (mut text, mut loads) = (format!("{processor}: {}", json!(found)), Vec::new());
        for ((name, ..), (sample, error)) in LOADS.iter().zip(samples.iter().zip(fit.errors)) {
            let power = sample.power();
            text += &format!("\n  {name:<18} {power:8}; the fit is off by {:+.1}%", 100.0 * error);
            loads.push(json!({ "name": name, "power": power, "error": error }));
        }
        text += &format!("\nto use it, set ISOBIT_ENERGY_MODEL={}", path.display());
        let object = json!({ "processor": processor, "coefficients": found, "loads": loads });
        output::print_line(if self.json { object.to_string() } else { text })
    }

    fn load(&self, device: &Device, op: &str, [a, b]: [[usize; 2]; 2]) -> Result<Instance> {
        let [a, b] = [a, b].map(|shape| ordinary(TensorType::new(DType::F32, shape)?));
        let (a, mut g) = (a?, Graph::new());
        let operands = [g.input("a", DType::F32, a.shape())?, g.constant(b?)];
        let result = g.apply_named(op, &operands, &Attrs::new())?[0];
        g.output("result", result)?;
        let mut instance = device.compile_with(&g, &self.device.compile())?.instance()?;
        instance.set("a", &a).map(|()| instance)
    }
}
