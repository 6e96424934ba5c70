//! Scaled dot-product attention with grouped queries, by rule 5 (attention).
//!
//! The mask is a count for each query, which sees that many leading keys. The count covers causal masks, padding and a
//! partly filled KV cache alike.

use super::function::exp_image;
use super::prelude::*;
use super::reduce::largest;
use crate::functions::ATTENTION_CUT;
use crate::shape::PagedShape;

/// Kernels see four inputs, with a count of visible keys for every query, and a `scale`.
struct Attention;

/// The dimensions of attention.
///
/// `q` is `[batches, heads, queries, size]`, `k` is `[batches, kv_heads, keys, size]`, `v` is
/// `[batches, kv_heads, keys, value_size]` and `visible` is `[batches, queries]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttentionShape {
    /// The product of the batch axes.
    pub batches: usize,
    /// The query heads.
    pub heads: usize,
    /// The heads of keys and values. Their number divides `heads`.
    pub kv_heads: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The keys of one head, masked keys included.
    pub keys: usize,
    /// The length of a query or a key, also known as `head_dim`.
    pub size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl AttentionShape {
    /// The dimensions of a call.
    pub fn of(call: &Call) -> Result<Self> {
        let unpaged = PagedShape::of(call)?.map(|paging| paging.unpaged(call)).transpose()?;
        if unpaged.is_none() && call.op().name() != "masked_attention" {
            shape::expect_op(call, "attention")?;
        }
        let tensor = |input: usize| match &unpaged {
            Some(shapes) => HeadTensor::of(&shapes[input]),
            None => HeadTensor::of(call.inputs()[input].shape()),
        };
        let [q, k, v] = [tensor(0)?, tensor(1)?, tensor(2)?];
        ensure!(q.batch == k.batch && q.batch == v.batch, "the batch axes differ");
        ensure!(k.head_dim == q.head_dim, "q and k have different head sizes");
        ensure!(
            k.heads == v.heads && k.positions == v.positions,
            "k and v have different heads or positions"
        );
        ensure!(
            k.heads > 0 && q.heads.is_multiple_of(k.heads),
            "{} query heads cannot share {} KV heads",
            q.heads,
            k.heads
        );
        let scale = if call.attrs().has("scale") {
            call.attr("scale")?
        } else {
            (1.0 / (q.head_dim as f64).sqrt()) as f32
        };
        Ok(Self {
            batches: q.batch.iter().product(),
            heads: q.heads,
            kv_heads: k.heads,
            queries: q.positions,
            keys: k.positions,
            size: q.head_dim,
            value_size: v.head_dim,
            scale,
        })
    }

    /// The number of query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// For row number `row` of `q`: its entry in `visible`, and the first row of its `k` and `v`.
    pub fn sources(&self, row: usize) -> (usize, usize) {
        // Heads are numbered across all batches.
        let head = row / self.queries;
        let query = row % self.queries;
        (head / self.heads * self.queries + query, head / self.group() * self.keys)
    }
}

/// The axes of `q`, `k` or `v`.
struct HeadTensor<'a> {
    batch: &'a [usize],
    heads: usize,
    positions: usize,
    head_dim: usize,
}

impl<'a> HeadTensor<'a> {
    fn of(shape: &'a [usize]) -> Result<Self> {
        match *shape {
            [ref batch @ .., heads, positions, head_dim] => {
                Ok(Self { batch, heads, positions, head_dim })
            }
            [positions, head_dim] => Ok(Self { batch: &[], heads: 1, positions, head_dim }),
            _ => Err(Error::invalid("q, k and v are [.., heads, positions, size]")),
        }
    }
}

/// The shape of the visible counts: `[.., queries]`.
fn visible_shape(q: &TensorType) -> Result<Vec<usize>> {
    let q = HeadTensor::of(q.shape())?;
    Ok([q.batch, &[q.positions]].concat())
}

/// The visible counts of a call that gives none. Under a causal mask, the last query sees every key.
fn default_visible(dims: &AttentionShape, shape: Vec<usize>, causal: bool) -> Result<Tensor> {
    Tensor::filled_by(TensorType::new(I32, shape)?, |bytes| {
        for (i, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            let later_queries = dims.queries - 1 - i % dims.queries;
            let count = if causal { dims.keys.saturating_sub(later_queries) } else { dims.keys };
            *word = (count as i32).to_le_bytes();
        }
        Ok(())
    })
}

