//! Decode attention with its keys divided between tasks, as in Flash-Decoding but with rule 5's bits.
//!
//! Rule 3 (dot product) already cuts `P · V` into chunks of keys, so a task takes whole chunks of one KV head. Nothing
//! may be rescaled afterwards, so the maximum must be known first. That makes three stages:
//!
//! 1. Each chunk's scores, and their maximum.
//! 2. Each chunk's weights, from the maximum of all the chunks, and their product with its values.
//! 3. For each query head, the sum of its weights, and of its chunks' products in ascending order.
//!
//! While few keys are visible, the barriers would cost more than they gain. The first stage then runs the whole kernel.

use std::ops::Range;
use std::sync::Arc;

use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::AttentionShape;

use super::{AttentionKernel, BLOCK_ROWS, HeadCache};
use crate::kernels::partition::balanced_range;
use crate::simd::{LANES, Simd};
use crate::{Task, Work};

/// The fewest tasks to aim for.
const MIN_TASKS: usize = 32;
/// The most visible keys that are left whole.
const MAX_WHOLE_KEYS: usize = 2 * DOT_CHUNK;

/// How many tasks each KV head gets at most, if the call is to be split.
pub(super) fn parts(shape: &AttentionShape, is_paged: bool, threads: usize) -> Option<usize> {
    // Paged queries may be of one sequence, whose keys each would then read anew.
    let is_busy = is_paged && shape.batches > 1 && shape.batches * shape.kv_heads >= 4 * threads;
    let is_decode = shape.queries == 1 && shape.group() <= BLOCK_ROWS && !is_busy;
    let parts = MIN_TASKS.max(2 * threads).div_ceil(shape.batches * shape.kv_heads);
    (is_decode && shape.keys > MAX_WHOLE_KEYS && parts > 1).then_some(parts)
}

pub(super) fn work<S: Simd>(kernel: AttentionKernel<S>, parts: usize) -> Work {
    let shape = &kernel.shape;
    let kv_heads = shape.batches * shape.kv_heads;
    let heads = kv_heads * shape.group();
    let capacity = shape.keys.div_ceil(DOT_CHUNK);
    let record_len = (shape.group() * (DOT_CHUNK + shape.value_size)).next_multiple_of(LANES);
    let maxima_len = (kv_heads * capacity * shape.group()).next_multiple_of(LANES);
    let shared_len = maxima_len + kv_heads * capacity * record_len;
    let parts = parts.min(capacity);
    let split = Split { kernel, parts, record_len, maxima_len };

    let split = Arc::new(split);
    let stage = |run: fn(&Split<S>, &mut Task<'_>, Division)| {
        let split = split.clone();
        move |task: &mut Task<'_>| match split.division(task) {
            Some(division) => run(&split, task, division),
            // Only the first stage has tasks in such a step.
            None => split.kernel.run(task),
        }
    };
    let count = |tasks: fn(Option<Division>, &AttentionShape) -> usize| {
        let split = split.clone();
        move |task: &Task<'_>| {
            let shape = &split.kernel.shape;
            shape.batches * shape.kv_heads * tasks(split.division(task), shape)
        }
    };
    // Each count is of the tasks for one KV head.
    Work::new(kv_heads * parts, stage(Split::score))
        .with_active_tasks(count(|division, _| division.map_or(1, |division| division.parts)))
        .then(kv_heads * parts, stage(Split::weigh))
        .with_active_tasks(count(|division, _| division.map_or(0, |division| division.parts)))
        .then(heads, stage(Split::combine))
        .with_active_tasks(count(|division, shape| division.map_or(0, |_| shape.group())))
        .with_shared(shared_len * size_of::<f32>())
}

/// Shared memory starts with each chunk's maxima, as `[KV head][chunk][row]`. Then each chunk has a record:
/// `[row][key]` of scores or weights, and `[row][column]` of their products with the values.
struct Split<S> {
    kernel: AttentionKernel<S>,
    parts: usize,
    record_len: usize,
    maxima_len: usize,
}

/// How one step is divided.
#[derive(Clone, Copy)]
struct Division {
    /// The chunks of the longest sequence.
    chunks: usize,
    parts: usize,
}

/// One task's chunks.
struct KeyChunks {
    kv_head: usize,
    visible: usize,
    chunks: Range<usize>,
}

impl KeyChunks {
    fn keys_in(&self, chunk: usize) -> usize {
        DOT_CHUNK.min(self.visible - chunk * DOT_CHUNK)
    }
}

impl<S: Simd> Split<S> {
    /// `None` if this step leaves the keys whole.
    fn division(&self, task: &Task<'_>) -> Option<Division> {
        let longest = *task.input::<i32>(3).iter().max()? as usize;
        let chunks = longest.div_ceil(DOT_CHUNK);
        (longest > MAX_WHOLE_KEYS).then_some(Division { chunks, parts: self.parts.min(chunks) })
    }

