//! Sizes are batches, KV heads, query heads for each, queries, keys, head size and value size.

use isobit_core::{Result, Tensor};

use super::{any_shape, around, part_of, ranks};
use crate::{Cases, Draw, Example};

type Sizes = [usize; 7];

/// SmolLM2-135M decoding at depth, and reading a chunk of a prompt.
const MODEL: [Sizes; 2] = [[1, 3, 3, 1, 300, 64, 64], [1, 3, 3, 20, 150, 64, 64]];

pub(super) fn cases() -> Vec<Cases> {
    let spread = Cases::new("attention", "spread", spread).model_shapes(MODEL);
    let causal = Cases::new("attention", "causal", |sizes, draw| {
        example(qkv(sizes, draw)?, &causal(sizes), sizes)
    })
    .sizes([[2, 2, 2, 9, 37, 8, 19]])
    .edges([
        [1, 1, 1, 3, 0, 4, 4],
        [1, 1, 2, 0, 5, 4, 4],
        [1, 1, 1, 5, 2, 4, 4],
        [1, 1, 1, 2, 3, 0, 4],
    ])
    .edges(
        (1..=130)
            .chain(around(&[256, 1024]))
            .map(|keys| [1, 1, 1 + keys % 3, 1 + keys % 4, keys, 4, 16]),
    )
    .edges((1..=34).chain(around(&[64, 128, 256])).map(|size| [1, 1, 2, 2, 21, size, size]))
    .edges(
        around(&[8, 16, 32, 48, 64])
            .map(|queries| [1, 1, 1 + queries % 3, queries, queries + 2, 4, 4]),
    )
    .model_shapes(MODEL)
    .timed([[1, 3, 3, 1, 1024, 64, 64], [1, 3, 3, 128, 128, 64, 64]])
    // A decode step may divide its keys between tasks.
    .edges(around(&[256, 384]).map(|keys| [1, 2, 1 + keys % 3, 1, keys, 4, 19]))
    .limits([[1, 1, 1, 1, 65_537, 2, 2], [65_536, 1, 1, 1, 1, 1, 1]])
    .edges([5, 7, 8, 16].map(|group| [1, 2, group, 2, 35, 8, 8]))
    // Each pair of large dimensions meets: many queries or heads, a long cache, and wide heads.
    .limits([[1, 1, 2, 67, 600, 8, 8], [1, 1, 1, 2, 520, 160, 160]])
    .extended([
        [1, 1, 2, 521, 700, 16, 16],
        [1, 3, 3, 131, 700, 64, 64],
        [1, 3, 3, 1, 8200, 64, 64],
        [1, 2, 4, 5, 2100, 128, 128],
        [1, 1, 2, 70, 70, 256, 256],
        [3, 33, 1, 2, 140, 16, 16],
        [1, 1, 1, 1100, 1100, 4, 4],
    ])
    .thorough([[1, 3, 3, 512, 512, 64, 64], [1, 8, 4, 3, 4097, 128, 128]])
    .up_to([2, 3, 4, 20, 200, 40, 40]);
    let ragged = Cases::new("attention", "ragged", ragged)
        .sizes([[3, 2, 3, 8, 140, 8, 24]])
        .model_shapes([[4, 3, 3, 1, 200, 64, 64], [6, 1, 2, 1, 700, 8, 8]])
        .extended([
            [1, 3, 3, 37, 2100, 64, 64],
            [2, 1, 2, 260, 700, 8, 8],
            [1, 3, 3, 1, 8200, 64, 64],
        ])
        .ranges([[1, 2, 3, 20, 400, 64, 64]])
        // On wgpu this is two passes, and the first ends inside a batch.
        .thorough([[3, 1, 16, 3, 150_000, 1, 1]])
        .up_to([3, 2, 4, 20, 300, 20, 40]);
    let rewritten = Cases::new("attention", "rewritten", |sizes, draw| {
        let example = Example::new(qkv(sizes, draw)?);
        Ok(if sizes[0] == 1 { example } else { example.with("causal", true) })
    });
    let masked = Cases::new("masked_attention", "f32", masked)
        .sizes([[2, 2, 2, 3, 19, 8, 5]])
        .model_shapes([[1, 1, 1, 2, 140, 4, 3], [2, 1, 3, 4, 9, 131, 2], [2, 3, 1, 5, 8, 4, 4]])
        .edges([[1, 1, 1, 3, 0, 4, 4], [1, 1, 2, 0, 5, 4, 4]])
        .extended([[1, 1, 2, 140, 300, 16, 16], [2, 2, 1, 3, 1100, 64, 64]]);
    vec![
        masked,
        spread,
        causal,
        ragged,
        Cases::new("attention", "sink", sink).limits([[1, 1, 2, 2, 700, 8, 8]]).extended([
            [1, 1, 3, 1, 700, 64, 64],
            [1, 1, 1, 70, 700, 64, 64],
            [1, 1, 1, 1, 4200, 16, 16],
        ]),
        Cases::new("attention", "padded", padded)
            .limits([[1, 1, 1, 70, 70, 4, 4]])
            .extended([[1, 1, 2, 200, 200, 16, 16], [2, 1, 1, 400, 400, 64, 64]]),
        Cases::new("attention", "thresholds", thresholds)
            .limits([[1, 1, 1, 1, 260, 1, 260]])
            .extended([[1, 1, 3, 1, 260, 64, 64], [1, 1, 2, 70, 260, 64, 64]]),
        ranked(),
        rewritten.sizes([[1, 2, 2, 5, 7, 6, 3], [2, 1, 2, 5, 7, 6, 3], [2, 1, 1, 7, 5, 6, 3]]),
    ]
}

