//! Ops with one thread for each element, and chains of them, whose values stay in registers.

use std::collections::HashMap;

use isobit_core::DType::{BF16, F16, I32};
use isobit_core::{Call, DType, Error, Graph, Result, Source};
use isobit_ops::chain;
use isobit_ops::functions as f;
use isobit_ops::host::{PHILOX_FACTORS, PHILOX_KEY_STEPS};
use isobit_ops::shape::IndexMap;

use super::fill::{fill, offset};
use super::reduce::{from_rank, mirrored, rank};
use crate::float::{F32, convert, exactly};
use crate::job::Draft;
use crate::lang::{U32, Word, param};

/// From the bits of the input elements to those of the output's. A bool is 0 or 1.
type Formula = Box<dyn Fn(&[U32]) -> U32>;

pub(super) fn map(draft: &mut Draft<'_>) -> Result<()> {
    let call = draft.call;
    let formula =
        if call.op().name() == "chain" { chained(chain::graph(call)?)? } else { formula(call)? };
    let inputs: Vec<_> = (0..call.inputs().len()).map(|input| draft.input(input)).collect();
    fill(draft, call.op().name(), draft.output(0), |i| {
        let maps = call
            .inputs()
            .iter()
            .map(|ty| IndexMap::broadcast(ty.shape(), call.outputs()[0].shape()));
        let index = |map| if inputs.len() == 1 { i } else { offset(&map, i) };
        let x: Vec<_> =
            inputs.iter().zip(maps).map(|(input, map)| input.element(index(map))).collect();
        exactly(|| formula(&x))
    })
}

fn chained(graph: Graph) -> Result<Formula> {
    if graph.values().any(|value| matches!(graph.source(value), Ok(Source::Constant(_)))) {
        return Err(Error::unsupported("a link needs constants"));
    }
    let links =
        graph.nodes().iter().map(|node| formula(node.call())).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |x| {
        let mut known: HashMap<_, _> = graph.values().zip(x.iter().copied()).collect();
        for (node, link) in graph.nodes().iter().zip(&links) {
            let operands: Vec<_> = node.inputs().iter().map(|input| known[input]).collect();
            known.insert(node.outputs()[0], link(&operands));
        }
        known[&graph.outputs()[0].1]
    }))
}

