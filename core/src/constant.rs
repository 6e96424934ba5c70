//! Tensors that a graph holds, which a device packs once and keeps.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::{Hash, Result, Tensor, TensorType, ensure};

/// A tensor that never changes. Graphs that hold clones of one constant share one copy on a device.
#[derive(Clone)]
pub struct Constant(Arc<Inner>);

struct Inner {
    id: u64,
    ty: TensorType,
    loader: Loader,
    hash: OnceLock<Hash>,
    /// See [`Constant::shared`]. Each of these holds this constant, so the references are weak.
    derived: Mutex<HashMap<String, Weak<Inner>>>,
}

enum Loader {
    Whole(Box<dyn Fn() -> Result<Tensor> + Send + Sync>),
    ByRows(Box<ReadRows>),
}

type ReadRows = dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync;

impl Constant {
    /// A constant that `load` produces whenever it is needed, so that the host keeps no copy.
    /// `load` must give the same tensor every time.
    pub fn lazy(ty: TensorType, load: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self::new(ty, Loader::Whole(Box::new(load)))
    }

    /// A lazy constant that can be loaded in pieces. `read` writes the bytes of a range of its first axis.
    /// A scalar has one row.
    #[doc(hidden)]
    pub fn by_rows(
        ty: TensorType,
        read: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(ty, Loader::ByRows(Box::new(read)))
    }

    fn new(ty: TensorType, loader: Loader) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Inner { id, ty, loader, hash: OnceLock::new(), derived: Mutex::default() }))
    }

    /// A lazy constant that `compute` makes from this one. While it lives, the same `key` gives the same constant, so
    /// that programs share one copy of it on a device.
    #[doc(hidden)]
    pub fn derived(
        &self,
        key: String,
        ty: TensorType,
        compute: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let source = self.clone();
        self.shared(key, || Self::lazy(ty, move || compute(&source.load()?)))
    }

    /// The constant that this one knows by `key`, if that is still alive, and otherwise the one that `make` gives.
    #[doc(hidden)]
    pub fn shared(&self, key: String, make: impl FnOnce() -> Self) -> Self {
        let mut all = self.0.derived.lock();
        if let Some(known) = all.get(&key).and_then(Weak::upgrade) {
            return Self(known);
        }
        // Dead entries are dropped whenever the map would grow.
        if all.len() == all.capacity() {
            all.retain(|_, constant| constant.strong_count() > 0);
        }
        let made = make();
        all.insert(key, Arc::downgrade(&made.0));
        made
    }

    /// The element type and shape.
    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    /// Loads the elements. A lazy constant calls its loader each time.
    pub fn load(&self) -> Result<Tensor> {
        let tensor = match &self.0.loader {
            Loader::Whole(load) => crate::float::with_standard_mode(load)?,
            Loader::ByRows(read) => {
                let rows = self.ty().shape().first().copied().unwrap_or(1);
                Tensor::filled_by(self.ty().clone(), |bytes| read(0..rows, bytes))?
            }
        };
        ensure!(tensor.ty() == self.ty(), "a constant of {} loaded as {}", self.ty(), tensor.ty());
        Ok(tensor)
    }

    /// Whether the constant was made by [`Self::by_rows`], so that [`Self::load_rows`] reads only what it is asked for.
    #[doc(hidden)]
    pub fn loads_by_rows(&self) -> bool {
        matches!(self.0.loader, Loader::ByRows(_))
    }

    /// Loads a range of the first axis.
    #[doc(hidden)]
    pub fn load_rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut shape = self.ty().shape().to_vec();
        let fits = shape.first().is_some_and(|&all| rows.start < rows.end && rows.end <= all);
        ensure!(fits, "{} has no rows {rows:?}", self.ty());
        let row_bytes = self.ty().byte_len() / shape[0];
        shape[0] = rows.len();
        let ty = TensorType::new(self.ty().dtype(), shape)?;
        match &self.0.loader {
            Loader::ByRows(read) => Tensor::filled_by(ty, |bytes| read(rows, bytes)),
            Loader::Whole(_) => {
                let bytes = rows.start * row_bytes..rows.end * row_bytes;
                Tensor::from_bytes(ty, &self.load()?.bytes()[bytes])
            }
        }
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