/// No head axis, or any number of batch axes. Keys and values have one shape, so they can be one tensor.
fn ranked() -> Cases {
    Cases::new("attention", "ranks", |[rank, _], draw| {
        let batch = any_shape(rank.saturating_sub(3), draw)?;
        let shape = |heads, positions| {
            [&batch[..], &[heads, positions, 4][usize::from(rank < 3)..]].concat()
        };
        let visible = draw.indices(&[&batch[..], &[3]].concat(), 0..=5)?;
        let inputs = [
            draw.floats(&shape(4, 3))?,
            draw.floats(&shape(2, 5))?,
            draw.floats(&shape(2, 5))?,
            visible,
        ];
        Ok(Example::new(inputs).with("scale", 0.3))
    })
    .sizes([[3, 0]])
    .model_shapes(ranks(2))
}

fn qkv(
    [batch, kv_heads, group, queries, keys, size, value_size]: Sizes,
    draw: &mut Draw,
) -> Result<[Tensor; 3]> {
    Ok([
        draw.floats(&[batch, kv_heads * group, queries, size])?,
        draw.floats(&[batch, kv_heads, keys, size])?,
        draw.floats(&[batch, kv_heads, keys, value_size])?,
    ])
}

/// The queries are the last of the keys, as when the others come from a cache.
fn causal([batch, _, _, queries, keys, ..]: Sizes) -> Vec<i32> {
    (0..batch * queries)
        .map(|row| (keys + row % queries + 1).saturating_sub(queries) as i32)
        .collect()
}

fn example(
    [q, k, v]: [Tensor; 3],
    visible: &[i32],
    [batch, _, _, queries, _, size, _]: Sizes,
) -> Result<Example> {
    let example = Example::new([q, k, v, Tensor::new([batch, queries], visible)?]);
    Ok(example.with("scale", 1.0 / (size.max(1) as f32).sqrt()).batched(&[(0, 2), (3, 1)], 2))
}

/// Each query sees any number of keys, or none, at an unusual scale.
/// The last quarter is unused cache that holds NaN and ∞.
fn ragged(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let ([batch, _, _, queries, keys, ..], [q, k, v]) = (sizes, qkv(sizes, draw)?);
    let used = keys - keys / 4;
    let stale = |tensor: Tensor| {
        let (width, values) = (tensor.ty().row_len(), tensor.values::<f32>()?);
        let value = |(i, &x): (usize, &f32)| {
            if i / width % keys < used { x } else { [f32::NAN, f32::INFINITY][i % 2] }
        };
        Tensor::new(tensor.shape(), &values.iter().enumerate().map(value).collect::<Vec<_>>())
    };
    let visible = draw.indices(&[batch * queries], 0..=used as i32)?;
    let example = example([q, stale(k)?, stale(v)?], visible.values()?, sizes)?;
    Ok(example.with("scale", [1.0, 0.05, -0.4][draw.below(3)]))
}

