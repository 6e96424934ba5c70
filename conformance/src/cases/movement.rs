use isobit_core::DType::{self, Bool, F32, I32};
use isobit_core::Result;

use super::{any_shape, around, part_of, ranks};
use crate::{Cases, Draw, Example};

pub(super) fn cases() -> Vec<Cases> {
    let mut all: Vec<_> = DType::PLAIN
        .iter()
        .flat_map(|&dtype| [gather(dtype, false), gather(dtype, true)])
        .collect();
    all.push(
        Cases::new("gather", "ranks", |[rows], draw| {
            let table = draw.floats(&[rows, 3, 2][..1 + rows % 3])?;
            Ok(Example::new([
                table,
                draw.indices(&[2, 3][..rows / 3 % 3], -(rows as i32)..=rows as i32 - 1)?,
            ]))
        })
        .edges((1..=9).map(|rows| [rows])),
    );
    for dtype in [F32, I32, Bool] {
        all.extend([
            three_axes("transpose", dtype, move |shape, form, draw| {
                let axes: [usize; 3] =
                    [[1, 0, 2], [0, 2, 1], [2, 1, 0], [1, 2, 0], [2, 0, 1], [0, 1, 2]][form % 6];
                Ok(Example::new([draw.tensor(dtype, &shape)?]).with("axes", &axes[..]))
            }),
            three_axes("broadcast_to", dtype, move |shape, form, draw| {
                let from =
                    [0, 1, 2].map(|axis| if (form + 1) >> axis & 1 == 1 { 1 } else { shape[axis] });
                Ok(Example::new([draw.tensor(dtype, &from[(form + 1) & 1..])?])
                    .with("shape", &shape[..]))
            }),
            three_axes("slice", dtype, move |shape, form, draw| {
                let size = shape[form % 3] as i64;
                let (start, end) = (
                    draw.below(size as usize / 3 + 1) as i64,
                    [-1, size - 1, size + 5][draw.below(3)],
                );
                let example = Example::new([draw.tensor(dtype, &shape)?])
                    .with("axis", form % 3)
                    .with("step", 1 + form / 3);
                Ok(example
                    .with("start", if draw.below(2) == 0 { start } else { start - size })
                    .with("end", end))
            }),
            three_axes("concat", dtype, move |shape, form, draw| {
                let sizes = [shape[form % 3], 2, 0, 1, 3, 1, 1, 2, 1, 1];
                let parts = sizes[..2 + form / 3 % 2 * 8]
                    .iter()
                    .map(|&size| draw.tensor(dtype, &resized(shape, form, size)));
                Ok(Example::new(parts.collect::<Result<Vec<_>>>()?).with("axis", form % 3))
            }),
            three_axes("write", dtype, move |shape, form, draw| {
                let size = shape[form % 3];
                let part = if form < 3 { size.min(1) } else { draw.below(size + 1) };
                let (target, position) =
                    (draw.tensor(dtype, &shape)?, draw.indices(&[], 0..=(size - part) as i32)?);
                Ok(Example::new([
                    target,
                    draw.tensor(dtype, &resized(shape, form, part))?,
                    position,
                ])
                .with("axis", form % 3))
            }),
            three_axes("reshape", dtype, move |shape, _, draw| {
                Ok(Example::new([draw.tensor(dtype, &shape)?])
                    .with("shape", &[shape[2].max(1) as i64, -1][..]))
            }),
        ]);
    }
    all.extend(["transpose", "broadcast_to", "slice", "concat", "write"].map(ranked));
    all.extend([every_permutation(), every_broadcast(), many_parts()]);
    all
}

/// More inputs than a word has bits, of which some are empty.
fn many_parts() -> Cases {
    Cases::new("concat", "many", |[count, axis], draw| {
        let part = |number: usize| draw.floats(&resized([2, 3, 5], axis, number % 7 % 4));
        Ok(Example::new((0..count).map(part).collect::<Result<Vec<_>>>()?).with("axis", axis % 3))
    })
    .extended([34, 70, 260].into_iter().flat_map(|count| [[count, 0], [count, 2]]))
}

/// Every order of five axes, by its number in the factorial system.
fn every_permutation() -> Cases {
    Cases::new("transpose", "orders", |[mut number], draw| {
        let mut left: Vec<usize> = (0..5).collect();
        let mut axes = Vec::new();
        for count in (1..=5).rev() {
            axes.push(left.remove(number % count));
            number /= count;
        }
        Ok(Example::new([draw.floats(&[2, 3, 2, 9, 8])?]).with("axes", &axes[..]))
    })
    .extended((0..120).map(|number| [number]))
}

