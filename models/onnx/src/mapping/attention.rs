//! `Attention` and `RotaryEmbedding`.

use super::generate::saturate;
use super::movement::permute;
use super::prelude::*;
use super::{Mapping, op, positions};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op(
        "Attention", 23, 7,
        "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision left_window_size right_window_size",
        "`attention`, or with a mask or a window `masked_attention`. With `softcap`, `matmul` of `softmax` of the scores. It is all f32, whatever `softmax_precision` says",
        Many(attention),
    ),
    op("RotaryEmbedding", 23, 4, "interleaved num_heads rotary_embedding_dim", "`rope`", Float(rotary)),
];

/// An input as `[batch, heads, positions, size]`. With three axes, an attribute counts its heads.
fn heads_first(g: &mut Builder<'_>, n: &Node<'_>, input: &Operand, heads: &str) -> Result<Operand> {
    match input.shape[..] {
        [_, count, _, _] => {
            ensure!(
                [0, count as i64].contains(&n.int(heads, 0)?),
                "`{heads}` is not the input's number of heads"
            );
            Ok(input.clone())
        }
        [batch, positions, hidden] => {
            let heads = n.count(heads)?;
            permute(g, &input.reshape([batch, positions, heads, hidden / heads])?, &[0, 2, 1, 3])
        }
        _ => Err(Error::invalid("its inputs must have 3 or 4 axes")),
    }
}

/// Undoes [`heads_first`] on a result, if the first input had three axes.
fn like_input(g: &mut Builder<'_>, n: &Node<'_>, y: Value) -> Result<Value> {
    if n.input(0)?.rank() == 4 {
        return Ok(y);
    }
    let shape = g.shape(y)?;
    let y = g.transpose(y, &[0, 2, 1, 3])?;
    g.reshape(y, &[shape[0], shape[2], shape[1] * shape[3]])
}

/// The keys or the values, after any past ones.
fn with_past(g: &mut Builder<'_>, n: &Node<'_>, input: usize, past: usize) -> Result<Value> {
    Node::expect_alike(n.input(0)?, n.input(input)?)?;
    let new = heads_first(g, n, n.input(input)?, "kv_num_heads")?;
    let new = g.value(&new)?;
    let Some(past) = n.optional(past) else { return Ok(new) };
    let past = g.value(past)?;
    g.concat(&[past, new], 2)
}

/// The keys that each query may see, apart from any mask. Each bound broadcasts to `[batch, 1, queries, 1]`.
struct KeyRange {
    start: Option<Value>,
    end: Value,
}

impl KeyRange {
    fn of(
        g: &mut Builder<'_>,
        n: &Node<'_>,
        [batch, _, queries, keys]: [usize; 4],
    ) -> Result<Self> {
        let mut end = g.scalar(keys as i32);
        let past = n.optional(4).and_then(|past| past.shape.get(2).copied());
        // The position among the keys of the first query.
        let mut offset = g.scalar(past.unwrap_or(0) as i32);
        if let Some(lengths) = n.optional(6) {
            ensure!(past.is_none(), "it has both past keys and `nonpad_kv_seqlen`");
            let lengths = g.value(&lengths.reshape([batch, 1, 1, 1])?)?;
            end = g.minimum(end, lengths)?;
            offset = expression!(g, sub(lengths, [queries as i32]));
        }
        let numbers = positions(g, &[1, 1, queries, 1], 2)?;
        let own = g.add(numbers, offset)?;
        let window = |name: &str| -> Result<Option<i32>> {
            let size = n.int(name, -1)?;
            ensure!(size >= -1, "`{name}` cannot be {size}");
            Ok((size >= 0).then(|| saturate(size.min((keys + queries) as i64))))
        };
        let ahead =
            if n.flag("is_causal", false)? { Some(0) } else { window("right_window_size")? };
        if let Some(ahead) = ahead {
            end = expression!(g, minimum(end, add(own, [ahead.saturating_add(1)])));
        }
        let mut start = None;
        if let Some(behind) = window("left_window_size")? {
            start = Some(expression!(g, sub(own, [behind])));
        }
        Ok(Self { start, end })
    }
}

/// What is added to the scores: the mask, and -∞ outside each query's range.
fn bias(g: &mut Builder<'_>, n: &Node<'_>, range: &KeyRange, keys: usize) -> Result<Value> {
    let hidden = g.scalar(f32::NEG_INFINITY);
    let mut bias = g.scalar(0.0);
    if let Some(mask) = n.optional(3) {
        bias = g.value(mask)?;
        bias = if mask.element == ElementType::Bool {
            expression!(g, select(bias, 0.0, hidden))
        } else {
            g.cast(bias, F32)?
        };
        // From opset 24, a short mask hides the keys beyond it. Before that, one of size 1 broadcasts.
        let len = mask.shape.last().copied().unwrap_or(keys);
        if len < keys && (n.opset >= 24 || len != 1) {
            bias =
                g.op("pad", &[bias, hidden], &Attrs::new().with("padding", &[0, keys - len][..]))?;
        }
    }
    let numbers = positions(g, &[1, 1, 1, keys], 3)?;
    let mut is_seen = g.less(numbers, range.end)?;
    if let Some(start) = range.start {
        is_seen = expression!(g, bitwise_and(is_seen, less_equal(start, numbers)));
    }
    g.select(is_seen, bias, hidden)
}