/// Scores that fall from 0 in steps of ½, so that they meet every round threshold exactly. Each column of the values
/// starts at a later key, so that the least weights are not lost beside the others.
fn thresholds(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [.., keys, size, width] = sizes;
    let [q, k, v] = qkv(sizes, draw)?;
    let rewrite = |tensor: Tensor, value: &dyn Fn(usize) -> f32| {
        Tensor::new(tensor.shape(), &(0..tensor.ty().len()).map(value).collect::<Vec<_>>())
    };
    let q = rewrite(q, &|i| if i % size == 0 { 1.0 } else { 0.0 })?;
    let k = rewrite(k, &|i| (i / size % keys) as f32 / -2.0)?;
    let v =
        rewrite(v, &|i| if i / width % keys >= i % width * (keys / width) { 1.0 } else { 0.0 })?;
    Ok(example([q, k, v], &causal(sizes), sizes)?.with("scale", 1.0))
}

fn sink(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [.., keys, _, _] = sizes;
    with_sink(example(qkv(sizes, draw)?, &causal(sizes), sizes)?.with("scale", 0.125), keys, 0.125)
}

/// Gives an example of ordinary data the scores of a trained model: the first key takes nearly all the weight and has
/// no value, and the scores of the next `span` keys fall from 12 to 32 below its own. Weights far below an ULP of the
/// total then decide the result.
pub(crate) fn with_sink(mut example: Example, span: usize, scale: f32) -> Result<Example> {
    let key_shape = example.inputs[1].shape();
    let keys = key_shape[key_shape.len() - 2];
    let depth =
        |key: usize| if key == 0 { 0.0 } else { 12.0 + 20.0 * key as f32 / span.max(1) as f32 };
    for (input, tensor) in example.inputs.iter_mut().enumerate().take(3) {
        let mut values = tensor.values::<f32>()?.to_vec();
        for (number, row) in values.chunks_mut(tensor.ty().row_len().max(1)).enumerate() {
            match input {
                0 => {
                    row.iter_mut().for_each(|value| *value /= 16.0);
                    row[0] = 1.0 / scale;
                }
                1 => row[0] = -depth(number % keys),
                _ if number % keys == 0 => row.fill(0.0),
                // Later values are larger, so that every key counts.
                _ => row.iter_mut().for_each(|value| {
                    *value *= (1u32 << (depth(number % keys).min(32.0) as u32 - 12)) as f32
                }),
            }
        }
        *tensor = Tensor::new(tensor.shape(), &values)?;
    }
    Ok(example)
}

/// Whole tiles of queries see no key, as padding does: at the end of one sequence, and at the start of the next.
fn padded(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [_, _, _, queries, ..] = sizes;
    let mut visible = causal(sizes);
    for (sequence, counts) in visible.chunks_mut(queries.max(1)).enumerate() {
        let padding = if sequence % 2 == 0 { queries / 3..queries } else { 0..queries * 2 / 3 };
        counts[padding].fill(0);
    }
    example(qkv(sizes, draw)?, &visible, sizes)
}

/// Equal scores, and one nonzero value in each column, spread over the keys. Nothing cancels, so even
/// the bound of a narrow format notices a key that is left out.
fn spread(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let ([.., keys, _, width], [q, k, v]) = (sizes, qkv(sizes, draw)?);
    let value = |i: usize| if i / width % keys == i % width * keys / width { 4.0 } else { 0.0 };
    let v = Tensor::new(v.shape(), &(0..v.ty().len()).map(value).collect::<Vec<f32>>())?;
    example([Tensor::zeros(q.ty().clone())?, k, v], &causal(sizes), sizes)
}

/// The mask has a bias for some keys and hides the others, and at times all of them.
fn masked(sizes: Sizes, draw: &mut Draw) -> Result<Example> {
    let [batches, kv_heads, group, queries, keys, ..] = sizes;
    let shape = part_of(&[batches, kv_heads * group, queries, keys], draw);
    let mut mask = draw.floats(&shape)?.values::<f32>()?.to_vec();
    for row in mask.chunks_mut(shape.last().map_or(1, |&keys| keys.max(1))) {
        let hidden_of_four = draw.below(5);
        for bias in row.iter_mut().filter(|_| draw.below(4) < hidden_of_four) {
            *bias = f32::NEG_INFINITY;
        }
    }
    let mut example = Example::new(qkv(sizes, draw)?);
    example.inputs.push(Tensor::new(shape, &mask)?);
    Ok(example)
}
