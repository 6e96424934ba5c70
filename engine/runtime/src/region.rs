//! A buffer on the device, with its size and its guard bytes.

use std::sync::Arc;

use isobit_core::{Binding, Buffer, Driver, Result, Tensor, TensorType, Usage};

/// The `len` usable bytes of a buffer. Clones share the memory.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) buffer: Arc<dyn Buffer>,
    pub(crate) len: usize,
    /// The guard bytes before the usable bytes, and again after them. Only [audited](crate::audit) programs have any.
    pub(crate) guard_len: usize,
}

impl Region {
    pub(crate) fn zeroed(
        driver: &dyn Driver,
        len: usize,
        guard_len: usize,
        usage: Usage,
    ) -> Result<Self> {
        let buffer = driver.allocate(len.saturating_add(2 * guard_len), usage)?;
        Ok(Self { buffer, len, guard_len })
    }

    /// The first `len` usable bytes, as an operand of a launch.
    pub(crate) fn binding(&self, len: usize) -> Binding {
        assert!(len <= self.len, "the plan gave a value too little memory");
        Binding::new(self.buffer.clone(), self.guard_len, len)
    }

    /// Copies `bytes` to the start of the region.
    ///
    /// # Safety
    /// Nothing else reads or writes the region meanwhile.
    pub(crate) unsafe fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: the assertion keeps the range inside the buffer, and the caller guarantees exclusive access.
        unsafe { self.buffer.write(self.guard_len, bytes) }
    }

    /// Fills `bytes` from the start of the region.
    ///
    /// # Safety
    /// Nothing writes the region meanwhile.
    pub(crate) unsafe fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: the assertion keeps the range inside the buffer, and the caller guarantees that nothing writes it.
        unsafe { self.buffer.read(self.guard_len, bytes) }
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