fn formula(call: &Call) -> Result<Formula> {
    fn words(formula: impl Fn(&[U32]) -> U32 + 'static) -> Formula {
        Box::new(formula)
    }
    fn floats<T: Word>(formula: impl Fn(&[F32]) -> T + 'static) -> Formula {
        words(move |x| formula(&x.iter().copied().map(F32::from_bits).collect::<Vec<_>>()).bits())
    }
    fn function<F: f::Function>() -> Formula {
        floats(|x| x[0].apply::<F>())
    }
    let (from, to) = (call.inputs()[0].dtype(), call.outputs()[0].dtype());
    let larger = move |a, b| from_rank(from, rank(from, a).max(rank(from, b)));
    Ok(match (call.op().name(), from) {
        ("add", I32) => words(|x| x[0] + x[1]),
        ("sub", I32) => words(|x| x[0] - x[1]),
        ("mul", I32) => words(|x| x[0] * x[1]),
        ("neg", I32) => words(|x| -x[0]),
        ("abs", I32) => words(|x| x[0].signed().abs()),
        ("equal", I32) => words(|x| x[0].eq(x[1]).count()),
        ("less", I32) => words(|x| x[0].signed().lt(x[1].signed()).count()),
        ("less_equal", I32) => words(|x| (!x[1].signed().lt(x[0].signed())).count()),
        ("add", _) => floats(|x| x[0] + x[1]),
        ("sub", _) => floats(|x| x[0] - x[1]),
        ("mul", _) => floats(|x| x[0] * x[1]),
        ("div", _) => floats(|x| x[0] / x[1]),
        ("fma", _) => floats(|x| x[0].fma(x[1], x[2])),
        ("sqrt", _) => floats(|x| x[0].sqrt()),
        ("neg", _) => floats(|x| -x[0]),
        ("abs", _) => floats(|x| x[0].abs()),
        ("equal", _) => floats(|x| x[0].eq(x[1]).count()),
        ("less", _) => floats(|x| x[0].lt(x[1]).count()),
        ("less_equal", _) => floats(|x| x[0].le(x[1]).count()),
        ("maximum", _) => words(move |x| larger(x[0], x[1])),
        ("minimum", _) => {
            words(move |x| mirrored(from, larger(mirrored(from, x[0]), mirrored(from, x[1]))))
        }
        ("select", _) => words(|x| x[0].eq(1).select(x[1], x[2])),
        ("bitwise_and", _) => words(|x| x[0] & x[1]),
        ("bitwise_or", _) => words(|x| x[0] | x[1]),
        ("bitwise_xor", _) => words(|x| x[0] ^ x[1]),
        ("shift_left", _) => words(|x| x[0] << x[1]),
        ("shift_right", _) => words(|x| (x[0].signed() >> x[1]).bits()),
        ("shift_right_logical", _) => words(|x| x[0] >> x[1]),
        ("mul_high", _) => words(|x| x[0].mul_high(x[1])),
        ("bitcast", DType::F32) => floats(|x| x[0].canonical_bits()),
        ("bitcast" | "copy", _) => words(|x| x[0]),
        ("cast", I32) => words(|x| F32::from_int(x[0].signed()).bits()),
        ("cast", _) => words(move |x| match to {
            I32 => convert::float_to_int(x[0]),
            F16 => convert::narrow_half(x[0]),
            BF16 => convert::narrow_brain(x[0]),
            _ => F32::widen(from, x[0]).bits(),
        }),
        ("exp", _) => function::<f::Exp>(),
        ("log", _) => function::<f::Log>(),
        ("tanh", _) => function::<f::Tanh>(),
        ("erf", _) => function::<f::Erf>(),
        ("sin", _) => function::<f::Sin>(),
        ("cos", _) => function::<f::Cos>(),
        ("sigmoid", _) => function::<f::Sigmoid>(),
        ("silu", _) => function::<f::Silu>(),
        ("relu", _) => function::<f::Relu>(),
        ("gelu", _) if call.attr::<&str>("approximate")? == "tanh" => function::<f::GeluTanh>(),
        ("gelu", _) => function::<f::GeluErf>(),
        (op, _) => return Err(Error::unsupported(format!("it has no formula for `{op}`"))),
    })
}

pub(super) fn rope(draft: &mut Draft<'_>) -> Result<()> {
    let ([x, cos, sin], types) = ([0, 1, 2].map(|input| draft.input(input)), draft.call.inputs());
    let leading = |input: usize| &types[input].shape()[..types[input].rank() - 1];
    let (rows, half) = (IndexMap::broadcast(leading(1), leading(0)), types[1].row_len());
    fill(draft, "rope", draft.output(0), |i| {
        let half = param(half);
        let (halves, place) = i.div_rem(half);
        let (first, angle) = ((halves & 1).eq(0), offset(&rows, halves >> 1) * half + place);
        let (own, other) = (x.float(i), x.float(first.select(i + half, i - half)));
        let (cos, sin) = (cos.float(angle), sin.float(angle));
        exactly(|| own * cos + first.select(-other, other) * sin)
    })
}

/// Philox4x32-10. Each thread computes a block of four words, and keeps one.
pub(super) fn random_bits(draft: &mut Draft<'_>) -> Result<()> {
    let (keys, count) = (draft.input(0), draft.call.outputs()[0].row_len());
    fill(draft, "random_bits", draft.output(0), |i| {
        let (row, place) = i.div_rem(param(count));
        let ([low, high, stream, position], (block, word)) = (keys.quad(row), place.div_rem(4));
        let (mut c, mut key) = ([block, U32::ZERO, position, stream], [low, high]);
        for _ in 0..10 {
            let [first, second] = PHILOX_FACTORS;
            c = [
                c[2].mul_high(second) ^ c[1] ^ key[0],
                c[2] * second,
                c[0].mul_high(first) ^ c[3] ^ key[1],
                c[0] * first,
            ];
            key = [0, 1].map(|i| key[i] + PHILOX_KEY_STEPS[i]);
        }
        (1..4).fold(c[0], |chosen, i| word.eq(i as u32).select(c[i], chosen))
    })
}
