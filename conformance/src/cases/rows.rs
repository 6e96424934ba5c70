//! Ops along an axis: reductions, softmax, norms, RoPE and sampling.

use isobit_core::DType::{self, F32, I32};
use isobit_core::{Result, Tensor, TensorType};

use super::{any_shape, around, part_of, ranks};
use crate::{Cases, Draw, Example};

const HIDDEN_SIZES: [usize; 14] =
    [64, 128, 384, 512, 576, 768, 896, 960, 1024, 1536, 2048, 3072, 4096, 5120];

pub(super) fn cases() -> Vec<Cases> {
    let mut all = Vec::new();
    let along: [(&[&str], &[DType]); 3] = [
        (&["sum", "max", "min", "argmax"], &[F32, I32]),
        (&["softmax", "log_softmax"], &[F32]),
        (&["cumsum"], &[I32]),
    ];
    for (ops, dtypes) in along {
        for &op in ops {
            for &dtype in dtypes {
                let cases = rows(op, dtype.name(), move |[rows, n], draw| {
                    Ok(Example::new([draw.tensor(dtype, &[rows, n])?]))
                });
                all.push(if op == "sum" {
                    cases.edges([[3, 0]]).limits([[1, (1 << 20) + 1025]])
                } else {
                    cases
                });
            }
            all.push(ranked(op, move |shape, draw| {
                Ok(Example::new([draw.tensor(dtypes[0], shape)?]))
            }));
            all.push(other_axis(op, dtypes[0], |example| example));
        }
    }
    all.extend([
        spread("sum", 0.0),
        spread("softmax", f32::NEG_INFINITY),
        spread("log_softmax", f32::NEG_INFINITY),
    ]);
    all.extend(
        ["max", "min", "argmax", "softmax", "log_softmax"].map(|op| peaks(op, |example| example)),
    );
    all.extend([
        masked("sum", 0.0),
        masked("softmax", f32::NEG_INFINITY),
        masked("log_softmax", f32::NEG_INFINITY),
    ]);
    all.push(peaks("top_k", |example| example.with("k", 3)));
    for op in ["sum", "max", "argmax"] {
        let several = move |[a, b, c]: [usize; 3], draw: &mut Draw| {
            Ok(Example::new([draw.floats(&[a, b, c])?])
                .with("axis", &[2i64, 0][..])
                .with("keepdims", true))
        };
        all.push(Cases::new(op, "several-axes", several).sizes([[5, 3, 231]]));
    }
    for (op, parameters) in [("rms_norm", 1), ("layer_norm", 2)] {
        all.push(ranked(op, move |shape, draw| {
            let row = &shape[shape.len() - 1..];
            Ok(Example::new(
                &[draw.floats(shape)?, draw.floats(row)?, draw.floats(row)?][..=parameters],
            ))
        }));
        all.push(rows(op, "f32", move |[rows, n], draw| {
            let inputs = [draw.floats(&[rows, n])?, draw.floats(&[n])?, draw.floats(&[n])?];
            Ok(Example::new(&inputs[..=parameters])
                .with("eps", [1e-5, 1e-6, 0.0, 0.25][draw.below(4)]))
        }));
    }
    all.push(rows("top_k", "f32", |[rows, n], draw| {
        let k = [n, n.min(1), n.min(40), draw.below(n + 1)][draw.below(4)];
        Ok(Example::new([draw.floats(&[rows, n])?]).with("k", k))
    }));
    let long_top_k = Cases::new("top_k", "long", |[rows, n, k], draw| {
        Ok(Example::new([draw.floats(&[rows, n])?]).with("k", k))
    });
    all.push(long_top_k.ranges([8, 40, 64, 300].map(|k| [2, 49_152, k])));
    all.push(other_axis("top_k", F32, |example| example.with("k", 1)));
    all.push(ranked("top_k", |shape, draw| Ok(Example::new([draw.floats(shape)?]).with("k", 2))));
    all.push(ranked("rope", |shape, draw| {
        let (row, leading) = (shape[shape.len() - 1], &shape[..shape.len() - 1]);
        let table = [part_of(leading, draw), vec![row / 2]].concat();
        Ok(Example::new([draw.floats(shape)?, draw.floats(&table)?, draw.floats(&table)?]))
    }));
    all.push(ranked("random_bits", |shape, draw| {
        Ok(Example::new([keys(shape, draw)?]).with("count", 5))
    }));
    all.push(ranked("sample", |shape, draw| {
        Ok(Example::new([draw.floats(shape)?, keys(shape, draw)?])
            .with("temperature", 1.0)
            .with("top_k", 4)
            .with("top_p", 1.0))
    }));
    all.extend([rope(), rope_broadcast(), random_bits()]);
    for (variant, temperature, top_k, top_p) in [
        ("greedy", 0.0, 0, 1.0),
        ("all", 0.8, 0, 1.0),
        ("top-k", 1.5, 5, 1.0),
        ("top-p", 1.0, 0, 0.9),
        ("both", 0.7, 40, 0.5),
    ] {
        let sample = Cases::new("sample", variant, move |[rows, n], draw| {
            let example = Example::new([
                draw.floats(&[rows, n])?,
                draw.indices(&[rows, 4], i32::MIN..=i32::MAX)?,
            ]);
            Ok(example
                .with("temperature", temperature)
                .with("top_k", top_k)
                .with("top_p", top_p)
                .batched(&[(0, 0), (1, 0)], 0))
        });
        all.push(
            sample
                .sizes([[9, 70]])
                .edges([[0, 3], [3, 1], [2, 1025]])
                .limits([[1, 49_152]])
                .up_to([9, 300]),
        );
    }
    all
}

