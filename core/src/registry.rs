//! Where ops, kernels and backends are found.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::{Backend, DeviceOptions, Error, ErrorKind, Hash, Kernel, Op, Result, ensure};

/// What a registration macro submits.
pub enum Entry {
    /// From [`register_op!`](crate::register_op).
    Op(&'static dyn Op),
    /// From [`register_kernel!`](crate::register_kernel).
    Kernel(&'static dyn Kernel),
    /// From [`register_backend!`](crate::register_backend).
    Backend(&'static dyn Backend),
    /// A backend whose cargo feature, of the same name, is off.
    Absent(&'static str),
}

inventory::collect!(Entry);

/// The ops that the crates in this program registered, in link order.
///
/// Unlike [`Registry::linked`], this may be called from [`Backend::kernels`], while the registry is being built.
pub fn registered_ops() -> impl Iterator<Item = &'static dyn Op> {
    inventory::iter::<Entry>.into_iter().filter_map(|entry| match *entry {
        Entry::Op(op) => Some(op),
        Entry::Kernel(_) | Entry::Backend(_) | Entry::Absent(_) => None,
    })
}

#[doc(hidden)]
#[macro_export]
macro_rules! register_entry {
    ($kind:ident, $value:expr) => {
        $crate::internal::submit! { $crate::internal::Entry::$kind(&$value) }
    };
}

/// Adds constant expressions of [`Op`] types to [`Registry::linked`].
#[macro_export]
macro_rules! register_op {
    ($($op:expr),+ $(,)?) => { $($crate::register_entry!(Op, $op);)+ };
}

/// Adds constant expressions of [`Kernel`] types to [`Registry::linked`].
#[macro_export]
macro_rules! register_kernel {
    ($($kernel:expr),+ $(,)?) => { $($crate::register_entry!(Kernel, $kernel);)+ };
}

/// Adds a constant expression of a [`Backend`] type to [`Registry::linked`].
#[macro_export]
macro_rules! register_backend {
    ($backend:expr) => {
        $crate::register_entry!(Backend, $backend);
    };
}

/// A check that runs before a device opens, and may refuse the device or remove kernels. Its arguments are the device's
/// own copy of the registry, the backend's name and the options. Plug-ins are admitted this way.
type Gate = Arc<dyn Fn(&mut Registry, &str, &DeviceOptions) -> Result<()> + Send + Sync>;

/// A shared library that added to a registry.
#[derive(Clone, Debug)]
pub struct LoadedPlugin {
    /// The path as the user gave it.
    pub path: PathBuf,
    /// The hash of the file's bytes.
    pub hash: Hash,
    /// The ids of its kernels.
    pub kernels: Vec<String>,
}

/// A set of ops, kernels and backends. All three are kept sorted, so link order never matters.
#[derive(Clone, Default)]
pub struct Registry {
    ops: BTreeMap<&'static str, &'static dyn Op>,
    backends: BTreeMap<&'static str, &'static dyn Backend>,
    /// Sorted by backend, op, falling priority and name.
    kernels: Vec<&'static dyn Kernel>,
    /// The built-in backends whose cargo features are off.
    absent: Vec<&'static str>,
    gates: Vec<Gate>,
    plugins: Vec<LoadedPlugin>,
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Registry({} ops, {} kernels, backends {})",
            self.ops.len(),
            self.kernels.len(),
            names(&self.backends)
        )
    }
}

impl Registry {
    /// Everything that the crates in this program registered. Clone it to add more.
    ///
    /// Two registrations with one name are an error.
    pub fn linked() -> Result<&'static Registry> {
        static LINKED: OnceLock<Result<Registry>> = OnceLock::new();
        LINKED.get_or_init(Self::collect).as_ref().map_err(Error::clone)
    }

    fn collect() -> Result<Self> {
        let mut registry = Self::default();
        for entry in inventory::iter::<Entry> {
            match *entry {
                Entry::Op(op) => registry.add_op(op)?,
                Entry::Kernel(kernel) => registry.add_kernel(kernel)?,
                Entry::Backend(backend) => registry.add_backend(backend)?,
                Entry::Absent(name) => registry.absent.push(name),
            }
        }
        Ok(registry)
    }

    /// Adds an op with a new name.
    pub fn add_op(&mut self, op: &'static dyn Op) -> Result<()> {
        ensure!(!self.ops.contains_key(op.name()), "two ops are named `{}`", op.name());
        self.ops.insert(op.name(), op);
        Ok(())
    }

