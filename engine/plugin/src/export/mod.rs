//! A Rust backend as a plug-in's tables.
//!
//! | Module | Job |
//! |---|---|
//! | `kernel` | Lowering and packing |
//! | `device` | An open device, its memory and its steps |
//!
//! Each handle is a box. The `unsafe` blocks here rest on the host keeping the header's rules: it passes back only
//! live handles of the right kind, and tables that are whole.

mod device;
mod kernel;

use std::ffi::c_void;
use std::sync::OnceLock;

use isobit_core::{Backend, DeviceOptions, Registry, Result};

use crate::abi::{self, AddOptions, Arena, Opaque, Table};
use crate::options::{self, with_options};
use crate::status::catch;

/// Makes a `cdylib` a plug-in that holds these backends, each with its registered kernels.
///
/// It takes constant expressions of [`Backend`](isobit_core::Backend) types, and defines the symbol `isobit_plugin`.
/// A program can hold only one of those, so a crate that is also linked into programs puts this behind a feature.
/// A panic in the backend reaches the host as an error.
#[macro_export]
macro_rules! export_plugin {
    ($($backend:expr),+ $(,)?) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn isobit_plugin(_host_abi_version: u32) -> *const ::core::ffi::c_void {
                static EXPORT: $crate::internal::Export = $crate::internal::Export::new(&[$(&$backend),+]);
                EXPORT.table()
            }
        };
    };
}

/// The tables of a plug-in, which are made when the host first asks.
pub struct Export {
    backends: &'static [&'static dyn Backend],
    made: OnceLock<(abi::Plugin, Arena)>,
}

impl Export {
    /// For these backends.
    pub const fn new(backends: &'static [&'static dyn Backend]) -> Self {
        Self { backends, made: OnceLock::new() }
    }

    /// The `IsobitPlugin`.
    pub fn table(&'static self) -> *const c_void {
        let (table, _) = self.made.get_or_init(|| {
            let mut arena = Arena::default();
            let table = catch(|| self.describe(&mut arena)).unwrap_or_else(|error| abi::Plugin {
                error: arena.text(&error.to_string()),
                ..Table::empty()
            });
            (abi::Plugin { abi_version: crate::ABI_VERSION, ..table }, arena)
        });
        std::ptr::from_ref(table).cast()
    }

    fn describe(&self, arena: &mut Arena) -> Result<abi::Plugin> {
        let (mut registry, mut backends, mut kernels) =
            (Registry::linked()?.clone(), Vec::new(), Vec::new());
        for backend in self.backends {
            if registry.backend(backend.name()).is_err() {
                registry.add_backend(*backend)?;
            }
            let own = registry.kernels().iter().filter(|kernel| kernel.backend() == backend.name());
            kernels.extend(own.map(|&own| kernel::describe(own, arena)));
            backends.push(abi::Backend {
                name: arena.text(backend.name()),
                data: std::ptr::from_ref(backend).cast_mut().cast(),
                open: Some(device::open),
                devices: Some(devices),
                variations: Some(variations),
                ..Table::empty()
            });
        }
        let (kernel_count, backend_count) = (kernels.len(), backends.len());
        Ok(abi::Plugin {
            kernels: arena.list(kernels),
            kernel_count,
            backends: arena.list(backends),
            backend_count,
            ..Table::empty()
        })
    }
}

/// # Safety
/// `data` is from an `abi::Backend` of ours.
unsafe fn backend(data: Opaque) -> &'static dyn Backend {
    // SAFETY: the caller's duty.
    unsafe { *data.cast::<&'static dyn Backend>() }
}

/// # Safety
/// `add` takes `list`.
unsafe fn add_each(found: Result<Vec<DeviceOptions>>, add: AddOptions, list: Opaque) {
    for options in found.unwrap_or_default() {
        // SAFETY: the caller's duty.
        with_options(&options, |words| unsafe { add(list, words) });
    }
}

unsafe extern "C" fn devices(data: Opaque, add: AddOptions, list: Opaque) {
    // SAFETY: the host's duties.
    unsafe { add_each(catch(|| Ok(backend(data).devices())), add, list) }
}

unsafe extern "C" fn variations(
    data: Opaque,
    words: *const abi::Text,
    add: AddOptions,
    list: Opaque,
) {
    // SAFETY: the host's duties.
    unsafe { add_each(catch(|| Ok(backend(data).variations(&options::read(words)?))), add, list) }
}

fn handle<T>(value: T) -> Opaque {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `handle` is a live `T`, and is not used again.
unsafe extern "C" fn release<T>(handle: Opaque) {
    // SAFETY: the caller's duty.
    let value = unsafe { Box::from_raw(handle.cast::<T>()) };
    // A panic in a destructor has nobody to be reported to.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(value)));
}
