//! A deterministic `scatter_add`, with no atomics. Rule 7 (order) adds the updates of a row in the order of their ids.
//!
//! The ids are taken in batches of 1024. A first dispatch joins the equal ids of each batch into linked lists. Then,
//! in one dispatch for each batch, a thread walks one list for one column. So no two threads of a dispatch write the
//! same element, and each adds its updates in ascending order.

use isobit_core::{DType, Result};
use isobit_ops::shape;

use super::per_element::{fill, for_each_index, load_row_index};
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, Var, Word, for_range, if_then, param};

/// The ids in a batch. Every id is compared with every other in its batch.
const BATCH_LEN: u32 = 1024;
/// The link of the last id in a list. Any other link is the position, within the batch, of the next equal id.
const END_OF_LIST: u32 = BATCH_LEN;
/// A flag on the link of every id but the first in its list.
const NOT_HEAD: u32 = 1 << 31;

pub(super) fn scatter_add(job: &mut JobBuilder<'_>) -> Result<()> {
    let ids = job.input(1);
    let updates = job.input(2);
    let table = job.output(0);
    let (_, rows, width) = shape::around(job.call.inputs()[0].shape(), 0);
    let add = |a: U32, b: U32| {
        if table.dtype == DType::I32 {
            a + b
        } else {
            (F32::from_bits(a) + F32::from_bits(b)).bits()
        }
    };

    let links = job.scratch(DType::I32, ids.len)?;
    fill(job, "scatter_links", links, |position| find_link(ids, position, rows))?;

    for batch_start in (0..ids.len).step_by(BATCH_LEN as usize) {
        let batch_len = (ids.len - batch_start).min(BATCH_LEN as usize);
        for_each_index(job, "scatter_add", batch_len * width, |i| {
            let batch_start = param(batch_start);
            let (position, column) = i.div_rem_size(width);
            let width = param(width);
            let is_head = links.load(batch_start + position).lt(NOT_HEAD);
            if_then(is_head, || {
                let table_index =
                    load_row_index(ids, batch_start + position, rows) * width + column;
                let sum = exact_region(|| {
                    let sum = Var::new(table.load(table_index));
                    let cursor = Var::new(position);
                    // The IR has only counted loops, so the walk idles once it reaches the end of the list.
                    for_range(0, param(batch_len), 1, |_| {
                        if_then(cursor.get().lt(END_OF_LIST), || {
                            let so_far = sum.get();
                            let update =
                                updates.load((batch_start + cursor.get()) * width + column);
                            sum.set(add(so_far, update));
                            cursor.set(links.load(batch_start + cursor.get()) & !NOT_HEAD);
                        });
                    });
                    sum.get()
                });
                table.store(table_index, sum);
            });
        })?;
    }
    Ok(())
}

/// The link of the id at `position`, with its [`NOT_HEAD`] flag.
fn find_link(ids: GlobalArray, position: U32, rows: usize) -> U32 {
    let (batch, own) = position.div_rem(BATCH_LEN);
    let own_row = load_row_index(ids, position, rows);
    let next = Var::new(U32::from(END_OF_LIST));
    let flag = Var::new(U32::ZERO);
    let batch_len = (param(ids.len) - batch * BATCH_LEN).min(param(ids.len).min(BATCH_LEN));
    for_range(0, batch_len, 1, |other| {
        let is_same_row = load_row_index(ids, batch * BATCH_LEN + other, rows).eq(own_row);
        next.set((is_same_row & other.gt(own)).select(next.get().min(other), next.get()));
        flag.set((is_same_row & other.lt(own)).select_u32(NOT_HEAD, flag.get()));
    });
    next.get() | flag.get()
}
