//! KV caches in pages.

use isobit_core::{DType, Result, Tensor};

use super::around;
use crate::{Cases, Draw, Example};

/// Rows, KV heads, query heads for each, the width of a table, the length of a page, head size and value size.
type Sizes = [usize; 7];

pub(super) fn cases() -> Vec<Cases> {
    let mixed = Cases::new("paged_attention", "mixed", mixed)
        .sizes([[7, 2, 2, 2, 128, 8, 19]])
        .edges([[0, 1, 1, 1, 128, 4, 4], [3, 1, 2, 0, 128, 4, 4], [2, 1, 1, 1, 128, 0, 4]])
        .edges([1, 4, 5, 256].map(|page_len| [5, 2, 1, 3, page_len, 7, 5]))
        .edges(around(&[16, 48]).map(|rows| [rows, 1, 1 + rows % 3, 2, 128, 4, 4]))
        .edges([5, 7, 50].map(|group| [12, 1, group, 1, 128, 4, 16]))
        // A step of few rows may divide their keys between tasks.
        .model_shapes([
            [1, 3, 3, 5, 128, 64, 64],
            [2, 1, 2, 9, 128, 8, 8],
            [20, 3, 3, 2, 128, 64, 64],
        ])
        // A wide table makes wgpu take the rows in two passes.
        .thorough([[43, 1, 4, 1000, 128, 4, 4]])
        .extended([[130, 2, 4, 9, 128, 16, 16], [1, 3, 3, 65, 128, 64, 64]])
        .timed([[8, 3, 3, 8, 128, 64, 64], [128, 3, 3, 2, 128, 64, 64]]);
    let shared = Cases::new("paged_attention", "shared", shared)
        .sizes([[6, 1, 2, 2, 128, 4, 4]])
        .model_shapes([[50, 2, 3, 3, 128, 8, 8], [2, 1, 1, 4, 128, 8, 8]]);
    let write = Cases::new("paged_write", "f32", |[rows, heads, pages, page_len, size], draw| {
        Ok(Example::new([
            draw.floats(&[heads, pages, page_len, size])?,
            draw.floats(&[rows, heads, size])?,
            draw.indices(&[rows], 0..=(pages * page_len) as i32 - 1)?,
        ]))
    })
    .sizes([[9, 2, 3, 4, 5]])
    .edges([[0, 2, 3, 4, 5], [3, 0, 3, 4, 5], [3, 2, 3, 4, 0], [4, 1, 1, 1, 1]])
    .model_shapes([[1, 3, 2, 128, 64], [140, 3, 2, 128, 64]])
    // A GPU writes 1024 rows at a time.
    .limits([[1030, 1, 3, 128, 2]])
    .timed([[128, 3, 4, 128, 64]])
    .up_to([20, 4, 4, 20, 40]);
    let integers = Cases::new("paged_write", "i32", |[rows], draw| {
        let [pool, new] =
            [draw.tensor(DType::I32, &[2, 3, 4, 5])?, draw.tensor(DType::I32, &[rows, 2, 5])?];
        Ok(Example::new([pool, new, draw.indices(&[rows], 0..=11)?]))
    });
    let with_rope = Cases::new("paged_rope_write", "f32", with_rope)
        .sizes([[9, 2, 2, 3, 3, 5]])
        .edges([[0, 2, 2, 3, 3, 5], [3, 0, 2, 3, 3, 5], [3, 2, 0, 3, 3, 5], [3, 2, 2, 3, 0, 5]])
        .edges([[3, 2, 2, 3, 3, 0], [4, 1, 1, 1, 1, 1]])
        .model_shapes([[1, 3, 3, 2, 32, 64], [40, 3, 3, 16, 32, 64]])
        .up_to([20, 3, 3, 4, 20, 40]);
    vec![mixed, shared, write, integers.sizes([[9]]), with_rope]
}

/// Pages hold 4 keys.
fn with_rope(
    [rows, kv_heads, group, pages, pairs, value_size]: [usize; 6],
    draw: &mut Draw,
) -> Result<Example> {
    let size = 2 * pairs;
    Ok(Example::new([
        draw.floats(&[kv_heads, pages, 4, size])?,
        draw.floats(&[kv_heads, pages, 4, value_size])?,
        draw.floats(&[rows, kv_heads * group, size])?,
        draw.floats(&[rows, kv_heads, size])?,
        draw.floats(&[rows, kv_heads, value_size])?,
        draw.floats(&[rows, pairs])?,
        draw.floats(&[rows, pairs])?,
        draw.indices(&[rows], 0..=4 * pages as i32 - 1)?,
    ]))
}

/// The queries, and pools with a page more than a table has.
fn qkv(
    [rows, kv_heads, group, width, page_len, size, value_size]: Sizes,
    draw: &mut Draw,
) -> Result<Vec<Tensor>> {
    Ok(vec![
        draw.floats(&[rows, kv_heads * group, size])?,
        draw.floats(&[kv_heads, width + 1, page_len, size])?,
        draw.floats(&[kv_heads, width + 1, page_len, value_size])?,
    ])
}

/// A step of a scheduler: runs of rows, each of which continues one sequence.
fn mixed(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [rows, _, _, width, page_len, ..] = sizes;
    let keys = width * page_len;
    let mut tables = Vec::new();
    let mut visible = Vec::new();
    while visible.len() < rows {
        let left = rows - visible.len();
        let len = if draw.below(2) == 0 { 1 } else { 1 + draw.below(left) };
        let table = draw.indices(&[width], 0..=width as i32)?;
        let start = if visible.is_empty() { keys.saturating_sub(len) } else { draw.below(keys) };
        tables.extend(table.values::<i32>()?.repeat(len));
        visible.extend((start..start + len).map(|count| count.min(keys) as i32));
    }
    let mut inputs = qkv(sizes, draw)?;
    inputs.extend([Tensor::new([rows], &visible)?, Tensor::new([rows, width], &tables)?]);
    Ok(Example::new(inputs).batched(&[(0, 0), (3, 0), (4, 0)], 0))
}

/// Each half of the rows has one table, and a row sees any number of keys.
fn shared(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [rows, _, _, width, page_len, ..] = sizes;
    let mut inputs = qkv(sizes, draw)?;
    inputs.push(draw.indices(&[rows], 0..=(width * page_len) as i32)?);
    inputs.push(draw.indices(&[2 - rows % 2, width], 0..=width as i32)?);
    Ok(Example::new(inputs).with("scale", 0.3))
}
