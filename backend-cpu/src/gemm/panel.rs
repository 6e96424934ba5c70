//! The packed form of a constant matrix, which is the same on every ISA.

use isobit_core::{Layout, Result, Tensor, TensorType, float};

use super::BAND;
use super::interleave::interleave;
use crate::simd::{Simd, WIDTH};
use crate::work::Word;

/// A float type that weights stay in.
pub(crate) trait Storage: 'static {
    type Bits: Word + Send + Sync;

    fn widen(bits: Self::Bits) -> f32;

    /// Widens one row of a panel.
    fn load<S: Simd>(simd: S, row: &[Self::Bits; WIDTH]) -> S::Row;

    /// Where a column sits in a panel's row.
    #[inline(always)]
    fn place(column: usize) -> usize {
        column
    }
}

pub(crate) struct F32;
pub(crate) struct F16;
pub(crate) struct Bf16;

impl Storage for F32 {
    type Bits = f32;

    #[inline(always)]
    fn widen(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[f32; WIDTH]) -> S::Row {
        simd.load(row)
    }
}

impl Storage for F16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        float::widen_f16(bits)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[u16; WIDTH]) -> S::Row {
        simd.load_f16(row)
    }
}

impl Storage for Bf16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        float::widen_bf16(bits)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[u16; WIDTH]) -> S::Row {
        simd.load_bf16(row)
    }

    #[inline(always)]
    fn place(column: usize) -> usize {
        column % 8 * 2 + column / 8
    }
}

/// Evaluates an expression with `$storage` naming the [`Storage`] of a float `DType`.
macro_rules! with_storage {
    ($dtype:expr, |$storage:ident| $body:expr) => {
        match $dtype {
            isobit_core::DType::F16 => {
                type $storage = $crate::gemm::F16;
                $body
            }
            isobit_core::DType::BF16 => {
                type $storage = $crate::gemm::Bf16;
                $body
            }
            _ => {
                type $storage = $crate::gemm::F32;
                $body
            }
        }
    };
}
pub(crate) use with_storage;

/// The stored columns of the band that starts at `column`, of `n`. The last band has only the panels that it needs.
pub(crate) fn band_width(n: usize, column: usize) -> usize {
    BAND.min((n - column).next_multiple_of(WIDTH))
}

/// `[band][k][panel][WIDTH]` in the stored type, with zeros past the last column.
pub(crate) struct Bands {
    /// Whether the matrix is stored as `[n, k]`, as weights are, rather than `[k, n]`.
    pub(crate) transposed: bool,
}

impl Bands {
    fn k_and_n(&self, ty: &TensorType) -> (usize, usize) {
        let (rows, columns) = (ty.shape()[0], ty.shape()[1]);
        if self.transposed { (columns, rows) } else { (rows, columns) }
    }

    fn pack_as<W: Storage>(&self, tensor: &Tensor, packed: &mut [u8]) {
        let ((depth, n), from) =
            (self.k_and_n(tensor.ty()), bytemuck::cast_slice::<_, W::Bits>(tensor.bytes()));
        let strides = if self.transposed { [1, depth] } else { [n, 1] };
        let bands = bytemuck::cast_slice_mut::<_, W::Bits>(packed).chunks_mut(BAND * depth.max(1));
        for (first, band) in (0..n).step_by(BAND).zip(bands) {
            let (width, from) = (band_width(n, first), &from[first * strides[1]..]);
            let place = |column: usize| column / WIDTH * WIDTH + W::place(column % WIDTH);
            interleave(from, strides, BAND.min(n - first), band, width, place);
        }
    }
}

impl Layout for Bands {
    fn key(&self) -> String {
        format!("bands, transposed: {}", self.transposed)
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        let (depth, n) = self.k_and_n(ty);
        n.next_multiple_of(WIDTH) * depth * ty.dtype().size()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        with_storage!(tensor.dtype(), |W| self.pack_as::<W>(tensor, packed));
        Ok(())
    }
}
