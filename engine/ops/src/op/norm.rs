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
    one(F32, call.inputs()[0].shape())
}

fn mean(g: &mut Graph, x: Value) -> Result<Value> {
    let width = g.ty(x)?.row_len() as f32;
    let (sum, width) = (reduce(g, "sum", x)?, g.scalar(width));
    g.div(sum, width)
}

struct RmsNorm;

impl Op for RmsNorm {
    signature!("rms_norm", Composite, 2..=2, "eps": Float = "1e-5");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (x, weight) = (inputs[0], inputs[1]);
        let squares = g.mul(x, x)?;
        let (mean_square, eps) = (mean(g, squares)?, g.scalar(call.attr::<f32>("eps")?));
        let padded = g.add(mean_square, eps)?;
        let rms = g.sqrt(padded)?;
        let unit = g.div(x, rms)?;
        Ok(vec![g.mul(unit, weight)?])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (x, weight, up) = (b.inputs()[0], b.inputs()[1], b.upstream()[0]);
        let (width, eps) = (g.ty(x)?.row_len() as f32, b.call().attr::<f32>("eps")?);
        let squares = mul_sum(g, x, x)?;
        let rms = expression!(g, sqrt(add(div(squares, [width]), [eps])));
        let (unit, scaled) = (g.div(x, rms)?, g.mul(up, weight)?);
        let along = mul_sum(g, scaled, unit)?;
        b.give(0, expression!(g, div(sub(scaled, mul(unit, div(along, [width]))), rms)));
        b.give(1, g.mul(up, unit)?);
        Ok(())
    }
}

/// The mean is removed before squaring, since one pass over `x²` cancels.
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

register_op!(RmsNorm, LayerNorm);
