//! RMS norm and layer norm, over the last axis.

use super::last_axis::{mul_sum, reduce};
use super::prelude::*;

fn infer(call: &Call) -> Result<Vec<TensorType>> {
    common_dtype(call.inputs(), &[F32])?;
    let (width, _) = shape::split_last(&call.inputs()[0])?;
    ensure!(
        call.inputs()[1..].iter().all(|ty| ty.shape() == [width]),
        "parameters must have shape [{width}]"
    );
    let eps: f32 = call.attr("eps")?;
    ensure!(eps >= 0.0, "`eps` cannot be {eps}");
    one_output(F32, call.inputs()[0].shape())
}

fn mean(g: &mut Graph, x: Value) -> Result<Value> {
    let width = g.ty(x)?.row_len() as f32;
    let sum = reduce(g, "sum", x)?;
    Ok(expression!(g, div(sum, [width])))
}

struct RmsNorm;

impl Op for RmsNorm {
    signature!("rms_norm", Composite, 2..=2, "eps": Float = "1e-5");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let x = inputs[0];
        let weight = inputs[1];
        let eps: f32 = call.attr("eps")?;
        let squares = g.mul(x, x)?;
        let mean_square = mean(g, squares)?;
        let rms = expression!(g, sqrt(add(mean_square, [eps])));
        Ok(vec![expression!(g, mul(div(x, rms), weight))])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let x = backward.inputs()[0];
        let weight = backward.inputs()[1];
        let dy = backward.upstream()[0];
        let width = g.ty(x)?.row_len() as f32;
        let eps: f32 = backward.call().attr("eps")?;

        let sum_of_squares = mul_sum(g, x, x)?;
        let rms = expression!(g, sqrt(add(div(sum_of_squares, [width]), [eps])));
        let normalised = g.div(x, rms)?;
        let d_normalised = g.mul(dy, weight)?;
        // Scaling `x` does not change the result, so the gradient's component along `x` is removed.
        let dot = mul_sum(g, d_normalised, normalised)?;
        let along_x = expression!(g, mul(normalised, div(dot, [width])));
        backward.give(0, expression!(g, div(sub(d_normalised, along_x), rms)));
        backward.give(1, g.mul(dy, normalised)?);
        Ok(())
    }
}

/// The two-pass form, which subtracts the mean before squaring. The one-pass `E[x²] - E[x]²` suffers from cancellation.
struct LayerNorm;

impl Op for LayerNorm {
    signature!("layer_norm", Composite, 3..=3, "eps": Float = "1e-5");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let mean = mean(g, inputs[0])?;
        let centred = g.sub(inputs[0], mean)?;
        let scaled = g.rms_norm(centred, inputs[1], call.attr("eps")?)?;
        Ok(vec![g.add(scaled, inputs[2])?])
    }
}

impl LayerNorm {
    /// The decomposition's bound, but that the mean may also be a running one, as PyTorch's is. In a narrow format that
    /// would allow almost anything.
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        if !rounding.is_f32() {
            return Ok(Bound::Decomposition);
        }
        let width = call.inputs()[0].row_len();
        let constant = |value: f32| rounding.round(Interval::point(value.into()));
        let eps = constant(call.attr("eps")?);
        let mean_of = |sum| rounding.divide(sum, constant(width as f32));
        let mut outputs = Vec::new();
        for row in inputs[0].chunks(width) {
            let mean = mean_of(rounding.sum(row.iter().copied())).hull(rounding.running_mean(row));
            let centred: Vec<Interval> = row.iter().map(|&x| rounding.round(x + -mean)).collect();
            let variance = mean_of(rounding.sum(centred.iter().map(|&x| rounding.round(x * x))));
            let rms = rounding.within(2.0, rounding.round(variance + eps).map_from_zero(f64::sqrt));
            for ((&x, &weight), &bias) in centred.iter().zip(inputs[1]).zip(inputs[2]) {
                let scaled = rounding.round(rounding.divide(x, rms) * weight);
                outputs.push(rounding.round(scaled + bias));
            }
        }
        Ok(Bound::Within(outputs))
    }
}

register_op!(RmsNorm, LayerNorm);
register_bound!(LayerNorm);
