//! Sampling a token from logits, with temperature, top-k and top-p.
//!
//! The method is inverse transform sampling in fixed point. Probabilities are rounded to integers, so their prefix sum
//! is exact in any order. A random integer below the total then picks the first token whose prefix sum exceeds it.

use super::last_axis::reduce;
use super::prelude::*;
use super::softmax::subtract_max;

/// How a token is drawn from logits: temperature, then top-k, then top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::greedy()
    }
}

impl Sampling {
    /// Always the first largest logit.
    pub const fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// Draws from the softmax of the logits over `temperature`. 0 is greedy.
    pub const fn temperature(temperature: f32) -> Self {
        Self { temperature, top_k: 0, top_p: 1.0 }
    }

    /// Keeps only the `k` likeliest tokens. 0 keeps all.
    #[must_use]
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Keeps only the fewest likeliest tokens whose probabilities reach `p`. 1 keeps all.
    #[must_use]
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// An error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be finite and 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p must be above 0 and at most 1, not {top_p}");
        Ok(())
    }

    /// The temperature, top-k and top-p.
    #[doc(hidden)]
    pub fn settings(&self) -> (f32, usize, f32) {
        (self.temperature, self.top_k, self.top_p)
    }

    pub(crate) fn attrs(&self) -> Attrs {
        Attrs::new()
            .with("temperature", self.temperature)
            .with("top_k", self.top_k)
            .with("top_p", self.top_p)
    }

    fn of(call: &Call) -> Result<Self> {
        Ok(Self::temperature(call.attr("temperature")?)
            .top_k(call.attr("top_k")?)
            .top_p(call.attr("top_p")?))
    }
}

/// The integer weight that stands for a probability of 1.
const FIXED_POINT_ONE: f32 = (1 << 30) as f32;

struct Sample;

impl Op for Sample {
    signature!("sample", Composite, 2..=2, "temperature": Float = "1", "top_k": Int = "0", "top_p": Float = "1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Sampling::of(call)?.check()?;
        common_dtype(&call.inputs()[..1], &[F32])?;
        let (tokens, rows) = shape::split_last(&call.inputs()[0])?;
        ensure!(tokens > 0, "there are no logits");
        let key = TensorType::new(I32, [rows, &[4]].concat())?;
        ensure!(
            call.inputs()[1] == key,
            "the key must be {key}: seed low, seed high, stream, position"
        );
        one_output(I32, rows)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let logits = inputs[0];
        let key = inputs[1];
        let sampling = Sampling::of(call)?;
        let greedy = g.argmax(logits, -1)?;
        if sampling.temperature == 0.0 {
            return Ok(vec![greedy]);
        }
        let shifted = subtract_max(g, logits)?;
        let scaled = expression!(g, div(shifted, [sampling.temperature]));

        let vocabulary = call.inputs()[0].row_len();
        let k = if sampling.top_k == 0 { vocabulary } else { sampling.top_k.min(vocabulary) };
        let (token, total_weight) = if k == vocabulary && sampling.top_p == 1.0 {
            // Every token is a candidate, so nothing needs sorting.
            let draw = Draw::new(g, scaled, key, 1.0)?;
            (g.argmax(draw.past_target, -1)?, draw.total_weight)
        } else {
            let (sorted, ids) = g.top_k(scaled, k)?;
            let draw = Draw::new(g, sorted, key, sampling.top_p)?;
            // The prefix sum of the flags is 1 only at the first candidate that is past the target.
            let count = g.cumsum(draw.past_target, -1)?;
            let one = g.scalar(1);
            let zero = g.scalar(0);
            let chosen_id = expression!(g, select(equal(count, one), ids, zero));
            (g.max(chosen_id, -1)?, draw.total_weight)
        };

        // NaN or infinite logits leave no weight at all, and the greedy token is used instead.
        let total_weight = g.reshape(total_weight, call.outputs()[0].shape())?;
        Ok(vec![expression!(g, select(less(0, total_weight), token, greedy))])
    }
}

/// One random draw from each row of candidates.
struct Draw {
    /// An i32 flag for each candidate: 1 if its cumulative weight exceeds the random target.
    past_target: Value,
    /// The total weight of the candidates that top-p keeps.
    total_weight: Value,
}

impl Draw {
    /// If `top_p` is below 1, `logits` must be sorted, largest first.
    fn new(g: &mut Graph, logits: Value, key: Value, top_p: f32) -> Result<Self> {
        let probabilities = g.softmax(logits, -1)?;
        let weights = expression!(g, fma(probabilities, [FIXED_POINT_ONE], 0.5));
        let weights = g.cast(weights, I32)?;
        let cumulative = g.cumsum(weights, -1)?;
        let kept = if top_p < 1.0 {
            // A candidate is kept while the candidates before it have not reached top-p.
            let before = g.sub(cumulative, weights)?;
            let limit = g.scalar((top_p * FIXED_POINT_ONE).ceil() as i32);
            let zero = g.scalar(0);
            expression!(g, select(less(before, limit), cumulative, zero))
        } else {
            cumulative
        };
        let total_weight = reduce(g, "max", kept)?;
        let random_word = g.random_bits(key, 1)?;
        let target = g.mul_high(random_word, total_weight)?;
        let past_target = g.less(target, cumulative)?;
        Ok(Self { past_target: g.cast(past_target, I32)?, total_weight })
    }
}

register_op!(Sample);
register_bound!(Sample => Bound::Exact);
