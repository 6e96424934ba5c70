//! Convolution and pooling, one output at a time.

use isobit_core::Attrs;

use super::{Array, descending, indices, integers, max};

/// The settings of a call, with one value for each spatial axis.
struct Slides {
    stride: Vec<i64>,
    dilation: Vec<i64>,
    before: Vec<i64>,
    after: Vec<i64>,
}

impl Slides {
    fn new(attrs: &Attrs, axes: usize) -> Self {
        let mut before = repeated(attrs, "padding", 0, 2 * axes);
        let after = before.split_off(axes);
        let stride = repeated(attrs, "stride", 1, axes);
        Self { stride, dilation: repeated(attrs, "dilation", 1, axes), before, after }
    }

    fn position(&self, window: &[usize], tap: &[usize]) -> Vec<i64> {
        let along = |axis: usize| {
            window[axis] as i64 * self.stride[axis] + tap[axis] as i64 * self.dilation[axis]
                - self.before[axis]
        };
        (0..tap.len()).map(along).collect()
    }
}

fn repeated(attrs: &Attrs, name: &str, default: i64, count: usize) -> Vec<i64> {
    integers(attrs, name).unwrap_or(vec![default]).into_iter().cycle().take(count).collect()
}

/// The element of a plane at a position, unless that is in the padding.
fn read(x: &Array, plane: [usize; 2], position: &[i64]) -> Option<f64> {
    let mut index = plane.to_vec();
    for (&at, &size) in position.iter().zip(&x.shape[2..]) {
        index.push(usize::try_from(at).ok().filter(|&at| at < size)?);
    }
    Some(x.at(&index))
}

pub(super) fn element(op: &str, x: &[Array], attrs: &Attrs, index: &[usize]) -> Option<f64> {
    match op {
        "conv" => Some(conv(&x[0], &x[1], attrs, index)),
        "conv_transpose" => conv_transpose(&x[0], &x[1], attrs, index),
        "max_pool" | "argmax_pool" | "avg_pool" => pool(op, &x[0], attrs, index),
        _ => None,
    }
}

fn conv(x: &Array, weight: &Array, attrs: &Attrs, index: &[usize]) -> f64 {
    let slides = Slides::new(attrs, index.len() - 2);
    let group = index[1] / (weight.shape[0] / attrs.get("groups").unwrap_or(1));
    let product = |place: Vec<usize>| {
        let plane = [index[0], group * weight.shape[1] + place[0]];
        let input = read(x, plane, &slides.position(&index[2..], &place[1..]));
        input.unwrap_or(0.0) * weight.at(&[&[index[1]], &place[..]].concat())
    };
    indices(&weight.shape[1..]).map(product).sum()
}

/// Each input adds its products with the kernel where `conv` would have read them. Which zeros meet an infinity
/// depends on the method, so the result is then `None`.
fn conv_transpose(x: &Array, weight: &Array, attrs: &Attrs, index: &[usize]) -> Option<f64> {
    if !x.values.iter().chain(&weight.values).all(|value| value.is_finite()) {
        return None;
    }
    let slides = Slides::new(attrs, index.len() - 2);
    let channels = weight.shape[0] / attrs.get("groups").unwrap_or(1);
    let first_channel = index[1] / weight.shape[1] * channels;
    let mut total = 0.0;
    for tap in indices(&weight.shape[2..]) {
        let first_reads = slides.position(&vec![0; tap.len()], &tap);
        let source = |axis: usize| {
            let distance = index[2 + axis] as i64 - first_reads[axis];
            if distance % slides.stride[axis] == 0 { distance / slides.stride[axis] } else { -1 }
        };
        let source: Vec<i64> = (0..tap.len()).map(source).collect();
        for channel in first_channel..first_channel + channels {
            let factor = weight.at(&[&[channel, index[1] % weight.shape[1]], &tap[..]].concat());
            total += read(x, [index[0], channel], &source).unwrap_or(0.0) * factor;
        }
    }
    Some(total)
}

fn pool(op: &str, x: &Array, attrs: &Attrs, index: &[usize]) -> Option<f64> {
    let sizes = &x.shape[2..];
    let slides = Slides::new(attrs, sizes.len());
    let kernel: Vec<usize> =
        repeated(attrs, "kernel", 1, sizes.len()).into_iter().map(|size| size as usize).collect();
    let positions: Vec<_> =
        indices(&kernel).map(|tap| slides.position(&index[2..], &tap)).collect();
    let (inside, values): (Vec<&Vec<i64>>, Vec<f64>) = positions
        .iter()
        .filter_map(|position| Some((position, read(x, [index[0], index[1]], position)?)))
        .unzip();
    match op {
        "max_pool" => Some(max(&values)),
        // Where the maximum is -∞, it ties with the padding.
        "argmax_pool" => (max(&values) != f64::NEG_INFINITY).then(|| {
            let best = inside[descending(&values)[0]];
            best.iter().zip(sizes).fold(0, |flat, (&at, &size)| flat * size as i64 + at) as f64
        }),
        _ => {
            let is_padded = |position: &&Vec<i64>| {
                (0..sizes.len())
                    .all(|axis| position[axis] < sizes[axis] as i64 + slides.after[axis])
            };
            let count = if attrs.get("count_include_pad").unwrap_or(true) {
                positions.iter().filter(is_padded).count()
            } else {
                values.len()
            };
            Some(values.iter().sum::<f64>() / count as f64)
        }
    }
}
