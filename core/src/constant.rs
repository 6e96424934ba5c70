//! Tensors that a graph holds, which a device packs once and keeps.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::{Hash, Result, Tensor, TensorType, ensure};

/// A tensor that never changes. Graphs that hold clones of one constant share one copy on a device.
#[derive(Clone)]
pub struct Constant(Arc<Inner>);

struct Inner {
    id: u64,
    ty: TensorType,
    load: Box<dyn Fn() -> Result<Tensor> + Send + Sync>,
    hash: OnceLock<Hash>,
}

impl Constant {
    /// A constant that `load` produces whenever it is needed, so that the host keeps no copy.
    /// `load` must give the same tensor every time.
    pub fn lazy(ty: TensorType, load: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Inner { id, ty, load: Box::new(load), hash: OnceLock::new() }))
    }

    /// The element type and shape.
    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    /// Loads the elements. A lazy constant calls its loader each time.
    pub fn load(&self) -> Result<Tensor> {
        let tensor = crate::float::with_standard_mode(&self.0.load)?;
        ensure!(tensor.ty() == self.ty(), "a constant of {} loaded as {}", self.ty(), tensor.ty());
        Ok(tensor)
    }

    /// The tensor's hash, computed once.
    pub fn hash(&self) -> Result<Hash> {
        if let Some(hash) = self.0.hash.get() {
            return Ok(*hash);
        }
        let hash = self.load()?.hash();
        Ok(*self.0.hash.get_or_init(|| hash))
    }

    /// An identity that is equal for clones, and never reused within a process. Devices cache packed weights by it.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.0.id
    }
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        Self::lazy(tensor.ty().clone(), move || Ok(tensor.clone()))
    }
}

impl From<&Constant> for Constant {
    fn from(constant: &Constant) -> Self {
        constant.clone()
    }
}

impl std::fmt::Debug for Constant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Constant({})", self.ty())
    }
}
