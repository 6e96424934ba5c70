//! A program's input or output, in memory that Core ML can use in place.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use half::f16;
use isobit_core::{Error, Result};

use super::failure;

/// Core ML wants an output's backing to start on a page.
#[derive(Clone, Copy)]
#[repr(C, align(16384))]
struct Page([u8; 16384]);

// SAFETY: it is bytes, with no padding.
unsafe impl Zeroable for Page {}
// SAFETY: as above.
unsafe impl Pod for Page {}

/// Memory that stays allocated while anything holds it. Only its array reads or writes through it.
pub(super) struct Pages(NonNull<[Page]>);

// SAFETY: it owns plain bytes, and gives no access to them.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and nothing else holds it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Row-major fp16, or i32.
pub(crate) struct Array {
    pub(crate) name: String,
    shape: Vec<usize>,
    pub(super) is_int: bool,
    pages: Arc<Pages>,
    byte_len: usize,
}

impl Array {
    pub(crate) fn new(name: &str, shape: &[usize], is_int: bool) -> Result<Self> {
        let byte_len = shape
            .iter()
            .fold(if is_int { 4usize } else { 2 }, |bytes, &size| bytes.saturating_mul(size));
        let pages =
            bytemuck::allocation::try_zeroed_slice_box(byte_len.div_ceil(size_of::<Page>()));
        let pages =
            Arc::new(Pages(Box::leak(pages.map_err(|()| Error::out_of_memory(byte_len))?).into()));
        Ok(Self { name: name.into(), shape: shape.into(), is_int, pages, byte_len })
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are live, and are written only while the array is borrowed mutably.
        &bytemuck::cast_slice(unsafe { self.pages.0.as_ref() })[..self.byte_len]
    }

    /// The array's address, and the owner that keeps its memory allocated.
    #[cfg(target_os = "macos")]
    pub(super) fn lend(&self) -> (NonNull<std::ffi::c_void>, Arc<Pages>) {
        (self.pages.0.cast(), self.pages.clone())
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pages are live, and the array is borrowed mutably.
        &mut bytemuck::cast_slice_mut(unsafe { &mut *self.pages.0.as_ptr() })[..self.byte_len]
    }

    pub(crate) fn halves(&self) -> &[f16] {
        bytemuck::cast_slice(self.bytes())
    }

    pub(crate) fn halves_mut(&mut self) -> &mut [f16] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    pub(crate) fn ints_mut(&mut self) -> &mut [i32] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    /// Copies an fp16 result whose rows may be padded. Its strides are in elements.
    pub(super) fn copy_from(
        &mut self,
        bytes: &[u8],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<()> {
        let last = shape.iter().zip(strides).fold(0usize, |last, (&size, &stride)| {
            last.saturating_add(size.saturating_sub(1).saturating_mul(stride))
        });
        if shape != self.shape || strides.len() != shape.len() || last >= bytes.len() / 2 {
            let name = &self.name;
            let wanted = &self.shape;
            let len = bytes.len();
            return Err(failure(format!(
                "`{name}` came as {shape:?} with strides {strides:?} in {len} bytes, not as {wanted:?}"
            )));
        }
        let map =
            isobit_ops::shape::IndexMap::new(shape.iter().copied().zip(strides.iter().copied()));
        self.halves_mut()
            .iter_mut()
            .enumerate()
            .for_each(|(i, to)| *to = f16::from_le_bytes(bytes.as_chunks().0[map.offset(i)]));
        Ok(())
    }
}

#[test]
fn padded_rows_are_copied_without_their_padding() {
    let padded: Vec<u8> = (0..40u16).flat_map(u16::to_le_bytes).collect();
    let mut array = Array::new("y", &[1, 3, 1, 2], false).unwrap();
    array.copy_from(&padded, &[1, 3, 1, 2], &[48, 16, 16, 1]).unwrap();
    assert_eq!(bytemuck::cast_slice::<_, u16>(array.bytes()), [0, 1, 16, 17, 32, 33]);
    assert!(array.bytes().as_ptr().addr().is_multiple_of(16384));
    assert!(array.copy_from(&padded[..66], &[1, 3, 1, 2], &[48, 16, 16, 1]).is_err());
    assert!(array.copy_from(&padded, &[1, 6], &[6, 1]).is_err());
}