    /// Adds a backend with a new name, and its own kernels.
    pub fn add_backend(&mut self, backend: &'static dyn Backend) -> Result<()> {
        let name = backend.name();
        ensure!(!self.backends.contains_key(name), "two backends are named `{name}`");
        ensure!(!self.absent.contains(&name), "`{name}` is the name of a built-in backend");
        self.backends.insert(name, backend);
        for kernel in backend.kernels() {
            self.add_kernel(kernel)?;
        }
        Ok(())
    }

    /// Adds a kernel with a name that is new in its backend.
    pub fn add_kernel(&mut self, kernel: &'static dyn Kernel) -> Result<()> {
        let is_taken = self
            .kernels
            .iter()
            .any(|other| other.backend() == kernel.backend() && other.name() == kernel.name());
        ensure!(!is_taken, "two kernels are named `{}`", kernel.id());
        let key = |k: &'static dyn Kernel| (k.backend(), k.op(), Reverse(k.priority()), k.name());
        let place = self.kernels.partition_point(|&other| key(other) < key(kernel));
        self.kernels.insert(place, kernel);
        Ok(())
    }

    /// Removes the kernels for which `keep` is false.
    pub fn retain_kernels(&mut self, mut keep: impl FnMut(&dyn Kernel) -> bool) {
        self.kernels.retain(|&kernel| keep(kernel));
    }

    /// Records where some of the kernels came from.
    #[doc(hidden)]
    pub fn add_plugin(&mut self, plugin: LoadedPlugin) {
        self.plugins.push(plugin);
    }

    /// The plug-ins, in the order in which they were added.
    #[doc(hidden)]
    pub fn plugins(&self) -> &[LoadedPlugin] {
        &self.plugins
    }

    /// Adds a check that every device must pass before it opens.
    #[doc(hidden)]
    pub fn add_gate(&mut self, gate: Gate) {
        self.gates.push(gate);
    }

    /// A copy with no gates, so that a gate's own checks can open the device.
    #[doc(hidden)]
    #[must_use]
    pub fn ungated(&self) -> Self {
        Self { gates: Vec::new(), ..self.clone() }
    }

    /// The copy that a device gets, once it has passed every gate.
    #[doc(hidden)]
    pub fn for_device(&self, backend: &str, options: &DeviceOptions) -> Result<Self> {
        let mut own = self.ungated();
        for gate in &self.gates {
            gate(&mut own, backend, options)?;
        }
        Ok(own)
    }

    /// The op with this name.
    pub fn op(&self, name: &str) -> Result<&'static dyn Op> {
        self.ops.get(name).copied().ok_or_else(|| {
            Error::invalid(format!("there is no op `{name}`; the ops are {}", names(&self.ops)))
        })
    }

    /// The backend with this name.
    pub fn backend(&self, name: &str) -> Result<&'static dyn Backend> {
        if let Some(&backend) = self.backends.get(name) {
            return Ok(backend);
        }
        let built = names(&self.backends);
        let message = if self.absent.contains(&name) {
            format!(
                "the backend `{name}` was not built; turn on isobit's cargo feature `{name}`, \
                 or use one of {built}"
            )
        } else {
            format!("there is no backend `{name}`; this build has {built}")
        };
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Every op, by name.
    pub fn ops(&self) -> impl Iterator<Item = &'static dyn Op> {
        self.ops.values().copied()
    }

    /// Every backend, by name.
    pub fn backends(&self) -> impl Iterator<Item = &'static dyn Backend> {
        self.backends.values().copied()
    }

    /// Every kernel, by backend, op, falling priority and name.
    pub fn kernels(&self) -> &[&'static dyn Kernel] {
        &self.kernels
    }

    /// A backend's kernels for an op, in the order in which they are offered a node.
    pub fn kernels_for(&self, backend: &str, op: &str) -> &[&'static dyn Kernel] {
        let start = self.kernels.partition_point(|k| (k.backend(), k.op()) < (backend, op));
        let end = self.kernels.partition_point(|k| (k.backend(), k.op()) <= (backend, op));
        &self.kernels[start..end]
    }
}

fn names<T>(map: &BTreeMap<&str, T>) -> String {
    map.keys().copied().collect::<Vec<_>>().join(", ")
}
