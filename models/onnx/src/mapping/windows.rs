//! Convolution and pooling.

use super::prelude::*;
use super::{Mapping, along, op, sizes};

/// The most that a kernel size, a stride, a dilation or a padding can be.
const MAX_SETTING: i64 = 1 << 20;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Conv", 1, 3, "auto_pad dilations group kernel_shape pads strides", "`conv`, and then `add` of the bias", Float(conv)),
    op("ConvTranspose", 1, 3, "auto_pad dilations group kernel_shape output_padding output_shape pads strides", "`conv_transpose`, and then `add` of the bias", Float(conv_transpose)),
    op("CausalConvWithState", 27, 4, "activation dilation", "`Conv` of the state and the input, and then any `silu`", Many(causal_conv)),
    op("MaxPool", 1, 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", "`max_pool`, and `argmax_pool`", Many(max_pool)),
    op("AveragePool", 7, 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", "`avg_pool`", Float(average_pool)),
    op("LpPool", 2, 1, "auto_pad ceil_mode dilations kernel_shape p pads strides", "The root of `conv` of `a^p` with ones. Powers are `pow`, but for p = 1 and 2", Float(lp_pool)),
    op("GlobalAveragePool", 1, 1, "", "`sum(x) / n`", Float(|g, n, x| global(g, n, x, "mean"))),
    op("GlobalMaxPool", 1, 1, "", "`max`", Float(|g, n, x| global(g, n, x, "max"))),
    op("GlobalLpPool", 2, 1, "p", "As `LpPool`, with `sum`", Float(|g, n, x| lp_norm(g, n, x, |g, powers| global(g, n, powers, "sum")))),
    op("LRN", 1, 1, "alpha beta bias size", "`x / pow(bias + alpha * avg_pool(x * x), beta)`, along the channels", Float(lrn)),
];

/// A node's window along each spatial axis.
struct WindowAttributes {
    inputs: Vec<i64>,
    kernel: Vec<i64>,
    stride: Vec<i64>,
    dilation: Vec<i64>,
    /// All the starts, and then all the ends.
    padding: Vec<i64>,
    auto_pad: &'static str,
}

/// An attribute of `count` values, none below `least`, which is also the default.
fn setting(n: &Node<'_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = n
        .ints(name)?
        .filter(|values| !values.is_empty())
        .map_or_else(|| vec![least; count], Vec::from);
    ensure!(values.len() == count, "`{name}` has {} values, not {count}", values.len());
    ensure!(
        values.iter().all(|value| (least..=MAX_SETTING).contains(value)),
        "`{name}` must be from {least} to {MAX_SETTING}"
    );
    Ok(values)
}

impl WindowAttributes {
    /// A convolution's kernel is that of its `weight`.
    fn of(n: &Node<'_>, weight: Option<&Operand>) -> Result<Self> {
        let spatial = |operand: &Operand| {
            operand.shape.iter().skip(2).map(|&size| size as i64).collect::<Vec<_>>()
        };
        let inputs = spatial(n.input(0)?);
        let count = inputs.len();
        let listed = n.ints("kernel_shape")?;
        let kernel = match weight {
            Some(weight) => spatial(weight),
            None => listed
                .map(|_| setting(n, "kernel_shape", count, 1))
                .ok_or_else(|| Node::missing("kernel_shape"))??,
        };
        ensure!(
            count > 0 && kernel.len() == count,
            "its input and its kernel differ in their number of spatial axes"
        );
        ensure!(
            listed.is_none_or(|listed| listed == kernel),
            "`kernel_shape` is not that of the weight"
        );
        let auto_pad =
            n.choice("auto_pad", &["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""])?;
        let padding = setting(n, "pads", 2 * count, 0)?;
        let is_padded = padding.iter().any(|&amount| amount != 0);
        ensure!(
            !is_padded || matches!(auto_pad, "NOTSET" | ""),
            "it has both `pads` and `auto_pad`"
        );
        let stride = setting(n, "strides", count, 1)?;
        let dilation = setting(n, "dilations", count, 1)?;
        Ok(Self { inputs, kernel, stride, dilation, padding, auto_pad })
    }

    /// The settings of a convolution or a pooling, with `auto_pad` applied.
    fn sliding(n: &Node<'_>, weight: Option<&Operand>) -> Result<Self> {
        let mut settings = Self::of(n, weight)?;
        for axis in 0..settings.inputs.len() {
            if settings.is_same() {
                let size = settings.inputs[axis];
                let stride = settings.stride[axis];
                let total = (size - 1).div_euclid(stride) * stride + settings.span(axis) - size;
                settings.split_padding(axis, total.max(0));
            }
        }
        Ok(settings)
    }

    fn is_same(&self) -> bool {
        self.auto_pad.starts_with("SAME")
    }

    fn span(&self, axis: usize) -> i64 {
        (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }

    /// Divides an axis's padding between its ends. An odd element goes to the end only under `SAME_UPPER`.
    fn split_padding(&mut self, axis: usize, total: i64) {
        let before = if self.auto_pad == "SAME_UPPER" { total / 2 } else { total - total / 2 };
        // A negative total extends a transposed convolution's output, which happens at the end.
        self.padding[axis] = before.max(0);
        self.padding[self.inputs.len() + axis] = total - before.max(0);
    }

    fn attrs(&self) -> Attrs {
        Attrs::new()
            .with("stride", &self.stride[..])
            .with("dilation", &self.dilation[..])
            .with("padding", &self.padding[..])
    }

    /// `auto_pad` decides the output's size alone.
    fn pool_attrs(&self, n: &Node<'_>) -> Result<Attrs> {
        let rounds_up = n.flag("ceil_mode", false)? && matches!(self.auto_pad, "NOTSET" | "");
        Ok(self.attrs().with("kernel", &self.kernel[..]).with("ceil_mode", rounds_up))
    }
}

/// Applies a convolution op to `x` and the node's weight, and adds any bias.
fn convolve(g: &mut Builder<'_>, n: &Node<'_>, op: &str, x: Value, attrs: &Attrs) -> Result<Value> {
    Node::expect_alike(n.input(0)?, n.input(1)?)?;
    let weight = g.value(n.input(1)?)?;
    let y = g.op(op, &[x, weight], attrs)?;
    let Some(bias) = n.optional(2) else { return Ok(y) };
    let shape = g.shape(y)?;
    let bias = g.value(&bias.reshape(along(shape.len(), 1, shape[1]))?)?;
    g.add(y, bias)
}

fn conv(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let attrs = WindowAttributes::sliding(n, Some(n.input(1)?))?.attrs();
    convolve(g, n, "conv", x, &attrs.with("groups", n.int("group", 1)?))
}

fn conv_transpose(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let mut settings = WindowAttributes::of(n, Some(n.input(1)?))?;
    let count = settings.inputs.len();
    let extra = setting(n, "output_padding", count, 0)?;
    // Some exporters put the batch and the channels in front.
    let wanted = n
        .ints("output_shape")?
        .map(|shape| sizes(&shape[shape.len().saturating_sub(count)..]))
        .transpose()?;
    ensure!(
        wanted.as_ref().is_none_or(|shape| shape.len() == count),
        "`output_shape` needs {count} sizes"
    );
    for (axis, extra) in extra.into_iter().enumerate() {
        let stretched = settings.inputs[axis] * settings.stride[axis];
        let natural = stretched - settings.stride[axis] + settings.span(axis) + extra;
        if let Some(wanted) = &wanted {
            settings.split_padding(axis, natural - wanted[axis] as i64);
        } else if settings.is_same() {
            settings.split_padding(axis, natural - stretched);
        }
        settings.padding[count + axis] -= extra;
    }
    convolve(g, n, "conv_transpose", x, &settings.attrs().with("groups", n.int("group", 1)?))
}

fn causal_conv(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.float_input(0)?;
    let (&[batch, channels, len], &[_, _, taps @ (1..)]) =
        (&input.shape[..], &n.input(1)?.shape[..])
    else {
        return Err(Error::invalid("its input and its weight must have 3 axes"));
    };
    let dilation = n.int("dilation", 1)?;
    ensure!((1..=MAX_SETTING).contains(&dilation), "`dilation` must be from 1 to {MAX_SETTING}");
    let state_shape = [batch, channels, (taps - 1) * dilation as usize];
    let state = match n.optional(3) {
        Some(state) => g.value(state)?,
        None => g.full(&state_shape, 0.0)?,
    };
    ensure!(g.shape(state)? == state_shape, "its state must have the shape {state_shape:?}");
    let x = g.value(input)?;
    let joined = g.concat(&[state, x], 2)?;
    let attrs = Attrs::new().with("dilation", dilation).with("groups", channels);
    let mut y = if len == 0 { x } else { convolve(g, n, "conv", joined, &attrs)? };
    if n.choice("activation", &["none", "silu", "swish"])? != "none" {
        y = g.silu(y)?;
    }
    let next_state = g.slice(joined, 2, len as i64, i64::MAX)?;
    Ok(vec![g.computed(input.element, y)?, g.moved(input.element, next_state)?])
}

fn max_pool(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.input(0)?;
    ensure!(
        input.element.is_float() || input.element.size() == 1,
        "it does not take {}",
        input.element
    );
    let attrs = WindowAttributes::sliding(n, None)?.pool_attrs(n)?;
    let x = g.value(input)?;
    let x = g.cast(x, F32)?;
    let y = g.op("max_pool", &[x], &attrs)?;
    let y = g.cast(y, input.element.dtype().widened())?;
    let mut outputs = vec![g.moved(input.element, y)?];
    if n.wants(1) {
        let mut places = g.op("argmax_pool", &[x], &attrs)?;
        let spatial = &input.shape[2..];
        if n.flag("storage_order", false)? {
            let reversed: Vec<usize> = spatial.iter().rev().copied().collect();
            let numbers = g.arange(spatial.iter().product())?;
            let numbers = g.reshape(numbers, &reversed)?;
            let column_major = g.op("transpose", &[numbers], &Attrs::new())?;
            let table = g.flatten(column_major)?;
            places = g.gather(table, places)?;
        }
        let planes = g.arange(input.shape[0] * input.shape[1])?;
        let planes = g.reshape(planes, &[&input.shape[..2], &vec![1; spatial.len()]].concat())?;
        let flat =
            expression!(g, add(mul(planes, [spatial.iter().product::<usize>() as i32]), places));
        outputs.push(g.moved(ElementType::I64, flat)?);
    }
    Ok(outputs)
}

fn average_pool(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let settings = WindowAttributes::sliding(n, None)?;
    let counts_padding = n.flag("count_include_pad", false)?;
    let y =
        g.op("avg_pool", &[x], &settings.pool_attrs(n)?.with("count_include_pad", counts_padding))?;
    // PyTorch and onnxruntime do not count the part of a window that overhangs the padding, and ONNX's own cases do.
    // PyTorch settles it for its exports, but it has no dilated average.
    let outputs = g.shape(y)?;
    let count = settings.inputs.len();
    let is_disputed = |axis: usize| {
        let covered = (outputs[2 + axis] as i64 - 1) * settings.stride[axis] + settings.span(axis);
        settings.dilation[axis] > 1
            && covered
                > settings.inputs[axis] + settings.padding[axis] + settings.padding[count + axis]
    };
    if counts_padding && (0..count).any(is_disputed) {
        return Err(Error::unsupported(
            "`count_include_pad` with `dilations` and `ceil_mode` is not supported, since runtimes disagree on it",
        ));
    }
    Ok(y)
}

/// The p-th root of `add_up(|x|^p)`.
fn lp_norm(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    x: Value,
    add_up: impl Fn(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let p = n.int("p", 2)?;
    ensure!(p > 0, "`p` cannot be {p}");
    let powers = match p {
        1 => g.abs(x)?,
        2 => g.mul(x, x)?,
        _ => expression!(g, pow(abs(x), [p as f32])),
    };
    let sum = add_up(g, powers)?;
    Ok(match p {
        1 => sum,
        2 => g.sqrt(sum)?,
        _ => expression!(g, pow(sum, [1.0 / p as f32])),
    })
}

fn lp_pool(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let mut settings = WindowAttributes::sliding(n, None)?;
    // Only its shape is used, which says how far `ceil_mode` extends the padding.
    let pooled = g.op("max_pool", &[x], &settings.pool_attrs(n)?)?;
    let output_shape = g.shape(pooled)?;
    let count = settings.inputs.len();
    for axis in 0..count {
        let covered =
            (output_shape[2 + axis] as i64 - 1) * settings.stride[axis] + settings.span(axis);
        settings.padding[count + axis] = covered - settings.inputs[axis] - settings.padding[axis];
    }
    let shape = &n.input(0)?.shape;
    lp_norm(g, n, x, |g, powers| {
        let planes = g.reshape(powers, &[&[shape[0] * shape[1], 1], &shape[2..]].concat())?;
        let ones = g.full(&[vec![1, 1], sizes(&settings.kernel)?].concat(), 1.0)?;
        let sums = g.op("conv", &[planes, ones], &settings.attrs())?;
        g.reshape(sums, &output_shape)
    })
}

fn global(g: &mut Builder<'_>, n: &Node<'_>, x: Value, op: &str) -> Result<Value> {
    let spatial: Vec<usize> = (2..n.input(0)?.rank()).collect();
    g.op(op, &[x], &Attrs::new().with("axis", &spatial[..]).with("keepdims", true))
}

fn lrn(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let shape = &n.input(0)?.shape;
    ensure!(shape.len() >= 2, "its input must have a channel axis");
    let size = n.count("size")? as i64;
    ensure!(size <= MAX_SETTING, "`size` must be from 1 to {MAX_SETTING}");
    let (images, channels, inner) = shape::around(shape, 1);
    let squares = g.mul(x, x)?;
    let squares = g.reshape(squares, &[images, 1, channels, inner])?;
    let attrs = Attrs::new()
        .with("kernel", &[size, 1][..])
        .with("padding", &[(size - 1) / 2, 0, size / 2, 0][..]);
    let means = g.op("avg_pool", &[squares], &attrs)?;
    let means = g.reshape(means, shape)?;
    let base = expression!(g, add([n.float("bias", 1.0)?], mul([n.float("alpha", 1e-4)?], means)));
    Ok(expression!(g, div(x, pow(base, [n.float("beta", 0.75)?]))))
}
