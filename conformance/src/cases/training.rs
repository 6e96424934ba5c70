//! Losses, statistics, and the ops of gradients and updates.

use isobit_core::DType::{self, Bool, F32, I32};
use isobit_core::{Result, Tensor};

use super::around;
use crate::{Cases, Draw, Example};

pub(super) fn cases() -> Vec<Cases> {
    let mut all =
        vec![scatter_add(F32), scatter_add(I32), mul_sum(), add_products(), adamw(), histogram()];
    for op in ["mean", "mean_abs", "rms", "entropy"] {
        all.push(matrices(op, move |shape, draw| {
            let x = draw.floats(&shape)?;
            let axes: &[i64] = [&[-1][..], &[0], &[0, 1]][draw.below(3)];
            let example = Example::new([if op == "entropy" { sizes(&x)? } else { x }]);
            Ok(example.with("axis", axes).with("keepdims", draw.below(2) == 1))
        }));
    }
    for op in ["log_prob", "cross_entropy"] {
        all.push(matrices(op, |[rows, classes], draw| {
            let last = classes as i32 - 1;
            Ok(Example::new([
                draw.floats(&[rows, classes])?,
                draw.indices(&[rows], -last - 1..=last)?,
            ]))
        }));
    }
    for op in ["alignment", "l1_rate"] {
        all.push(matrices(op, |shape, draw| {
            let shapes = [&shape[..], &shape, &shape[..1], &shape[..1]];
            Ok(Example::new(
                shapes.map(|shape| draw.floats(shape)).into_iter().collect::<Result<Vec<_>>>()?,
            ))
        }));
    }
    all.extend([
        matrices("stop_gradient", |shape, draw| Ok(Example::new([draw.floats(&shape)?]))),
        matrices("mse_loss", |shape, draw| {
            Ok(Example::new([draw.floats(&shape)?, draw.floats(&shape)?]))
        }),
        matrices("quantile", |shape, draw| {
            let inputs = [draw.floats(&shape)?, draw.floats(&shape[1..])?, draw.floats(&[0])?];
            Ok(Example::new(&inputs[..1 + draw.below(3)])
                .with("q", [0.0, 0.5, 0.99, 1.0][draw.below(4)]))
        }),
        matrices("moving_average", |[a, b], draw| {
            let inputs = [
                sizes(&draw.floats(&[4, a, b])?)?,
                draw.floats(&[a, b])?,
                draw.tensor(Bool, &[b])?,
            ];
            Ok(Example::new(&inputs[..2 + draw.below(2)]))
        }),
    ]);
    all
}

/// For ops that are only decomposed, whose parts meet other sizes in their own cases. A kernel of a user's gets more.
fn matrices(
    op: &str,
    build: impl Fn([usize; 2], &mut Draw) -> Result<Example> + Send + Sync + 'static,
) -> Cases {
    Cases::new(op, "f32", build)
        .sizes([[5, 37]])
        .model_shapes([[1, 1], [40, 3]])
        .extended(
            around(&[64, 128, 256, 1024, 4096]).map(|n| [3, n]).chain([[300, 70], [2, 49_152]]),
        )
        .up_to([20, 40])
}

fn sizes(x: &Tensor) -> Result<Tensor> {
    Tensor::new(x.shape(), &x.values::<f32>()?.iter().map(|x| x.abs()).collect::<Vec<_>>())
}

/// Sizes are the table's rows and width, and the number of indices.
fn scatter_add(dtype: DType) -> Cases {
    Cases::new("scatter_add", dtype.name(), move |[rows, width, ids], draw| {
        let indices = draw.indices(&[ids], -(rows as i32)..=rows as i32 - 1)?;
        Ok(Example::new([
            draw.tensor(dtype, &[rows, width])?,
            indices,
            draw.tensor(dtype, &[ids, width])?,
        ]))
    })
    .sizes([[7, 21, 50]])
    .edges((0..=34).map(|size| [size + 1, size, 9]).chain([[4, 3, 0]]))
    .edges(around(&[1024]).map(|ids| [3, 2, ids]))
    .model_shapes([[300, 576, 40], [1, 300, 4]])
    .timed((dtype == DType::F32).then_some([300, 576, 512]))
    .limits([[151_936, 2, 2100]])
    .extended([[2100, 576, 700], [10, 576, 64], [3, 1100, 700]])
    .thorough([[500, 3, 65_537]])
    .up_to([100, 200, 100])
}

fn mul_sum() -> Cases {
    Cases::new("mul_sum", "f32", |shape: [usize; 2], draw| {
        Ok(Example::new([draw.floats(&shape)?, draw.floats(&shape)?]).batched(&[(0, 0), (1, 0)], 0))
    })
    .sizes([[9, 67], [3, 1025]])
    .edges((0..=40).chain(around(&[1024])).map(|n| [2, n]))
    .timed([[128, 1536]])
    .limits([[65_536, 2], [1, 151_936]])
    .extended([[521, 1100], [9, 33_000]])
    .up_to([40, 700])
}

/// Sizes are the sequences, and those of `[m, k] × [k, n]`.
fn add_products() -> Cases {
    Cases::new("add_products", "f32", |[sequences, m, k, n], draw| {
        Ok(Example::new([
            draw.floats(&[m, n])?,
            draw.floats(&[sequences, k, m])?,
            draw.floats(&[sequences, k, n])?,
        ]))
    })
    .sizes([[3, 7, 130, 19]])
    .edges((0..=18).map(|size| [2, size, 18 - size, 2 * size + 1]).chain([[0, 3, 4, 5]]))
    .edges(around(&[128, 256]).map(|k| [2, 5, k, 9]))
    .edges(around(&[192]).map(|m| [2, m, 3, 17]).chain(around(&[288, 576]).map(|n| [2, 7, 3, n])))
    .model_shapes([[2, 200, 100, 300]])
    .extended([[2, 521, 131, 70], [2, 9, 260, 4100], [33, 35, 140, 35]])
    .timed([[2, 576, 128, 576]])
    .up_to([4, 60, 300, 60])
}

fn adamw() -> Cases {
    Cases::new("adamw", "f32", |[n], draw| {
        let [w, m, v, gradient] = [(); 4].map(|()| draw.floats(&[n]));
        let (factors, apply) =
            (Tensor::new([4], &[0.7, 0.999, 0.01, 0.3])?, Tensor::scalar(draw.below(8) > 0));
        let example = Example::new([w?, m?, sizes(&v?)?, gradient?, factors, apply]);
        Ok(example.with("beta1", 0.8).with("beta2", 0.95).with("eps", [1e-8, 0.01][draw.below(2)]))
    })
    .sizes([[67], [1031]])
    .edges((0..=40).map(|n| [n]))
    .limits([[65_537]])
    .extended([[(1 << 20) + 70_001]])
}

fn histogram() -> Cases {
    Cases::new("histogram", "f32", |[n, form], draw| {
        let limits = [draw.floats(&[])?, Tensor::scalar(2.5), Tensor::scalar(1e30)];
        Ok(Example::new([draw.floats(&[n])?, limits[form % 3].clone()]))
    })
    .sizes([[300, 0], [300, 1]])
    .edges([0, 1, 63, 64, 65].into_iter().chain(around(&[1024])).map(|n| [n, 1]))
    // With the last form, every value falls in one bin.
    .limits([[16_320, 2], [16_321, 1], [70_001, 2]])
}
