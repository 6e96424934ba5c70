//! `x[start:end:step]` along one axis, with Python's rules and a positive step.

use super::prelude::*;

struct Slice;

/// The elements that a slice keeps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SliceRange {
    /// The axis that is cut.
    pub axis: usize,
    /// The first element kept.
    pub start: usize,
    /// The distance between kept elements.
    pub step: usize,
    /// The number of elements kept.
    pub len: usize,
}

impl SliceRange {
    /// The range of a call.
    pub fn of(call: &Call) -> Result<Self> {
        shape::expect_op(call, "slice")?;
        let axis = shape::axis_of(call)?;
        let step: i64 = call.attr("step")?;
        ensure!(step > 0, "`step` must be positive, not {step}");
        let size = call.inputs()[0].shape()[axis] as i64;
        let resolve = |index: i64| {
            let from_start = if index < 0 { index + size } else { index };
            from_start.clamp(0, size) as usize
        };
        let end = resolve(if call.attrs().has("end") { call.attr("end")? } else { size });
        let start = resolve(call.attr("start")?);
        // Any step longer than the axis keeps the same elements, and a shorter one cannot overflow an offset.
        let step = step.min(size.max(1)) as usize;
        Ok(Self { axis, start, step, len: end.saturating_sub(start).div_ceil(step) })
    }
}

impl Op for Slice {
    signature!("slice", Primitive, 1..=1, "axis": Int = "0", "start": Int = "0", "end": Int, "step": Int = "1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let input = &call.inputs()[0];
        let range = SliceRange::of(call)?;
        one_output(input.dtype(), shape::resized(input.shape(), range.axis, range.len))
    }

    fn rewrite(&self, _: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let keeps_everything = call.inputs() == call.outputs();
        Ok(keeps_everything.then(|| inputs.to_vec()))
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.outputs()[0]))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let range = SliceRange::of(backward.call())?;
        let shape = backward.call().inputs()[0].shape().to_vec();
        let (outer, size, inner) = shape::around(&shape, range.axis);

        // Each kept element is followed by zeros for the elements that the step skipped.
        let kept = g.reshape(backward.upstream()[0], &[outer, range.len, 1, inner])?;
        let gaps = g.full(&[outer, range.len, range.step - 1, inner], 0.0)?;
        let spread = if range.step == 1 { kept } else { g.concat(&[kept, gaps], 2)? };
        let spread = g.reshape(spread, &[outer, range.len * range.step, inner])?;

        // The last gap may run past the axis, so it is trimmed. More zeros then pad both ends.
        let covered = (range.len * range.step).min(size - range.start);
        let parts = [
            g.full(&[outer, range.start, inner], 0.0)?,
            g.slice(spread, 1, 0, covered as i64)?,
            g.full(&[outer, size - range.start - covered, inner], 0.0)?,
        ];
        let whole = g.concat(&parts, 1)?;
        backward.give(0, g.reshape(whole, &shape)?);
        Ok(())
    }
}

register_op!(Slice);
register_bound!(Slice => Bound::Movement);