/// A product for each query head with its KV head's matrix, as `[batch, heads, queries, _]`.
fn grouped_product(
    g: &mut Builder<'_>,
    rows: Value,
    matrices: Value,
    is_transposed: bool,
) -> Result<Value> {
    let shape = g.shape(rows)?;
    let kv_heads = g.shape(matrices)?[1];
    let grouped =
        g.reshape(rows, &[shape[0], kv_heads, shape[1] / kv_heads * shape[2], shape[3]])?;
    let product =
        g.op("matmul", &[grouped, matrices], &Attrs::new().with("transpose_b", is_transposed))?;
    let width = g.shape(product)?[3];
    g.reshape(product, &shape::resized(&shape, 3, width))
}

/// What `qk_matmul_output_mode` chooses from: the scaled products, those capped, those masked, and the probabilities.
fn stages(
    g: &mut Builder<'_>,
    [q, k, bias]: [Value; 3],
    scale: f32,
    cap: f32,
) -> Result<[Value; 4]> {
    let products = grouped_product(g, q, k, true)?;
    let scaled = expression!(g, mul(products, [scale]));
    let capped =
        if cap > 0.0 { expression!(g, mul(tanh(div(scaled, [cap])), [cap])) } else { scaled };
    let masked = g.add(capped, bias)?;
    let max = g.op("max", &[masked], &Attrs::new().with("keepdims", true))?;
    let probabilities =
        expression!(g, select(equal(max, [f32::NEG_INFINITY]), 0.0, softmax(masked)));
    Ok([scaled, capped, masked, probabilities])
}

fn attention(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let element = n.float_input(0)?.element;
    ensure!(
        n.optional(4).is_some() == n.optional(5).is_some(),
        "it needs both past keys and past values, or neither"
    );
    let queries = heads_first(g, n, n.input(0)?, "q_num_heads")?;
    let q = g.value(&queries)?;
    let k = with_past(g, n, 1, 4)?;
    let v = with_past(g, n, 2, 5)?;
    let keys = g.shape(k)?[2];
    let [batch, heads, count, size] = [0, 1, 2, 3].map(|axis| queries.shape[axis]);
    let scale = n.float("scale", (1.0 / (size as f64).sqrt()) as f32)?;
    let attrs = Attrs::new().with("scale", scale);

    let range = KeyRange::of(g, n, [batch, heads, count, keys])?;
    let bias = bias(g, n, &range, keys)?;
    let mut y = if n.optional(3).is_none() && range.start.is_none() {
        let visible = expression!(g, maximum({ range.end }, 0));
        let visible = g.broadcast_to(visible, &[batch, 1, count, 1])?;
        let visible = g.reshape(visible, &[batch, count])?;
        g.op("attention", &[q, k, v, visible], &attrs)?
    } else {
        g.op("masked_attention", &[q, k, v, bias], &attrs)?
    };

    let cap = n.float("softcap", 0.0)?;
    let mut scores = None;
    if cap > 0.0 || n.wants(3) {
        let stages = stages(g, [q, k, bias], scale, cap)?;
        if cap > 0.0 {
            y = grouped_product(g, stages[3], v, false)?;
        }
        let mode = n.int("qk_matmul_output_mode", 0)?;
        ensure!((0..4).contains(&mode), "`qk_matmul_output_mode` cannot be {mode}");
        scores = Some(g.computed(element, stages[mode as usize])?);
    }
    let y = like_input(g, n, y)?;
    Ok([g.computed(element, y)?, g.moved(element, k)?, g.moved(element, v)?]
        .into_iter()
        .chain(scores)
        .collect())
}

fn rotary(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let input = heads_first(g, n, n.input(0)?, "num_heads")?;
    let [batch, heads, count, size] = [0, 1, 2, 3].map(|axis| input.shape[axis]);
    let rotated = match n.int("rotary_embedding_dim", 0)? {
        0 => size as i64,
        rotated => rotated,
    };
    ensure!(
        (0..=size as i64).contains(&rotated) && rotated % 2 == 0,
        "it cannot rotate {rotated} of {size} elements"
    );
    let pairs = rotated as usize / 2;

    let mut tables = Vec::new();
    for number in [1, 2] {
        let mut table = g.value(n.input(number)?)?;
        if let Some(ids) = n.optional(3) {
            let ids = g.value(ids)?;
            table = g.gather(table, ids)?;
        }
        let mut shape = g.shape(table)?;
        ensure!(
            shape.len() == 3,
            "its tables must be [batch, positions, pairs], or be looked up to that"
        );
        shape.insert(1, 1);
        tables.push(g.reshape(table, &shape)?);
    }

    // `rope` pairs the two halves, so interleaved pairs are sorted into halves and back.
    let is_interleaved = n.flag("interleaved", false)?;
    let swap = |g: &mut Builder<'_>, x: Value, rows: usize, columns: usize| {
        if !is_interleaved {
            return Ok(x);
        }
        let matrices = g.reshape(x, &[batch * heads * count, rows, columns])?;
        let swapped = g.transpose(matrices, &[0, 2, 1])?;
        g.reshape(swapped, &[batch, heads, count, 2 * pairs])
    };
    let x = g.value(&input)?;
    let front = g.slice(x, 3, 0, rotated)?;
    let halves = swap(g, front, pairs, 2)?;
    let turned = g.rope(halves, tables[0], tables[1])?;
    let mut y = swap(g, turned, 2, pairs)?;
    if 2 * pairs < size {
        let rest = g.slice(x, 3, rotated, size as i64)?;
        y = g.concat(&[y, rest], 3)?;
    }
    like_input(g, n, y)
}
