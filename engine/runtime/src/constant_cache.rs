//! Uploading constants, so that all the programs of a device share one packed copy of each weight.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use isobit_core::{Buffer, Constant, Driver, Layout, Result, Tensor, TensorType};
use parking_lot::Mutex;

use crate::Guards;
use crate::region::Region;

/// The fewest insertions between two sweeps for dead entries.
const MIN_INSERTIONS_PER_SWEEP: usize = 64;

/// A constant in the form in which a launch reads it.
pub(crate) struct ConstantOperand<'a> {
    pub(crate) constant: &'a Constant,
    /// The type that the launch sees, which has another shape than the constant if it is read through a view.
    pub(crate) ty: &'a TensorType,
    /// The packed layout that the kernel asked for, if any.
    pub(crate) layout: Option<&'a dyn Layout>,
}

impl ConstantOperand<'_> {
    /// Loads the constant, packs it and copies it into a new buffer.
    fn upload(&self, driver: &dyn Driver) -> Result<Region> {
        let len = self.byte_len();
        let tensor = self.load()?;
        let buffer = driver.upload(len, &mut |bytes| self.pack(&tensor, bytes))?;
        Ok(Region::whole(buffer, len))
    }

    /// The same for an audited program. It is an error if packing writes outside the bytes that it asked for.
    pub(crate) fn upload_guarded(&self, driver: &dyn Driver, guards: Guards) -> Result<Region> {
        let tensor = self.load()?;
        guards.upload(driver, self.byte_len(), &|bytes| self.pack(&tensor, bytes))
    }

    fn load(&self) -> Result<Tensor> {
        self.constant.load()?.reshape(self.ty.shape())
    }

    fn pack(&self, tensor: &Tensor, bytes: &mut [u8]) -> Result<()> {
        match self.layout {
            Some(layout) => layout.pack(tensor, bytes)?,
            None => bytes.copy_from_slice(tensor.bytes()),
        }
        Ok(())
    }

    fn byte_len(&self) -> usize {
        match self.layout {
            Some(layout) => layout.byte_len(self.ty),
            None => self.ty.byte_len(),
        }
    }

    fn cache_key(&self) -> CacheKey {
        let packing = self.layout.map(|layout| (layout.key(), self.ty.clone()));
        CacheKey { constant_id: self.constant.id(), packing }
    }
}

/// Operands with equal keys have equal bytes on the device.
#[derive(PartialEq, Eq, Hash)]
struct CacheKey {
    constant_id: u64,
    /// The layout's key and the type that was packed. The bytes of an unpacked constant do not depend on its shape.
    packing: Option<(String, TensorType)>,
}

/// The constants on a device. Its references are weak, so a constant is freed with the last program that uses it.
#[derive(Default)]
pub(crate) struct ConstantCache(Mutex<CacheEntries>);

#[derive(Default)]
struct CacheEntries {
    buffers: HashMap<CacheKey, Weak<dyn Buffer>>,
    /// The number of entries at which the dead ones are next removed.
    next_sweep: usize,
}

impl ConstantCache {
    /// The shared copy of an operand. The lock is held during an upload, so two threads never pack the same constant.
    pub(crate) fn get_or_upload(
        &self,
        driver: &dyn Driver,
        operand: &ConstantOperand<'_>,
    ) -> Result<Region> {
        let key = operand.cache_key();
        let mut entries = self.0.lock();
        if let Some(buffer) = entries.buffers.get(&key).and_then(Weak::upgrade) {
            return Ok(Region::whole(buffer, operand.byte_len()));
        }
        entries.sweep_if_due();
        let region = operand.upload(driver)?;
        entries.buffers.insert(key, Arc::downgrade(&region.buffer));
        Ok(region)
    }
}

impl CacheEntries {
    /// Removes dead entries each time that the map has doubled, which takes amortised constant time per insertion.
    fn sweep_if_due(&mut self) {
        if self.buffers.len() >= self.next_sweep {
            self.buffers.retain(|_, buffer| buffer.strong_count() > 0);
            self.next_sweep = 2 * self.buffers.len() + MIN_INSERTIONS_PER_SWEEP;
        }
    }
}
