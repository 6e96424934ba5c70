//! Tensors that stay on a device between steps.
//!
//! A state is one scope of named tensors, or two if it extends another state. A name is looked up in the state's own
//! scope and then in its base's, and a new name goes into its own. Each scope has one lock, which guards the device
//! memory of its tensors as well as the map. A step holds the locks of both scopes, and takes the base's first.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use isobit_core::{DType, Error, Graph, Result, Source, Tensor, TensorType, Usage, ensure};
use parking_lot::{Mutex, MutexGuard};

use crate::Device;
use crate::region::Region;

/// Named tensors on a device, such as a KV cache or trained weights. Clones share them.
///
/// A tensor appears, as zeros, when a program that names it is first bound. Steps that share a state
/// run one at a time.
#[derive(Clone)]
pub struct State {
    device: Device,
    own: Arc<StateScope>,
    /// The scope of the state that this one [extends](Self::extended).
    base: Option<Arc<StateScope>>,
}

#[derive(Default)]
struct StateScope {
    tensors: Mutex<StateTensors>,
    /// Incremented, under the lock, before anything writes to one of the tensors.
    revision: AtomicU64,
}

type StateTensors = BTreeMap<String, StateTensor>;

struct StateTensor {
    ty: TensorType,
    region: Region,
}

/// Which scopes of a state hold tensors that a program assigns to.
#[derive(Clone, Copy, Default)]
pub(crate) struct WrittenScopes {
    base: bool,
    own: bool,
}

/// Exclusive access to the memory of all of a state's tensors, until it is dropped.
pub(crate) struct StateLock<'a> {
    _base: Option<MutexGuard<'a, StateTensors>>,
    _own: MutexGuard<'a, StateTensors>,
}

impl State {
    /// A state with no tensors yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), own: Arc::default(), base: None }
    }

    /// A new state that shares this one's tensors, and keeps to itself any that are added to it.
    ///
    /// So several KV caches, or an optimiser's moments, can sit on one set of weights. The new state cannot be extended
    /// in turn.
    pub fn extended(&self) -> Result<Self> {
        ensure!(self.base.is_none(), "the state already extends another");
        Ok(Self { base: Some(self.own.clone()), ..Self::new(&self.device) })
    }

    /// The names of the tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for scope in self.base.iter().chain([&self.own]) {
            names.extend(scope.tensors.lock().keys().cloned());
        }
        names.sort();
        names.dedup();
        names
    }

    /// The type of a tensor.
    pub fn ty(&self, name: &str) -> Result<TensorType> {
        let tensors = self.scope_of(name).tensors.lock();
        Ok(find(&tensors, name)?.ty.clone())
    }

    /// Copies a tensor from the device.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let tensors = self.scope_of(name).tensors.lock();
        let tensor = find(&tensors, name)?;
        // SAFETY: the lock of the tensor's scope is held.
        unsafe { tensor.region.read_tensor(&tensor.ty) }
    }

    /// Replaces a tensor's elements. It is an error if no tensor has that name.
    pub fn set(&self, name: &str, tensor: &Tensor) -> Result<()> {
        find(&self.scope_of(name).tensors.lock(), name)?;
        self.insert(name, tensor)
    }

    /// [`Self::set`], adding the tensor if the name is new, as it is before a program is bound.
    pub fn insert(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let scope = self.scope_of(name);
        let mut tensors = scope.tensors.lock();
        let region = self.find_or_allocate(&mut tensors, name, tensor.ty())?;
        scope.revision.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the lock of the tensor's scope is held.
        unsafe { region.write(tensor.bytes()) }
    }

    /// Copies some of a tensor's bytes from the device, from `offset` on.
    #[doc(hidden)]
    pub fn read_bytes(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let tensors = self.scope_of(name).tensors.lock();
        let part = find(&tensors, name)?.region.part(offset, bytes.len())?;
        // SAFETY: the lock of the tensor's scope is held.
        unsafe { part.read(bytes) }
    }

    /// Replaces some of an f32 tensor's bytes, from `offset` on.
    #[doc(hidden)]
    pub fn write_bytes(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let scope = self.scope_of(name);
        let tensors = scope.tensors.lock();
        let tensor = find(&tensors, name)?;
        ensure!(tensor.ty.dtype() == DType::F32, "state `{name}` is not f32");
        let part = tensor.region.part(offset, bytes.len())?;
        scope.revision.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the lock of the tensor's scope is held.
        unsafe { part.write(bytes) }
    }

    /// A number that grows whenever the state's own tensors may change. Those of a state that it extends do not count.
    #[doc(hidden)]
    pub fn revision(&self) -> u64 {
        self.own.revision.load(Ordering::SeqCst)
    }

    /// A number that clones share, and that no other live state has.
    #[doc(hidden)]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.own).addr()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// The memory of a tensor, which is added as zeros if the name is new.
    pub(crate) fn region_or_zeros(&self, name: &str, ty: &TensorType) -> Result<Region> {
        self.find_or_allocate(&mut self.scope_of(name).tensors.lock(), name, ty)
    }

    /// The scopes that `graph` assigns to.
    pub(crate) fn scopes_written_by(&self, graph: &Graph) -> Result<WrittenScopes> {
        let mut written = WrittenScopes::default();
        for &(state, _) in graph.assignments() {
            if let Source::State(name) = graph.source(state)? {
                if Arc::ptr_eq(self.scope_of(name), &self.own) {
                    written.own = true;
                } else {
                    written.base = true;
                }
            }
        }
        Ok(written)
    }

    /// Locks both scopes, and advances the revision of each that the step will write.
    pub(crate) fn lock_for_step(&self, written: WrittenScopes) -> StateLock<'_> {
        let base = self.base.as_ref().map(|base| base.lock_for_step(written.base));
        let own = self.own.lock_for_step(written.own);
        StateLock { _base: base, _own: own }
    }

    /// The scope that has a name, or that would get it.
    fn scope_of(&self, name: &str) -> &Arc<StateScope> {
        match &self.base {
            Some(base) if base.contains(name) && !self.own.contains(name) => base,
            _ => &self.own,
        }
    }

    fn find_or_allocate(
        &self,
        tensors: &mut StateTensors,
        name: &str,
        ty: &TensorType,
    ) -> Result<Region> {
        if let Some(existing) = tensors.get(name) {
            ensure!(existing.ty == *ty, "state `{name}` is {}, not {ty}", existing.ty);
            return Ok(existing.region.clone());
        }
        let region = Region::zeroed(self.device.driver(), ty.byte_len(), Usage::State)?;
        tensors.insert(name.into(), StateTensor { ty: ty.clone(), region: region.clone() });
        Ok(region)
    }
}

impl StateScope {
    fn contains(&self, name: &str) -> bool {
        self.tensors.lock().contains_key(name)
    }

    fn lock_for_step(&self, will_write: bool) -> MutexGuard<'_, StateTensors> {
        let tensors = self.tensors.lock();
        if will_write {
            self.revision.fetch_add(1, Ordering::SeqCst);
        }
        tensors
    }
}

fn find<'a>(tensors: &'a StateTensors, name: &str) -> Result<&'a StateTensor> {
    tensors.get(name).ok_or_else(|| Error::invalid(format!("there is no state `{name}`")))
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State({:?})", self.names())
    }
}
