//! Normalisations. Their statistics are always f32, whatever `stash_type` asks for.

use super::prelude::*;
use super::shapes::flatten;
use super::{Mapping, along, distinct_axes, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("LayerNormalization", 17, 3, "axis epsilon stash_type", "`layer_norm`, or without a bias `rms_norm(x - sum(x) / n)`", Many(layer_norm)),
    op("RMSNormalization", 23, 2, "axis epsilon stash_type", "`rms_norm`", Float(rms_norm)),
    op("InstanceNormalization", 6, 3, "epsilon", "As `LayerNormalization`, over each plane", Float(instance_norm)),
    op("GroupNormalization", 18, 3, "epsilon num_groups stash_type", "As `LayerNormalization`, over each group", Float(group_norm)),
    op("BatchNormalization", 9, 5, "epsilon momentum training_mode", "`(x - mean) * (scale / sqrt(var + epsilon)) + B`", Many(batch_norm)),
    op("LpNormalization", 1, 1, "axis p", "With `z = x / max(a)`: `z / sum(abs(z))` or `z / sqrt(sum(z * z))`. A line of zeros stays", Float(lp_normalisation)),
    op("MeanVarianceNormalization", 9, 1, "axes epsilon", "With `c = x - mean(x)`: `c / (sqrt(mean(c * c)) + epsilon)`", Float(mean_variance)),
];

fn epsilon(n: &Node<'_>) -> Result<f32> {
    let stash = n.element_type("stash_type", Some(ElementType::F32))?;
    ensure!(stash.is_float(), "`stash_type` cannot be {stash}");
    n.float("epsilon", 1e-5)
}

fn reduce(g: &mut Builder<'_>, op: &str, x: Value, axes: &[usize]) -> Result<Value> {
    g.op(op, &[x], &Attrs::new().with("axis", axes).with("keepdims", true))
}

/// `x` less its mean, and that mean.
fn centre(g: &mut Builder<'_>, x: Value, axes: &[usize]) -> Result<(Value, Value)> {
    let mean = reduce(g, "mean", x, axes)?;
    Ok((g.sub(x, mean)?, mean))
}

fn mean_square(g: &mut Builder<'_>, x: Value, axes: &[usize]) -> Result<Value> {
    let squares = g.mul(x, x)?;
    reduce(g, "mean", squares, axes)
}

/// Divides each row of a matrix by its root mean square, after centring it if asked. The result has the shape of `input`,
/// to which `scale` and `bias` broadcast.
fn normalise(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    rows: &Operand,
    is_centred: bool,
    [scale, bias]: [Option<&Operand>; 2],
) -> Result<Value> {
    let shape = &n.input(0)?.shape;
    let width = rows.shape[1];
    for parameter in scale.iter().chain(&bias) {
        shape::expect_broadcast(&parameter.shape, shape)?;
    }
    // A parameter with one value for each column can be the norm's own, which changes no bit.
    let is_row =
        |parameter: &&Operand| parameter.len() == width && shape.ends_with(&parameter.shape);
    let row_scale = scale.filter(is_row);
    let row_bias = bias.filter(is_row).filter(|_| is_centred && row_scale.is_some());
    let weight = match row_scale {
        Some(scale) => g.value(&scale.reshape([width])?)?,
        None => g.full(&[width], 1.0)?,
    };
    let x = g.value(rows)?;
    let y = if let Some(bias) = row_bias {
        let bias = g.value(&bias.reshape([width])?)?;
        g.layer_norm(x, weight, bias, epsilon(n)?)?
    } else {
        let x = if is_centred { centre(g, x, &[1])?.0 } else { x };
        g.rms_norm(x, weight, epsilon(n)?)?
    };
    let mut y = g.view(y, shape)?;
    for (op, parameter, applied) in [("mul", scale, row_scale), ("add", bias, row_bias)] {
        if let (Some(parameter), None) = (parameter, applied) {
            let parameter = g.value(parameter)?;
            y = g.op(op, &[y, parameter], &Attrs::new())?;
        }
    }
    Ok(y)
}

fn layer_norm(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.float_input(0)?;
    let axis = input.axis(n.int("axis", -1)?)?;
    let rows = flatten(input, axis as i64)?;
    let y = normalise(g, n, &rows, true, [Some(n.input(1)?), n.optional(2)])?;
    let mut outputs = vec![g.computed(input.element, y)?];
    if n.wants(1) || n.wants(2) {
        let x = g.value(&rows)?;
        let (centred, mean) = centre(g, x, &[1])?;
        let variance = mean_square(g, centred, &[1])?;
        let inverse = expression!(g, div(1.0, sqrt(add(variance, [epsilon(n)?]))));
        let mut shape = input.shape.clone();
        shape[axis..].fill(1);
        for statistic in [mean, inverse] {
            outputs.push(
                g.computed(n.element_type("stash_type", Some(ElementType::F32))?, statistic)?
                    .reshape(&shape[..])?,
            );
        }
    }
    Ok(outputs)
}

