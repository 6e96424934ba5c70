//! Sliding windows, which convolution and pooling share: their attributes, their sizes, and unfolding (im2col).

use super::prelude::*;

/// The most spatial axes.
const MAX_AXES: usize = 3;

/// How a window slides over the spatial axes, for convolution and pooling.
///
/// Each setting has one value for all the spatial axes, or one for each.
#[derive(Clone, Debug, Default)]
pub struct Window(Attrs);

impl Window {
    /// A stride and a dilation of 1, and no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between neighbouring windows.
    #[must_use]
    pub fn stride(self, stride: &[usize]) -> Self {
        Self(self.0.with("stride", stride))
    }

    /// The distance between neighbouring taps of a window.
    #[must_use]
    pub fn dilation(self, dilation: &[usize]) -> Self {
        Self(self.0.with("dilation", dilation))
    }

    /// The padding at both ends. With two values for each axis, those of all the starts come first.
    #[must_use]
    pub fn padding(self, padding: &[i64]) -> Self {
        Self(self.0.with("padding", padding))
    }

    pub(crate) fn attrs(&self) -> Attrs {
        self.0.clone()
    }
}

/// One spatial axis of a convolution or a pooling.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WindowAxis {
    /// The size of the input.
    pub input: usize,
    /// The number of taps.
    pub kernel: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding before the input. A negative padding crops.
    pub before: i64,
    /// The padding after the input.
    pub after: i64,
    /// The number of windows.
    pub output: usize,
}

impl WindowAxis {
    /// An axis of one element, which stands for one that a call lacks.
    pub const UNIT: Self =
        Self { input: 1, kernel: 1, stride: 1, dilation: 1, before: 0, after: 0, output: 1 };

    /// The distance from a window's first tap to just past its last.
    pub fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The position in the input that a tap of a window reads. It lies outside the input in the padding.
    pub fn position(&self, window: usize, tap: usize) -> i64 {
        (window * self.stride + tap * self.dilation) as i64 - self.before
    }

    /// The padding after the input with which the last window ends exactly at the end.
    pub(super) fn exact_after(&self) -> i64 {
        self.position(self.output - 1, self.kernel - 1) + 1 - self.input as i64
    }

    /// Counts the windows. With `ceil`, a last one that overhangs the padding counts, unless it starts past the input.
    pub(super) fn count_windows(&mut self, ceil: bool) -> Result<()> {
        let padded = self.input as i64 + self.before + self.after;
        let stride = self.stride as i64;
        let room = padded - self.span() as i64 + if ceil { stride - 1 } else { 0 };
        ensure!(room >= 0, "a window of {} does not fit in {padded} padded positions", self.span());
        ensure!(
            self.input as i64 + self.before.abs() + self.after.abs() <= i32::MAX.into(),
            "the padded axis is too long"
        );
        self.output = (room / stride + 1) as usize;
        if ceil && self.output > 1 && self.position(self.output - 1, 0) >= self.input as i64 {
            self.output -= 1;
        }
        Ok(())
    }
}

/// An attribute with a value for each of `count` axes. Each is from `least` to 2^31 - 1.
pub(super) fn per_axis(call: &Call, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let given: &[i64] = call.attr(name)?;
    let is_allowed = |value: &i64| (least..=i32::MAX.into()).contains(value);
    ensure!(given.iter().all(is_allowed), "`{name}` cannot be {given:?}");
    let repeats_evenly = given.len() == 1 || name == "padding" && 2 * given.len() == count;
    ensure!(
        given.len() == count || repeats_evenly,
        "`{name}` needs 1 or {count} values, not {given:?}"
    );
    Ok(given.iter().copied().cycle().take(count).collect())
}

/// The sizes of the first input's spatial axes.
pub(super) fn spatial_sizes(call: &Call) -> Result<&[usize]> {
    let sizes = call.inputs()[0].shape().get(2..).unwrap_or_default();
    ensure!(
        (1..=MAX_AXES).contains(&sizes.len()),
        "the input must have a batch axis, a channel axis and 1 to {MAX_AXES} spatial axes"
    );
    Ok(sizes)
}

