//! `GridSample`: each output is a weighted sum of the pixels around a position that another input gives.

use super::prelude::*;
use super::{Mapping, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("GridSample", 16, 2, "align_corners mode padding_mode", "`take_along_axis` of each neighbour, then `mul` and `add`, along the last axis first. Up to 3 spatial axes", Float(grid_sample)),
];

/// One neighbour along one axis, for every output.
struct Tap {
    /// Its position, within the axis.
    index: Value,
    /// Whether it lies in the image and not in padding of zeros.
    is_inside: Value,
    weight: Value,
}

/// How positions along one axis are found.
struct Sampler {
    size: f32,
    aligns_corners: bool,
    padding: &'static str,
}

impl Sampler {
    /// From a coordinate in -1 to 1 to a position in pixels.
    fn position(&self, g: &mut Builder<'_>, coordinate: Value) -> Result<Value> {
        let shifted = expression!(g, add(coordinate, 1.0));
        Ok(if self.aligns_corners {
            expression!(g, mul(mul(shifted, 0.5), [self.size - 1.0]))
        } else {
            expression!(g, mul(sub(mul(shifted, [self.size]), 1.0), 0.5))
        })
    }

    /// The tap at a whole position, which may lie outside the image.
    fn tap(&self, g: &mut Builder<'_>, mut position: Value, weight: Value) -> Result<Tap> {
        let last = self.size - 1.0;
        if self.padding == "reflection" {
            // The mirrors stand at the centres of the outer pixels, or else at their outer edges.
            let margin = if self.aligns_corners { 0.0 } else { 0.5 };
            let period = g.scalar((2.0 * last + 4.0 * margin).max(1.0));
            let distance = expression!(g, abs(add(position, [margin])));
            let periods = g.div(distance, period)?;
            let periods = g.round(periods, "floor")?;
            let within = expression!(g, sub(distance, mul(periods, period)));
            position = expression!(g, sub(minimum(within, sub(period, within)), [margin]));
        }
        let clamped = expression!(g, minimum(maximum(position, 0.0), [last]));
        let is_inside =
            if self.padding == "zeros" { g.equal(clamped, position)? } else { g.scalar(true) };
        Ok(Tap { index: g.cast(clamped, I32)?, is_inside, weight })
    }

    fn taps(&self, g: &mut Builder<'_>, coordinate: Value, mode: &str) -> Result<Vec<Tap>> {
        let position = self.position(g, coordinate)?;
        let base = g.round(position, if mode == "nearest" { "nearest" } else { "floor" })?;
        let fraction = g.sub(position, base)?;
        let rest = expression!(g, sub(1.0, fraction));
        let weights = match mode {
            "nearest" => vec![(0.0, g.scalar(1.0))],
            "linear" | "bilinear" => vec![(0.0, rest), (1.0, fraction)],
            _ => vec![
                (-1.0, far_cubic(g, fraction)?),
                (0.0, near_cubic(g, fraction)?),
                (1.0, near_cubic(g, rest)?),
                (2.0, far_cubic(g, rest)?),
            ],
        };
        let mut taps = Vec::new();
        for (offset, weight) in weights {
            let position = expression!(g, add(base, [offset]));
            taps.push(self.tap(g, position, weight)?);
        }
        Ok(taps)
    }
}

/// Keys's cubic filter with a = -0.75, at a distance `x` of up to 1.
fn near_cubic(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    Ok(expression!(g, add(mul(mul(sub(mul(1.25, x), 2.25), x), x), 1.0)))
}

/// The same at a distance of `1 + x`.
fn far_cubic(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    let rest = expression!(g, sub(1.0, x));
    Ok(expression!(g, mul(mul(mul([-0.75], x), rest), rest)))
}

/// Interpolates along the axes that remain. `flat` is the row-major position along those before them.
fn interpolate(
    g: &mut Builder<'_>,
    planes: Value,
    axes: &[(usize, Vec<Tap>)],
    flat: Value,
) -> Result<Value> {
    let Some(((size, taps), later)) = axes.split_first() else {
        let shape = shape::resized(&g.shape(planes)?, 2, g.shape(flat)?[2]);
        let ids = g.broadcast_to(flat, &shape)?;
        return g.take_along_axis(planes, ids, 2);
    };
    let mut sum = g.scalar(0.0);
    for &Tap { index, is_inside, weight } in taps {
        let flat = expression!(g, add(mul(flat, [*size as i32]), index));
        let value = interpolate(g, planes, later, flat)?;
        sum = expression!(g, add(sum, select(is_inside, mul(weight, value), 0.0)));
    }
    Ok(sum)
}

fn grid_sample(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let shape = &n.input(0)?.shape;
    let grid = n.float_input(1)?;
    let count = shape.len().saturating_sub(2);
    let fits = (1..=3).contains(&count)
        && grid.rank() == shape.len()
        && grid.shape[0] == shape[0]
        && grid.shape[count + 1] == count;
    ensure!(
        fits && !shape[2..].contains(&0),
        "a grid of {:?} does not fit an input of {shape:?}",
        grid.shape
    );
    let mode = n.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = n.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let aligns_corners = n.flag("align_corners", false)?;

    let output_sizes = &grid.shape[1..=count];
    let outputs = output_sizes.iter().product();
    let coordinates = g.value(grid)?;
    let mut axes = Vec::new();
    for (axis, &size) in shape[2..].iter().enumerate() {
        // The grid has the last axis's coordinate first.
        let column = (count - 1 - axis) as i64;
        let coordinate = g.slice(coordinates, -1, column, column + 1)?;
        let coordinate = g.reshape(coordinate, &[shape[0], 1, outputs])?;
        axes.push((
            size,
            Sampler { size: size as f32, aligns_corners, padding }.taps(g, coordinate, mode)?,
        ));
    }
    let planes = g.reshape(x, &[shape[0], shape[1], shape[2..].iter().product()])?;
    let origin = g.scalar(0);
    let y = interpolate(g, planes, &axes, origin)?;
    g.reshape(y, &[&shape[..2], output_sizes].concat())
}
