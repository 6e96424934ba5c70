//! Uploading constants, so that all the programs of a device share one packed copy of each weight.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;

use isobit_core::float::with_standard_mode;
use isobit_core::{Buffer, Constant, Driver, Layout, Result, Tensor, TensorType};
use parking_lot::Mutex;

use crate::Guards;
use crate::region::Region;

/// The fewest insertions between two sweeps for dead entries.
const MIN_INSERTIONS_PER_SWEEP: usize = 64;
/// About how much of a matrix is loaded and packed at a time, so that it is still in L2 when it is packed.
const PIECE_BYTES: usize = 256 << 10;
/// The bytes of constants that make another thread worth starting.
const BYTES_PER_THREAD: usize = 4 << 20;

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
        isobit_core::interrupt::poll()?;
        let len = self.byte_len();
        let buffer = match self.rows_per_piece() {
            Some(rows) => driver.upload(len, &mut |bytes| self.pack_in_pieces(rows, bytes))?,
            // A driver that only exports never asks for the bytes, so nothing is loaded for it.
            None => driver.upload(len, &mut |bytes| self.pack(&self.load()?, bytes))?,
        };
        Ok(Region::whole(buffer, len))
    }

    /// The rows to load at a time, for a matrix that can be both loaded and packed in pieces.
    fn rows_per_piece(&self) -> Option<usize> {
        let is_matrix = self.ty == self.constant.ty() && self.ty.rank() == 2 && !self.ty.is_empty();
        if !is_matrix || !self.constant.loads_by_rows() {
            return None;
        }
        let multiple = self.layout.map_or(Some(1), Layout::rows_per_piece)?;
        let row_bytes = self.ty.byte_len() / self.ty.shape()[0];
        Some((PIECE_BYTES / row_bytes / multiple).max(1) * multiple)
    }

    fn pack_in_pieces(&self, rows_per_piece: usize, mut bytes: &mut [u8]) -> Result<()> {
        let rows = self.ty.shape()[0];
        for start in (0..rows).step_by(rows_per_piece) {
            let piece = self.constant.load_rows(start..rows.min(start + rows_per_piece))?;
            let (packed, rest) = bytes.split_at_mut(self.packed_len(piece.ty()));
            self.pack(&piece, packed)?;
            bytes = rest;
        }
        Ok(())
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
        self.packed_len(self.ty)
    }

    fn packed_len(&self, ty: &TensorType) -> usize {
        match self.layout {
            Some(layout) => layout.byte_len(ty),
            None => ty.byte_len(),
        }
    }

    fn cache_key(&self) -> CacheKey {
        let packing = self.layout.map(|layout| (layout.key(), self.ty.clone()));
        CacheKey { constant_id: self.constant.id(), packing }
    }
}

/// Operands with equal keys have equal bytes on the device.
#[derive(Clone, PartialEq, Eq, Hash)]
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
    /// The shared copy of each operand. The lock is held during uploads, so no constant is ever packed twice.
    pub(crate) fn get_or_upload(
        &self,
        driver: &dyn Driver,
        operands: &[ConstantOperand<'_>],
    ) -> Result<Vec<Region>> {
        let keys: Vec<CacheKey> = operands.iter().map(ConstantOperand::cache_key).collect();
        let mut entries = self.0.lock();
        let mut regions = HashMap::new();
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for (key, operand) in keys.iter().zip(operands) {
            if let Some(buffer) = entries.buffers.get(key).and_then(Weak::upgrade) {
                regions.insert(key, Region::whole(buffer, operand.byte_len()));
            } else if seen.insert(key) {
                missing.push((key, operand));
            }
        }

        // The largest go first, so that the threads finish together.
        missing.sort_by_key(|(_, operand)| Reverse(operand.ty.byte_len()));
        let (missing_keys, missing): (Vec<_>, Vec<_>) = missing.into_iter().unzip();
        for (key, region) in missing_keys.into_iter().zip(upload_all(driver, &missing)?) {
            entries.sweep_if_due();
            entries.buffers.insert(key.clone(), Arc::downgrade(&region.buffer));
            regions.insert(key, region);
        }
        Ok(keys.iter().map(|key| regions[key].clone()).collect())
    }
}

/// Uploads on as many threads as the driver wants. The error is that of the first operand that fails.
fn upload_all(driver: &dyn Driver, operands: &[&ConstantOperand<'_>]) -> Result<Vec<Region>> {
    let results: Vec<OnceLock<Result<Region>>> = operands.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    // An operand that is loaded whole is held twice meanwhile, so those take turns.
    let whole_loads = Mutex::new(());
    let upload_until_done = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < operands.len()
        {
            let operand = operands[index];
            let _turn = operand.rows_per_piece().is_none().then(|| whole_loads.lock());
            if results[index].get_or_init(|| operand.upload(driver)).is_err() {
                next.store(operands.len(), Ordering::Relaxed);
            }
        }
    };

    let bytes: usize = operands.iter().map(|operand| operand.ty.byte_len()).sum();
    let threads = driver.upload_threads().min(operands.len()).min(bytes / BYTES_PER_THREAD);
    thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread cannot start, the others do its share.
            let _ = thread::Builder::new()
                .spawn_scoped(scope, || with_standard_mode(upload_until_done));
        }
        upload_until_done();
    });
    // An operand has no result only if an earlier one failed.
    results.into_iter().filter_map(OnceLock::into_inner).collect()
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
