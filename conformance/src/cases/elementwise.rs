use isobit_core::DType::{self, BF16, Bool, F16, F32, I32};
use isobit_core::Tensor;

use super::{PAST_THE_GRID, any_shape, around, broadcast_pair, part_of, patterns, ranks};
use crate::draw::EDGES;
use crate::{Cases, Example};

/// Ops, and the input types that each is tried with.
const SIGNATURES: &[(&[&str], &[&[DType]])] = &[
    (
        &["add", "sub", "mul", "maximum", "minimum", "equal", "less", "less_equal"],
        &[&[F32, F32], &[I32, I32]],
    ),
    (&["not_equal", "greater", "greater_equal"], &[&[F32, F32], &[I32, I32]]),
    (&["div"], &[&[F32, F32]]),
    (&["fma"], &[&[F32, F32, F32]]),
    (&["neg", "abs", "bitcast"], &[&[F32], &[I32]]),
    (
        &["sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "sigmoid", "silu", "relu", "gelu"],
        &[&[F32]],
    ),
    (&["leaky_relu"], &[&[F32]]),
    (&["select"], &[&[Bool, F32, F32], &[Bool, I32, I32], &[Bool, Bool, Bool]]),
    (&["bitwise_and", "bitwise_or", "bitwise_xor"], &[&[I32, I32], &[Bool, Bool]]),
    (&["shift_left", "shift_right", "shift_right_logical", "mul_high"], &[&[I32, I32]]),
    (&["copy"], &[&[F32], &[F16], &[Bool]]),
];

/// A name, the input types and the program. Those in the middle tempt a compiler to rewrite them.
const CHAINS: &[(&str, &[DType], &str)] = &[
    ("gate", &[F32, F32], "silu(0);mul(2,1)"),
    ("multiply-add", &[F32, BF16, F32], "mul(0,1);add(3,2)"),
    ("common-factor", &[F32, F32, F32], "mul(0,1);mul(0,2);add(3,4)"),
    ("cancelled", &[F32, F32], "add(0,1);sub(2,1)"),
    ("product-error", &[F32, F32], "mul(0,1);neg(2);fma(0,1,3)"),
    ("negated-zero", &[F32, F32], "sub(0,1);neg(2)"),
    ("narrowed", &[F32, F32, Bool], "mul(0,1);select(2,3,0);cast(4,dtype=f16)"),
    ("integers", &[I32, I32], "mul_high(0,1);bitwise_xor(2,0);less(3,1)"),
];

/// Programs of two inputs that a kernel for the gate must not take for its own.
const NEAR_GATES: &[(&str, &str)] = &[
    ("gate-then", "silu(0);mul(2,1);neg(3)"),
    ("gate-after", "neg(0);silu(2);mul(3,1)"),
    ("gate-swapped", "silu(1);mul(2,0)"),
    ("gate-own", "silu(0);mul(2,0);add(3,1)"),
    ("gate-added", "silu(0);add(2,1)"),
    ("gate-sigmoid", "sigmoid(0);mul(2,1)"),
    ("gate-gelu", "gelu(0,approximate=tanh);mul(2,1)"),
];

pub(super) fn cases() -> Vec<Cases> {
    let mut all = Vec::new();
    for &(ops, signatures) in SIGNATURES {
        for (&op, &types) in
            ops.iter().flat_map(|op| signatures.iter().map(move |types| (op, types)))
        {
            let name = types[types.len() - 1].name();
            let flat = flat(op, name, types, |example| example);
            // The grid is the same for every op, so a quick run passes its end with just one.
            all.push(if (op, name) == ("add", "f32") {
                flat.limits([[PAST_THE_GRID]])
            } else {
                flat.thorough([[PAST_THE_GRID]])
            });
            all.extend(
                (0..types.len())
                    .filter(|_| types.len() > 1)
                    .map(|narrow| broadcast(op, name, types, narrow)),
            );
            all.push(ranked(op, name, types, |example| example));
            if types.len() > 1 {
                all.extend([outer(op, name, types), every_broadcast(op, name, types)]);
            }
            if types.len() > 1 && name == "f32" {
                all.push(special_scalar(op, types));
            }
        }
    }
    for &(name, types, program) in CHAINS {
        all.push(flat("chain", name, types, move |example| example.with("program", program)));
    }
    for &(name, program) in NEAR_GATES {
        let near = Cases::new("chain", name, move |[n], draw| {
            Ok(Example::new([draw.floats(&[n])?, draw.floats(&[n])?]).with("program", program))
        });
        all.push(near.model_shapes([[67]]));
    }
    all.push(ranked("chain", "gate", CHAINS[0].1, |example| example.with("program", CHAINS[0].2)));
    all.push(flat("gelu", "tanh", &[F32], |example| example.with("approximate", "tanh")));
    all.push(ranked("cast", "f32", &[F32], |example| example.with("dtype", F16)));
    all.extend([few("atan", "f32", &[F32]), few("pow", "f32", &[F32, F32])]);
    all.extend([few("div_int", "i32", &[I32, I32]), special_scalar("pow", &[F32, F32])]);
    all.extend(["nearest", "floor", "ceil", "trunc"].map(|mode| few("round", mode, &[F32])));
    all.push(flat("add", "narrow", &[F16, BF16], |example| example));
    for (from, &to) in
        DType::PLAIN.iter().flat_map(|from| DType::PLAIN.iter().map(move |to| (from, to)))
    {
        all.push(flat(
            "cast",
            &format!("{from}-to-{to}"),
            std::slice::from_ref(from),
            move |example| example.with("dtype", to),
        ));
    }
    all
}

fn flat(
    op: &str,
    variant: &str,
    types: &'static [DType],
    finish: impl Fn(Example) -> Example + Send + Sync + 'static,
) -> Cases {
    let batch: Vec<_> = (0..types.len()).map(|input| (input, 0)).collect();
    Cases::new(op, variant, move |[n], draw| {
        let inputs =
            types.iter().map(|&dtype| draw.tensor(dtype, &[n])).collect::<Result<Vec<_>, _>>()?;
        Ok(finish(Example::new(inputs).batched(&batch, 0)))
    })
    .sizes([[1031]])
    .edges((0..=130).chain(around(&[256, 1024, 4096])).map(|n| [n]))
    .limits([[65_537]])
    .ranges([[140_003]])
    .extended([[(1 << 20) + 70_001]])
}

/// A few cases of an op that no built-in backend has a kernel for. The variants of `round` are its modes.
fn few(op: &'static str, variant: &'static str, types: &'static [DType]) -> Cases {
    Cases::new(op, variant, move |[rows, n], draw| {
        let mut inputs = vec![draw.tensor(types[0], &[rows, n])?];
        for &dtype in &types[1..] {
            inputs.push(draw.tensor(dtype, &[n])?);
        }
        let example = Example::new(inputs).batched(&[(0, 0)], 0);
        Ok(if op == "round" { example.with("mode", variant) } else { example })
    })
    .sizes([[3, 131]])
    .edges([[0, 3], [1, 1]])
    .extended((1..=130).map(|n| [1, n]))
    .ranges([[1, 20_003]])
}

/// Input number `narrow` lacks the axes that the bits of `missing` name.
fn broadcast(op: &str, name: &str, types: &'static [DType], narrow: usize) -> Cases {
    Cases::new(op, &format!("{name}-broadcast-{narrow}"), move |[a, b, c, missing], draw| {
        let size = |axis: usize, size| if missing >> axis & 1 == 1 { 1 } else { size };
        let (whole, part) = ([a, b, c], [size(0, a), size(1, b), size(2, c)]);
        let shape = |input| {
            if input == narrow {
                &part[missing.trailing_ones().min(3) as usize..]
            } else {
                &whole[..]
            }
        };
        let inputs =
            types.iter().enumerate().map(|(input, &dtype)| draw.tensor(dtype, shape(input)));
        Ok(Example::new(inputs.collect::<Result<Vec<_>, _>>()?))
    })
    .edges([[2, 0, 3, 2], [2, 3, 1100, 5]])
    .model_shapes((1..8).map(|missing| [3, 5, 19, missing]).chain([[1, 31, 576, 3]]))
    .extended((1..8).map(|missing| [3, 70, 700, missing]).chain([[1, 521, 1100, 3]]))
    // Rows of every length, with a value for each row or for each column.
    .extended(
        (1..=130).map(|n| [1, 35, n, 3 + n % 2]).chain((1..=130).map(|n| [1, 9, n, 4 - n % 2])),
    )
}

/// Up to six axes, along which any of the inputs may broadcast.
fn ranked(op: &str, name: &str, types: &'static [DType], finish: fn(Example) -> Example) -> Cases {
    Cases::new(op, &format!("{name}-ranks"), move |[rank, form], draw| {
        let shape = any_shape(rank, draw)?;
        let input = |(input, &dtype)| {
            let own = if input == form { shape.clone() } else { part_of(&shape, draw) };
            draw.tensor(dtype, &own)
        };
        Ok(finish(Example::new(
            types.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?,
        )))
    })
    .model_shapes(ranks(0))
}

/// Every way in which four axes can broadcast.
fn every_broadcast(op: &str, name: &str, types: &'static [DType]) -> Cases {
    Cases::new(op, &format!("{name}-patterns"), move |[pattern], draw| {
        let shapes = broadcast_pair(4, pattern);
        let input = |(input, &dtype): (usize, _)| draw.tensor(dtype, &shapes[input % 2]);
        Ok(Example::new(types.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?))
    })
    .extended(patterns(4))
}

/// One input is a scalar that tempts a kernel to a shortcut, such as 0, 1 or 2. The others hold every special value.
fn special_scalar(op: &str, types: &'static [DType]) -> Cases {
    let scalars = [&EDGES[..], &[2.0, 0.5, 3.0, 10.0]].concat();
    let sizes: Vec<_> = (0..types.len())
        .filter(|&input| types[input] == F32)
        .flat_map(|input| (0..scalars.len()).map(move |scalar| [input, scalar]))
        .collect();
    Cases::new(op, "f32-scalar", move |[place, scalar], draw| {
        let mut inputs = Vec::new();
        for (input, &dtype) in types.iter().enumerate() {
            inputs.push(match dtype {
                F32 if input == place => Tensor::scalar(scalars[scalar % scalars.len()]),
                F32 => Tensor::new([67], &[&EDGES[..], draw.floats(&[51])?.values()?].concat())?,
                _ => draw.tensor(dtype, &[67])?,
            });
        }
        Ok(Example::new(inputs))
    })
    .extended(sizes)
}

/// Columns against rows, so that every input broadcasts.
fn outer(op: &str, name: &str, types: &'static [DType]) -> Cases {
    Cases::new(op, &format!("{name}-outer"), move |[rows, columns], draw| {
        let input =
            |(input, &dtype): (usize, _)| draw.tensor(dtype, &[[rows, 1], [1, columns]][input % 2]);
        Ok(Example::new(types.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?))
    })
    .model_shapes([[5, 19], [40, 70]])
    .extended([[521, 260]])
}
