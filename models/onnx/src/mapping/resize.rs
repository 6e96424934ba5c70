//! `Resize` and `Upsample`, one axis at a time. The host computes each axis's taps with single f64 operations.

use isobit_core::Tensor;

use super::prelude::*;
use super::{Mapping, along, distinct_axes, expect_table, op, sizes};

/// The most inputs that one output is made from along an axis, which only antialiasing can approach.
const MAX_TAPS: usize = 4096;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op(
        "Resize", 10, 4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        "For each axis that changes, in ascending order, `take` or `resample`. The weights are computed in f64 and rounded to f32, and so is the quotient by the scale for `nearest`. Integers take only `nearest`",
        One(resize),
    ),
    op("Upsample", 9, 2, "mode", "As `Resize` at opset 10", One(resize)),
];

/// How one axis changes.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    scale: f64,
    /// The part of the input that `tf_crop_and_resize` keeps, from 0 to 1.
    region: [f64; 2],
}

impl Axis {
    /// The position in the input that an output stands for.
    ///
    /// For `nearest`, the quotient by the scale is rounded to f32, as PyTorch and onnxruntime have it. Otherwise a scale
    /// such as 1/3, which f32 holds a little too large, would leave it just below the pixel that is meant.
    fn source(&self, coordinates: &str, output: usize, is_nearest: bool) -> f64 {
        let unscaled = |position: f64| {
            let quotient = position / self.scale;
            if is_nearest { f64::from(quotient as f32) } else { quotient }
        };
        let position = output as f64;
        let last = self.input as f64 - 1.0;
        let steps = self.output as f64 - 1.0;
        let centred = unscaled(position + 0.5) - 0.5;
        let [start, end] = self.region;
        match coordinates {
            "align_corners" | "pytorch_half_pixel" if self.output == 1 => 0.0,
            "align_corners" => position * last / steps,
            "asymmetric" => unscaled(position),
            "tf_half_pixel_for_nn" => unscaled(position + 0.5),
            "tf_crop_and_resize" if self.output == 1 => (end - start) * last / 2.0 + start * last,
            "tf_crop_and_resize" => position * (end - start) * last / steps + start * last,
            "half_pixel_symmetric" => {
                let size = self.input as f64;
                size / 2.0 * (1.0 - self.output as f64 / (self.scale * size)) + centred
            }
            _ => centred,
        }
    }

    fn clamp(&self, position: f64) -> i32 {
        position.clamp(0.0, self.input as f64 - 1.0) as i32
    }
}

/// An optional input of numbers. Early opsets give an empty tensor for one that is absent.
fn numbers(g: &mut Builder<'_>, n: &Node<'_>, input: usize) -> Result<Option<Vec<f64>>> {
    n.optional(input)
        .filter(|operand| operand.len() > 0)
        .map(|operand| g.numbers(operand))
        .transpose()
}

/// The axes that the node names, in ascending order.
fn axes(g: &mut Builder<'_>, n: &Node<'_>, crops: bool) -> Result<Vec<(usize, Axis)>> {
    let shape = &n.input(0)?.shape;
    let named = n
        .ints("axes")?
        .map_or_else(|| Ok((0..shape.len()).collect()), |axes| distinct_axes(axes, shape.len()))?;
    let inputs: Vec<f64> = named.iter().map(|&axis| shape[axis] as f64).collect();
    let scales = numbers(g, n, if n.opset < 11 { 1 } else { 2 })?;
    let (scales, outputs): (Vec<f64>, Vec<f64>) = match (scales, numbers(g, n, 3)?) {
        (Some(scales), None) if scales.len() == named.len() => {
            // The product is rounded to f32 as exporters assume, so that 0.6 of 5 is 3.
            let output =
                |(&scale, &size): (&f64, &f64)| f64::from((scale as f32 * size as f32).floor());
            let outputs = scales.iter().zip(&inputs).map(output).collect();
            (scales, outputs)
        }
        (None, Some(outputs)) if outputs.len() == named.len() => {
            let ratios = outputs.iter().zip(&inputs).map(|(output, input)| output / input);
            let common = match n
                .choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?
            {
                "not_larger" => ratios.clone().reduce(f64::min),
                "not_smaller" => ratios.clone().reduce(f64::max),
                _ => None,
            };
            match common {
                Some(scale) => {
                    inputs.iter().map(|input| (scale, (scale * input + 0.5).floor())).unzip()
                }
                None => (ratios.collect(), outputs),
            }
        }
        _ => {
            return Err(Error::invalid(format!(
                "it needs either scales or sizes, for {} axes",
                named.len()
            )));
        }
    };
    let outputs = sizes(&outputs.iter().map(|&size| size as i64).collect::<Vec<_>>())?;
    let region =
        if crops { numbers(g, n, 1)?.ok_or_else(|| Node::missing("roi"))? } else { Vec::new() };
    ensure!(
        !crops || region.len() == 2 * named.len(),
        "`roi` needs a start and an end for {} axes",
        named.len()
    );

    let mut axes = Vec::new();
    for (number, &axis) in named.iter().enumerate() {
        let region =
            if crops { [region[number], region[named.len() + number]] } else { [0.0, 1.0] };
        let change =
            Axis { input: shape[axis], output: outputs[number], scale: scales[number], region };
        if change.input == change.output
            && (change.scale == 1.0 || change.input == 0)
            && region == [0.0, 1.0]
        {
            continue;
        }
        let is_valid = change.input > 0
            && (change.scale > 0.0 || change.output == 0)
            && change.scale.is_finite();
        ensure!(
            is_valid && region.iter().all(|end| end.is_finite()),
            "axis {axis} cannot be scaled by {}",
            change.scale
        );
        axes.push((axis, change));
    }
    axes.sort_by_key(|&(axis, _)| axis);
    Ok(axes)
}

