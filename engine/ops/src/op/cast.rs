use isobit_core::FloatFormat;

use super::elementwise::each;
use super::prelude::*;

/// Rule 2. Kernels see only conversions between f32 and i32, f16 or bf16.
struct Cast;

impl Op for Cast {
    signature!("cast", Primitive, 1..=1, "dtype": Text);
    elementwise!();
    passes_gradient!();

    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one(call.attr::<&str>("dtype")?.parse()?, call.inputs()[0].shape())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let (x, from, to) = (inputs[0], call.inputs()[0].dtype(), call.outputs()[0].dtype());
        let y = match (from, to) {
            _ if from == to => x,
            (Bool, _) => {
                let (one, zero) = (g.scalar(1), g.scalar(0));
                let number = g.select(x, one, zero)?;
                g.cast(number, to)?
            }
            (_, Bool) => {
                let zero = if from == I32 { g.scalar(0) } else { g.scalar(0.0) };
                g.not_equal(x, zero)?
            }
            (F32, _) | (_, F32) => return Ok(None),
            _ => {
                let wide = g.cast(x, F32)?;
                g.cast(wide, to)?
            }
        };
        Ok(Some(vec![y]))
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let truncate = |x: Interval| {
            let numbers = x.map(|end| f64::from(end as i32));
            let all = if x.may_be_nan() { numbers.hull(Interval::point(0.0)) } else { numbers };
            Interval::new(all.low(), all.high())
        };
        Ok(each(call, inputs, |x| match call.outputs()[0].dtype() {
            I32 => truncate(x[0]),
            DType::F16 => Rounding::new(FloatFormat::F16, false).round(x[0]),
            DType::BF16 => Rounding::new(FloatFormat::BF16, false).round(x[0]),
            _ => rounding.round(x[0]),
        }))
    }
}

register_op!(Cast);
