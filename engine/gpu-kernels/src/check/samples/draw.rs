//! Random tensors whose values keep guarded arithmetic on its native path.

use isobit_core::{DType, Result, Storage, Tensor, TensorType};
use isobit_ops::host::Random;

use crate::float::SIGN_BIT;

/// A source of random tensors.
pub(super) struct Draw(pub(super) Random);

impl Draw {
    /// A float of either sign, with a magnitude from 1/16 to 16.
    pub(super) fn float(&mut self) -> f32 {
        const FRACTION_MASK: u32 = (1 << 23) - 1;
        let word = self.0.word();
        let exponent = 123 + ((word >> 23) & 7);
        f32::from_bits((word & (SIGN_BIT | FRACTION_MASK)) | (exponent << 23))
    }

    pub(super) fn floats(&mut self, shape: &[usize]) -> Result<Tensor> {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| self.float()).collect();
        Tensor::new(shape, &values)
    }

    /// A left operand of a product. Its magnitudes are from 1 to 2, so that no term is lost in its sum. Each 32 elements
    /// have one sign, so that the sum of their int8 quants is large.
    pub(super) fn activations(&mut self, shape: [usize; 2]) -> Result<Tensor> {
        let value = |index: usize| {
            let sign = (index / 32 % 2) as u32 * SIGN_BIT;
            f32::from_bits(sign | 1f32.to_bits() | (self.0.word() >> 9))
        };
        Tensor::new(shape, &Vec::from_iter((0..shape[0] * shape[1]).map(value)))
    }

    pub(super) fn ids(&mut self, len: usize, rows: usize) -> Result<Tensor> {
        let ids: Vec<i32> = (0..len).map(|_| self.0.below(rows) as i32).collect();
        Tensor::new([len], &ids)
    }

    pub(super) fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let len: usize = shape.iter().product();
        match dtype.storage() {
            Storage::F32 | Storage::F16 | Storage::BF16 => self.floats(shape)?.to_dtype(dtype),
            Storage::I32 => {
                // The shift gives small and large magnitudes alike.
                let integer = |_| self.0.word() as i32 >> self.0.below(32);
                Tensor::new(shape, &(0..len).map(integer).collect::<Vec<_>>())
            }
            Storage::Bool => {
                let truths: Vec<bool> = (0..len).map(|_| self.0.below(2) == 1).collect();
                Tensor::new(shape, &truths)
            }
            Storage::Block(format) => Tensor::filled_by(TensorType::new(dtype, shape)?, |bytes| {
                for block in bytes.chunks_mut(format.block_bytes()) {
                    block.fill_with(|| self.0.word() as u8);
                    // Each f16 scale keeps its sign and fraction, and gets a magnitude from 1/64 to 1/32.
                    for &offset in format.scale_offsets() {
                        block[offset + 1] = (block[offset + 1] & 0x83) | 0x24;
                    }
                }
                Ok(())
            }),
        }
    }
}
