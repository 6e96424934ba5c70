use std::collections::BTreeMap;
use std::process::ExitCode;

use isobit::extend::Registry;
use isobit::{Device, DeviceStatus, Result};
use serde_json::{Value, json};

use crate::device_options::Plugins;
use crate::output;

/// List each device with its grade, or why it is unavailable
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit devices\n  isobit devices --ops")]
pub(crate) struct Devices {
    /// Print a JSON list
    #[arg(long)]
    json: bool,
    /// Print a Markdown table of the ops, and how each backend computes them
    #[arg(long, conflicts_with = "json")]
    ops: bool,
    /// Print a Markdown table of the ONNX ops that are supported
    #[arg(long, conflicts_with_all = ["json", "ops", "plugin"])]
    onnx_ops: bool,
    #[command(flatten)]
    plugins: Plugins,
}

impl Devices {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let registry = self.plugins.registry()?;
        if self.ops {
            output::print(isobit::internal::support_table(registry))?;
        } else if self.onnx_ops {
            output::print(isobit::internal::onnx_op_table())?;
        } else if self.json {
            output::print_line(
                Device::list_in(registry).map(|device| to_json(&device)).collect::<Value>(),
            )?;
        } else {
            for device in Device::list_in(registry) {
                print(&device)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn grade(device: &DeviceStatus) -> &'static str {
    if device.is_exact { "exact" } else { "bounded" }
}

fn details(device: &DeviceStatus) -> &[String] {
    device.info.as_ref().map_or(&[], |info| info.details())
}

fn to_json(device: &DeviceStatus) -> Value {
    json!({
        "backend": device.backend,
        "options": device.options.iter().collect::<BTreeMap<_, _>>(),
        "available": device.info.is_ok(),
        "default": device.is_default,
        "grade": grade(device),
        "description": device.info.as_ref().ok().map(|info| info.description()),
        "details": details(device),
        "reason": device.info.as_ref().err().map(ToString::to_string),
    })
}

fn print(device: &DeviceStatus) -> Result<()> {
    let is_built_in = Registry::linked()?.backend(&device.backend).is_ok();
    let mut flags = device.backend.clone();
    for (name, value) in device.options.iter() {
        flags += &if is_built_in {
            format!(" --{name} {value}")
        } else {
            format!(" --option {name}={value}")
        };
    }
    let status = match &device.info {
        Ok(info) => {
            let mark = if device.is_default { " (default)" } else { "" };
            format!("{:<12} {}{mark}", grade(device), info.description())
        }
        Err(error) => format!("unavailable  {error}"),
    };
    output::print_line(format_args!("{flags:<20} {status}"))?;
    for line in details(device) {
        output::print_line(format_args!("{:<33} {line}", ""))?;
    }
    Ok(())
}