fn nearest(g: &mut Builder<'_>, n: &Node<'_>, axis: &Axis, sources: &[f64]) -> Result<Value> {
    let round: fn(f64) -> f64 = match n
        .choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
    {
        // Opset 10 has no such attribute. This is how onnxruntime, which defined the op then, rounds.
        _ if n.opset < 11 && axis.scale < 1.0 => f64::ceil,
        _ if n.opset < 11 => f64::floor,
        "round_prefer_floor" => |x| (x - 0.5).ceil(),
        "round_prefer_ceil" => |x| (x + 0.5).floor(),
        "floor" => f64::floor,
        _ => f64::ceil,
    };
    let ids = shape::integers(TensorType::new(I32, [sources.len()])?, |output| {
        axis.clamp(round(sources[output]))
    })?;
    Ok(g.constant(ids))
}

/// The indices and the weights of a linear filter, or of Keys's cubic one.
fn filter(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    axis: &Axis,
    sources: &[f64],
    is_cubic: bool,
) -> Result<[Value; 2]> {
    let a = f64::from(n.float("cubic_coeff_a", -0.75)?);
    let weight = |distance: f64| match distance.abs() {
        x if !is_cubic => (1.0 - x).max(0.0),
        x if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a,
        _ => 0.0,
    };
    let is_antialiased = n.flag("antialias", false)?;
    let excludes_outside = n.flag("exclude_outside", false)?;
    let squeeze = if is_antialiased { axis.scale.min(1.0) } else { 1.0 };
    let reach = ((if is_cubic { 2.0 } else { 1.0 }) / squeeze).ceil();
    ensure!(
        2.0 * reach <= MAX_TAPS as f64,
        "it needs {} taps, and the limit is {MAX_TAPS}",
        2.0 * reach
    );
    let taps = 2 * reach as usize;
    expect_table(sources.len() as f64 * taps as f64)?;

    let mut ids = Vec::new();
    let mut weights = Vec::new();
    for &source in sources {
        let positions = (0..taps).map(|tap| source.ceil() - reach + tap as f64);
        let is_excluded =
            |position: f64| excludes_outside && !(0.0..axis.input as f64).contains(&position);
        let raw = positions.clone().map(|position| {
            if is_excluded(position) { 0.0 } else { weight((position - source) * squeeze) }
        });
        let total: f64 = if is_antialiased || excludes_outside { raw.clone().sum() } else { 1.0 };
        ids.extend(positions.map(|position| axis.clamp(position)));
        weights.extend(raw.map(|weight| (weight / total) as f32));
    }
    let shape = [sources.len(), taps];
    Ok([g.constant(Tensor::new(shape, &ids)?), g.constant(Tensor::new(shape, &weights)?)])
}

fn resize(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    const COORDINATES: &[&str] = &[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let mode = n.choice("mode", &["nearest", "linear", "cubic"])?;
    let input = if mode == "nearest" { n.input(0)? } else { n.float_input(0)? };
    let coordinates = if n.opset < 11 {
        if let Some(name) = n.attributes.keys().filter(|&&name| name != "mode").min() {
            return Err(Error::invalid(format!("`{name}` is not an attribute before opset 11")));
        }
        "asymmetric"
    } else {
        n.choice("coordinate_transformation_mode", COORDINATES)?
    };
    let crops = coordinates == "tf_crop_and_resize";

    let mut x = g.value(input)?;
    let mut outside_masks = Vec::new();
    for (number, axis) in axes(g, n, crops)? {
        let sources: Vec<f64> = (0..expect_table(axis.output as f64)?)
            .map(|output| axis.source(coordinates, output, mode == "nearest"))
            .collect();
        x = if mode == "nearest" || sources.is_empty() {
            let ids = nearest(g, n, &axis, &sources)?;
            g.take(x, ids, number as i64)?
        } else {
            let [ids, weights] = filter(g, n, &axis, &sources, mode == "cubic")?;
            g.resample(x, ids, weights, number as i64)?
        };
        if crops {
            let is_outside: Vec<bool> = sources
                .iter()
                .map(|&source| source < 0.0 || source > axis.input as f64 - 1.0)
                .collect();
            outside_masks.push(
                g.constant(Tensor::new(along(input.rank(), number, axis.output), &is_outside)?),
            );
        }
    }
    for is_outside in outside_masks {
        let fill = g.scalar(n.float("extrapolation_value", 0.0)?);
        let fill = g.cast(fill, input.element.dtype())?;
        x = g.select(is_outside, fill, x)?;
    }
    g.computed(input.element, x)
}
