//! float64 inside a model, as exports use for position tables and scales. The host computes it while compiling.
//!
//! Arithmetic is IEEE 754's, and the functions are the contract's for the host. An op that only moves elements runs as
//! its usual mapping on their positions, so it is not written twice.

use isobit_ops::host::sin_cos;
use isobit_ops::shape::IndexMap;

use super::generate::{integer_vector, range_len};
use super::prelude::*;
use super::{arithmetic, expect_table};
use crate::element::FLOAT64;
use crate::file::Attribute;
use crate::translate::Doubles;

/// Up to this angle, the host's range reduction is exact.
const MAX_ANGLE: f64 = (1 << 26) as f64;

/// Whether a node reads or makes float64.
pub(super) fn takes_part(n: &Node<'_>) -> bool {
    n.inputs
        .iter()
        .flatten()
        .any(|input| matches!(input, OnnxValue::Float64(_) | OnnxValue::Widened(_)))
        || matches!(n.attributes.get("to"), Some(Attribute::Int(FLOAT64)))
        || matches!(n.attributes.get("value"), Some(Attribute::Tensor(OnnxValue::Float64(_))))
}

pub(super) fn apply(op: &str, g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<OnnxValue>> {
    // A float is tested or cast back as it is, so that a model which only does that is not bound to its inputs.
    let stays_wide = op == "Cast" && n.required_int("to")? == FLOAT64;
    match n.inputs.first().and_then(Option::as_ref) {
        Some(OnnxValue::Tensor(operand)) if stays_wide => {
            let widened = if operand.element.is_float() {
                arithmetic::cast(g, operand, ElementType::F32)?
            } else {
                operand.clone()
            };
            return Ok(vec![OnnxValue::Widened(widened)]);
        }
        Some(OnnxValue::Widened(operand))
            if operand.element.is_float()
                && !stays_wide
                && matches!(op, "Cast" | "IsInf" | "IsNaN") =>
        {
            return super::apply(
                op,
                g,
                &Node { inputs: vec![Some(OnnxValue::Tensor(operand.clone()))], ..n.clone() },
            );
        }
        _ => {}
    }
    let mut node = n.clone();
    for input in node.inputs.iter_mut().flatten() {
        if let OnnxValue::Widened(operand) = input {
            *input = OnnxValue::Float64(evaluate(g, operand)?);
        }
    }
    compute(op, g, &node)
}

fn compute(op: &str, g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<OnnxValue>> {
    let result = match op {
        "Cast" => return Ok(vec![cast(g, n)?]),
        "Constant" => return Ok(n.tensor("value")?.into_iter().cloned().collect()),
        "Shape" | "Size" => return super::apply(op, g, &on_positions(n, &mut Vec::new())?),
        "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" | "Expand"
        | "Tile" | "Concat" | "Split" | "Slice" | "Gather" => return moved(op, g, n),
        "Range" => range(n)?,
        "Einsum" | "MatMul" => outer_product(op, g, n)?,
        "Add" => combine(n, |a, b| a + b)?,
        "Sub" => combine(n, |a, b| a - b)?,
        "Mul" => combine(n, |a, b| a * b)?,
        "Div" => combine(n, |a, b| a / b)?,
        "Neg" => map(n, |x| -x)?,
        "Reciprocal" => map(n, f64::recip)?,
        "Sqrt" => map(n, f64::sqrt)?,
        "Floor" => map(n, f64::floor)?,
        "Ceil" => map(n, f64::ceil)?,
        "Sin" => wave(n, |x| sin_cos(x.abs()).0 * x.signum())?,
        "Cos" => wave(n, |x| sin_cos(x.abs()).1)?,
        _ => return Err(Error::unsupported("float64 is not supported here")),
    };
    Ok(vec![OnnxValue::Float64(result)])
}

fn input<'a>(n: &'a Node<'_>, number: usize) -> Result<&'a Doubles> {
    match n.any_input(number)? {
        OnnxValue::Float64(doubles) => Ok(doubles),
        _ => Err(Error::invalid(format!("its input number {} must be float64 too", number + 1))),
    }
}

fn filled(shape: &[usize], value: impl Fn(usize) -> f64) -> Result<Doubles> {
    let len = expect_table(TensorType::new(F32, shape)?.len() as f64)?;
    Ok(Doubles { shape: shape.into(), values: (0..len).map(value).collect() })
}

fn map(n: &Node<'_>, function: fn(f64) -> f64) -> Result<Doubles> {
    let x = input(n, 0)?;
    filled(&x.shape, |index| function(x.values[index]))
}

fn wave(n: &Node<'_>, function: fn(f64) -> f64) -> Result<Doubles> {
    if input(n, 0)?.values.iter().any(|x| x.is_nan() || x.abs() > MAX_ANGLE) {
        return Err(Error::unsupported(format!(
            "a float64 angle past {MAX_ANGLE} is not supported"
        )));
    }
    map(n, function)
}

fn combine(n: &Node<'_>, function: fn(f64, f64) -> f64) -> Result<Doubles> {
    let [a, b] = [input(n, 0)?, input(n, 1)?];
    let shape = shape::broadcast([&a.shape[..], &b.shape])?;
    let [of_a, of_b] = [a, b].map(|operand| IndexMap::broadcast(&operand.shape, &shape));
    filled(&shape, |index| function(a.values[of_a.offset(index)], b.values[of_b.offset(index)]))
}

fn range(n: &Node<'_>) -> Result<Doubles> {
    let scalar = |number| match input(n, number)?.values[..] {
        [value] => Ok(value),
        _ => Err(Error::invalid("its inputs must be scalars")),
    };
    let [start, limit, delta] = [scalar(0)?, scalar(1)?, scalar(2)?];
    filled(&[range_len(start, limit, delta)?], |index| start + index as f64 * delta)
}

/// An operand's elements, which f64 holds exactly, but for an int64 past 2^53.
fn evaluate(g: &mut Builder<'_>, operand: &Operand) -> Result<Doubles> {
    expect_table(operand.len() as f64)?;
    if let Some(values) = operand.on_host() {
        return filled(&operand.shape, |index| values[index] as f64);
    }
    if operand.element.is_float() {
        let floats = g.evaluate(operand)?.to_dtype(F32)?;
        let values = floats.values::<f32>()?;
        return filled(&operand.shape, |index| values[index].into());
    }
    let integers = arithmetic::cast(g, operand, ElementType::I32)?;
    let integers = g.evaluate(&integers)?;
    let values = integers.values::<i32>()?;
    filled(&operand.shape, |index| values[index].into())
}

fn cast(g: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    let x = input(n, 0)?;
    if n.required_int("to")? == FLOAT64 {
        return Ok(OnnxValue::Float64(x.clone()));
    }
    let element = n.element_type("to", None)?;
    let result = if element.is_float() {
        Operand::floats(element, &x.shape, |index| x.values[index] as f32)?
    } else {
        let is_bool = element == ElementType::Bool;
        let integer = |index: usize| {
            if is_bool { (x.values[index] != 0.0).into() } else { x.values[index] as i64 }
        };
        let integers = integer_vector(ElementType::I64, x.values.len(), integer)?;
        arithmetic::cast(g, &integers.reshape(&x.shape[..])?, element)?
    };
    Ok(OnnxValue::Tensor(result))
}

/// The node with each float64 input replaced by the positions that its elements get in `pool`.
fn on_positions<'a>(n: &Node<'a>, pool: &mut Vec<f64>) -> Result<Node<'a>> {
    input(n, 0)?;
    let mut node = n.clone();
    for input in node.inputs.iter_mut().flatten() {
        if let OnnxValue::Float64(doubles) = input {
            let first = pool.len();
            expect_table((first + doubles.values.len()) as f64)?;
            pool.extend(&*doubles.values);
            // As floats, which are exact here, positions cannot pass for a shape or for indices.
            let positions =
                Operand::floats(ElementType::F32, &doubles.shape, |index| (first + index) as f32)?;
            *input = OnnxValue::Tensor(positions);
        }
    }
    Ok(node)
}

