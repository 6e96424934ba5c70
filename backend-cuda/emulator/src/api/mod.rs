//! The exported C functions.
//!
//! | Module | Functions |
//! |---|---|
//! | `report` | Error names and details, and the boundary that every call crosses |
//! | `device` | Initialisation, devices and contexts |
//! | `memory` | Allocations, copies and fills |
//! | `module` | Modules and launches |
//! | `stream` | Streams, graphs and events |
//! | `nvml` | The part of `libnvidia-ml.so` that an energy meter calls |

/// Exports functions whose bodies give a `Result`, each behind [`report::call`].
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        ///
        /// Pointers must be null, or valid as NVIDIA's driver API requires.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            $crate::api::report::call(stringify!($name), || $body)
        }
    )*};
}

mod device;
mod memory;
mod module;
mod nvml;
mod report;
mod stream;

use std::sync::Arc;

pub use device::*;
pub use memory::*;
pub use module::*;
pub use nvml::*;
pub use report::*;
pub use stream::*;

use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Result, error};

/// A context, module, function, stream, graph or event: opaque, and the size of a pointer.
pub type Handle = usize;

/// A pointer through which a function gives a result. It is a plain C pointer in the ABI.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn give<T>(out: Out<T>, value: impl FnOnce() -> Result<T>) -> Result {
    out.ok_or_else(|| error!(InvalidValue, "the pointer for a result is null"))?.write(value()?);
    Ok(())
}

fn context() -> Result<Arc<Context>> {
    let context = Driver::get()?.current()?;
    context.require_healthy()?;
    Ok(context)
}

/// The context, for an action that a capture may forbid.
fn context_outside_capture(action: &str) -> Result<Arc<Context>> {
    let context = context()?;
    context.objects().streams.refuse_during_capture(action)?;
    Ok(context)
}