fn rms_norm(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let input = n.input(0)?;
    if n.input(1)?.element != input.element {
        return Err(Error::unsupported("a scale of another type than the input is not supported"));
    }
    let rows = flatten(input, input.axis(n.int("axis", -1)?)? as i64)?;
    normalise(g, n, &rows, false, [Some(n.input(1)?), None])
}

/// An input with one value for each channel of the first, in a shape that broadcasts to that.
fn per_channel(n: &Node<'_>, input: usize) -> Result<Operand> {
    let shape = &n.input(0)?.shape;
    match shape.get(1) {
        Some(&channels) => n.input(input)?.reshape(along(shape.len(), 1, channels)),
        None => n.input(input)?.reshape(vec![1; shape.len()]),
    }
}

fn instance_norm(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let rows = flatten(n.input(0)?, 2)?;
    normalise(g, n, &rows, true, [Some(&per_channel(n, 1)?), Some(&per_channel(n, 2)?)])
}

fn group_norm(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let input = n.input(0)?;
    let groups = n.count("num_groups")?;
    ensure!(
        input.rank() >= 2 && input.shape[1].is_multiple_of(groups),
        "{groups} groups do not divide the channels"
    );
    let (images, channels, inner) = shape::around(&input.shape, 1);
    let rows = input.reshape([images * groups, channels / groups * inner])?;
    let mut parameters = Vec::new();
    for number in [1, 2] {
        // Opset 18 has one value for each group.
        parameters.push(if n.opset < 21 && n.input(number)?.len() == groups {
            let repeated = super::movement::broadcast(
                g,
                &n.input(number)?.reshape([groups, 1])?,
                &[groups, channels / groups],
            )?;
            repeated.reshape(along(input.rank(), 1, channels))?
        } else {
            per_channel(n, number)?
        });
    }
    normalise(g, n, &rows, true, [Some(&parameters[0]), Some(&parameters[1])])
}

fn batch_norm(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.float_input(0)?;
    let x = g.value(input)?;
    let mut parameter = |number: usize| g.value(&per_channel(n, number)?);
    let [scale, bias, mut mean, mut variance] =
        [parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?];
    let mut running = Vec::new();
    if n.flag("training_mode", false)? {
        let axes: Vec<usize> = (0..input.rank()).filter(|&axis| axis != 1).collect();
        let (centred, own_mean) = centre(g, x, &axes)?;
        let own_variance = mean_square(g, centred, &axes)?;
        let momentum = n.float("momentum", 0.9)?;
        for (number, old, own) in [(3, mean, own_mean), (4, variance, own_variance)] {
            let new = expression!(g, add(mul(old, [momentum]), mul(own, [1.0 - momentum])));
            running.push(
                g.computed(n.input(number)?.element, new)?.reshape(&n.input(number)?.shape[..])?,
            );
        }
        mean = own_mean;
        variance = own_variance;
    }
    let factor = expression!(g, div(scale, sqrt(add(variance, [epsilon(n)?]))));
    let y = expression!(g, add(mul(sub(x, mean), factor), bias));
    Ok([vec![g.computed(input.element, y)?], running].concat())
}

fn lp_normalisation(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let input = n.input(0)?;
    let axis = [input.axis(n.int("axis", -1)?)?];
    let p = n.int("p", 2)?;
    ensure!(p == 1 || p == 2, "`p` is 1 or 2, not {p}");
    if input.len() == 0 {
        return Ok(x);
    }
    let magnitudes = g.abs(x)?;
    let largest = reduce(g, "max", magnitudes, &axis)?;
    let is_zero = expression!(g, equal(largest, 0.0));
    let is_unscaled = expression!(g, bitwise_or(is_zero, equal(largest, [f32::INFINITY])));
    let scaled = expression!(g, div(x, select(is_unscaled, 1.0, largest)));
    let powers = if p == 1 { g.abs(scaled)? } else { g.mul(scaled, scaled)? };
    let sum = reduce(g, "sum", powers, &axis)?;
    let norm = if p == 1 { sum } else { g.sqrt(sum)? };
    Ok(expression!(g, div(scaled, select(is_zero, 1.0, norm))))
}

fn mean_variance(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let rank = n.input(0)?.rank();
    let mut axes = distinct_axes(n.ints("axes")?.unwrap_or(&[0, 2, 3]), rank)?;
    if axes.is_empty() {
        axes = (0..rank).collect();
    }
    let (centred, _) = centre(g, x, &axes)?;
    let variance = mean_square(g, centred, &axes)?;
    Ok(expression!(g, div(centred, add(sqrt(variance), [n.float("epsilon", 1e-9)?]))))
}
