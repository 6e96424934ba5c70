//! Dividing a kernel's output into tasks.

use std::ops::Range;

use crate::work::Word;
use crate::{Task, Work};

/// The grain size: the cost that makes a task worth another thread, in elements of a loop that only streams memory.
pub(super) const GRAIN_SIZE: usize = 16 << 10;

/// The tasks to aim for on each thread, so that work stealing can even out threads of unequal speed.
pub(super) const TASKS_PER_THREAD: usize = 32;

/// A parallel loop over `items`, such as rows. Each item costs about `cost_per_item` in the units of [`GRAIN_SIZE`],
/// and writes `outputs_per_item` consecutive elements of output 0. `body` gets a range of items and their elements.
pub(super) fn parallel_for<T: Word>(
    items: usize,
    cost_per_item: usize,
    outputs_per_item: usize,
    body: impl Fn(&mut Task<'_>, Range<usize>, &mut [T]) + Send + Sync + 'static,
) -> Work {
    let items_per_task = (GRAIN_SIZE / cost_per_item.max(1)).max(1);
    Work::new(items.div_ceil(items_per_task), move |task| {
        let start = task.index() * items_per_task;
        let end = items.min(start + items_per_task);
        // SAFETY: the tasks' ranges are disjoint.
        let output = unsafe { task.output(0, start * outputs_per_item..end * outputs_per_item) };
        body(task, start..end, output);
    })
}

/// Range number `index`, when `0..len` is cut at multiples of `alignment` into `parts` nearly equal ranges.
pub(super) fn balanced_range(
    len: usize,
    alignment: usize,
    parts: usize,
    index: usize,
) -> Range<usize> {
    let boundary = |index: usize| (len.div_ceil(alignment) * index / parts * alignment).min(len);
    boundary(index)..boundary(index + 1)
}
