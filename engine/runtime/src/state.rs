//! Tensors that stay on a device between steps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use isobit_core::{Error, Graph, Result, Source, Tensor, TensorType, Usage, ensure};
use parking_lot::{Mutex, MutexGuard};

use crate::Device;
use crate::region::Region;

/// Named tensors on a device, such as a KV cache or trained weights. Clones share them.
///
/// A tensor appears, as zeros, when a program that names it is first bound. Steps that share a state
/// run one at a time.
#[derive(Clone)]
pub struct State {
    pub(crate) device: Device,
    own: Arc<Layer>,
    /// What it [extends](Self::extended). This is locked first.
    base: Option<Arc<Layer>>,
}

#[derive(Default)]
struct Layer {
    tensors: Mutex<Tensors>,
    revision: AtomicU64,
}

/// Holding the lock on this is what grants access to the regions' memory.
type Tensors = BTreeMap<String, (TensorType, Region)>;

/// Whether a program assigns to tensors of a state's base, and to its own.
#[derive(Clone, Copy)]
pub(crate) struct Changes([bool; 2]);

impl State {
    /// A state with no tensors yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), own: Arc::default(), base: None }
    }

    /// A state that shares this one's tensors, and keeps any that it adds to itself. So several caches, or an
    /// optimiser's moments, can sit on one set of weights. It cannot be extended again.
    pub fn extended(&self) -> Result<Self> {
        ensure!(self.base.is_none(), "the state already extends another");
        Ok(Self { base: Some(self.own.clone()), ..Self::new(&self.device) })
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        let names = |layer: &Arc<Layer>| layer.tensors.lock().keys().cloned().collect::<Vec<_>>();
        let mut names: Vec<_> = self.base.iter().chain([&self.own]).flat_map(names).collect();
        names.sort();
        names.dedup();
        names
    }

    /// The type of a tensor.
    pub fn ty(&self, name: &str) -> Result<TensorType> {
        Ok(find(&self.layer(name).tensors.lock(), name)?.0.clone())
    }

    /// Copies a tensor from the device.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let tensors = self.layer(name).tensors.lock();
        let (ty, region) = find(&tensors, name)?;
        // SAFETY: the lock is held.
        unsafe { region.tensor(ty) }
    }

    /// Replaces a tensor's elements. It is an error if no tensor has that name.
    pub fn set(&self, name: &str, tensor: &Tensor) -> Result<()> {
        self.ty(name).and_then(|_| self.insert(name, tensor))
    }

    /// [`Self::set`], adding the tensor if the name is new, as it is before a program is bound.
    pub fn insert(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let layer = self.layer(name);
        let mut tensors = layer.tensors.lock();
        let region = self.region_in(&mut tensors, name, tensor.ty())?;
        layer.revision.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the lock is held.
        unsafe { region.write(tensor.bytes()) }
    }

    /// A number that grows whenever its own tensors may change.
    #[doc(hidden)]
    pub fn revision(&self) -> u64 {
        self.own.revision.load(Ordering::SeqCst)
    }

    /// Equal for clones, and for no other state that is alive.
    #[doc(hidden)]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.own).addr()
    }

    /// The layer that has a name, or that would get it.
    fn layer(&self, name: &str) -> &Arc<Layer> {
        let has = |layer: &Layer| layer.tensors.lock().contains_key(name);
        self.base.as_ref().filter(|base| has(base) && !has(&self.own)).unwrap_or(&self.own)
    }

    pub(crate) fn region(&self, name: &str, ty: &TensorType) -> Result<Region> {
        self.region_in(&mut self.layer(name).tensors.lock(), name, ty)
    }

    fn region_in(&self, tensors: &mut Tensors, name: &str, ty: &TensorType) -> Result<Region> {
        if let Some((held, region)) = tensors.get(name) {
            ensure!(held == ty, "state `{name}` is {held}, not {ty}");
            return Ok(region.clone());
        }
        let region = Region::zeroed(self.device.driver(), ty.byte_len(), 0, Usage::State)?;
        tensors.insert(name.into(), (ty.clone(), region.clone()));
        Ok(region)
    }

    pub(crate) fn changes(
        &self,
        graph: &Graph,
        rename: &dyn Fn(&str) -> String,
    ) -> Result<Changes> {
        let mut changes = [false; 2];
        for &(state, _) in graph.assignments() {
            if let Source::State(name) = graph.source(state)? {
                changes[usize::from(Arc::ptr_eq(self.layer(&rename(name)), &self.own))] = true;
            }
        }
        Ok(Changes(changes))
    }

    pub(crate) fn lock_for_step(&self, changes: Changes) -> [Option<MutexGuard<'_, Tensors>>; 2] {
        [0, 1].map(|i| {
            let layer = [self.base.as_ref(), Some(&self.own)][i]?;
            let tensors = layer.tensors.lock();
            layer.revision.fetch_add(changes.0[i].into(), Ordering::SeqCst);
            Some(tensors)
        })
    }
}

fn find<'a>(tensors: &'a Tensors, name: &str) -> Result<&'a (TensorType, Region)> {
    tensors.get(name).ok_or_else(|| Error::invalid(format!("there is no state `{name}`")))
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "State({:?})", self.names())
    }
}
