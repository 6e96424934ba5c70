//! Matmul: tiles where there are rows enough to share loads, and otherwise a split by chunk.

use isobit_core::Result;
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use super::dot::{Split, Terms};
use super::fill::offset;
use super::panels::{Lines, Matrices, STEP};
use super::tile;
use crate::Arithmetic;
use crate::float::F32;
use crate::job::Draft;
use crate::lang::{Array, U32, Var, group, param, when};

const THREADS: u32 = 256;
/// With fewer rows or columns, most of a tile would be padding.
const TILED_FROM: usize = 12;
/// This many outputs keep a device busy with no split.
const PLENTY: usize = 1 << 17;

/// A matmul with its operands as lines.
pub(super) struct Product {
    pub(super) shape: MatmulShape,
    pub(super) a: Lines,
    pub(super) b: Lines,
    pub(super) out: Array,
}

impl Product {
    /// The batches of `a` and `b` that make a batch of the output.
    pub(super) fn sources(&self, batch: U32) -> [U32; 2] {
        self.shape.batch_maps().map(|map| offset(map, batch))
    }

    pub(super) fn steps(&self) -> U32 {
        param(self.shape.k.div_ceil(STEP as usize))
    }

    /// Gives `compute` the terms of one output.
    pub(super) fn with_terms<T>(
        &self,
        [a, b]: [U32; 2],
        (row, column): (U32, U32),
        compute: impl FnOnce(&Terms<'_>) -> T,
    ) -> T {
        let (a, b) = (self.a.line(a, row), self.b.line(b, column));
        let fetch = |step| a.step(step).into_iter().zip(b.step(step)).collect();
        compute(&Terms { steps: self.steps(), per_step: STEP, fetch: &fetch })
    }
}

pub(super) fn matmul(draft: &mut Draft<'_>) -> Result<()> {
    let s = MatmulShape::of(draft.call)?;
    let matrices = |input: usize, lines, [line_stride, term_stride]: [usize; 2]| {
        let batches = draft.call.inputs()[input].shape().iter().rev().skip(2).product();
        Matrices { batches, lines, terms: s.k, term_stride, line_stride }
    };
    let (a, b) =
        (matrices(0, s.m, s.a_strides), matrices(1, s.n, [s.b_strides[1], s.b_strides[0]]));
    let (a, b) = (Lines::of(draft, 0, a, false)?, Lines::of(draft, 1, b, true)?);
    // Integer arithmetic takes far longer than the loads that tiles would save.
    let tiled =
        s.m.min(s.n) >= TILED_FROM && s.k > 0 && draft.target.arithmetic != Arithmetic::Integer;
    let product = Product { shape: s, a, b, out: draft.output(0) };
    // Tiles may need more shared memory or longer loops than the device allows.
    if tiled && tile::tiled(draft, &product).is_ok() { Ok(()) } else { split(draft, &product) }
}

/// A group takes neighbouring outputs, and each thread one chunk of one of them. For a single row, this
/// is a matrix-vector product that reads each weight once, coalesced, in 16-byte loads.
fn split(draft: &mut Draft<'_>, product: &Product) -> Result<()> {
    let (s, outputs, threads) = (&product.shape, product.out.len, THREADS as usize);
    let chunks = s.k.div_ceil(DOT_CHUNK).next_power_of_two();
    let most_rows = if outputs >= PLENTY && chunks <= 256 {
        1
    } else {
        threads / outputs.next_power_of_two().min(32)
    };
    let columns = threads / chunks.min(most_rows);
    draft.pass("matmul_split", (outputs.div_ceil(columns), THREADS), || {
        let (split, total) = (Split::new(columns), Var::new(F32::ZERO));
        let index = group() * param(columns) + split.column;
        let (exists, (rest, column)) = (index.lt(param(outputs)), index.div_rem(param(s.n)));
        let (batch, row) = rest.div_rem(param(s.m));
        product.with_terms(product.sources(batch), (row, column), |terms| {
            split.add_chunks(total, terms, exists)
        });
        when(exists & split.row.eq(0), || product.out.set_word(index, total.get()));
    })
}
