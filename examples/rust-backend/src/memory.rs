//! The device's memory, and the view of it that a kernel gets.

use std::collections::HashMap;
use std::mem;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use isobit::{Error, ErrorKind, Result};

/// All that the host knows of a buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(u64);

/// A range of a buffer's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    buffer: BufferId,
    offset: usize,
    len: usize,
}

impl Region {
    pub(crate) fn new(buffer: BufferId, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len }
    }

    fn within(self, words: &mut [u32]) -> &mut [u8] {
        &mut cast_slice_mut(words)[self.offset..][..self.len]
    }
}

pub(crate) struct Memory {
    /// Words rather than bytes, so that every element type is aligned.
    buffers: HashMap<BufferId, Vec<u32>>,
    next_id: u64,
    used: usize,
    limit_mib: Option<usize>,
}

impl Memory {
    pub(crate) fn new(limit_mib: Option<usize>) -> Self {
        Self { buffers: HashMap::new(), next_id: 0, used: 0, limit_mib }
    }

    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        let words = bytes.div_ceil(4);
        if let Some(mib) = self.limit_mib
            && words > (mib.saturating_mul(1 << 20) - self.used) / 4
        {
            let message = format!(
                "out of memory: cannot allocate {bytes} bytes with {} in use and a limit of \
                 {mib} MiB; raise the `memory` option",
                self.used
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        let buffer = bytemuck::try_zeroed_vec(words).map_err(|()| Error::out_of_memory(bytes))?;
        let id = BufferId(self.next_id);
        self.next_id += 1;
        self.used += words * 4;
        self.buffers.insert(id, buffer);
        Ok(id)
    }

    pub(crate) fn free(&mut self, id: BufferId) {
        self.used -= self.buffers.remove(&id).map_or(0, |words| words.len() * 4);
    }

    pub(crate) fn get(&self, region: Region) -> &[u8] {
        &cast_slice(&self.buffers[&region.buffer])[region.offset..][..region.len]
    }

    pub(crate) fn get_mut(&mut self, region: Region) -> &mut [u8] {
        region.within(self.buffer(region))
    }

    /// Gives a kernel its operands.
    ///
    /// An output shares its buffer with no other operand, so moving that buffer out for the launch
    /// lets safe code write it while it reads the rest.
    pub(crate) fn lend<T>(
        &mut self,
        inputs: &[Region],
        outputs: &[Region],
        kernel: impl FnOnce(Operands<'_>) -> T,
    ) -> T {
        let mut lent: Vec<_> = outputs.iter().map(|&to| (to, mem::take(self.buffer(to)))).collect();
        let outputs = lent.iter_mut().map(|(region, words)| region.within(words)).collect();
        let result = kernel(Operands { memory: self, inputs, outputs });
        for (region, words) in lent {
            *self.buffer(region) = words;
        }
        result
    }

    fn buffer(&mut self, region: Region) -> &mut Vec<u32> {
        self.buffers.get_mut(&region.buffer).expect("the host keeps a buffer while it is in use")
    }
}

/// The memory of one launch.
pub(crate) struct Operands<'a> {
    memory: &'a Memory,
    inputs: &'a [Region],
    outputs: Vec<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    /// An input. One that the op changes in place is reached as its output instead.
    pub(crate) fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        cast_slice(self.memory.get(self.inputs[index]))
    }

    /// Takes an output, once. Scratch memory follows the last, and is empty if none was asked for.
    pub(crate) fn output<T: Pod>(&mut self, index: usize) -> &'a mut [T] {
        self.outputs.get_mut(index).map_or(&mut [], |bytes| cast_slice_mut(mem::take(bytes)))
    }
}
