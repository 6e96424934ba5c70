//! Convolution, by rule 11 (windows): each output is one dot product over its channels and taps.

use super::prelude::*;
use super::window::{self, WindowAxis, each};

/// The most elements that the decomposition unfolds at a time, unless one row of windows has more.
const MAX_UNFOLDED_ELEMENTS: usize = 1 << 23;

pub(super) const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("stride", AttrKind::Ints).or("1"),
    AttrSpec::new("padding", AttrKind::Ints).or("0"),
    AttrSpec::new("dilation", AttrKind::Ints).or("1"),
    AttrSpec::new("groups", AttrKind::Int).or("1"),
];

/// The dimensions of a convolution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvShape {
    /// The images in the batch.
    pub images: usize,
    /// The groups of channels.
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group.
    pub filters: usize,
    /// The spatial axes.
    pub axes: Vec<WindowAxis>,
}

impl ConvShape {
    /// The dimensions of a call of `conv` or `conv_chain`.
    pub fn of(call: &Call) -> Result<Self> {
        let (groups, mut axes) = groups_and_axes(call)?;
        let x = call.inputs()[0].shape();
        let weight = call.inputs()[1].shape();
        ensure!(
            x[1] == weight[1] * groups,
            "the input has {} channels, but the weight has {} in each of {groups} groups",
            x[1],
            weight[1]
        );
        for axis in &mut axes {
            axis.count_windows(false)?;
        }
        Ok(Self { images: x[0], groups, channels: weight[1], filters: weight[0] / groups, axes })
    }

    /// The taps of one channel's window.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    fn output_shape(&self) -> Vec<usize> {
        [vec![self.images, self.groups * self.filters], each(&self.axes, |axis| axis.output)]
            .concat()
    }
}

/// What `conv` and `conv_transpose` check alike. The groups divide the weight's first axis.
pub(super) fn groups_and_axes(call: &Call) -> Result<(usize, Vec<WindowAxis>)> {
    common_dtype(&call.inputs()[..2], &[F32])?;
    let weight = call.inputs()[1].shape();
    let axes = window::axes_of(call, weight.get(2..).unwrap_or_default())?;
    let groups: usize = call.attr("groups")?;
    let is_divided =
        (1..=TensorType::MAX_ELEMENTS).contains(&groups) && weight[0].is_multiple_of(groups);
    ensure!(is_divided, "{groups} groups do not divide the weight's first axis");
    Ok((groups, axes))
}

struct Conv;

impl Op for Conv {
    fn name(&self) -> &str {
        "conv"
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=2
    }

    fn attributes(&self) -> &[AttrSpec] {
        ATTRIBUTES
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(F32, ConvShape::of(call)?.output_shape())
    }

    /// Unfolds and multiplies a few images, or a few rows of one, at a time. No output depends on the cut.
    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let dims = ConvShape::of(call)?;
        if dims.channels == 0 || call.outputs()[0].is_empty() {
            return Ok(vec![g.full(&dims.output_shape(), 0.0)?]);
        }
        let rows = dims.axes[0].output;
        let row_windows: usize = dims.axes[1..].iter().map(|axis| axis.output).product();
        let row_elements = (dims.groups * dims.channels * dims.taps()).saturating_mul(row_windows);
        let rows_per_tile = (MAX_UNFOLDED_ELEMENTS / row_elements).max(1);
        let images_per_tile = (rows_per_tile / rows).max(1);

        let weight =
            g.reshape(inputs[1], &[dims.groups, dims.filters, dims.channels * dims.taps()])?;
        let mut batches = Vec::new();
        for image in (0..dims.images).step_by(images_per_tile) {
            let images = g.slice(inputs[0], 0, image as i64, (image + images_per_tile) as i64)?;
            let mut tiles = Vec::new();
            for row in (0..rows).step_by(rows_per_tile) {
                let mut axes = dims.axes.clone();
                axes[0].before -= (row * axes[0].stride) as i64;
                axes[0].output = rows_per_tile.min(rows - row);
                // The other axes are unfolded first, so the tile's rows are cut out before that.
                let zero = g.scalar(0.0);
                let band = super::pad::with_constant(
                    g,
                    images,
                    2,
                    [axes[0].before, axes[0].exact_after()],
                    zero,
                )?;
                axes[0].input = g.ty(band)?.shape()[2];
                axes[0].before = 0;
                tiles.push(multiply_unfolded(g, band, weight, &axes)?);
            }
            batches.push(join(g, &tiles, 2)?);
        }
        Ok(vec![join(g, &batches, 0)?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let mut dims = ConvShape::of(backward.call())?;
        for axis in &mut dims.axes {
            axis.after = axis.exact_after();
        }
        let [x, weight] = [0, 1].map(|input| backward.inputs()[input]);
        let dy = backward.upstream()[0];
        if backward.wants(0) {
            let attrs = window::attrs_of(&dims.axes).with("groups", dims.groups);
            backward.give(0, g.op("conv_transpose", &[dy, weight], &attrs)?);
        }
        if backward.wants(1) {
            backward.give(1, weight_gradient(g, x, dy, dims.groups, &dims.axes)?);
        }
        Ok(())
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        cost(call)
    }
}

pub(super) fn cost(call: &Call) -> Result<Cost> {
    let dims = ConvShape::of(call)?;
    let products = call.outputs()[0].len() as f64 * (dims.channels * dims.taps()) as f64;
    Ok(Cost::of_one_pass(call).with_products(products))
}

/// The convolution of `x` with a `weight` of `[groups, filters, channels · taps]`.
fn multiply_unfolded(g: &mut Graph, x: Value, weight: Value, axes: &[WindowAxis]) -> Result<Value> {
    let images = g.ty(x)?.shape()[0];
    let (groups, filters, inner) = shape::around(g.ty(weight)?.shape(), 1);
    let outputs = each(axes, |axis| axis.output);
    let columns = window::unfold(g, x, axes, 0.0)?;
    let columns = g.reshape(columns, &[images, groups, inner, outputs.iter().product()])?;
    let product = g.matmul(weight, columns)?;
    g.reshape(product, &[vec![images, groups * filters], outputs].concat())
}

fn join(g: &mut Graph, parts: &[Value], axis: i64) -> Result<Value> {
    match parts {
        &[whole] => Ok(whole),
        _ => g.concat(parts, axis),
    }
}

/// The gradient of a convolution's weight. It is itself a convolution, in which the images are the channels, `dy` is the
/// kernel, and stride and dilation change places. The last window of each axis must end exactly at the padding's end.
pub(super) fn weight_gradient(
    g: &mut Graph,
    x: Value,
    dy: Value,
    groups: usize,
    axes: &[WindowAxis],
) -> Result<Value> {
    let shape = g.ty(x)?.shape().to_vec();
    let images = shape[0];
    let channels = shape[1] / groups;
    let x = g.reshape(x, &[images, groups, channels, shape[2..].iter().product()])?;
    let x = g.transpose(x, &[2, 1, 0, 3])?;
    let x = g.reshape(x, &[&[channels, groups * images], &shape[2..]].concat())?;

    let swap_first_two: Vec<usize> = [1, 0].into_iter().chain(2..shape.len()).collect();
    let kernel = g.transpose(dy, &swap_first_two)?;
    let swap =
        |axis: &WindowAxis| WindowAxis { stride: axis.dilation, dilation: axis.stride, ..*axis };
    let axes: Vec<WindowAxis> = axes.iter().map(swap).collect();
    let gradient = g.op("conv", &[x, kernel], &window::attrs_of(&axes).with("groups", groups))?;
    g.transpose(gradient, &swap_first_two)
}

register_op!(Conv);
