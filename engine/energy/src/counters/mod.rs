//! The meters that systems have.

#[cfg(all(feature = "nvml", any(target_os = "linux", windows)))]
mod nvml;
mod powermetrics;
mod rapl;

use std::sync::Arc;
use std::time::Duration;

use isobit_core::{EnergyCounter, Result};

use crate::gauge::{Gauge, Kind};
use crate::zone::{Role, Zone};
use crate::{MeterOptions, Processor, unavailable};

/// The meter of the processor's package, which holds all of `covers`.
pub(crate) fn host(covers: &[Processor], options: &MeterOptions) -> Result<Gauge> {
    match (options.powermetrics_file(), options.powercap_folder()) {
        (Some(file), _) => powermetrics::follow(&file, covers),
        (_, Some(folder)) => rapl::open(&folder),
        _ if cfg!(target_os = "linux") => rapl::open(rapl::SYSTEM.as_ref()),
        _ if cfg!(target_os = "macos") => powermetrics::start(covers),
        _ => Err(unavailable("this system has none that isobit reads; fit the estimate on Linux")),
    }
}

pub(crate) fn nvml(name: &str, address: Option<&str>, options: &MeterOptions) -> Result<Gauge> {
    let library = options.nvml_library();
    #[cfg(all(feature = "nvml", any(target_os = "linux", windows)))]
    return nvml::open(name, address, library.as_deref());
    #[cfg(not(all(feature = "nvml", any(target_os = "linux", windows))))]
    {
        drop((library, address));
        Err(unavailable(format!(
            "{name} needs NVML, which comes with the features `cuda` and `wgpu`"
        )))
    }
}

/// A driver's own counter.
pub(crate) fn own(counter: Option<&Arc<dyn EnergyCounter>>) -> Result<Gauge> {
    let none =
        || unavailable("isobit reads none for this device; set the estimate's coefficients for it");
    let zone = Zone::new(counter.ok_or_else(none)?.clone(), Role::Needed)?;
    let if_stuck = "tell the backend's author";
    Gauge::new(Kind { name: "its driver", patience: Duration::from_secs(3), if_stuck }, vec![zone])
}