    fn visible(&self, task: &Task<'_>, kv_head: usize) -> usize {
        let shape = &self.kernel.shape;
        let (index, _) = shape.sources(kv_head * shape.group());
        task.input::<i32>(3)[index] as usize
    }

    fn part(&self, task: &Task<'_>, division: Division) -> KeyChunks {
        let kv_head = task.index() / division.parts;
        let visible = self.visible(task, kv_head);
        let chunks = balanced_range(
            visible.div_ceil(DOT_CHUNK),
            1,
            division.parts,
            task.index() % division.parts,
        );
        KeyChunks { kv_head, visible, chunks }
    }

    fn maxima(&self, division: Division, kv_head: usize, chunks: Range<usize>) -> Range<usize> {
        let rows = self.kernel.shape.group();
        let first = kv_head * division.chunks;
        (first + chunks.start) * rows..(first + chunks.end) * rows
    }

    fn record(&self, division: Division, kv_head: usize, chunk: usize) -> Range<usize> {
        let start = self.maxima_len + (kv_head * division.chunks + chunk) * self.record_len;
        start..start + self.record_len
    }

    fn score(&self, task: &mut Task<'_>, division: Division) {
        let kernel = &self.kernel;
        let head_dim = kernel.shape.size;
        let rows = kernel.shape.group();
        let part = self.part(task, division);
        let queries = &task.input::<f32>(0)[part.kv_head * rows * head_dim..];
        let [keys, _] = HeadCache::of(task, &kernel.shape, kernel.paging, part.kv_head);
        let panel = task.scratch::<f32>(kernel.scratch_lens().panel);

        for chunk in part.chunks.clone() {
            // SAFETY: each chunk belongs to one task.
            let record =
                unsafe { task.shared_mut::<f32>(self.record(division, part.kv_head, chunk)) };
            // SAFETY: as for the record.
            let maxima =
                unsafe { task.shared_mut(self.maxima(division, part.kv_head, chunk..chunk + 1)) };
            let count = part.keys_in(chunk);
            let keys = keys.skip(chunk * DOT_CHUNK);
            let visible = &[count; BLOCK_ROWS][..rows];
            kernel.multiply_keys(
                queries,
                [keys, keys.skip(count)],
                visible,
                panel,
                record,
                DOT_CHUNK,
            );
            for (max, scores) in maxima.iter_mut().zip(record.chunks(DOT_CHUNK)) {
                *max = kernel.max_rank(&scores[..count]);
            }
        }
    }

    fn weigh(&self, task: &mut Task<'_>, division: Division) {
        let kernel = &self.kernel;
        let rows = kernel.shape.group();
        let part = self.part(task, division);
        let [_, values] = HeadCache::of(task, &kernel.shape, kernel.paging, part.kv_head);
        let panel = task.scratch::<f32>(kernel.scratch_lens().panel);

        let all_chunks = 0..part.visible.div_ceil(DOT_CHUNK);
        // SAFETY: this stage does not write the maxima.
        let chunk_maxima =
            unsafe { task.shared::<i32>(self.maxima(division, part.kv_head, all_chunks)) };
        let mut maxima = [i32::MIN; BLOCK_ROWS];
        for chunk in chunk_maxima.chunks(rows) {
            for (max, &rank) in maxima.iter_mut().zip(chunk) {
                *max = rank.max(*max);
            }
        }

        for chunk in part.chunks.clone() {
            // SAFETY: each chunk belongs to one task.
            let record =
                unsafe { task.shared_mut::<f32>(self.record(division, part.kv_head, chunk)) };
            let (weights, products) = record.split_at_mut(rows * DOT_CHUNK);
            let count = part.keys_in(chunk);
            for (scores, &max) in weights.chunks_mut(DOT_CHUNK).zip(&maxima) {
                kernel.exponentiate(scores, count, max);
            }
            let values = values.skip(chunk * DOT_CHUNK);
            kernel.multiply_values(weights, DOT_CHUNK, [rows, count], values, panel, products);
        }
    }

    fn combine(&self, task: &mut Task<'_>, division: Division) {
        let value_dim = self.kernel.shape.value_size;
        let rows = self.kernel.shape.group();
        let head = task.index();
        let row = head % rows;
        let visible = self.visible(task, head / rows);
        let weights = task.scratch::<f32>(visible);
        // SAFETY: each row of the output belongs to one task.
        let totals = unsafe { task.output::<f32>(0, head * value_dim..(head + 1) * value_dim) };

        totals.fill(0.0);
        for (chunk, weights) in weights.chunks_mut(DOT_CHUNK).enumerate() {
            // SAFETY: this stage does not write shared memory.
            let record = unsafe { task.shared::<f32>(self.record(division, head / rows, chunk)) };
            weights.copy_from_slice(&record[row * DOT_CHUNK..][..weights.len()]);
            for (total, product) in
                totals.iter_mut().zip(&record[rows * DOT_CHUNK + row * value_dim..])
            {
                *total += product;
            }
        }
        let denominator = self.kernel.denominator(weights);
        for total in totals {
            *total /= denominator;
        }
    }
}
