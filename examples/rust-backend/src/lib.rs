//! `vault-demo`: a whole isobit backend, written against the public API, to copy from.
//!
//! It has the shape of an accelerator's backend. A thread stands in for the device and owns all its
//! memory, and the host reaches it only through a command queue. It has an exact kernel for each
//! primitive op and for nothing else, so every other op runs as its decomposition.
//!
//! Linking the crate registers the backend, and its shared library is a plug-in. Its one option, `memory`, is a limit in MiB.
//!
//! ```
//! use isobit::{Device, DeviceOptions};
//! use isobit_example_backend as _;
//!
//! let device = Device::open_with("vault-demo", &DeviceOptions::new().with("memory", 64))?;
//! # Ok::<(), isobit::Error>(())
//! ```
//!
//! | Module | Its job |
//! |---|---|
//! | `driver` | The host's side: isobit's `Driver`, `Buffer` and `Executable` |
//! | `queue` | Carries commands to the device, and their results back |
//! | `device` | The device's side: keeps linked steps, and runs them |
//! | `memory` | The device's buffers, and their limit |
//! | `energy` | A modelled energy counter |
//! | `kernels` | The primitives, as `docs/contract.md` defines them |

mod device;
mod driver;
mod energy;
mod kernels;
mod memory;
mod queue;

use std::sync::Arc;

use isobit::extend::{Backend, Driver, Kernel, register_backend};
use isobit::{DeviceOptions, Error, Result};

const NAME: &str = "vault-demo";

/// The `vault-demo` backend.
#[derive(Clone, Copy, Debug)]
pub struct Vault;

register_backend!(Vault);
#[cfg(feature = "export")]
isobit::extend::export_plugin!(Vault);

impl Backend for Vault {
    fn name(&self) -> &str {
        NAME
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&["memory"])?;
        let limit_mib = options.get("memory").map(|text| {
            text.parse().map_err(|_| {
                Error::invalid(format!("`memory` takes a whole number of MiB, not `{text}`"))
            })
        });
        Ok(Arc::new(driver::VaultDriver::open(limit_mib.transpose()?)?))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        kernels::ALL.iter().map(|kernel| kernel as &dyn Kernel).collect()
    }
}
