//! Sums by rule 4, and extremes by rule 7.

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
    gives: Option<DType>,
    /// The bound on a row of floats.
    rule: Option<fn(&Rounding, &[Interval]) -> Interval>,
}

fn axes(call: &Call) -> Result<Vec<usize>> {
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
        let (shape, axes, keep) =
            (call.inputs()[0].shape(), axes(call)?, call.attr::<bool>("keepdims")?);
        ensure!(self.has_identity || axes.iter().all(|&axis| shape[axis] > 0), "the axis is empty");
        let kept =
            |(axis, &size)| if axes.contains(&axis) { keep.then_some(1) } else { Some(size) };
        one(
            self.gives.unwrap_or(dtype),
            shape.iter().enumerate().filter_map(kept).collect::<Vec<_>>(),
        )
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let (input, axes) = (&call.inputs()[0], axes(call)?);
        if axes.len() == 1 && axes[0] + 1 == input.rank() {
            return Ok(None);
        }
        let output = &call.outputs()[0];
        let row = axes.iter().map(|&axis| input.shape()[axis]).product();
        let moved = g.transpose(inputs[0], &last_axis::order(input.rank(), &axes))?;
        let rows = g.reshape(moved, &[output.len(), row])?;
        let reduced = g.op(self.name, &[rows], &Attrs::new())?;
        Ok(Some(vec![g.reshape(reduced, output.shape())?]))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (x, shape) = (b.inputs()[0], b.call().inputs()[0].shape());
        let kept = shape::resized(shape, shape.len() - 1, 1);
        let up = g.reshape(b.upstream()[0], &kept)?;
        let gradient = if self.name == "sum" {
            g.broadcast_to(up, shape)?
        } else {
            // Equal extremes share it.
            let extreme = g.reshape(b.outputs()[0], &kept)?;
            let ties = g.equal(x, extreme)?;
            let ones = g.cast(ties, F32)?;
            let count = last_axis::reduce(g, "sum", ones)?;
            expression!(g, select(ties, div(up, count), 0.0))
        };
        b.give(0, gradient);
        Ok(())
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let Some(rule) = self.rule.filter(|_| call.inputs()[0].dtype() == F32) else {
            return Ok(Bound::Exact);
        };
        let n = call.inputs()[0].row_len();
        let rows =
            (0..call.outputs()[0].len()).map(|row| rule(rounding, &inputs[0][row * n..][..n]));
        Ok(Bound::Within(rows.collect()))
    }
}

pub(super) fn largest(row: impl Iterator<Item = Interval>) -> Interval {
    row.fold(Interval::point(f64::NEG_INFINITY), Interval::max)
}

register_op! {
    Reduce { name: "sum", has_identity: true, gives: None, rule: Some(|r, row| r.sum(row.iter().copied())) },
    Reduce { name: "max", has_identity: false, gives: None, rule: Some(|_, row| largest(row.iter().copied())) },
    Reduce { name: "min", has_identity: false, gives: None, rule: Some(|_, row| -largest(row.iter().map(|&x| -x))) },
    Reduce { name: "argmax", has_identity: false, gives: Some(I32), rule: None },
}
