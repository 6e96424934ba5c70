//! Kernels and backends from shared libraries. A plug-in is native code, and runs with the user's rights.
//!
//! ```no_run
//! use isobit::extend::Registry;
//! use isobit::plugins::Plugin;
//!
//! let mut registry = Registry::linked()?.clone();
//! // SAFETY: this library is trusted.
//! unsafe { Plugin::load("libmine.so")? }.add_to(&mut registry)?;
//! let device = isobit::Device::open_in(&registry, "mine", &Default::default())?;
//! # Ok::<(), isobit::Error>(())
//! ```

use std::path::Path;
use std::sync::Arc;

use isobit_core::internal::LoadedPlugin;
use isobit_core::{Backend, Kernel, OpKind, Registry, Result, ensure};
use isobit_plugin::Library;

use crate::admission::Admission;

/// A loaded library. It is never unloaded.
#[derive(Clone)]
pub struct Plugin {
    library: Library,
    admission: Arc<Admission>,
}

impl Plugin {
    /// Loads the file at this very path, with no search, and checks its version and its tables.
    ///
    /// # Safety
    /// The library's code runs in this process, and must keep the rules of [the header](crate::extend::PLUGIN_HEADER).
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's duty.
        let library = unsafe { Library::open(path.as_ref()) }?;
        Ok(Self { library, admission: Arc::new(Admission::new(path.as_ref())) })
    }

    /// The names of its own backends.
    pub fn backends(&self) -> impl Iterator<Item = &str> {
        self.library.backends.iter().map(|backend| Backend::name(*backend))
    }

    /// The ids of its kernels, such as `cpu/blas`.
    pub fn kernels(&self) -> impl Iterator<Item = String> {
        self.library.kernels.iter().map(|kernel| kernel.id())
    }

    /// Adds its backends and kernels, or after an error none of them. Kernels for a backend that was not built are left
    /// out.
    ///
    /// Before a device opens from the registry, the plug-in's kernels for it must pass a quick conformance run there,
    /// each for the grade that it claims. If one fails, opening is an error that gives the case. Then each call that a
    /// kernel takes from a graph is run on seeded data first, and compiling is an error if the kernel is wrong on it.
    /// Both errors have [`Reason::WrongResults`](crate::Reason::WrongResults).
    pub fn add_to(&self, registry: &mut Registry) -> Result<()> {
        let mut extended = registry.clone();
        let kernels =
            self.extend(&mut extended).map_err(|error| error.about(self.library.path.display()))?;
        extended.add_plugin(LoadedPlugin {
            path: self.library.path.clone(),
            hash: self.library.hash,
            kernels: kernels.iter().map(|kernel| kernel.id()).collect(),
        });
        let admission = self.admission.clone();
        extended.add_gate(Arc::new(move |registry, backend, options| {
            admission.admit(registry, &kernels, backend, options)
        }));
        *registry = extended;
        Ok(())
    }

    fn extend(&self, registry: &mut Registry) -> Result<Vec<&'static dyn Kernel>> {
        for &backend in &self.library.backends {
            registry.add_backend(backend)?;
        }
        let mut kernels = self.library.kernels.clone();
        kernels.retain(|kernel| registry.backend(kernel.backend()).is_ok());
        for &kernel in &kernels {
            let kind = registry.op(kernel.op()).map_err(|error| error.about(kernel.id()))?.kind();
            let id = kernel.id();
            let op = kernel.op();
            ensure!(
                matches!(kind, OpKind::Primitive | OpKind::Composite),
                "{id}: `{op}` is rewritten, so no kernel ever sees it"
            );
            registry.add_kernel(kernel)?;
        }
        Ok(kernels)
    }
}

impl std::fmt::Debug for Plugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plugin").field(&self.library).finish()
    }
}