fn rows(
    op: &str,
    variant: &str,
    build: impl Fn([usize; 2], &mut Draw) -> Result<Example> + Send + Sync + 'static,
) -> Cases {
    Cases::new(op, variant, move |sizes, draw| Ok(build(sizes, draw)?.batched(&[(0, 0)], 0)))
        .sizes([[33, 4], [9, 67], [3, 1025]])
        .edges((1..=130).chain(around(&[256, 1024, 2048])).map(|n| [2, n]).chain([[0, 5]]))
        .model_shapes([[17, 576], [1, 49_152]])
        .timed([[128, 1536]])
        .limits([[65_536, 2], [1, 151_936]])
        .limits([[67, 1100]])
        .extended([[521, 1100], [9, 33_000], [70, 4100], [4100, 67]])
        .ranges([[70, 576], [21, 36_000]])
        // Decoding has one row, and kernels have paths for the usual widths.
        .ranges(HIDDEN_SIZES.map(|n| [1, n]))
        .extended(HIDDEN_SIZES.map(|n| [37, n]).into_iter().chain((1..=70).map(|n| [1, n])))
        .thorough([[512, 1536], [65_537, 33], [2, (1 << 21) + 1]])
        .up_to([40, 700])
}

/// Each run of 128 columns has a 1 in just one row, among values that count for nothing. Sums are then
/// short enough for a narrow format's bound to notice any run that is left out.
fn spread(op: &str, nothing: f32) -> Cases {
    Cases::new(op, "spread", move |[rows, n], draw| {
        let (len, place) = (TensorType::new(F32, [rows, n])?.len(), draw.below(64));
        let value = |i: usize| {
            if i % n % 128 == place && i % n / 128 % rows == i / n { 1.0 } else { nothing }
        };
        Ok(Example::new([Tensor::new([rows, n], &(0..len).map(value).collect::<Vec<_>>())?]))
    })
    .limits([[2, 576], [2, 49_152]])
}

/// Each row has a run of a few thousand values that count for nothing, and that must still hold their places in the
/// sum.
fn masked(op: &str, nothing: f32) -> Cases {
    Cases::new(op, "masked", move |[rows, n], draw| {
        let mut values = draw.floats(&[rows, n])?.values::<f32>()?.to_vec();
        for row in values.chunks_mut(n.max(1)) {
            row[draw.below(n / 16)..n / 8].fill(nothing);
        }
        Ok(Example::new([Tensor::new([rows, n], &values)?]))
    })
    .extended([[64, 49_152]])
}

