//! The C ABI of plug-ins, from both sides. `include/isobit_plugin.h` defines it.
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The header's structs and numbers |
//! | `call`, `options`, `status` | Calls, device options and errors, to C and back |
//! | `load` | A library's tables as [`Kernel`](isobit_core::Kernel)s and [`Backend`](isobit_core::Backend)s |
//! | `export` | A Rust backend as those tables |

// Exporting alone leaves the host's half unused.
#[cfg_attr(not(feature = "load"), allow(dead_code))]
mod abi;
mod call;
mod export;
#[cfg(feature = "load")]
mod load;
mod options;
mod status;
#[cfg(all(test, feature = "load"))]
mod tests;

#[cfg(feature = "load")]
pub use load::Library;

/// The newest version of the C ABI. Plug-ins of every version from 1 to this one load.
pub const ABI_VERSION: u32 = 1;

/// The text of `isobit_plugin.h`.
pub const HEADER: &str = include_str!("../include/isobit_plugin.h");

/// What [`export_plugin!`] uses.
#[doc(hidden)]
pub mod internal {
    pub use crate::export::Export;
}
