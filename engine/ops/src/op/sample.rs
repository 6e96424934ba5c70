use super::last_axis::reduce;
use super::prelude::*;
use super::softmax::centred;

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

/// Probabilities become integers of this scale, so their running sum has no rounding and no order.
const WHOLE: f32 = (1 << 30) as f32;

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
        one(I32, rows)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (logits, key, sampling) = (inputs[0], inputs[1], Sampling::of(call)?);
        let greedy = g.argmax(logits, -1)?;
        if sampling.temperature == 0.0 {
            return Ok(vec![greedy]);
        }
        let (centred, temperature) = (centred(g, logits)?, g.scalar(sampling.temperature));
        let scaled = g.div(centred, temperature)?;

        let tokens = call.inputs()[0].row_len();
        let k = if sampling.top_k == 0 { tokens } else { sampling.top_k.min(tokens) };
        let (token, total) = if k == tokens && sampling.top_p == 1.0 {
            let (passed, total) = draw(g, scaled, key, 1.0)?;
            (g.argmax(passed, -1)?, total)
        } else {
            let (sorted, ids) = g.top_k(scaled, k)?;
            let (passed, total) = draw(g, sorted, key, sampling.top_p)?;
            // Only at the first candidate that passes the target is the count of those that did 1.
            let (count, one, zero) = (g.cumsum(passed, -1)?, g.scalar(1), g.scalar(0));
            let chosen = g.equal(count, one)?;
            let id = g.select(chosen, ids, zero)?;
            (g.max(id, -1)?, total)
        };

        // NaN or infinite logits leave no weight at all.
        let (total, zero) = (g.reshape(total, call.outputs()[0].shape())?, g.scalar(0));
        let drawn = g.less(zero, total)?;
        Ok(vec![g.select(drawn, token, greedy)?])
    }

    fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(Bound::Exact)
    }
}

/// Gives 1 for each candidate whose running weight passes a random target, and the total weight.
fn draw(g: &mut Graph, scaled: Value, key: Value, top_p: f32) -> Result<(Value, Value)> {
    let (probabilities, whole, half) = (g.softmax(scaled, -1)?, g.scalar(WHOLE), g.scalar(0.5));
    let weights = g.fma(probabilities, whole, half)?;
    let weights = g.cast(weights, I32)?;
    let running = g.cumsum(weights, -1)?;
    let kept = if top_p < 1.0 {
        let (before, limit, zero) =
            (g.sub(running, weights)?, g.scalar((top_p * WHOLE).ceil() as i32), g.scalar(0));
        let needed = g.less(before, limit)?;
        g.select(needed, running, zero)?
    } else {
        running
    };
    let (total, word) = (reduce(g, "max", kept)?, g.random_bits(key, 1)?);
    let target = g.mul_high(word, total)?;
    let passed = g.less(target, running)?;
    Ok((g.cast(passed, I32)?, total))
}

register_op!(Sample);
