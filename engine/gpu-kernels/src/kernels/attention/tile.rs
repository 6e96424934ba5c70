//! Which queries and keys a workgroup has, and loads of the rows of q, K and V.
//!
//! A workgroup has four warps. Each has four consecutive slots of the tile, and is idle if those are empty.

use super::{Pass, SLOTS};
use crate::float::{ExponentRange, F32, RangeTracker};
use crate::kernels::dot::CHUNK_LEN;
use crate::kernels::segment::{Segment, WARP_SIZE};
use crate::lang::{
    Bool, Divisor, GlobalArray, U32, Var, Word, barrier, fold_range, for_range, if_then, param,
    target, thread_id, workgroup_id,
};

pub(super) const WARP_SLOTS: u32 = 4;
pub(super) const WORKGROUP_SIZE: u32 = SLOTS / WARP_SLOTS * WARP_SIZE;

/// How much of the inner axis is in shared memory at once: elements of a key, or keys of V.
pub(super) fn stage_len() -> u32 {
    if target().shared_bytes >= 32 << 10 { 32 } else { 8 }
}

/// The first slot of the current thread's warp, and the thread's lane.
pub(super) fn first_slot_and_lane() -> (U32, U32) {
    let (warp, lane) = thread_id().div_rem(WARP_SIZE);
    (warp * WARP_SLOTS, lane)
}

/// Whether any thread's tracker saw an operand out of range. Threads use operands that others staged.
pub(super) fn any_needs_fallback(tracker: RangeTracker) -> Bool {
    Segment::whole_workgroup().all_reduce(tracker.range(), ExponentRange::union).needs_fallback()
}

/// A matrix with rows of `len` floats, which is read four at a time.
#[derive(Clone, Copy)]
pub(super) struct FloatMatrix {
    array: GlobalArray,
    pub(super) len: U32,
    /// `len` in vectors, rounded up.
    pub(super) vectors: U32,
    is_aligned: bool,
}

impl FloatMatrix {
    pub(super) fn new(array: GlobalArray, len: usize) -> Self {
        let is_aligned = len.is_multiple_of(4);
        Self { array, len: param(len), vectors: param(len.div_ceil(4)), is_aligned }
    }

    pub(super) fn load(self, row: U32, column: U32) -> F32 {
        self.array.load_f32(row * self.len + column)
    }

    /// Zeros pad the row's last vector, and any later vector repeats it.
    pub(super) fn load_vector(self, row: U32, vector: U32) -> [F32; 4] {
        let vector = vector.min(self.vectors - 1);
        if self.is_aligned {
            return self.array.load_vec4(row * self.vectors + vector).map(F32::from_bits);
        }
        [0, 1, 2, 3].map(|i| {
            let column = vector * 4 + i;
            column.lt(self.len).select(self.load(row, column.min(self.len - 1)), F32::ZERO)
        })
    }
}

/// The page tables of a call.
#[derive(Clone, Copy)]
struct PageTables {
    tables: GlobalArray,
    rows_per_table: Divisor,
    width: U32,
    /// The base-2 logarithm of a page's length.
    shift: U32,
}

impl PageTables {
    fn first_entry(self, row: U32) -> U32 {
        self.rows_per_table.divide(row).0 * self.width
    }

    fn page(self, first_entry: U32, key: U32) -> U32 {
        self.tables.load(first_entry + (key >> self.shift))
    }
}

/// What stays the same for a workgroup from chunk to chunk.
struct Workgroup {
    visible: GlobalArray,
    keys: U32,
    /// The workgroup's own row, and how many the tile has from there on.
    row: U32,
    rows: U32,
    heads_per_tile: Divisor,
    /// Those of the tile's heads that exist.
    heads: U32,
    /// The row of q for the first slot, and the distances to the next row's and the next head's.
    first_query: U32,
    query_strides: [U32; 2],
    /// The index in the scratch memory for the first slot, and the distance to the next row's.
    first_index: U32,
    index_stride: U32,
    /// The first row of the KV head in K and in V.
    first_kv_row: U32,
    /// With where the table of the workgroup's own row starts.
    pages: Option<(PageTables, U32)>,
}

impl Workgroup {
    fn visible_keys(&self, row: U32) -> U32 {
        self.visible.load(self.row + row).min(self.keys)
    }

    /// The most keys that any of the first `rows` sees.
    fn most_visible(&self, rows: U32) -> U32 {
        let most = fold_range(0, rows, 1, U32::ZERO, |most, row| most.max(self.visible_keys(row)));
        // The `min` gives loops a bound that `for_range` can prove.
        most.min(self.keys)
    }

    /// How many rows the workgroup works for at a key. It is 0 if the one before it does.
    fn rows_at(&self, member: U32, key: U32) -> U32 {
        let Some((pages, first_entry)) = self.pages else { return self.rows };
        let own_page = pages.page(first_entry, key);
        let has_own_page = |row: U32| pages.page(pages.first_entry(row), key).eq(own_page);
        let sharing = fold_range(1, self.rows, 1, U32::from(1), |sharing, row| {
            sharing + (sharing.eq(row) & has_own_page(self.row + row)).to_u32()
        });
        let follows = member.gt(0) & has_own_page(self.row - member.min(1));
        follows.select_u32(0, sharing.min(self.rows))
    }
}

