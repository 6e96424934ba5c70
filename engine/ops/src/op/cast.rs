//! Conversions between element types, by rule 2 (storage types and casts).

use isobit_core::{FloatFormat, Storage};

use super::elementwise::bound_each_element;
use super::prelude::*;

/// Kernels see only conversions between f32 and i32, f16 or bf16. The rewrite builds all others from those.
struct Cast;

impl Op for Cast {
    signature!("cast", Primitive, 1..=1, "dtype": Text);
    elementwise!();
    passes_gradient!();
    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(call.attr::<&str>("dtype")?.parse()?, call.inputs()[0].shape())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let x = inputs[0];
        let from = call.inputs()[0].dtype();
        let to = call.outputs()[0].dtype();
        let y = if from == to {
            x
        } else if from == Bool {
            let number = expression!(g, select(x, 1, 0));
            g.cast(number, to)?
        } else if to == Bool {
            let zero = if from == I32 { g.scalar(0) } else { g.scalar(0.0) };
            g.not_equal(x, zero)?
        } else if from == F32 || to == F32 {
            return Ok(None);
        } else {
            let wide = g.cast(x, F32)?;
            g.cast(wide, to)?
        };
        Ok(Some(vec![y]))
    }
}

impl Cast {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let rounding = match call.outputs()[0].dtype().storage() {
            Storage::I32 => return Ok(bound_each_element(call, inputs, |x| truncate(x[0]))),
            Storage::F32 => *rounding,
            Storage::F16 => Rounding::new(FloatFormat::F16, false),
            Storage::BF16 => Rounding::new(FloatFormat::BF16, false),
            Storage::Bool | Storage::Block(_) => {
                return Err(Error::invalid(format!("{call} has no bound: no kernel sees it")));
            }
        };
        Ok(bound_each_element(call, inputs, |x| rounding.round(x[0])))
    }
}

/// The integers that floats convert to. The conversion truncates and saturates, and NaN gives 0.
fn truncate(x: Interval) -> Interval {
    let mut integers = x.map(|end| f64::from(end as i32));
    if x.may_be_nan() {
        integers = integers.hull(Interval::point(0.0));
    }
    Interval::new(integers.low(), integers.high())
}

register_op!(Cast);
register_bound!(Cast);