/// The spatial axes of a call, whose windows are yet to be counted.
pub(super) fn axes_of(call: &Call, kernel: &[usize]) -> Result<Vec<WindowAxis>> {
    let sizes = spatial_sizes(call)?;
    let count = sizes.len();
    ensure!(kernel.len() == count, "the kernel has {} spatial axes, not {count}", kernel.len());
    ensure!(!kernel.contains(&0), "the kernel is empty");
    let stride = per_axis(call, "stride", count, 1)?;
    let dilation = per_axis(call, "dilation", count, 1)?;
    let padding = per_axis(call, "padding", 2 * count, i32::MIN.into())?;
    let mut axes = Vec::new();
    for axis in 0..count {
        let window = WindowAxis {
            input: sizes[axis],
            kernel: kernel[axis],
            stride: stride[axis] as usize,
            dilation: dilation[axis] as usize,
            before: padding[axis],
            after: padding[count + axis],
            output: 0,
        };
        ensure!(window.span() <= TensorType::MAX_ELEMENTS, "the dilated kernel is too large");
        axes.push(window);
    }
    Ok(axes)
}

/// The `stride`, `dilation` and `padding` of these axes.
pub(super) fn attrs_of(axes: &[WindowAxis]) -> Attrs {
    let padding = axes.iter().map(|axis| axis.before).chain(axes.iter().map(|axis| axis.after));
    Attrs::new()
        .with("stride", &each(axes, |axis| axis.stride)[..])
        .with("dilation", &each(axes, |axis| axis.dilation)[..])
        .with("padding", &padding.collect::<Vec<_>>()[..])
}

/// One size of each axis.
pub(super) fn each(axes: &[WindowAxis], size: impl Fn(&WindowAxis) -> usize) -> Vec<usize> {
    axes.iter().map(size).collect()
}

/// The i32 vector `[0, step, 2 · step, …]`.
pub(super) fn multiples(g: &mut Graph, len: usize, step: usize) -> Result<Value> {
    let numbers = g.arange(len)?;
    Ok(expression!(g, mul(numbers, [step as i32])))
}

/// Replaces the axis `at` of `x` by the two axes `[kernel, output]`. The padding is `fill`.
pub(super) fn unfold_axis(
    g: &mut Graph,
    x: Value,
    at: usize,
    axis: &WindowAxis,
    fill: f32,
) -> Result<Value> {
    let fill = g.scalar(fill);
    let padded = super::pad::with_constant(g, x, at, [axis.before, axis.exact_after()], fill)?;
    if axis.kernel == 1 {
        let attrs = Attrs::new().with("axis", at).with("step", axis.stride);
        let kept = g.op("slice", &[padded], &attrs)?;
        let mut shape = g.ty(kept)?.shape().to_vec();
        shape.insert(at, 1);
        return g.reshape(kept, &shape);
    }
    let taps = multiples(g, axis.kernel, axis.dilation)?;
    let taps = g.reshape(taps, &[axis.kernel, 1])?;
    let starts = multiples(g, axis.output, axis.stride)?;
    let positions = g.add(taps, starts)?;
    g.take(padded, positions, at as i64)
}

/// im2col: from `[N, C, ..input]` to `[N, C, ..kernel, ..output]`.
pub(super) fn unfold(g: &mut Graph, mut x: Value, axes: &[WindowAxis], fill: f32) -> Result<Value> {
    for (number, axis) in axes.iter().enumerate().rev() {
        x = unfold_axis(g, x, 2 + number, axis, fill)?;
    }
    let taps = (0..axes.len()).map(|axis| 2 + 2 * axis);
    let windows = taps.clone().map(|axis| axis + 1);
    let order: Vec<usize> = [0, 1].into_iter().chain(taps).chain(windows).collect();
    g.transpose(x, &order)
}