/// The queries that a workgroup has for one chunk of keys.
pub(super) struct Tile<'a> {
    workgroup: &'a Workgroup,
    pub(super) chunk: U32,
    pub(super) first_key: U32,
    /// The most keys of the chunk that a query sees, which is not 0.
    pub(super) keys: U32,
    /// The slots in use.
    pub(super) slots: U32,
}

/// The query in one slot. An empty slot has that of the first.
#[derive(Clone, Copy)]
pub(super) struct Query {
    /// Its row in q.
    pub(super) row: U32,
    /// Its place among the queries in the scratch memory.
    pub(super) index: U32,
    /// The keys that it sees in all, and in the chunk. An empty slot sees none.
    pub(super) visible: U32,
    pub(super) keys: U32,
}

impl Tile<'_> {
    pub(super) fn query(&self, slot: U32) -> Query {
        let workgroup = self.workgroup;
        let (row, head) = workgroup.heads_per_tile.divide(slot);
        let is_used = slot.lt(self.slots) & head.lt(workgroup.heads);
        let [row, head] = [row, head].map(|index| is_used.select_u32(index, 0));
        let visible = is_used.select_u32(workgroup.visible_keys(row), 0);
        let [row_stride, head_stride] = workgroup.query_strides;
        Query {
            row: workgroup.first_query + row * row_stride + head * head_stride,
            index: workgroup.first_index + row * workgroup.index_stride + head,
            visible,
            keys: visible.saturating_sub(self.first_key).min(CHUNK_LEN),
        }
    }

    /// The row in K and in V of a key of the chunk. Past the last that is visible it repeats that one, so whatever the
    /// rest of the cache holds is never read.
    pub(super) fn kv_row(&self, key: U32) -> U32 {
        let key = self.first_key + key.min(self.keys - 1);
        let first = self.workgroup.first_kv_row;
        let Some((pages, first_entry)) = self.workgroup.pages else { return first + key };
        first + ((pages.page(first_entry, key) - (key >> pages.shift)) << pages.shift) + key
    }
}

/// Runs `body` for each chunk that the workgroup has. The whole workgroup runs it, and meets at a barrier after it.
pub(super) fn for_each_chunk(pass: &Pass, body: impl FnOnce(&Tile<'_>)) {
    let Pass { shape, tiling, .. } = pass;
    let (rest, split) = workgroup_id().div_rem_size(pass.splits);
    let (rest, head_tile) = rest.div_rem_size(tiling.head_tiles);
    let (rest, kv_head) = rest.div_rem_size(shape.kv_heads);
    let (tile, member) = rest.div_rem_size(tiling.members);
    let (run, tile_in_run) = (tile + param(pass.first_tile)).div_rem_size(tiling.tiles_per_run());

    let rows_per_run = param(tiling.rows_per_run);
    let rows_per_tile = param(tiling.rows_per_tile);
    let tile_start = tile_in_run * rows_per_tile;
    let tile_rows = (rows_per_run - tile_start).min(rows_per_tile);
    let row = run * rows_per_run + tile_start + member;

    let heads_per_tile = Divisor::new(tiling.heads_per_tile);
    let [group, heads, queries] = [shape.group(), shape.heads, shape.queries].map(param);
    let head_in_group = head_tile * heads_per_tile.value;
    let head = kv_head * group + head_in_group;
    let (batch, position) = row.div_rem_size(shape.queries);
    let pages = pass.tables.map(|(paging, tables)| {
        let pages = PageTables {
            tables,
            rows_per_table: Divisor::new(paging.rows_per_table),
            width: param(paging.width),
            shift: param(paging.page_len.ilog2() as usize),
        };
        (pages, pages.first_entry(row))
    });
    let first_kv_row = match pass.tables {
        Some((paging, _)) => kv_head * param(paging.pages * paging.page_len),
        None => (batch * param(shape.kv_heads) + kv_head) * param(shape.keys),
    };
    let workgroup = Workgroup {
        visible: pass.visible,
        keys: param(shape.keys),
        row,
        rows: tile_rows.saturating_sub(member).min(rows_per_tile),
        heads_per_tile,
        heads: group - head_in_group,
        first_query: (batch * heads + head) * queries + position,
        // A paged row is a batch of one query.
        query_strides: [if pages.is_some() { heads } else { 1.into() }, queries],
        first_index: (row - param(pass.rows.start)) * heads + head,
        index_stride: heads,
        first_kv_row,
        pages,
    };

    let chunks = workgroup.most_visible(workgroup.rows).div_ceil(CHUNK_LEN);
    for_range(split, chunks, param(pass.splits), |chunk| {
        let first_key = chunk * CHUNK_LEN;
        let rows = workgroup.rows_at(member, first_key);
        let keys = workgroup.most_visible(rows).saturating_sub(first_key).min(CHUNK_LEN);
        let slots = (rows * heads_per_tile.value).min(SLOTS);
        if_then(keys.gt(0), || {
            body(&Tile { workgroup: &workgroup, chunk, first_key, keys, slots });
            barrier();
        });
    });
}

/// A thread's sums: four for each of its warp's slots, in order of slot.
pub(super) fn zeros() -> Vec<Var<F32>> {
    (0..4 * WARP_SLOTS).map(|_| Var::new(F32::ZERO)).collect()
}
