//! Tensors that stay on a device between steps.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use isobit_core::{Error, Result, Tensor, TensorType, Usage, ensure};

use crate::region::Region;
use crate::{Device, lock};

/// Named tensors on a device, such as a KV cache. Clones share them.
///
/// A tensor appears, as zeros, when a program that names it is first bound. Steps that share a state
/// run one at a time.
#[derive(Clone)]
pub struct State {
    pub(crate) device: Device,
    tensors: Arc<Mutex<Tensors>>,
}

/// Holding the lock on this is what grants access to the regions' memory.
pub(crate) type Tensors = BTreeMap<String, (TensorType, Region)>;

impl State {
    /// A state with no tensors yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), tensors: Arc::default() }
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        self.lock().keys().cloned().collect()
    }

    /// Copies a tensor from the device.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let tensors = self.lock();
        let (ty, region) = tensors
            .get(name)
            .ok_or_else(|| Error::invalid(format!("there is no state `{name}`")))?;
        // SAFETY: the lock is held.
        unsafe { region.tensor(ty) }
    }

    /// Copies a tensor to the device, adding it if the name is new.
    pub fn set(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let region = self.region(name, tensor.ty())?;
        let _tensors = self.lock();
        // SAFETY: the lock is held.
        unsafe { region.write(tensor.bytes()) }
    }

    pub(crate) fn region(&self, name: &str, ty: &TensorType) -> Result<Region> {
        let mut tensors = self.lock();
        if let Some((held, region)) = tensors.get(name) {
            ensure!(held == ty, "state `{name}` is {held}, not {ty}");
            return Ok(region.clone());
        }
        let region = Region::zeroed(self.device.driver(), ty.byte_len(), 0, Usage::State)?;
        tensors.insert(name.into(), (ty.clone(), region.clone()));
        Ok(region)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Tensors> {
        lock(&self.tensors)
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "State({:?})", self.names())
    }
}