/// Rows whose extreme is their last element, their first, or between. The longest passes the largest vocabularies.
fn peaks(op: &'static str, finish: fn(Example) -> Example) -> Cases {
    Cases::new(op, "peaks", move |[rows, n], draw| {
        let mut values = draw.floats(&[rows, n])?.values::<f32>()?.to_vec();
        for (number, row) in values.chunks_mut(n.max(1)).enumerate() {
            let place = [n - 1, 0, n - 1 - draw.below(n.min(64)), draw.below(n)][number % 4];
            row[place] = if op == "min" { -120.0 } else { 120.0 };
        }
        Ok(finish(Example::new([Tensor::new([rows, n], &values)?])))
    })
    .limits([[4, 1100]])
    .extended([[8, 9000], [1, 49_152], [1, 270_001], [4, 270_001]])
}

/// Up to six axes, of which the last has an even size.
fn ranked(
    op: &str,
    build: impl Fn(&[usize], &mut Draw) -> Result<Example> + Send + Sync + 'static,
) -> Cases {
    Cases::new(op, "ranks", move |[rank, form], draw| {
        let shape = [any_shape(rank.max(1) - 1, draw)?, vec![6 + 14 * (form % 3)]].concat();
        build(&shape, draw)
    })
    .model_shapes(ranks(1))
}

/// A key for each row of `shape`.
fn keys(shape: &[usize], draw: &mut Draw) -> Result<Tensor> {
    draw.indices(&[&shape[..shape.len() - 1], &[4]].concat(), i32::MIN..=i32::MAX)
}

fn other_axis(op: &str, dtype: DType, finish: fn(Example) -> Example) -> Cases {
    Cases::new(op, "other-axis", move |[a, b, c], draw| {
        Ok(finish(
            Example::new([draw.tensor(dtype, &[a, b, c])?])
                .with("axis", [0, 1, -2, -3][draw.below(4)]),
        ))
    })
    .sizes([[4, 35, 3]])
    .up_to([40, 40, 9])
}

fn rope() -> Cases {
    Cases::new("rope", "f32", |[batch, heads, positions, half], draw| {
        // The angles are shared by all sequences, or differ between them.
        let (table, axis) = if draw.below(2) == 0 {
            (vec![positions, half], 0)
        } else {
            (vec![batch, 1, positions, half], 2)
        };
        let inputs = [
            draw.floats(&[batch, heads, positions, 2 * half])?,
            draw.floats(&table)?,
            draw.floats(&table)?,
        ];
        Ok(Example::new(inputs).batched(&[(0, 2), (1, axis), (2, axis)], 2))
    })
    .sizes([[2, 3, 9, 20]])
    .edges((0..=66).map(|half| [2, 2, 3, half]))
    .model_shapes([[1, 9, 1, 32], [1, 9, 70, 32]])
    .timed([[1, 9, 128, 32]])
    .limits([[1, 1, 65_536, 1]])
    .extended([[1, 9, 521, 32], [2, 33, 70, 64], [2, 3, 9, 300], [1, 3, 1100, 32]])
    .up_to([3, 5, 20, 70])
}

/// Every way in which the tables can broadcast. The axes are of one size, so that none can be known by its size.
fn rope_broadcast() -> Cases {
    Cases::new("rope", "broadcast", |[missing], draw| {
        let [a, b, c] = [0, 1, 2].map(|axis| if missing >> axis & 1 == 1 { 1 } else { 3 });
        let table = [a, b, c, 8];
        Ok(Example::new([draw.floats(&[3, 3, 3, 16])?, draw.floats(&table)?, draw.floats(&table)?]))
    })
    .limits((0..8).map(|missing| [missing]))
}

fn random_bits() -> Cases {
    Cases::new("random_bits", "i32", |[keys, count], draw| {
        Ok(Example::new([draw.indices(&[keys, 4], i32::MIN..=i32::MAX)?])
            .with("count", count)
            .batched(&[(0, 0)], 0))
    })
    .edges((0..=18).map(|count| [9, count]))
    .limits([[65_536, 1], [3, 65_537]])
    .up_to([9, 3000])
}
