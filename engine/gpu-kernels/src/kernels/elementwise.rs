//! Elementwise ops with broadcasting, and fused chains of them, whose intermediate values stay in registers.

use std::collections::HashMap;

use isobit_core::{Call, DType, Error, Graph, Result, Source, Storage};
use isobit_ops::chain;
use isobit_ops::functions::{self, Function};
use isobit_ops::shape::IndexMap;

use super::per_element::{fill, strided_offset};
use super::sort_key::{from_sort_key, reverse_order, to_sort_key};
use crate::float::{F32, convert, exact_region};
use crate::job::JobBuilder;
use crate::lang::{U32, Word};

/// Records one output element, from the bits of the input elements to its own bits. A bool is 0 or 1.
pub(super) type Formula = Box<dyn Fn(&[U32]) -> U32>;

pub(super) fn elementwise(job: &mut JobBuilder<'_>) -> Result<()> {
    let call = job.call;
    let formula = match call.op().name() {
        "chain" => chain_formula(chain::graph(call)?)?,
        _ => op_formula(call)?,
    };
    let inputs: Vec<_> = (0..call.inputs().len()).map(|index| job.input(index)).collect();
    let output_shape = call.outputs()[0].shape();
    fill(job, call.op().name(), job.output(0), |i| {
        let mut elements = Vec::new();
        for (input, ty) in inputs.iter().zip(call.inputs()) {
            // A lone input has the output's shape.
            let index = if inputs.len() == 1 {
                i
            } else {
                strided_offset(&IndexMap::broadcast(ty.shape(), output_shape), i)
            };
            elements.push(input.load_element(index));
        }
        exact_region(|| formula(&elements))
    })
}

/// Composes the formulas of a chain's ops. The graph's first values are the chain's inputs.
pub(super) fn chain_formula(graph: Graph) -> Result<Formula> {
    if graph.values().any(|value| matches!(graph.source(value), Ok(Source::Constant(_)))) {
        return Err(Error::unsupported("a link needs constants"));
    }
    let formulas: Vec<_> =
        graph.nodes().iter().map(|node| op_formula(node.call())).collect::<Result<_>>()?;
    Ok(Box::new(move |inputs| {
        let mut registers: HashMap<_, _> = graph.values().zip(inputs.iter().copied()).collect();
        for (node, formula) in graph.nodes().iter().zip(&formulas) {
            let operands: Vec<_> = node.inputs().iter().map(|input| registers[input]).collect();
            registers.insert(node.outputs()[0], formula(&operands));
        }
        let (_, output) = &graph.outputs()[0];
        registers[output]
    }))
}

fn on_bits(formula: impl Fn(&[U32]) -> U32 + 'static) -> Formula {
    Box::new(formula)
}

fn on_floats<T: Word>(formula: impl Fn(&[F32]) -> T + 'static) -> Formula {
    on_bits(move |bits| {
        let floats: Vec<_> = bits.iter().copied().map(F32::from_bits).collect();
        formula(&floats).bits()
    })
}

fn function<F: Function>() -> Formula {
    on_floats(|x| x[0].apply::<F>())
}

fn op_formula(call: &Call) -> Result<Formula> {
    let dtype = call.inputs()[0].dtype();
    let is_integer = dtype == DType::I32;
    let maximum =
        move |a, b| from_sort_key(dtype, to_sort_key(dtype, a).max(to_sort_key(dtype, b)));
    let reverse = move |x| reverse_order(dtype, x);
    Ok(match call.op().name() {
        "add" if is_integer => on_bits(|x| x[0] + x[1]),
        "sub" if is_integer => on_bits(|x| x[0] - x[1]),
        "mul" if is_integer => on_bits(|x| x[0] * x[1]),
        "neg" if is_integer => on_bits(|x| -x[0]),
        "abs" if is_integer => on_bits(|x| x[0].signed().abs()),
        "equal" if is_integer => on_bits(|x| x[0].eq(x[1]).to_u32()),
        "less" if is_integer => on_bits(|x| x[0].signed().lt(x[1].signed()).to_u32()),
        "less_equal" if is_integer => on_bits(|x| (!x[1].signed().lt(x[0].signed())).to_u32()),

        "add" => on_floats(|x| x[0] + x[1]),
        "sub" => on_floats(|x| x[0] - x[1]),
        "mul" => on_floats(|x| x[0] * x[1]),
        "div" => on_floats(|x| x[0] / x[1]),
        "fma" => on_floats(|x| x[0].fma(x[1], x[2])),
        "sqrt" => on_floats(|x| x[0].sqrt()),
        "neg" => on_floats(|x| -x[0]),
        "abs" => on_floats(|x| x[0].abs()),
        "equal" => on_floats(|x| x[0].eq(x[1]).to_u32()),
        "less" => on_floats(|x| x[0].lt(x[1]).to_u32()),
        "less_equal" => on_floats(|x| x[0].le(x[1]).to_u32()),

        "maximum" => on_bits(move |x| maximum(x[0], x[1])),
        "minimum" => on_bits(move |x| reverse(maximum(reverse(x[0]), reverse(x[1])))),
        "select" => on_bits(|x| x[0].eq(1).select(x[1], x[2])),

        "bitwise_and" => on_bits(|x| x[0] & x[1]),
        "bitwise_or" => on_bits(|x| x[0] | x[1]),
        "bitwise_xor" => on_bits(|x| x[0] ^ x[1]),
        "shift_left" => on_bits(|x| x[0] << x[1]),
        "shift_right" => on_bits(|x| (x[0].signed() >> x[1]).bits()),
        "shift_right_logical" => on_bits(|x| x[0] >> x[1]),
        "mul_high" => on_bits(|x| x[0].mul_high(x[1])),

        "bitcast" if dtype == DType::F32 => on_floats(|x| x[0].canonical_bits()),
        "bitcast" | "copy" => on_bits(|x| x[0]),
        "cast" => cast_formula(dtype, call.outputs()[0].dtype())?,

        "exp" => function::<functions::Exp>(),
        "log" => function::<functions::Log>(),
        "tanh" => function::<functions::Tanh>(),
        "erf" => function::<functions::Erf>(),
        "sin" => function::<functions::Sin>(),
        "cos" => function::<functions::Cos>(),
        "sigmoid" => function::<functions::Sigmoid>(),
        "silu" => function::<functions::Silu>(),
        "relu" => function::<functions::Relu>(),
        "gelu" if call.attr::<&str>("approximate")? == "tanh" => function::<functions::GeluTanh>(),
        "gelu" => function::<functions::GeluErf>(),
        op => return Err(Error::unsupported(format!("it has no formula for `{op}`"))),
    })
}

/// The graph builder leaves only casts to and from f32, and rewrites those of bools as other ops.
fn cast_formula(from: DType, to: DType) -> Result<Formula> {
    Ok(match to.storage() {
        Storage::F32 if from == DType::I32 => on_bits(|x| F32::from_i32(x[0].signed()).bits()),
        Storage::F32 => on_bits(move |x| F32::widen(from, x[0]).bits()),
        Storage::I32 => on_floats(|x| x[0].to_i32()),
        Storage::F16 => on_floats(|x| x[0].to_f16()),
        Storage::BF16 => on_bits(|x| convert::f32_to_bf16(x[0])),
        Storage::Bool | Storage::Block(_) => {
            return Err(Error::unsupported(format!("it has no formula for a cast to {to}")));
        }
    })
}
