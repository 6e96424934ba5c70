use super::prelude::*;

/// `x[start:end:step]` along one axis, with Python's rules and a positive step.
struct Slice;

/// The elements that a slice keeps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SliceRange {
    /// The axis that is cut.
    pub axis: usize,
    /// The first element kept.
    pub start: usize,
    /// The distance between those kept.
    pub step: usize,
    /// How many are kept.
    pub len: usize,
}

impl SliceRange {
    /// The range of a call.
    pub fn of(call: &Call) -> Result<Self> {
        shape::expect_op(call, "slice")?;
        let (axis, step) = (shape::axis_of(call)?, call.attr::<i64>("step")?);
        ensure!(step > 0, "`step` must be positive, not {step}");
        let size = call.inputs()[0].shape()[axis] as i64;
        let clamp = |end: i64| (if end < 0 { end + size } else { end }).clamp(0, size) as usize;
        let end = if call.attrs().has("end") { call.attr("end")? } else { size };
        let (start, step) = (clamp(call.attr("start")?), step.min(size.max(1)) as usize);
        Ok(Self { axis, start, step, len: clamp(end).saturating_sub(start).div_ceil(step) })
    }
}

impl Op for Slice {
    signature!("slice", Primitive, 1..=1, "axis": Int = "0", "start": Int = "0", "end": Int, "step": Int = "1");
    moves_elements!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let (input, range) = (&call.inputs()[0], SliceRange::of(call)?);
        one(input.dtype(), shape::resized(input.shape(), range.axis, range.len))
    }

    fn rewrite(&self, _: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        Ok((call.inputs() == call.outputs()).then(|| inputs.to_vec()))
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.outputs()[0]))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (range, shape) = (SliceRange::of(b.call())?, b.call().inputs()[0].shape().to_vec());
        let (outer, size, inner) = shape::around(&shape, range.axis);
        let kept = g.reshape(b.upstream()[0], &[outer, range.len, 1, inner])?;
        let gaps = g.full(&[outer, range.len, range.step - 1, inner], 0.0)?;
        let spread = if range.step == 1 { kept } else { g.concat(&[kept, gaps], 2)? };
        let spread = g.reshape(spread, &[outer, range.len * range.step, inner])?;
        let covered = (range.len * range.step).min(size - range.start);
        let parts = [
            g.full(&[outer, range.start, inner], 0.0)?,
            g.slice(spread, 1, 0, covered as i64)?,
            g.full(&[outer, size - range.start - covered, inner], 0.0)?,
        ];
        let whole = g.concat(&parts, 1)?;
        b.give(0, g.reshape(whole, &shape)?);
        Ok(())
    }
}

register_op!(Slice);