/// Every choice of five axes to repeat.
fn every_broadcast() -> Cases {
    Cases::new("broadcast_to", "patterns", |[missing], draw| {
        let shape = [2, 3, 2, 5, 9];
        let from: [usize; 5] =
            std::array::from_fn(|axis| if missing >> axis & 1 == 1 { 1 } else { shape[axis] });
        Ok(Example::new([draw.floats(&from)?]).with("shape", &shape[..]))
    })
    .extended((1..32).map(|missing| [missing]))
}

/// Up to six axes, in any order or along any of them.
fn ranked(op: &'static str) -> Cases {
    Cases::new(op, "ranks", move |[rank, _], draw| {
        let shape = any_shape(rank.max(1), draw)?;
        let (axis, x) = (draw.below(shape.len()), draw.floats(&shape)?);
        let thin = draw.floats(&[&shape[..axis], &[1], &shape[axis + 1..]].concat())?;
        Ok(match op {
            "transpose" => {
                let mut axes: Vec<usize> = (0..shape.len()).collect();
                (1..axes.len()).for_each(|i| axes.swap(i, draw.below(i + 1)));
                Example::new([x]).with("axes", &axes[..])
            }
            "broadcast_to" => {
                let from = part_of(&shape, draw);
                Example::new([draw.floats(&from)?]).with("shape", &shape[..])
            }
            "slice" => Example::new([x]).with("axis", axis).with("start", 1).with("step", 1),
            "concat" => Example::new([thin, x]).with("axis", axis),
            _ => Example::new([x, thin, draw.indices(&[], 0..=shape[axis] as i32 - 1)?])
                .with("axis", axis),
        })
    })
    .model_shapes(ranks(1))
}

fn resized(mut shape: [usize; 3], form: usize, size: usize) -> [usize; 3] {
    shape[form % 3] = size;
    shape
}

/// Sizes are a shape and one of six forms, such as an axis or an order of axes.
fn three_axes(
    op: &str,
    dtype: DType,
    build: impl Fn([usize; 3], usize, &mut Draw) -> Result<Example> + Send + Sync + 'static,
) -> Cases {
    let forms = |[a, b, c]: [usize; 3]| (0..6).map(move |form| [a, b, c, form]);
    Cases::new(op, dtype.name(), move |[a, b, c, form], draw| build([a, b, c], form, draw))
        .sizes([[3, 5, 7, 1]])
        .model_shapes([[4, 5, 6], [9, 40, 64]].into_iter().flat_map(forms))
        .timed((dtype == F32).then_some([128, 24, 64, 0]))
        .edges(forms([2, 0, 3]))
        .edges((1..=66).chain(around(&[128, 256])).map(|n| [2, 3, n, n % 6]))
        .limits([[65_536, 2, 2, 0], [2, 2, 65_537, 2]])
        .extended([[521, 9, 64], [3, 260, 300], [70, 67, 69]].into_iter().flat_map(forms))
        .extended([[3, 8200, 64, 1], [3, 8200, 64, 4]])
        .thorough([[4097, 1, 4097, 2]])
        .up_to([20, 20, 70, 5])
}

/// Sizes are the table's rows and width, and the number of indices.
fn gather(dtype: DType, constant: bool) -> Cases {
    Cases::new(
        "gather",
        &format!("{dtype}{}", if constant { "-constant" } else { "" }),
        move |[rows, width, ids], draw| {
            let example = Example::new([
                draw.tensor(dtype, &[rows, width])?,
                draw.indices(&[ids], -(rows as i32)..=rows as i32 - 1)?,
            ]);
            Ok(if constant { example.constant(0) } else { example }.batched(&[(1, 0)], 0))
        },
    )
    .sizes([[37, 21, 50]])
    .edges((0..=66).map(|size| [size + 1, size, 9]).chain([[4, 3, 0]]))
    .model_shapes([[300, 576, 40]])
    .timed((constant && dtype == DType::BF16).then_some([1024, 1024, 128]))
    .limits([[151_936, 2, 65_537]])
    .extended([[33_000, 70, 521], [300, 4100, 70], [2100, 576, 700]])
    .up_to([100, 100, 100])
}