fn moved(op: &str, g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<OnnxValue>> {
    if op == "Concat" {
        (0..n.inputs.len()).try_for_each(|number| input(n, number).map(drop))?;
    }
    let mut pool = Vec::new();
    let mut outputs = Vec::new();
    for output in super::apply(op, g, &on_positions(n, &mut pool)?)? {
        let positions = evaluate(g, output.tensor()?)?;
        outputs.push(OnnxValue::Float64(filled(&positions.shape, |index| {
            pool[positions.values[index] as usize]
        })?));
    }
    Ok(outputs)
}

/// A product of two tensors in which nothing is summed. With ones for the other, it gives an operand's positions.
fn outer_product(op: &str, g: &mut Builder<'_>, n: &Node<'_>) -> Result<Doubles> {
    let operands = [input(n, 0)?, input(n, 1)?];
    let mut positions_of = |which: Option<usize>| {
        let mut inputs = Vec::new();
        for (number, operand) in operands.iter().enumerate() {
            expect_table(operand.values.len() as f64)?;
            let value = |index| if which == Some(number) { index as f32 } else { 1.0 };
            inputs.push(Some(OnnxValue::Tensor(Operand::floats(
                ElementType::F32,
                &operand.shape,
                value,
            )?)));
        }
        let product = super::apply(op, g, &Node { inputs, ..n.clone() })?.remove(0);
        evaluate(g, product.tensor()?)
    };
    if n.inputs.len() != 2 || positions_of(None)?.values.iter().any(|&terms| terms != 1.0) {
        return Err(Error::unsupported(
            "in float64 it supports only an outer product of two tensors",
        ));
    }
    let [a, b] = [positions_of(Some(0))?, positions_of(Some(1))?];
    filled(&a.shape, |index| {
        operands[0].values[a.values[index] as usize] * operands[1].values[b.values[index] as usize]
    })
}
