//! Padding and cropping of the last axes, with a constant or with the tensor's own elements.

use super::formula::Formula;
use super::prelude::*;

const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("padding", AttrKind::Ints),
    AttrSpec::new("mode", AttrKind::Text).or("constant"),
];

/// The element of an axis of `size` that stands at a position outside it.
type Extension = fn(position: i64, size: i64) -> i64;

fn extension(mode: &str) -> Result<Option<Extension>> {
    Ok(Some(match mode {
        "constant" => return Ok(None),
        "edge" => |position, size| position.clamp(0, size - 1),
        "wrap" => i64::rem_euclid,
        "reflect" => |position, size| {
            let period = (2 * size - 2).max(1);
            let within = position.rem_euclid(period);
            within.min(period - within)
        },
        _ => {
            return Err(Error::invalid(format!(
                "`mode` is constant, edge, reflect or wrap, not {mode}"
            )));
        }
    }))
}

fn pad(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let dtype = common_dtype(call.inputs(), &[F32, I32, Bool])?;
    let rank = call.inputs()[0].rank();
    let padding: &[i64] = call.attr("padding")?;
    let count = padding.len() / 2;
    ensure!(
        padding.len() == 2 * count && count <= rank,
        "`padding` needs the starts and then the ends of up to {rank} axes, not {padding:?}"
    );
    ensure!(
        padding.iter().all(|&size| i32::try_from(size).is_ok()),
        "`padding` cannot be {padding:?}"
    );
    let extension = extension(call.attr("mode")?)?;
    let fill = match inputs.get(1) {
        Some(&fill) => {
            ensure!(extension.is_none(), "only the mode `constant` takes a value");
            ensure!(call.inputs()[1].len() == 1, "the value must be one element");
            g.reshape(fill, &[])?
        }
        None => g.constant(Tensor::zeros(TensorType::new(dtype, [])?)?),
    };

    let mut x = inputs[0];
    for (number, axis) in (rank - count..rank).enumerate() {
        let ends = [padding[number], padding[count + number]];
        x = match extension {
            Some(extension) => with_own_elements(g, x, axis, ends, extension)?,
            None => with_constant(g, x, axis, ends, fill)?,
        };
    }
    Ok(vec![x])
}

/// Pads or crops both ends of one axis. Output `i` is `x[i - before]` if there is such an element, and otherwise `fill`.
pub(super) fn with_constant(
    g: &mut Graph,
    x: Value,
    axis: usize,
    [before, after]: [i64; 2],
    fill: Value,
) -> Result<Value> {
    let shape = g.ty(x)?.shape().to_vec();
    let size = shape[axis] as i64;
    let padded = size + before + after;
    ensure!(padded >= 0, "axis {axis} has only {size} elements to crop");
    let start = (-before).clamp(0, size);
    let end = (size + after).clamp(start, size);
    let leading = before.clamp(0, padded);
    let trailing = padded - leading - (end - start);

    let mut parts = vec![g.slice(x, axis as i64, start, end)?];
    if leading > 0 {
        parts.insert(0, g.broadcast_to(fill, &shape::resized(&shape, axis, leading as usize))?);
    }
    if trailing > 0 {
        parts.push(g.broadcast_to(fill, &shape::resized(&shape, axis, trailing as usize))?);
    }
    if parts.len() == 1 { Ok(parts[0]) } else { g.concat(&parts, axis as i64) }
}

/// Crops one axis, and then extends what is left.
fn with_own_elements(
    g: &mut Graph,
    x: Value,
    axis: usize,
    ends: [i64; 2],
    extension: Extension,
) -> Result<Value> {
    let [crop_before, crop_after] = ends.map(|size| (-size).max(0));
    let [before, after] = ends.map(|size| size.max(0));
    let size = g.ty(x)?.shape()[axis] as i64 - crop_before - crop_after;
    ensure!(size > 0 || size == 0 && before + after == 0, "axis {axis} has no elements to extend");
    let kept = g.slice(x, axis as i64, crop_before, crop_before + size)?;
    if before + after == 0 {
        return Ok(kept);
    }
    let ty = TensorType::new(I32, [(before + size + after) as usize])?;
    let positions = g.constant(integers(ty, |i| extension(i as i64 - before, size) as i32)?);
    g.take(kept, positions, axis as i64)
}

register_op!(const { Formula::new("pad", 1..=2, pad).with_attributes(ATTRIBUTES) });
