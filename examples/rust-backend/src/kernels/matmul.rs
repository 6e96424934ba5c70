//! Rule 3: matrix products.

use half::{bf16, f16};
use isobit::extend::shape::MatmulShape;
use isobit::extend::{Lowering, Site};
use isobit::{DType, Result};

use super::number::{CHUNK, Widen};
use super::panels::{LANES, Line, Panels};
use super::{decline, lowering, vectorised};

pub(super) fn lower(site: &Site<'_>) -> Result<Lowering> {
    let shape = MatmulShape::of(site.call())?;
    let panels = Panels { k: shape.k, n: shape.n, strides: shape.b_strides };
    match site.call().inputs()[1].dtype() {
        _ if site.is_constant(1) => Ok(packed(shape, panels)),
        DType::F32 => Ok(unpacked::<f32>(shape, panels)),
        DType::F16 => Ok(unpacked::<f16>(shape, panels)),
        DType::BF16 => Ok(unpacked::<bf16>(shape, panels)),
        dtype => Err(decline(dtype)),
    }
}

/// A constant `b` of any storage type arrives as panels of f32.
fn packed(shape: MatmulShape, panels: Panels) -> Lowering {
    lowering(move |mut io| {
        let (a, b, y) = (io.input(0), io.input(1), io.output(0));
        for (batch, matrix, panel) in tiles(&shape) {
            multiply(&shape, batch, panel, a, panels.panel(b, matrix, panel), y);
        }
    })
    .with_layout(1, panels)
}

/// Any other `b` is packed at every step, a panel at a time, into scratch memory.
fn unpacked<T: Widen>(shape: MatmulShape, panels: Panels) -> Lowering {
    lowering(move |mut io| {
        let (a, b, y, scratch) = (io.input(0), io.input::<T>(1), io.output(0), io.output(1));
        for (batch, matrix, panel) in tiles(&shape) {
            panels.fill(b, matrix, panel, scratch);
            multiply(&shape, batch, panel, a, scratch, y);
        }
    })
    .with_scratch(panels.k * size_of::<Line>())
}

/// Each batch of the output, with its matrix of `b` and each panel of that.
fn tiles(shape: &MatmulShape) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..shape.batches).flat_map(|batch| {
        let matrix = shape.batch_maps()[1].offset(batch);
        (0..shape.n.div_ceil(LANES)).map(move |panel| (batch, matrix, panel))
    })
}

/// Computes one panel's columns for every row of a batch, while the panel is in cache.
fn multiply(shape: &MatmulShape, batch: usize, panel: usize, a: &[f32], b: &[Line], y: &mut [f32]) {
    let MatmulShape { m, n, a_strides: [along_m, along_k], .. } = *shape;
    let (start, column) = (shape.offsets(batch).0, panel * LANES);
    let width = LANES.min(n - column);
    vectorised(
        #[inline(always)]
        || {
            for row in 0..m {
                let dots = dots(|i| a[start + row * along_m + i * along_k], b);
                y[(batch * m + row) * n + column..][..width].copy_from_slice(&dots[..width]);
            }
        },
    );
}

/// A dot product in each lane.
#[inline(always)]
fn dots(a: impl Fn(usize) -> f32, b: &[Line]) -> Line {
    let mut total = [0.0; LANES];
    for (chunk, lines) in b.chunks(CHUNK).enumerate() {
        let mut partial = [0.0; LANES];
        for (i, line) in lines.iter().enumerate() {
            let a = a(chunk * CHUNK + i);
            for lane in 0..LANES {
                partial[lane] = a.mul_add(line[lane], partial[lane]);
            }
        }
        for lane in 0..LANES {
            total[lane] += partial[lane];
        }
    }
    total
}
