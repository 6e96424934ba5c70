//! Writing rows into a paged KV cache, alone or with RoPE, with one thread for each element.
//!
//! Of rows with equal slots the last wins, so a workgroup first looks for a later row with its own row's slot. Each 1024
//! rows are a pass, which bounds that search.

use isobit_core::{Result, TensorType};

use super::rope::rotated;
use super::segment::Segment;
use crate::job::JobBuilder;
use crate::lang::{
    Bool, GlobalArray, U32, Word, fold_range, if_then, param, thread_id, workgroup_id,
};

const WORKGROUP_SIZE: u32 = 128;
const PASS_ROWS: usize = 1024;

pub(super) fn paged_write(job: &mut JobBuilder<'_>) -> Result<()> {
    let pool = Pool::new(job.output(0), &job.call.outputs()[0]);
    let new = job.input(1);
    for_each_element(job, job.input(2), pool.row_len(), |element| {
        pool.store(element, element.column, |index| new.load(index));
    })
}

/// A row's threads have its keys, then its values, and then its queries.
pub(super) fn paged_rope_write(job: &mut JobBuilder<'_>) -> Result<()> {
    let [keys, values] = [0, 1].map(|i| Pool::new(job.output(i), &job.call.outputs()[i]));
    let [q, k, v, cos, sin, slots] = [2, 3, 4, 5, 6, 7].map(|input| job.input(input));
    let rotated_q = job.output(2);
    let q_len = q.len / slots.len.max(1);
    let half_dim = keys.size / 2;
    for_each_element(job, slots, keys.row_len() + values.row_len() + q_len, |element| {
        let rotate = |x, index| rotated(x, index, half_dim, [cos, sin], |_| element.row);
        keys.store(element, element.column, |index| rotate(k, index));
        // A column before a part wraps round, so that one comparison checks both of its ends.
        let column = element.column - param(keys.row_len());
        values.store(element, column, |index| v.load(index));
        let column = column - param(values.row_len());
        let q_len = param(q_len);
        if_then(column.lt(q_len), || {
            let index = element.row * q_len + column;
            rotated_q.store(index, rotate(q, index));
        });
    })
}

/// What one thread has.
#[derive(Clone, Copy)]
struct Element {
    row: U32,
    /// It may be past the end of the row.
    column: U32,
    slot: U32,
    /// Whether no later row has the slot.
    wins: Bool,
}

/// `[heads, slots, size]`.
#[derive(Clone, Copy)]
struct Pool {
    array: GlobalArray,
    heads: usize,
    size: usize,
}

impl Pool {
    fn new(array: GlobalArray, ty: &TensorType) -> Self {
        Self { array, heads: ty.shape()[0], size: ty.row_len() }
    }

    /// The elements that a row writes.
    fn row_len(self) -> usize {
        self.heads * self.size
    }

    /// Writes a column of an element's row, if the row has it. `value` is given its index among the new rows.
    fn store<T: Word>(self, element: Element, column: U32, value: impl FnOnce(U32) -> T) {
        let row_len = param(self.row_len());
        if_then(element.wins & column.lt(row_len), || {
            let (head, place) = column.div_rem_size(self.size);
            let head_start = head * param(self.array.len / self.heads.max(1));
            let index = head_start + element.slot * param(self.size) + place;
            self.array.store(index, value(element.row * row_len + column));
        });
    }
}

/// Adds the dispatches that run `body` for `row_len` columns of the row of each slot.
fn for_each_element(
    job: &mut JobBuilder<'_>,
    slots: GlobalArray,
    row_len: usize,
    body: impl Fn(Element),
) -> Result<()> {
    let workgroups_per_row = row_len.div_ceil(WORKGROUP_SIZE as usize);
    for first_row in (0..slots.len).step_by(PASS_ROWS) {
        let rows = PASS_ROWS.min(slots.len - first_row);
        job.dispatch(job.call.op().name(), rows * workgroups_per_row, WORKGROUP_SIZE, || {
            let first_row = param(first_row);
            let (own, part) = workgroup_id().div_rem_size(workgroups_per_row);
            let slot = slots.load(first_row + own);
            let later = own + 1 + thread_id();
            let rivals =
                fold_range(later, param(rows), WORKGROUP_SIZE, U32::ZERO, |rivals, other| {
                    rivals | slots.load(first_row + other).eq(slot).to_u32()
                });
            let wins = Segment::whole_workgroup().all_reduce(rivals, U32::max).eq(0);
            let column = part * WORKGROUP_SIZE + thread_id();
            body(Element { row: first_row + own, column, slot, wins });
        })?;
    }
    Ok(())
}
