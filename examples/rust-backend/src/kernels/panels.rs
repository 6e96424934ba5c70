//! The layout of matmul's second operand, which a constant gets once, when it is uploaded.

use isobit::extend::Layout;
use isobit::{DType, Result, Tensor, TensorType};

use super::number::Widen;

/// The columns in a panel: enough vectors to hide the latency of fma.
pub(super) const LANES: usize = 32;

/// One step along the inner axis, for every column of a panel.
pub(super) type Line = [f32; LANES];

/// Matrices of `[k, n]` as f32, cut into panels of `k` lines.
///
/// Rule 3 fixes the order along `k`, so vectors must run across columns, which a line puts together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panels {
    pub(super) k: usize,
    pub(super) n: usize,
    /// The distance between elements of the unpacked matrix, along `k` and along `n`.
    pub(super) strides: [usize; 2],
}

impl Panels {
    /// One panel of one matrix of a packed tensor.
    pub(super) fn panel<'a>(&self, packed: &'a [Line], matrix: usize, panel: usize) -> &'a [Line] {
        &packed[(matrix * self.n.div_ceil(LANES) + panel) * self.k..][..self.k]
    }

    /// Packs one panel of one matrix of `values`. Lanes past the last column are zeros.
    pub(super) fn fill<T: Widen>(
        &self,
        values: &[T],
        matrix: usize,
        panel: usize,
        to: &mut [Line],
    ) {
        let Self { k, n, strides: [along_k, along_n] } = *self;
        for (i, line) in to.iter_mut().enumerate() {
            *line = [0.0; LANES];
            for (lane, column) in line.iter_mut().zip(panel * LANES..n) {
                *lane = values[matrix * k * n + i * along_k + column * along_n].into();
            }
        }
    }
}

impl Layout for Panels {
    fn key(&self) -> String {
        format!("{self:?}")
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.len() / self.n * self.n.div_ceil(LANES) * size_of::<Line>()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        if self.k == 0 {
            return Ok(());
        }
        let (wide, count) = (tensor.to_dtype(DType::F32)?, self.n.div_ceil(LANES));
        for (i, to) in bytemuck::cast_slice_mut(packed).chunks_mut(self.k).enumerate() {
            self.fill(wide.values::<f32>()?, i / count, i % count, to);
        }
        Ok(())
    }
}
