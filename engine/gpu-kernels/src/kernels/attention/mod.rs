//! Rule 5 (attention), paged or not, in three dispatches that divide the keys among workgroups.
//!
//! A workgroup has one chunk of 128 keys at a time, and a *tile* of up to 16 queries that share those keys: the heads of a
//! KV head's group, in consecutive rows. It stages K or V through shared memory in coalesced 16-byte loads, so each is
//! read once for the whole tile.
//!
//! | Module | Dispatch |
//! |---|---|
//! | `scores` | Each score, and each chunk's maximum |
//! | `values` | The weights, `cut_exp(score - maximum)`, in place of the scores, and each chunk's sum of weights times values |
//! | `combine` | The chunks' sums added in order, over the sum of the weights by rule 4 (sum) |
//! | `tile` | What the first two share: which queries and keys a workgroup has |
//!
//! FlashAttention's online softmax would need no scores in memory, but its rescaling makes the bits depend on the tile
//! size, and the contract subtracts the true maximum. To bound that memory, many rows take several passes.

mod combine;
mod scores;
mod tile;
mod values;

use std::ops::Range;

use isobit_core::{DType, Error, Result};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::{AttentionShape, PagedShape};

use super::segment::MAX_TWO_LEVEL_SUM;
use crate::job::JobBuilder;
use crate::lang::GlobalArray;

/// The most queries in a tile. Each has a *slot*.
const SLOTS: u32 = 16;
/// Past this many workgroups, each takes several chunks in turn. A cache is mostly far from full, and the workgroups of
/// its unused chunks would only start and end.
const MAX_SPLIT_WORKGROUPS: usize = 1024;

pub(super) fn attention(job: &mut JobBuilder<'_>) -> Result<()> {
    let shape = AttentionShape::of(job.call)?;
    if shape.keys > MAX_TWO_LEVEL_SUM {
        return Err(Error::unsupported(format!("it takes at most {MAX_TWO_LEVEL_SUM} keys")));
    }
    let paging = PagedShape::of(job.call)?;
    if paging.is_some_and(|paging| !paging.page_len.is_power_of_two()) {
        return Err(Error::unsupported("a page's length must be a power of two"));
    }
    let tiling = Tiling::new(&shape, paging);
    let chunks = shape.keys.div_ceil(DOT_CHUNK);
    let value_vectors = shape.value_size.div_ceil(4);

    // There is room for a key even if there are none, so that there is scratch memory to bind.
    let words_per_query = [shape.keys.max(1), chunks, chunks * 4 * value_vectors];
    let words_per_row = shape.heads * words_per_query.iter().sum::<usize>();
    let bytes_per_tile = 4 * words_per_row * tiling.rows_per_tile;
    let tiles_per_pass = (job.target.pass_bytes / bytes_per_tile).max(1);
    let rows_per_pass = (tiles_per_pass * tiling.rows_per_tile).min(shape.batches * shape.queries);
    let mut scratch =
        |part: usize| job.scratch(DType::F32, rows_per_pass * shape.heads * words_per_query[part]);
    let scratch = Scratch { scores: scratch(0)?, maxima: scratch(1)?, chunk_sums: scratch(2)? };

    let [q, k, v, visible] = [0, 1, 2, 3].map(|index| job.input(index));
    let tables = paging.map(|paging| (paging, job.input(4)));
    for first_tile in (0..tiling.tiles).step_by(tiles_per_pass) {
        let tiles = first_tile..tiling.tiles.min(first_tile + tiles_per_pass);
        let unsplit = tiles.len() * tiling.members * tiling.head_tiles * shape.kv_heads;
        // A driver that caps a thread's iterations gets a workgroup for each chunk.
        let most_splits = match job.target.loop_cap {
            Some(_) => chunks,
            None => MAX_SPLIT_WORKGROUPS.div_ceil(tiles.len() * tiling.head_tiles * shape.kv_heads),
        };
        let splits = chunks.min(most_splits);
        let rows = tiling.first_row(tiles.start)..tiling.first_row(tiles.end);
        let pass = Pass {
            shape,
            tiling,
            q,
            k,
            v,
            visible,
            tables,
            scratch,
            first_tile,
            rows,
            chunks,
            splits,
            workgroups: unsplit * splits,
        };
        scores::dispatch(job, &pass)?;
        values::dispatch(job, &pass)?;
        combine::dispatch(job, &pass)?;
    }
    Ok(())
}

/// How queries are grouped into tiles. A *row* is one position of one batch, with all its heads.
#[derive(Clone, Copy)]
struct Tiling {
    heads_per_tile: usize,
    /// The tiles that cover the query heads of one KV head.
    head_tiles: usize,
    rows_per_tile: usize,
    /// Tiles do not cross runs of this many rows. They are a batch's, or all the rows if keys are paged.
    rows_per_run: usize,
    /// The tiles that cover the rows.
    tiles: usize,
    /// The workgroups for one tile and one chunk. Paged rows may or may not share a page, so each has a workgroup, and the
    /// first of those that do share one works for them all.
    members: usize,
}

impl Tiling {
    fn new(shape: &AttentionShape, paging: Option<PagedShape>) -> Self {
        let heads_per_tile = shape.group().min(SLOTS as usize);
        let (runs, rows_per_run) = match paging {
            Some(_) => (1, shape.batches),
            None => (shape.batches, shape.queries),
        };
        // Rows share a chunk only if it lies in one page.
        let can_share = paging.is_none_or(|paging| paging.page_len >= DOT_CHUNK);
        let rows_per_tile = if can_share { SLOTS as usize / heads_per_tile } else { 1 };
        let rows_per_tile = rows_per_tile.min(rows_per_run);
        Self {
            heads_per_tile,
            head_tiles: shape.group().div_ceil(heads_per_tile),
            rows_per_tile,
            rows_per_run,
            tiles: runs * rows_per_run.div_ceil(rows_per_tile),
            members: if paging.is_some() { rows_per_tile } else { 1 },
        }
    }

    fn tiles_per_run(&self) -> usize {
        self.rows_per_run.div_ceil(self.rows_per_tile)
    }

    fn first_row(&self, tile: usize) -> usize {
        let tiles_per_run = self.tiles_per_run();
        tile / tiles_per_run * self.rows_per_run + tile % tiles_per_run * self.rows_per_tile
    }
}

/// What the dispatches pass on, for each head of each row of a pass. Only what is visible is written.
#[derive(Clone, Copy)]
struct Scratch {
    /// `[keys]`: the scores, and then the weights.
    scores: GlobalArray,
    /// `[chunks]`, as sort keys, so that a NaN wins on every device.
    maxima: GlobalArray,
    /// `[chunks][value_size]`, with the latter padded to whole vectors.
    chunk_sums: GlobalArray,
}

/// The three dispatches for some consecutive tiles.
struct Pass {
    shape: AttentionShape,
    tiling: Tiling,
    q: GlobalArray,
    k: GlobalArray,
    v: GlobalArray,
    /// A count for each row, since all heads have the same mask.
    visible: GlobalArray,
    tables: Option<(PagedShape, GlobalArray)>,
    scratch: Scratch,
    first_tile: usize,
    rows: Range<usize>,
    chunks: usize,
    /// The workgroups that share out the chunks of a tile.
    splits: usize,
    /// Those of each of the first two dispatches.
    workgroups: usize,
}
