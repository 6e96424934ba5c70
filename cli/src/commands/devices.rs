use std::process::ExitCode;

use isobit::extend::{Grade, Registry};
use isobit::{Device, DeviceOptions, Result};
use serde_json::json;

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
    #[command(flatten)]
    plugins: Plugins,
}

impl Devices {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let (registry, mut rows) = (self.plugins.registry()?, Vec::new());
        if self.ops {
            return output::print(isobit::internal::support_table(registry))
                .map(|_| ExitCode::SUCCESS);
        }
        for backend in registry.backends() {
            let name = backend.name();
            // Where a backend has both grades, its bounded kernels run only when allowed.
            let exact = registry
                .kernels()
                .iter()
                .any(|kernel| kernel.backend() == name && kernel.grade() == Grade::Exact);
            let grade = if exact { "exact" } else { "bounded" };
            // Opening a GPU runs its probe and self-test, so an only device is not opened twice.
            let default = Device::open_in(registry, name, &DeviceOptions::new());
            let devices = backend.devices();
            for options in &devices {
                let device = if devices.len() == 1 {
                    default.clone()
                } else {
                    Device::open_in(registry, name, options)
                };
                let is_default = device
                    .as_ref()
                    .ok()
                    .zip(default.as_ref().ok())
                    .is_some_and(|(a, b)| a.to_string() == b.to_string());
                let details = device
                    .as_ref()
                    .map(|device| device.info().details().to_vec())
                    .unwrap_or_default();
                let detail = device.as_ref().map(|device| device.info().description().to_string());
                if self.json {
                    rows.push(json!({
                        "backend": name,
                        "options": options.iter().collect::<std::collections::BTreeMap<_, _>>(),
                        "available": device.is_ok(),
                        "default": is_default,
                        "grade": grade,
                        "description": detail.as_ref().ok(),
                        "details": details,
                        "reason": detail.as_ref().err().map(ToString::to_string),
                    }));
                    continue;
                }
                let is_built_in = Registry::linked()?.backend(name).is_ok();
                let flag = |(name, value)| {
                    if is_built_in {
                        format!(" --{name} {value}")
                    } else {
                        format!(" --option {name}={value}")
                    }
                };
                let flags: String = options.iter().map(flag).collect();
                let status = match detail {
                    Ok(description) => format!(
                        "{grade:<12} {description}{}",
                        if is_default { " (default)" } else { "" }
                    ),
                    Err(error) => format!("unavailable  {error}"),
                };
                output::print_line(format_args!("{:<20} {status}", format!("{name}{flags}")))?;
                details
                    .iter()
                    .try_for_each(|line| output::print_line(format_args!("{:<33} {line}", "")))?;
            }
        }
        if self.json {
            output::print_line(json!(rows))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
