//! Reductions: `sum` by rule 4 (sum), and `max`, `min` and `argmax` by rule 7 (order and ties).
//!
//! Kernels only see a reduction over the last axis. Other axes are first transposed to the end and merged into one.

use super::last_axis;
use super::prelude::*;

pub(super) const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("axis", AttrKind::Ints).or("-1"),
    AttrSpec::new("keepdims", AttrKind::Bool).or("false"),
];

struct Reduce {
    name: &'static str,
    /// Whether an empty axis has a result.
    has_identity: bool,
    /// The output's type, where it differs from the input's.
    output_dtype: Option<DType>,
    /// The bound on the result for a row of floats.
    row_bound: Option<fn(&Rounding, &[Interval]) -> Interval>,
}

fn reduced_axes(call: &Call) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &axis in call.attr::<&[i64]>("axis")? {
        let axis = shape::axis(axis, call.inputs()[0].rank())?;
        ensure!(!axes.contains(&axis), "axis {axis} is given twice");
        axes.push(axis);
    }
    Ok(axes)
}

impl Op for Reduce {
    fn name(&self) -> &str {
        self.name
    }

    fn kind(&self) -> OpKind {
        OpKind::Primitive
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn attributes(&self) -> &[AttrSpec] {
        ATTRIBUTES
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let dtype = common_dtype(call.inputs(), &[F32, I32])?;
        let input_shape = call.inputs()[0].shape();
        let axes = reduced_axes(call)?;
        let keepdims: bool = call.attr("keepdims")?;
        let mut output_shape = Vec::new();
        for (axis, &size) in input_shape.iter().enumerate() {
            if !axes.contains(&axis) {
                output_shape.push(size);
                continue;
            }
            ensure!(self.has_identity || size > 0, "the axis is empty");
            if keepdims {
                output_shape.push(1);
            }
        }
        one_output(self.output_dtype.unwrap_or(dtype), output_shape)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let input = &call.inputs()[0];
        let axes = reduced_axes(call)?;
        if axes.len() == 1 && axes[0] + 1 == input.rank() {
            return Ok(None);
        }
        let output = &call.outputs()[0];
        let row_len = axes.iter().map(|&axis| input.shape()[axis]).product();
        let moved = g.transpose(inputs[0], &last_axis::move_to_end(input.rank(), &axes))?;
        let rows = g.reshape(moved, &[output.len(), row_len])?;
        let reduced = g.op(self.name, &[rows], &Attrs::new())?;
        Ok(Some(vec![g.reshape(reduced, output.shape())?]))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let x = backward.inputs()[0];
        let shape = backward.call().inputs()[0].shape();
        let kept_shape = shape::resized(shape, shape.len() - 1, 1);
        let dy = g.reshape(backward.upstream()[0], &kept_shape)?;
        let dx = if self.name == "sum" {
            g.broadcast_to(dy, shape)?
        } else {
            // The elements that tie for the extreme divide its gradient equally.
            let y = g.reshape(backward.outputs()[0], &kept_shape)?;
            let ties = g.equal(x, y)?;
            let ones = g.cast(ties, F32)?;
            let count = last_axis::reduce(g, "sum", ones)?;
            expression!(g, select(ties, div(dy, count), 0.0))
        };
        backward.give(0, dx);
        Ok(())
    }
}

impl Reduce {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let input = &call.inputs()[0];
        let row_bound = match self.row_bound {
            Some(row_bound) if input.dtype() == F32 => row_bound,
            _ => return Ok(Bound::Exact),
        };
        let n = input.row_len();
        let rows = (0..call.outputs()[0].len()).map(|row| &inputs[0][row * n..][..n]);
        Ok(Bound::Within(rows.map(|row| row_bound(rounding, row)).collect()))
    }
}

/// The interval of the largest element of a row.
pub(super) fn largest(row: impl Iterator<Item = Interval>) -> Interval {
    row.fold(Interval::point(f64::NEG_INFINITY), Interval::max)
}

register_op!(
    Reduce {
        name: "sum",
        has_identity: true,
        output_dtype: None,
        row_bound: Some(|rounding, row| rounding.sum(row.iter().copied())),
    },
    Reduce {
        name: "max",
        has_identity: false,
        output_dtype: None,
        row_bound: Some(|_, row| largest(row.iter().copied())),
    },
    Reduce {
        name: "min",
        has_identity: false,
        output_dtype: None,
        row_bound: Some(|_, row| -largest(row.iter().map(|&x| -x))),
    },
    Reduce { name: "argmax", has_identity: false, output_dtype: Some(I32), row_bound: None },
);
register_bound!(Reduce);
