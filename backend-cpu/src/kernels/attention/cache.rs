//! Where one KV head's keys and values lie: in one run, or in pages.

use isobit_ops::shape::{AttentionShape, PagedShape};

use crate::Task;

/// The keys or the values of one KV head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct HeadCache<'a> {
    floats: &'a [f32],
    size: usize,
    /// The page table and the length of a page, which holds whole chunks of rule 3 (dot product).
    pages: Option<(&'a [i32], usize)>,
    /// The position that counts as 0.
    origin: usize,
}

impl<'a> HeadCache<'a> {
    /// The keys and the values of a KV head, where those are counted across the batch.
    pub(super) fn of(
        task: &Task<'a>,
        shape: &AttentionShape,
        paging: Option<PagedShape>,
        kv_head: usize,
    ) -> [Self; 2] {
        let (first, pages) = match paging {
            None => (kv_head * shape.keys, None),
            Some(paging) => (
                kv_head % shape.kv_heads * paging.pages * paging.page_len,
                Some((page_table(task, paging, kv_head / shape.kv_heads), paging.page_len)),
            ),
        };
        [(1, shape.size), (2, shape.value_size)].map(|(input, size)| Self {
            floats: &task.input(input)[first * size..],
            size,
            pages,
            origin: 0,
        })
    }

    /// The same cache without its first positions.
    pub(super) fn skip(self, positions: usize) -> Self {
        Self { origin: self.origin + positions, ..self }
    }

    /// The memory from a position on. It is this sequence's to the end of the position's chunk.
    pub(super) fn at(&self, position: usize) -> &'a [f32] {
        let position = self.origin + position;
        let row = match self.pages {
            None => position,
            Some((table, len)) => match table.get(position / len.max(1)) {
                Some(&page) => page as usize * len + position % len.max(1),
                None => return &[],
            },
        };
        self.floats.get(row * self.size..).unwrap_or_default()
    }
}

/// The page table of one of the call's rows.
pub(super) fn page_table<'a>(task: &Task<'a>, paging: PagedShape, row: usize) -> &'a [i32] {
    &task.input(4)[row / paging.rows_per_table * paging.width..][..paging.width]
}
