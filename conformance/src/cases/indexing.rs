//! Gathers and scatters along any axis, padding and resampling.

use isobit_core::DType::{self, Bool, F32, I32};
use isobit_core::{Result, Tensor};

use crate::{Cases, Draw, Example};

pub(super) fn cases() -> Vec<Cases> {
    let mut all = vec![resample()];
    for dtype in [F32, I32, Bool] {
        let take = along_axis("take", dtype, move |shape, axis, count, draw| {
            Ok(vec![draw.tensor(dtype, &shape)?, indices(&[2, count], shape[axis], draw)?])
        });
        let along = along_axis("take_along_axis", dtype, move |shape, axis, count, draw| {
            let ids = indices(&resized(shape, axis, count), shape[axis], draw)?;
            Ok(vec![draw.tensor(dtype, &shape)?, ids])
        });
        let scatter = along_axis("scatter", dtype, move |shape, axis, count, draw| {
            let source = draw.tensor(dtype, &resized(shape, axis, count))?;
            Ok(vec![draw.tensor(dtype, &shape)?, indices(&[count], shape[axis], draw)?, source])
        });
        // The rows of the output span several tasks.
        let take = take.limits((dtype == F32).then_some([40, 30, 9, 1, 70]));
        all.extend([take, along, scatter, pad(dtype)]);
    }
    all
}

fn resized(mut shape: [usize; 3], axis: usize, size: usize) -> [usize; 3] {
    shape[axis] = size;
    shape
}

/// Indices into an axis of `size`, from both ends.
fn indices(shape: &[usize], size: usize, draw: &mut Draw) -> Result<Tensor> {
    isobit_core::ensure!(size > 0, "the axis is empty");
    draw.indices(shape, -(size as i32)..=size as i32 - 1)
}

/// Sizes are a shape, an axis, and the number of indices.
fn along_axis(
    op: &str,
    dtype: DType,
    inputs: impl Fn([usize; 3], usize, usize, &mut Draw) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Cases {
    Cases::new(op, dtype.name(), move |[a, b, c, axis, count], draw| {
        Ok(Example::new(inputs([a, b, c], axis % 3, count, draw)?).with("axis", axis % 3))
    })
    .sizes((dtype == F32).then_some([3, 5, 7, 1, 6]))
    .model_shapes((0..3).map(|axis| [4, 5, 6, axis, 9]))
    .edges([[2, 3, 4, 1, 0], [0, 3, 4, 1, 2], [2, 3, 0, 1, 2], [1, 1, 1, 2, 1]])
    .extended([[70, 67, 69, 0, 30], [70, 67, 69, 1, 130], [70, 67, 69, 2, 5]])
}

/// Sizes are the last two axes, and the mode. The fifth mode is `constant` with a value.
fn pad(dtype: DType) -> Cases {
    Cases::new("pad", dtype.name(), move |[height, width, mode], draw| {
        let mut inputs = vec![draw.tensor(dtype, &[2, height, width])?];
        if mode % 5 == 4 {
            inputs.push(draw.tensor(dtype, &[])?);
        }
        let padding = [0; 4].map(|_| draw.below(9) as i64 - 1);
        let mode = ["constant", "edge", "reflect", "wrap", "constant"][mode % 5];
        Ok(Example::new(inputs).with("padding", &padding[..]).with("mode", mode))
    })
    .sizes((dtype == F32).then_some([3, 5, 4]))
    .model_shapes((0..5).map(|mode| [3, 6, mode]))
}

/// Sizes are the input's and the output's along the axis, the taps, and the axis.
fn resample() -> Cases {
    Cases::new("resample", "f32", |[size, outputs, taps, axis], draw| {
        let x = draw.floats(&resized([2, 3, 5], axis % 3, size))?;
        let ids = indices(&[outputs, taps], size, draw)?;
        Ok(Example::new([x, ids, draw.floats(&[outputs, taps])?]).with("axis", axis % 3))
    })
    .sizes([[5, 9, 2, 2]])
    .model_shapes([[7, 3, 4, 0], [4, 8, 1, 1], [4, 3, 0, 1]])
    .extended([[9, 2, 131, 2]])
}
