//! Rule 3: one chunk in a thread, and a dot product's chunks across a group.

use isobit_ops::DOT_CHUNK;

use crate::float::{F32, exactly};
use crate::lang::{Bool, Shared, U32, Var, barrier, fold, param, repeat, thread, threads, when};

pub(super) const CHUNK: u32 = DOT_CHUNK as u32;

/// The factors of a dot product, fetched a few terms at a time.
pub(super) struct Terms<'a> {
    /// The number of steps.
    pub(super) steps: U32,
    /// The terms in a step, a power of two.
    pub(super) per_step: u32,
    pub(super) fetch: &'a dyn Fn(U32) -> Vec<(F32, F32)>,
}

impl Terms<'_> {
    pub(super) fn chunks(&self) -> U32 {
        self.steps.pieces(CHUNK / self.per_step)
    }

    pub(super) fn chunk(&self, chunk: U32) -> F32 {
        let first = chunk * (CHUNK / self.per_step);
        let steps = (self.steps - first).min(self.steps.min(CHUNK / self.per_step));
        exactly(|| {
            fold((0, steps, 1), F32::ZERO, |sum, step| {
                (self.fetch)(first + step).into_iter().fold(sum, |sum, (a, b)| a.dot_step(b, sum))
            })
        })
    }

    /// The whole dot product, in this thread.
    pub(super) fn total(&self) -> F32 {
        exactly(|| fold((0, self.chunks(), 1), F32::ZERO, |total, chunk| total + self.chunk(chunk)))
    }
}

/// A group as rows of threads. A column has one dot product, and its rows take a chunk each.
///
/// Neighbouring threads have neighbouring outputs, so their loads coalesce.
#[derive(Clone, Copy)]
pub(super) struct Split {
    shift: U32,
    rows: U32,
    pub(super) row: U32,
    pub(super) column: U32,
}

impl Split {
    /// `columns` is a power of two, and at most the group's size.
    pub(super) fn new(columns: usize) -> Self {
        let (shift, rows) = (param(columns.ilog2() as usize), param(threads() as usize / columns));
        let (row, column) = thread().split(shift);
        Self { shift, rows, row, column }
    }

    /// Adds the chunks of each column's `terms` to `total`, in order, where that is `wanted`. Only row 0 has
    /// the result.
    pub(super) fn add_chunks(self, total: Var<F32>, terms: &Terms<'_>, wanted: Bool) {
        let (chunks, sums) = (terms.chunks(), Shared::new(threads()));
        repeat(0, chunks, self.rows, |first| {
            let count = (chunks - first).min(chunks.min(self.rows));
            when(wanted & self.row.lt(count), || sums.set(thread(), terms.chunk(first + self.row)));
            barrier();
            when(wanted & self.row.eq(0), || {
                let add = |sum, row: U32| sum + sums.get((row << self.shift) + self.column);
                total.set(exactly(|| fold((0, count, 1), total.get(), add)));
            });
            barrier();
        });
    }
}
