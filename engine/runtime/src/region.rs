//! A piece of device memory that holds one value.

use std::sync::Arc;

use isobit_core::{Binding, Buffer, Driver, Result, Tensor, TensorType, Usage};

/// `len` bytes of a buffer that has `band` more on each side.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) buffer: Arc<dyn Buffer>,
    pub(crate) band: usize,
    pub(crate) len: usize,
}

impl Region {
    pub(crate) fn zeroed(
        driver: &dyn Driver,
        len: usize,
        band: usize,
        usage: Usage,
    ) -> Result<Self> {
        Ok(Self { buffer: driver.allocate(len.saturating_add(2 * band), usage)?, band, len })
    }

    /// The first `len` bytes, as an operand.
    pub(crate) fn binding(&self, len: usize) -> Binding {
        assert!(len <= self.len, "the plan gave a value too little memory");
        Binding::new(self.buffer.clone(), self.band, len)
    }

    /// # Safety
    /// Nothing else uses the region meanwhile.
    pub(crate) unsafe fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: in range by the assertion, and exclusive by the caller's duty.
        unsafe { self.buffer.write(self.band, bytes) }
    }

    /// # Safety
    /// Nothing writes the region meanwhile.
    pub(crate) unsafe fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        // SAFETY: in range by the assertion, and unwritten by the caller's duty.
        unsafe { self.buffer.read(self.band, bytes) }
    }

    /// # Safety
    /// As for [`Self::read`].
    pub(crate) unsafe fn tensor(&self, ty: &TensorType) -> Result<Tensor> {
        // SAFETY: the caller's duty.
        Tensor::filled_by(ty.clone(), |bytes| unsafe { self.read(bytes) })
    }
}
