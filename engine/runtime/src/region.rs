//! A buffer on the device, with its size and its guard bytes.

use std::sync::Arc;

use isobit_core::{Binding, Buffer, Driver, Result, Tensor, TensorType, Usage, ensure};

/// The `len` usable bytes of a buffer. Clones share the memory.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) buffer: Arc<dyn Buffer>,
    pub(crate) len: usize,
    /// Where the usable bytes start. Only [audited](crate::audit) programs have guard bytes before them.
    pub(crate) offset: usize,
    /// The size of the whole buffer, with its guard bytes.
    pub(crate) buffer_len: usize,
}

impl Region {
    /// All `len` bytes of a buffer.
    pub(crate) fn whole(buffer: Arc<dyn Buffer>, len: usize) -> Self {
        Self { buffer, len, offset: 0, buffer_len: len }
    }

    pub(crate) fn zeroed(driver: &dyn Driver, len: usize, usage: Usage) -> Result<Self> {
        Ok(Self::whole(driver.allocate(len, usage)?, len))
    }

    /// The `len` bytes from `offset` on. They must be whole words, since GPUs copy no less.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Result<Self> {
        let is_inside = offset <= self.len && len <= self.len - offset;
        ensure!(
            is_inside && (offset | len).is_multiple_of(4),
            "{len} bytes at {offset} are not whole words of a tensor of {} bytes",
            self.len
        );
        Ok(Self { offset: self.offset + offset, len, ..self.clone() })
    }

    /// The first `len` usable bytes, as an operand of a launch.
    pub(crate) fn binding(&self, len: usize) -> Binding {
        assert!(len <= self.len, "the plan gave a value too little memory");
        Binding::new(self.buffer.clone(), self.offset, len)
    }

    /// Copies `bytes` to the start of the region.
    ///
    /// # Safety
    /// Nothing else reads or writes the region meanwhile.
    pub(crate) unsafe fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: the assertion keeps the range inside the buffer, and the caller guarantees exclusive access.
        unsafe { self.buffer.write(self.offset, bytes) }
    }

    /// Fills `bytes` from the start of the region.
    ///
    /// # Safety
    /// Nothing writes the region meanwhile.
    pub(crate) unsafe fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: the assertion keeps the range inside the buffer, and the caller guarantees that nothing writes it.
        unsafe { self.buffer.read(self.offset, bytes) }
    }

    /// Copies a tensor of this type from the start of the region to the host.
    ///
    /// # Safety
    /// Nothing writes the region meanwhile.
    pub(crate) unsafe fn read_tensor(&self, ty: &TensorType) -> Result<Tensor> {
        // SAFETY: the caller guarantees that nothing writes the region.
        Tensor::filled_by(ty.clone(), |bytes| unsafe { self.read(bytes) })
    }
}
