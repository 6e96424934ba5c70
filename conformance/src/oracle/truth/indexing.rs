//! Gathers and scatters along any axis, padding and resampling, one output at a time.

use isobit_core::Attrs;

use super::{Array, axis, indices, integers};

pub(super) fn element(op: &str, x: &[Array], attrs: &Attrs, index: &[usize]) -> Option<f64> {
    let rank = x[0].shape.len();
    let place = |axis: usize, id: f64| id.rem_euclid(x[0].shape[axis] as f64) as usize;
    // The element of input 0 at `id` along an axis, which stands for `width` of the output's axes.
    let taken = |axis: usize, id: f64, width: usize| {
        x[0].at(&[&index[..axis], &[place(axis, id)], &index[axis + width..]].concat())
    };
    Some(match op {
        "take" => {
            let axis = axis(attrs, 0, rank);
            let width = x[1].shape.len();
            taken(axis, x[1].at(&index[axis..axis + width]), width)
        }
        "take_along_axis" => taken(axis(attrs, -1, rank), x[1].at(index), 1),
        "scatter" => {
            let axis = axis(attrs, 0, rank);
            let writers = indices(&x[1].shape).filter(|id| place(axis, x[1].at(id)) == index[axis]);
            match writers.last() {
                Some(id) => x[2].at(&[&index[..axis], &id, &index[axis + 1..]].concat()),
                None => x[0].at(index),
            }
        }
        "resample" => {
            let axis = axis(attrs, -1, rank);
            let [ids, weights] = [1, 2].map(|input| x[input].line(&[index[axis], 0], 1));
            ids.iter().zip(weights).map(|(&id, weight)| taken(axis, id, 1) * weight).sum()
        }
        "pad" => pad(x, attrs, index)?,
        _ => return None,
    })
}

fn pad(x: &[Array], attrs: &Attrs, index: &[usize]) -> Option<f64> {
    let padding = integers(attrs, "padding")?;
    let (starts, ends) = padding.split_at(padding.len() / 2);
    let mut source = index.to_vec();
    for (axis, (before, after)) in (index.len() - starts.len()..).zip(starts.iter().zip(ends)) {
        let first = (-before).max(0);
        let last = x[0].shape[axis] as i64 - 1 + after.min(&0);
        let mut at = index[axis] as i64 - before;
        while !(first..=last).contains(&at) {
            let end = at.clamp(first, last.max(first));
            at = match attrs.get("mode").unwrap_or("constant") {
                "constant" => return Some(x.get(1).map_or(0.0, |value| value.values[0])),
                "wrap" => at + (end - at).signum() * (last - first + 1),
                "reflect" if first < last => 2 * end - at,
                _ => end,
            };
        }
        source[axis] = at as usize;
    }
    Some(x[0].at(&source))
}