impl Op for Attention {
    signature!("attention", Primitive, 3..=4, "scale": Float, "causal": Bool = "false");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(&call.inputs()[..3], &[F32])?;
        let dims = AttentionShape::of(call)?;
        let q = &call.inputs()[0];
        if let Some(visible) = call.inputs().get(3) {
            ensure!(
                visible.dtype() == I32,
                "the fourth input counts each query's visible keys, in i32"
            );
            ensure!(!call.attr::<bool>("causal")?, "give `causal` or the visible counts, not both");
            shape::expect_broadcast(visible.shape(), &visible_shape(q)?)?;
        }
        one_output(F32, shape::resized(q.shape(), q.rank() - 1, dims.value_size))
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let dims = AttentionShape::of(call)?;
        let counts_shape = visible_shape(&call.inputs()[0])?;
        let has_all_counts = call.inputs().get(3).is_some_and(|ty| ty.shape() == counts_shape);
        if has_all_counts && call.attrs().has("scale") {
            return Ok(None);
        }
        let output = &call.outputs()[0];
        let visible = if let Some(&visible) = inputs.get(3) {
            g.broadcast_to(visible, &counts_shape)?
        } else if output.is_empty() {
            // An empty output can have billions of queries, whose counts are not worth building.
            return Ok(Some(vec![g.constant(Tensor::new::<f32>(output.shape(), &[])?)]));
        } else {
            g.constant(default_visible(&dims, counts_shape, call.attr("causal")?)?)
        };
        let attrs = Attrs::new().with("scale", dims.scale);
        Ok(Some(vec![g.op("attention", &[inputs[0], inputs[1], inputs[2], visible], &attrs)?]))
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let keys = AttentionShape::of(call)?.keys as i32;
        Ok(vec![IndexRange::new(3, "visible key count", 0..=keys)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let dims = AttentionShape::of(call)?;
        let scores = (dims.batches * dims.heads * dims.queries) as f64 * dims.keys as f64;
        Ok(Cost::of_one_pass(call).with_products(scores * (dims.size + dims.value_size) as f64))
    }

    fn cost_follows(&self) -> Option<usize> {
        Some(3)
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        super::attention_gradient::gradient(g, backward)
    }
}

impl Attention {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let dims = AttentionShape::of(call)?;
        let [q, k, v, visible] = [0, 1, 2, 3].map(|input| inputs[input]);
        let scale = rounding.round(Interval::point(dims.scale.into()));
        let mut output = Vec::new();
        for row in 0..dims.batches * dims.heads * dims.queries {
            let (entry, first_key) = dims.sources(row);
            let keys = first_key..first_key + visible[entry].low() as usize;
            if keys.is_empty() {
                output.extend(vec![Interval::point(0.0); dims.value_size]);
                continue;
            }
            let query = &q[row * dims.size..][..dims.size];
            let scores: Vec<_> = keys
                .clone()
                .map(|key| score_bound(rounding, query, &k[key * dims.size..][..dims.size], scale))
                .collect();
            let max = largest(scores.iter().copied());
            let weights: Vec<_> =
                scores.iter().map(|&score| weight_bound(rounding, score, max)).collect();

            // Whichever score is the largest has the weight e^0, so the total is at least that.
            let one = rounding.function(Interval::point(0.0), exp_image).map(|end| end.min(1.0));
            let total = rounding.sum(weights.iter().copied()).max(one);
            let probabilities: Vec<_> = weights
                .iter()
                .map(|&weight| rounding.operand(rounding.divide(weight, total)))
                .collect();
            let weights: Vec<_> =
                weights.into_iter().map(|weight| rounding.operand(weight)).collect();

            for column in 0..dims.value_size {
                let weighted_sum = |factors: &[Interval]| {
                    let values = keys.clone().map(|key| v[key * dims.value_size + column]);
                    rounding.sum(factors.iter().zip(values).map(|(&factor, value)| factor * value))
                };
                // A kernel may divide by the total after the weighted sum, or before it.
                let divided_last = rounding.divide(weighted_sum(&weights), total);
                output.push(divided_last.hull(weighted_sum(&probabilities)));
            }
        }
        Ok(Bound::Within(output))
    }
}

/// Bounds `dot(query, key) * scale`. A kernel may apply the scale to the sum or to its terms.
fn score_bound(
    rounding: &Rounding,
    query: &[Interval],
    key: &[Interval],
    scale: Interval,
) -> Interval {
    let products = || query.iter().zip(key).map(|(&q, &k)| q * k);
    let scaled_last = rounding.round(rounding.sum(products()) * scale);
    // It may also scale q and k each by the root, as PyTorch does, or fold in log₂e, as FlashAttention does. Either is four
    // more roundings, which in a narrow format would allow almost anything.
    let scale = if rounding.is_f32() { rounding.within(8.0, scale) } else { scale };
    let scaled_first = rounding.sum(products().map(|term| rounding.round(term * scale)));
    scaled_last.hull(scaled_first)
}

/// Bounds `cut_exp(score - max)`.
fn weight_bound(rounding: &Rounding, score: Interval, max: Interval) -> Interval {
    let shifted = rounding.round(score + -max).map(|end| end.min(0.0));
    let weight = rounding.function(shifted, exp_image).map(|end| end.max(0.0));
    if shifted.low() < ATTENTION_CUT.into() { weight.hull(Interval::point(0.0)) } else { weight }
}

register_op!(Attention);
register_bound!(Attention);
