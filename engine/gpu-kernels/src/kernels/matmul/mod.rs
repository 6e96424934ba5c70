//! Batched matmul: `C[M, N] = A[M, K] · B[K, N]`.
//!
//! Both operands are read K-major, as A and Bᵀ, so each output is the dot product of a row of one with a row of the
//! other. A constant B is packed into panels once, in its stored type, and is widened or dequantised as it is loaded.
//!
//! | Module | Kernel |
//! |---|---|
//! | `tiled`, `tile_loader` | GEMM with shared-memory and register tiles, when M and N allow loads to be reused |
//! | [`gemv`](super::gemv) | One matrix times a few rows |
//! | `split_k` | Whatever neither of those takes |
//!
//! They all follow rule 3 (dot product), so the choice never changes a bit.

mod split_k;
mod tile_loader;
mod tiled;

use isobit_core::Result;
use isobit_ops::shape::MatmulShape;

use super::dot::DotProduct;
use super::gemv::{self, FloatRows, Product};
use super::matrix::{DeviceMatrix, MatrixRow};
use super::panels::{K_UNROLL, StridedMatrix};
use super::per_element::strided_offset;
use crate::Arithmetic;
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, param};

/// About this many tiles keep a device busy.
pub(super) const SATURATING_TILES: usize = 128;
/// With a smaller M or N than this, most of a tile would be padding.
const MIN_TILED_SIZE: usize = 12;

/// With fewer columns than this, most threads of the GEMV would have none.
const MIN_GEMV_COLUMNS: usize = 16;

pub(super) fn matmul(job: &mut JobBuilder<'_>) -> Result<()> {
    let shape = MatmulShape::of(job.call)?;
    let MatmulShape { batches, m, n, k, .. } = shape;
    let [a, b] = operands(job, &shape);
    let b = if job.is_constant(1) {
        DeviceMatrix::prepacked(job, 1, b)?
    } else {
        DeviceMatrix::from_input(job, 1, b)?
    };
    let out = job.output(0);
    if batches == 1 && gemv::suits(job, m, n) && (job.is_constant(1) || n >= MIN_GEMV_COLUMNS) {
        let x = FloatRows::new(job, a)?;
        return gemv::dispatch(job, &x, &[Product { weights: vec![b], n, out }], None);
    }

    let matmul = Matmul { shape, a: DeviceMatrix::from_input(job, 0, a)?, b, out };
    // Soft float takes far longer than the loads that tiles would save.
    let is_worth_tiling =
        m.min(n) >= MIN_TILED_SIZE && k > 0 && job.target.arithmetic != Arithmetic::Integer;
    // The tiled kernel fails if it needs more shared memory, or longer loops, than the device allows.
    if is_worth_tiling && tiled::dispatch(job, &matmul).is_ok() {
        return Ok(());
    }
    split_k::dispatch(job, &matmul)
}

/// A and Bᵀ, as their tensors hold them.
fn operands(job: &JobBuilder<'_>, shape: &MatmulShape) -> [StridedMatrix; 2] {
    let matrix = |input: usize, rows, row_stride, k_stride| {
        let batches = job.call.inputs()[input].shape().iter().rev().skip(2).product();
        StridedMatrix { batches, rows, k: shape.k, row_stride, k_stride }
    };
    [
        matrix(0, shape.m, shape.a_strides[0], shape.a_strides[1]),
        matrix(1, shape.n, shape.b_strides[1], shape.b_strides[0]),
    ]
}

/// A matmul whose operands are ready for K-major vector loads.
struct Matmul {
    shape: MatmulShape,
    /// A, with M rows.
    a: DeviceMatrix,
    /// Bᵀ, with N rows.
    b: DeviceMatrix,
    out: GlobalArray,
}

impl Matmul {
    /// The batch of A and the batch of B that broadcast to a batch of the output.
    fn operand_batches(&self, batch: U32) -> [U32; 2] {
        self.shape.batch_maps().map(|map| strided_offset(map, batch))
    }

    /// K in units of [`K_UNROLL`], rounded up.
    fn k_iterations(&self) -> U32 {
        param(self.shape.k.div_ceil(K_UNROLL as usize))
    }

    /// Calls `action` with the dot product of a row of A and a row of Bᵀ, which loads straight from global memory.
    fn with_dot_product<T>(
        &self,
        a: MatrixRow,
        b: MatrixRow,
        action: impl FnOnce(&DotProduct<'_>) -> T,
    ) -> T {
        let load = |i| a.load_unrolled(i).into_iter().zip(b.load_unrolled(i)).collect();
        action(&DotProduct { iterations: self.k_iterations(), unroll: K_UNROLL, load: &load })
    }
}
