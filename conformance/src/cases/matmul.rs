use isobit_core::DType::{self, BF16, F16, F32};

use super::{any_shape, around, broadcast_pair, part_of, patterns, ranks};
use crate::{Cases, Example};

pub(super) fn cases() -> Vec<Cases> {
    let mut all = Vec::new();
    for dtype in [F32, F16, BF16] {
        for flags in 0..8 {
            all.push(plain(dtype, [flags & 1 == 1, flags & 2 == 2], flags & 4 == 4));
        }
    }
    all.extend([F32, F16, BF16].map(batched_forms));
    all.extend([batched(), broadcast(), ranked(), vectors()]);
    all
}

/// Sizes are `m`, `k`, `n`.
fn plain(dtype: DType, [transpose_a, transpose_b]: [bool; 2], constant: bool) -> Cases {
    let flag = |set, name| if set { name } else { "" };
    let variant = [
        dtype.name(),
        flag(transpose_a, "-ta"),
        flag(transpose_b, "-tb"),
        flag(constant, "-constant"),
    ]
    .concat();
    let cases = Cases::new("matmul", &variant, move |[m, k, n], draw| {
        let a = draw.floats(&if transpose_a { [k, m] } else { [m, k] })?;
        let b = draw.tensor(dtype, &if transpose_b { [n, k] } else { [k, n] })?;
        let example =
            Example::new([a, b]).with("transpose_a", transpose_a).with("transpose_b", transpose_b);
        Ok(if constant { example.constant(1) } else { example }
            .batched(&[(0, transpose_a.into())], 0))
    })
    .sizes([[1, 131, 83], [14, 259, 19]])
    .edges([[2, 0, 3], [0, 4, 3], [3, 4, 0], [20, 0, 40], [33, 4, 1], [1, 1, 1]])
    .edges((1..=19).map(|m| [m, 9, 117]))
    .edges([[13, 700, 66], [200, 3, 5]])
    .ranges([[1, 300, 131], [37, 260, 70]])
    // A square constant has one type in both orientations, which its layout's key must tell apart.
    .extended([[1, 64, 64], [37, 64, 64], [131, 64, 64]])
    .extended([[70, 260, 70], [260, 131, 9], [2, 131, 2100], [3, 2100, 35]])
    .up_to([40, 600, 90]);

    // The forms in which models multiply get every tail and the large shapes.
    let weights = constant && transpose_b && !transpose_a;
    let activations = dtype == F32 && !constant && !transpose_a;
    if !weights && !activations {
        return cases.thorough([[200, 576, 192]]);
    }
    let is_timed = if weights { dtype == BF16 } else { !transpose_b };
    let cases = cases.timed([[1, 576, 1536], [128, 576, 1536]].into_iter().filter(|_| is_timed));
    // Enough outputs for a GPU's largest tiles. Two chunks are needed only once.
    let cases = cases.limits([[129, if weights && dtype == BF16 { 136 } else { 9 }, 8257]]);
    // Each pair of large dimensions meets, with more than one chunk of rule 3 (dot product) in each sum.
    let cases = cases
        .limits([[521, 260, 9], [13, 4100, 17], [5, 9, 17_000], [131, 260, 70]])
        .extended([
            [1, 260, 33_000],
            [3, 260, 8257],
            [1030, 1100, 17],
            [1, 16_500, 70],
            [7, 2100, 1100],
        ])
        .extended([[521, 131, 1100], [131, 1540, 200]]);
    let cases = cases
        .model_shapes([[1, 576, 192], [1, 1536, 576]])
        .edges(
            (1..=130)
                .chain(around(&[256, 384, 512]))
                .flat_map(|size| [[1 + size % 14, size, 17], [1 + size % 15, 5, size]]),
        )
        .edges(around(&[32, 64, 128, 192, 256]).map(|m| [m, 7, 33]))
        .limits([[65_536, 2, 1], [1, 2, 151_936], [1, 65_537, 2]])
        .thorough([[512, 576, 1536], [1, 576, 49_152], [8, 4096, 1024], [257, 1025, 257]]);
    if weights && dtype != BF16 { cases } else { cases.model_shapes([[19, 576, 576]]) }
}

/// Each operand in turn lacks batch axes, as the bits of `missing` say.
fn batched() -> Cases {
    Cases::new("matmul", "batched", |[m, k, n, missing], draw| {
        let size = |bit: usize, size| if missing >> bit & 1 == 1 { 1 } else { size };
        let a = draw.floats(&[size(0, 2), size(1, 3), m, k])?;
        let b = draw.floats(&[size(2, 2), size(3, 3), k, n][missing >> 2 & 1..])?;
        Ok(Example::new([a, b]).batched(&[(0, 2)], 2))
    })
    .model_shapes((0..16).map(|missing| [7, 130, 18, missing]))
    .extended([0, 3, 6, 12].map(|missing| [70, 260, 131, missing]))
    .up_to([20, 300, 40, 15])
}

/// Every way in which four batch axes can broadcast.
fn broadcast() -> Cases {
    Cases::new("matmul", "broadcast", |[pattern], draw| {
        let [a, b] = broadcast_pair(4, pattern);
        Ok(Example::new([
            draw.floats(&[a, vec![3, 7]].concat())?,
            draw.floats(&[b, vec![7, 5]].concat())?,
        ]))
    })
    .extended(patterns(4))
}

/// Batches in each of the four orientations, as `q · kᵀ` and gradients have them.
fn batched_forms(dtype: DType) -> Cases {
    Cases::new("matmul", &format!("batched-{dtype}"), move |[m, k, n, form], draw| {
        let (transpose_a, transpose_b) = (form & 1 == 1, form & 2 == 2);
        let a = draw.floats(&if transpose_a { [3, k, m] } else { [3, m, k] })?;
        let b = draw.tensor(dtype, &if transpose_b { [3, n, k] } else { [3, k, n] })?;
        let example =
            Example::new([a, b]).with("transpose_a", transpose_a).with("transpose_b", transpose_b);
        Ok(example.batched(&[(0, 0), (1, 0)], 0))
    })
    .sizes([[3, 20, 5, 2]])
    .model_shapes((0..4).flat_map(|form| [[1, 64, 35, form], [15, 140, 18, form]]))
}

/// Up to four batch axes. The matrices are square, so that the operands can also be one tensor.
fn ranked() -> Cases {
    Cases::new("matmul", "ranks", |[rank, form], draw| {
        let batch = any_shape(rank.saturating_sub(2), draw)?;
        let [a, b] = [1, 2].map(|narrow| {
            [if form == narrow { part_of(&batch, draw) } else { batch.clone() }, vec![5, 5]]
                .concat()
        });
        Ok(Example::new([draw.floats(&a)?, draw.floats(&b)?]).with("transpose_b", rank % 2 == 0))
    })
    .sizes([[2, 0], [3, 0]])
    .model_shapes(ranks(2))
}

/// The forms that the builder rewrites: vectors, and batches that share one matrix.
fn vectors() -> Cases {
    Cases::new("matmul", "rewritten", |[k, form], draw| {
        let (a, b): (&[usize], &[usize]) = match form % 5 {
            0 => (&[k], &[k]),
            1 => (&[k], &[2, k, 5]),
            2 => (&[2, 3, k], &[k]),
            3 => (&[2, 3, k], &[k, 5]),
            _ => {
                return Ok(Example::new([draw.tensor(F16, &[3, k])?, draw.tensor(BF16, &[k, 2])?]));
            }
        };
        Ok(Example::new([draw.floats(a)?, draw.floats(b)?]))
    })
    .model_shapes((0..5).flat_map(|form| [[140, form], [0, form]]))
}
