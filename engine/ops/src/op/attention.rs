use super::prelude::*;
use super::{function, reduce};
use crate::functions::ATTENTION_CUT;

/// Rule 5. Kernels see four inputs, with a count of visible keys for every query, and a `scale`.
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
    /// The heads of keys and values, which divides `heads`.
    pub kv_heads: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The keys of one head, hidden ones included.
    pub keys: usize,
    /// The length of a query or a key.
    pub size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl AttentionShape {
    /// The dimensions of a call.
    pub fn of(call: &Call) -> Result<Self> {
        shape::expect_op(call, "attention")?;
        let split = |input: usize| match *call.inputs()[input].shape() {
            [ref batch @ .., heads, positions, size] => Ok((batch, [heads, positions, size])),
            [positions, size] => Ok((&[][..], [1, positions, size])),
            _ => Err(Error::invalid("q, k and v are [.., heads, positions, size]")),
        };
        let ((batch, [heads, queries, size]), (k_batch, k), (v_batch, v)) =
            (split(0)?, split(1)?, split(2)?);
        ensure!(batch == k_batch && batch == v_batch, "the batch axes differ");
        ensure!(k[2] == size, "q and k have different head sizes");
        ensure!(k[..2] == v[..2], "k and v have different heads or positions");
        ensure!(
            k[0] > 0 && heads.is_multiple_of(k[0]),
            "{heads} query heads cannot share {} KV heads",
            k[0]
        );
        let scale = if call.attrs().has("scale") {
            call.attr("scale")?
        } else {
            (1.0 / (size as f64).sqrt()) as f32
        };
        let batches = batch.iter().product();
        Ok(Self {
            batches,
            heads,
            kv_heads: k[0],
            queries,
            keys: k[1],
            size,
            value_size: v[2],
            scale,
        })
    }

    /// The number of query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// For row number `row` of `q`: its entry in `visible`, and the first row of its `k` and `v`.
    pub fn sources(&self, row: usize) -> (usize, usize) {
        let (head, query) = (row / self.queries, row % self.queries);
        (head / self.heads * self.queries + query, head / self.group() * self.keys)
    }
}

/// `[.., queries]`.
fn visible_shape(q: &TensorType) -> Vec<usize> {
    [&q.shape()[..q.rank().saturating_sub(3)], &[q.shape()[q.rank() - 2]]].concat()
}

impl Op for Attention {
    signature!("attention", Primitive, 3..=4, "scale": Float, "causal": Bool = "false");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(&call.inputs()[..3], &[F32])?;
        let (s, q) = (AttentionShape::of(call)?, &call.inputs()[0]);
        if let Some(visible) = call.inputs().get(3) {
            ensure!(
                visible.dtype() == I32,
                "the fourth input counts each query's visible keys, in i32"
            );
            ensure!(!call.attr::<bool>("causal")?, "give `causal` or the visible counts, not both");
            shape::expect_broadcast(visible.shape(), &visible_shape(q))?;
        }
        one(F32, shape::resized(q.shape(), q.rank() - 1, s.value_size))
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let (s, counts) = (AttentionShape::of(call)?, visible_shape(&call.inputs()[0]));
        if call.attrs().has("scale") && call.inputs().get(3).is_some_and(|ty| ty.shape() == counts)
        {
            return Ok(None);
        }
        let visible = if let Some(&visible) = inputs.get(3) {
            g.broadcast_to(visible, &counts)?
        } else if call.outputs()[0].is_empty() {
            // There could be billions of counts for nothing.
            return Ok(Some(vec![g.constant(Tensor::new::<f32>(call.outputs()[0].shape(), &[])?)]));
        } else {
            let causal = call.attr::<bool>("causal")?;
            let seen = |query: usize| {
                if causal { (s.keys + query + 1).saturating_sub(s.queries) } else { s.keys }
            };
            g.constant(Tensor::filled_by(TensorType::new(I32, counts)?, |bytes| {
                for (i, count) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                    *count = (seen(i % s.queries) as i32).to_le_bytes();
                }
                Ok(())
            })?)
        };
        let attrs = Attrs::new().with("scale", s.scale);
        Ok(Some(vec![g.op("attention", &[inputs[0], inputs[1], inputs[2], visible], &attrs)?]))
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        Ok(vec![IndexRange::new(3, "visible key count", 0..=AttentionShape::of(call)?.keys as i32)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let s = AttentionShape::of(call)?;
        let scores = (s.batches * s.heads * s.queries) as f64 * s.keys as f64;
        Ok(Cost::of_one_pass(call).with_products(scores * (s.size + s.value_size) as f64))
    }

    fn cost_follows(&self) -> Option<usize> {
        Some(3)
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        super::attention_gradient::gradient(g, b)
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], r: &Rounding) -> Result<Bound> {
        let (s, [q, k, v, visible]) =
            (AttentionShape::of(call)?, [0, 1, 2, 3].map(|input| inputs[input]));
        let scale = r.round(Interval::point(s.scale.into()));
        let mut output = Vec::new();
        for row in 0..s.batches * s.heads * s.queries {
            let (entry, first) = s.sources(row);
            let keys = first..first + visible[entry].low() as usize;
            if keys.is_empty() {
                output.extend(vec![Interval::point(0.0); s.value_size]);
                continue;
            }
            let score = |key: usize| {
                let products = || (0..s.size).map(|d| q[row * s.size + d] * k[key * s.size + d]);
                // The scale may be applied to the sum or to its terms.
                r.round(r.sum(products()) * scale)
                    .hull(r.sum(products().map(|term| r.round(term * scale))))
            };
            let scores: Vec<_> = keys.clone().map(score).collect();
            let max = reduce::largest(scores.iter().copied());
            let weight = |&score: &Interval| {
                let gap = r.round(score + -max).map(|gap| gap.min(0.0));
                let power =
                    r.function(gap, |gap| gap.map(function::exp)).map(|power| power.max(0.0));
                if gap.low() < ATTENTION_CUT.into() {
                    power.hull(Interval::point(0.0))
                } else {
                    power
                }
            };
            let weights: Vec<_> = scores.iter().map(weight).collect();
            // The largest score's weight is e^0, whichever that is.
            let total = r.sum(weights.iter().copied()).max(
                r.function(Interval::point(0.0), |x| x.map(function::exp)).map(|one| one.min(1.0)),
            );
            let shares: Vec<_> = weights.iter().map(|&weight| r.divide(weight, total)).collect();
            for d in 0..s.value_size {
                let mix = |by: &[Interval]| {
                    r.sum(keys.clone().zip(by).map(|(key, &p)| p * v[key * s.value_size + d]))
                };
                // So may the division.
                output.push(r.divide(mix(&weights), total).hull(mix(&shares)));
            }
        }
        Ok(Bound::Within(output))
    }
}

register_op!(Attention);
