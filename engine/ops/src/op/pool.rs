//! Pooling, by rule 11 (windows): the maximum of each window, its position, and the average.

use super::prelude::*;
use super::window::{self, WindowAxis, each};

const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("kernel", AttrKind::Ints),
    AttrSpec::new("stride", AttrKind::Ints).or("1"),
    AttrSpec::new("padding", AttrKind::Ints).or("0"),
    AttrSpec::new("dilation", AttrKind::Ints).or("1"),
    AttrSpec::new("ceil_mode", AttrKind::Bool).or("false"),
    AttrSpec::new("count_include_pad", AttrKind::Bool).or("true"),
];

/// The spatial axes of a call of `max_pool`, `argmax_pool` or `avg_pool`.
pub fn pool_axes(call: &Call) -> Result<Vec<WindowAxis>> {
    common_dtype(call.inputs(), &[F32])?;
    let count = window::spatial_sizes(call)?.len();
    let kernel = window::per_axis(call, "kernel", count, 1)?;
    let kernel: Vec<usize> = kernel.into_iter().map(|size| size as usize).collect();
    // A window must itself be a tensor that could exist.
    TensorType::new(F32, &kernel[..])?;
    let mut axes = window::axes_of(call, &kernel)?;
    for axis in &mut axes {
        ensure!(axis.input > 0, "a spatial axis is empty");
        ensure!(axis.before >= 0 && axis.after >= 0, "`padding` cannot be negative");
        axis.count_windows(call.attr("ceil_mode")?)?;
    }
    Ok(axes)
}

#[derive(PartialEq)]
enum Pool {
    Max,
    Argmax,
    Average,
}

impl Op for Pool {
    fn name(&self) -> &str {
        match self {
            Self::Max => "max_pool",
            Self::Argmax => "argmax_pool",
            Self::Average => "avg_pool",
        }
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn attributes(&self) -> &[AttrSpec] {
        if *self == Self::Average { ATTRIBUTES } else { &ATTRIBUTES[..ATTRIBUTES.len() - 1] }
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let sizes = each(&pool_axes(call)?, |axis| axis.output);
        let dtype = if *self == Self::Argmax { I32 } else { F32 };
        one_output(dtype, [&call.inputs()[0].shape()[..2], &sizes].concat())
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let axes = pool_axes(call)?;
        Ok(vec![match self {
            Self::Max => max_pool(g, inputs[0], &axes)?,
            Self::Argmax => argmax_pool(g, inputs[0], &axes)?,
            Self::Average => avg_pool(g, inputs[0], &axes, call.attr("count_include_pad")?)?,
        }])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        if *self == Self::Average {
            backward.decline();
            return Ok(());
        }
        let input = backward.call().inputs()[0].clone();
        let positions = g.op("argmax_pool", backward.inputs(), backward.call().attrs())?;
        let mut planes = input.shape().to_vec();
        planes[2..].fill(1);
        let plane_len = input.shape()[2..].iter().product();
        let indices = super::last_axis::flat_indices(g, positions, &planes, plane_len)?;
        let zeros = g.full(&[input.len()], 0.0)?;
        let flat = g.scatter_add(zeros, indices, backward.upstream()[0])?;
        backward.give(0, g.reshape(flat, input.shape())?);
        Ok(())
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let taps: usize = each(&pool_axes(call)?, |axis| axis.kernel).iter().product();
        let operations = call.outputs()[0].len() as f64 * taps as f64;
        Ok(Cost::new(operations, Cost::of_one_pass(call).bytes))
    }
}

/// A maximum has no order, so it is taken along one axis at a time.
fn max_pool(g: &mut Graph, mut x: Value, axes: &[WindowAxis]) -> Result<Value> {
    for (at, axis) in (2..).zip(axes) {
        let windows = window::unfold_axis(g, x, at, axis, f32::NEG_INFINITY)?;
        x = g.max(windows, at as i64)?;
    }
    Ok(x)
}

fn argmax_pool(g: &mut Graph, x: Value, axes: &[WindowAxis]) -> Result<Value> {
    let windows = window::unfold(g, x, axes, f32::NEG_INFINITY)?;
    let tap_axes: Vec<usize> = (2..2 + axes.len()).collect();
    let best_tap = g.op("argmax", &[windows], &Attrs::new().with("axis", &tap_axes[..]))?;

    let kernel = each(axes, |axis| axis.kernel);
    let tap_strides = shape::strides(&kernel);
    let mut flat = g.scalar(0);
    for (number, axis) in axes.iter().enumerate() {
        let offsets = integers(TensorType::new(I32, [kernel.iter().product()])?, |tap| {
            axis.position(0, tap / tap_strides[number] % axis.kernel) as i32
        })?;
        let offsets = g.constant(offsets);
        let starts = window::multiples(g, axis.output, axis.stride)?;
        let starts =
            g.reshape(starts, &shape::resized(&vec![1; axes.len()], number, axis.output))?;
        let position = expression!(g, add(starts, gather(offsets, best_tap)));
        // Only a window whose maximum is -∞ can choose the padding.
        let position = expression!(g, minimum(maximum(position, 0), [axis.input as i32 - 1]));
        flat = expression!(g, add(mul(flat, [axis.input as i32]), position));
    }
    Ok(flat)
}

/// A convolution of each plane with ones, over the number of taps that count.
fn avg_pool(g: &mut Graph, x: Value, axes: &[WindowAxis], counts_padding: bool) -> Result<Value> {
    let shape = g.ty(x)?.shape().to_vec();
    let planes = g.reshape(x, &[&[shape[0] * shape[1], 1], &shape[2..]].concat())?;
    let ones = g.full(&[vec![1, 1], each(axes, |axis| axis.kernel)].concat(), 1.0)?;
    let exact: Vec<_> =
        axes.iter().map(|axis| WindowAxis { after: axis.exact_after(), ..*axis }).collect();
    let sums = g.op("conv", &[planes, ones], &window::attrs_of(&exact))?;
    let sums = g.reshape(sums, &[&shape[..2], &each(axes, |axis| axis.output)].concat())?;

    let mut taps = g.scalar(1);
    for (number, axis) in axes.iter().enumerate() {
        let (before, after) = if counts_padding { (axis.before, axis.after) } else { (0, 0) };
        // The number of a window's taps that lie before `end`.
        let taps_before = |window: usize, end: i64| {
            let distance = (end - axis.position(window, 0)).max(0) as usize;
            distance.div_ceil(axis.dilation).min(axis.kernel) as i32
        };
        let ty = TensorType::new(I32, shape::resized(&vec![1; axes.len()], number, axis.output))?;
        let counts = integers(ty, |window| {
            taps_before(window, axis.input as i64 + after) - taps_before(window, -before)
        })?;
        let counts = g.constant(counts);
        taps = g.mul(taps, counts)?;
    }
    let taps = g.cast(taps, F32)?;
    g.div(sums, taps)
}

impl Pool {
    fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(if *self == Self::Argmax { Bound::Exact } else { Bound::Decomposition })
    }
}

register_op!(Pool::Max, Pool::Argmax, Pool::Average);
register_bound!(Pool);
