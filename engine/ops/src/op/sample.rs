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
        let Sampling { temperature, top_k, top_p } = Sampling::of(call)?;
        if temperature == 0.0 {
            return Ok(vec![g.argmax(inputs[0], -1)?]);
        }
        let vocabulary = call.inputs()[0].row_len();
        let k = if top_k == 0 { vocabulary } else { top_k.min(vocabulary) };
        let draw = Draw {
            temperature: g.scalar(temperature),
            sorted: (k < vocabulary || top_p < 1.0).then_some(k),
            top_k: None,
            weight_limit: (top_p < 1.0).then(|| g.scalar(Draw::weight_limit(top_p))),
            min_p: None,
        };
        Ok(vec![draw.add_to(g, inputs[0], inputs[1])?])
    }
}

/// A random draw from each row of logits. Each value is a scalar, or a column with one for each row.
#[doc(hidden)]
pub struct Draw {
    /// Above 0.
    pub temperature: Value,
    /// How many of the likeliest tokens are sorted into candidates. Without this, all are candidates in their own order.
    pub sorted: Option<usize>,
    /// How many of the sorted candidates count. By rule 4, the others change no sum.
    pub top_k: Option<Value>,
    /// [Top-p as a weight](Self::weight_limit). The candidates must be sorted.
    pub weight_limit: Option<Value>,
    /// The least probability that is kept, as a share of the largest.
    pub min_p: Option<Value>,
}

impl Draw {
    /// A candidate is kept while the weight of those before it is below this.
    pub fn weight_limit(top_p: f32) -> i32 {
        if top_p < 1.0 { (top_p * FIXED_POINT_ONE).ceil() as i32 } else { i32::MAX }
    }

    /// Gives each row's token.
    pub fn add_to(&self, g: &mut Graph, logits: Value, key: Value) -> Result<Value> {
        let greedy = g.argmax(logits, -1)?;
        let shifted = subtract_max(g, logits)?;
        let scaled = g.div(shifted, self.temperature)?;
        let (token, total_weight) = match self.sorted {
            None => {
                let (past_target, total_weight) = self.among(g, scaled, key)?;
                (g.argmax(past_target, -1)?, total_weight)
            }
            Some(count) => {
                let (mut candidates, ids) = g.top_k(scaled, count)?;
                if let Some(k) = self.top_k {
                    let ranks = g.arange(count)?;
                    candidates =
                        expression!(g, select(less(ranks, k), candidates, [f32::NEG_INFINITY]));
                }
                let (past_target, total_weight) = self.among(g, candidates, key)?;
                // The prefix sum of the flags is 1 only at the first candidate that is past the target.
                let count = g.cumsum(past_target, -1)?;
                let chosen_id = expression!(g, select(equal(count, 1), ids, 0));
                (g.max(chosen_id, -1)?, total_weight)
            }
        };

        // NaN or infinite logits leave no weight at all, and the greedy token is used instead.
        let rows = g.ty(greedy)?.shape().to_vec();
        let total_weight = g.reshape(total_weight, &rows)?;
        Ok(expression!(g, select(less(0, total_weight), token, greedy)))
    }

    /// Gives an i32 flag for each candidate, which is 1 if its cumulative weight exceeds the random target, and the
    /// total weight of the candidates that are kept.
    fn among(&self, g: &mut Graph, candidates: Value, key: Value) -> Result<(Value, Value)> {
        let mut probabilities = g.softmax(candidates, -1)?;
        if let Some(min_p) = self.min_p {
            let largest = reduce(g, "max", probabilities)?;
            probabilities = expression!(
                g,
                select(less(probabilities, mul(min_p, largest)), 0.0, probabilities)
            );
        }
        let weights = expression!(g, fma(probabilities, [FIXED_POINT_ONE], 0.5));
        let weights = g.cast(weights, I32)?;
        let cumulative = g.cumsum(weights, -1)?;
        let kept = match self.weight_limit {
            Some(limit) => {
                expression!(g, select(less(sub(cumulative, weights), limit), cumulative, 0))
            }
            None => cumulative,
        };
        let total_weight = reduce(g, "max", kept)?;
        let random_word = g.random_bits(key, 1)?;
        let target = g.mul_high(random_word, total_weight)?;
        let past_target = g.less(target, cumulative)?;
        Ok((g.cast(past_target, I32)?, total_weight))
    }
}

register_op!(Sample);
register_bound!(Sample => Bound::Exact);
