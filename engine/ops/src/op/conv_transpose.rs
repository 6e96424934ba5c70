//! Transposed convolution, by rule 11 (windows), in polyphase form.
//!
//! The outputs whose positions are equal modulo the stride are a *phase*. Each phase is an ordinary convolution of the
//! input with some of the taps, so one `conv` computes them all as separate channels, which are then interleaved.

use super::conv::{ATTRIBUTES, groups_and_axes, weight_gradient};
use super::prelude::*;
use super::window::{self, WindowAxis, each};

struct ConvTranspose;

/// The groups and the axes of a call. An axis's `output` is the size of the result.
fn dimensions(call: &Call) -> Result<(usize, Vec<WindowAxis>)> {
    let (groups, mut axes) = groups_and_axes(call)?;
    let channels = call.inputs()[0].shape()[1];
    let wanted = call.inputs()[1].shape()[0];
    ensure!(channels == wanted, "the input has {channels} channels, but the weight has {wanted}");
    for axis in &mut axes {
        ensure!(axis.input > 0, "a spatial axis is empty");
        let size = axis.position(axis.input - 1, axis.kernel - 1) + 1 - axis.after;
        ensure!(size > 0, "the padding leaves no output");
        axis.output = size as usize;
    }
    Ok((groups, axes))
}

/// The axis of the convolution that computes the phases of `axis`.
fn phase_axis(axis: &WindowAxis) -> WindowAxis {
    let stride = axis.stride as i64;
    let first = axis.before.div_euclid(stride);
    let last = (axis.before + axis.output as i64 - 1).div_euclid(stride);
    let mut phase = WindowAxis { stride: 1, output: (last - first + 1) as usize, ..*axis };
    if axis.stride > 1 {
        phase.kernel = axis.span().div_ceil(axis.stride);
        phase.dilation = 1;
    }
    phase.before = phase.span() as i64 - 1 - first;
    phase.after = phase.exact_after();
    phase
}

/// Replaces the axis `at` of a weight by the two axes `[stride, taps of a phase]`. A tap that the kernel lacks is zero.
fn split_taps(g: &mut Graph, mut weight: Value, at: usize, axis: &WindowAxis) -> Result<Value> {
    let phase = phase_axis(axis);
    let ty = TensorType::new(I32, [axis.stride, phase.kernel])?;
    let taps = integers(ty, |index| {
        let from_last = phase.kernel - 1 - index % phase.kernel;
        let offset = from_last * phase.dilation * axis.stride + index / phase.kernel;
        let is_tap = offset.is_multiple_of(axis.dilation) && offset < axis.span();
        (if is_tap { offset / axis.dilation } else { axis.kernel }) as i32
    })?;
    if taps.values()?.contains(&(axis.kernel as i32)) {
        let zero = g.scalar(0.0);
        weight = super::pad::with_constant(g, weight, at, [0, 1], zero)?;
    }
    let taps = g.constant(taps);
    g.take(weight, taps, at as i64)
}

/// From `[channels, filters, ..kernel]` to the weight of the convolution whose output channels are `[filters, ..phases]`.
fn phase_weight(
    g: &mut Graph,
    mut weight: Value,
    groups: usize,
    axes: &[WindowAxis],
) -> Result<Value> {
    for (number, axis) in axes.iter().enumerate().rev() {
        weight = split_taps(g, weight, 2 + number, axis)?;
    }
    let shape = g.ty(weight)?.shape().to_vec();
    let channels = shape[0] / groups;
    let grouped = g.reshape(weight, &[&[groups, channels], &shape[1..]].concat())?;
    let phases = (0..axes.len()).map(|axis| 3 + 2 * axis);
    let taps = phases.clone().map(|axis| axis + 1);
    let order: Vec<usize> = [0, 2].into_iter().chain(phases).chain([1]).chain(taps).collect();
    let ordered = g.transpose(grouped, &order)?;
    let filters = groups * shape[1] * each(axes, |axis| axis.stride).iter().product::<usize>();
    g.reshape(
        ordered,
        &[vec![filters, channels], each(axes, |axis| phase_axis(axis).kernel)].concat(),
    )
}

impl Op for ConvTranspose {
    fn name(&self) -> &str {
        "conv_transpose"
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=2
    }

    fn attributes(&self) -> &[AttrSpec] {
        ATTRIBUTES
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let (groups, axes) = dimensions(call)?;
        let leading = vec![call.inputs()[0].shape()[0], groups * call.inputs()[1].shape()[1]];
        one_output(F32, [leading, each(&axes, |axis| axis.output)].concat())
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (groups, axes) = dimensions(call)?;
        let phase_axes: Vec<WindowAxis> = axes.iter().map(phase_axis).collect();
        let weight = phase_weight(g, inputs[1], groups, &axes)?;
        let attrs = window::attrs_of(&phase_axes).with("groups", groups);
        let phases = g.op("conv", &[inputs[0], weight], &attrs)?;

        let leading = &call.outputs()[0].shape()[..2];
        let strides = each(&axes, |axis| axis.stride);
        let counts = each(&phase_axes, |axis| axis.output);
        let phases = g.reshape(phases, &[leading, &strides, &counts].concat())?;
        let pairs = (2..2 + axes.len()).flat_map(|axis| [axis + axes.len(), axis]);
        let order: Vec<usize> = [0, 1].into_iter().chain(pairs).collect();
        let interleaved = g.transpose(phases, &order)?;
        let sizes: Vec<usize> = strides.iter().zip(&counts).map(|(s, count)| s * count).collect();
        let mut y = g.reshape(interleaved, &[leading, &sizes].concat())?;
        for (number, axis) in (2..).zip(&axes) {
            let start = axis.before.rem_euclid(axis.stride as i64);
            y = g.slice(y, number, start, start + axis.output as i64)?;
        }
        Ok(vec![y])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let (groups, axes) = dimensions(backward.call())?;
        let [x, weight] = [0, 1].map(|input| backward.inputs()[input]);
        let dy = backward.upstream()[0];
        if backward.wants(0) {
            let dx = g.op("conv", &[dy, weight], backward.call().attrs())?;
            backward.give(0, dx);
        }
        if backward.wants(1) {
            backward.give(1, weight_gradient(g, dy, x, groups, &axes)?);
        }
        Ok(())
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let per_input: usize = call.inputs()[1].shape()[1..].iter().product();
        Ok(Cost::of_one_pass(call).with_products(call.inputs()[0].len() as f64 * per_input as f64))
    }
}

register_op!(ConvTranspose);
