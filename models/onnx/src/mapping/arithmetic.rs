//! Elementwise arithmetic on floats and integers, and casts.

use super::prelude::*;
use super::{ANY, Mapping, op, with_sign};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Add", 7, 2, "", "`add`", One(|g, n| in_turn(g, n, "add", 2))),
    op("Sub", 7, 2, "", "`sub`", One(|g, n| in_turn(g, n, "sub", 2))),
    op("Mul", 7, 2, "", "`mul`", One(|g, n| in_turn(g, n, "mul", 2))),
    op("Sum", 8, ANY, "", "`add`, from left to right", One(|g, n| in_turn(g, n, "add", 1))),
    op("Min", 8, ANY, "", "`minimum`", One(|g, n| extreme(g, n, "minimum"))),
    op("Max", 8, ANY, "", "`maximum`", One(|g, n| extreme(g, n, "maximum"))),
    op("Mean", 8, ANY, "", "`add` from left to right, and then `div` by the count", Float(mean)),
    op("Div", 7, 2, "", "`div`, or `div_int`", One(div)),
    op("Mod", 10, 2, "fmod", "The exact remainder. Without `fmod`, the divisor is then added if the signs differ", One(remainder)),
    op("Pow", 7, 2, "", "`pow`. Where the exponent is 2 or 3, `x * x` or `x * x * x`. Integer powers are exact", One(pow)),
    op("Neg", 6, 1, "", "`neg`", One(|g, n| unary(g, n, "neg"))),
    op("Abs", 6, 1, "", "`abs`", One(|g, n| unary(g, n, "abs"))),
    op("Sign", 9, 1, "", "`0 < x ? 1 : x < 0 ? -1 : abs(x)`", One(sign)),
    op("Clip", 6, 3, "min max", "`minimum(maximum(x, min), max)`", One(clip)),
    op("Cast", 6, 1, "to saturate round_mode", "`cast`", One(|g, n| cast(g, n.input(0)?, n.element_type("to", None)?))),
    op("CastLike", 15, 2, "saturate round_mode", "`cast`", One(|g, n| cast(g, n.input(0)?, n.input(1)?.element))),
    op("BitCast", 26, 1, "to", "`bitcast`, between float32 and int32", One(bit_cast)),
];

/// The type and the values of a node's inputs, of which there are at least `least`.
pub(super) fn alike_values(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    least: usize,
) -> Result<(ElementType, Vec<Value>)> {
    let element = n.input(least - 1)?.element;
    Ok((element, n.alike_inputs()?.into_iter().map(|input| g.value(input)).collect::<Result<_>>()?))
}

fn fold(g: &mut Builder<'_>, op: &str, values: &[Value]) -> Result<Value> {
    values[1..].iter().try_fold(values[0], |result, &next| g.op(op, &[result, next], &Attrs::new()))
}

fn in_turn(g: &mut Builder<'_>, n: &Node<'_>, op: &str, least: usize) -> Result<Operand> {
    let (element, values) = alike_values(g, n, least)?;
    g.arithmetic(element, &values, |g, values| fold(g, op, values))
}

fn extreme(g: &mut Builder<'_>, n: &Node<'_>, op: &str) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 1)?;
    let result = fold(g, op, &values)?;
    g.moved(element, result)
}

fn unary(g: &mut Builder<'_>, n: &Node<'_>, op: &str) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 1)?;
    g.arithmetic(element, &values, |g, values| g.op(op, values, &Attrs::new()))
}

fn mean(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let (_, values) = alike_values(g, n, 1)?;
    let sum = fold(g, "add", &values)?;
    Ok(expression!(g, div(sum, [values.len() as f32])))
}

fn div(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 2)?;
    let [a, b] = [values[0], values[1]];
    if element == ElementType::I64 {
        let overflows = expression!(g, bitwise_and(equal(a, [i32::MIN]), equal(b, [-1])));
        g.report_overflow(overflows)?;
    }
    let quotient = if element.is_float() { g.div(a, b)? } else { g.div_int(a, b)? };
    g.computed(element, quotient)
}

fn remainder(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 2)?;
    let [a, b] = [values[0], values[1]];
    let mut rest = if element.is_float() {
        float_remainder(g, a, b)?
    } else {
        expression!(g, select(equal(b, 0), 0, sub(a, mul(div_int(a, b), b))))
    };
    if !n.flag("fmod", false)? {
        let zero = g.scalar_like(rest, 0)?;
        let signed_zero = if element.is_float() { with_sign(g, zero, b)? } else { zero };
        let signs_differ = expression!(g, bitwise_xor(less(rest, zero), less(b, zero)));
        rest = expression!(
            g,
            select(equal(rest, zero), signed_zero, select(signs_differ, add(rest, b), rest))
        );
    }
    g.computed(element, rest)
}

/// C's `fmod`, by long division with digits of 22 bits. Each step is exact.
fn float_remainder(g: &mut Builder<'_>, a: Value, b: Value) -> Result<Value> {
    /// Enough digits for the largest float over the smallest.
    const DIGITS: usize = 13;
    let mut divisors = vec![g.abs(b)?];
    for digit in 1..DIGITS {
        divisors.push(expression!(g, mul([4_194_304.0], { divisors[digit - 1] })));
    }
    let mut rest = g.abs(a)?;
    for &divisor in divisors.iter().rev() {
        let quotient = g.div(rest, divisor)?;
        let digit = g.cast(quotient, I32)?;
        let digit = g.cast(digit, F32)?;
        let less = expression!(g, fma(neg(digit), divisor, rest));
        rest = expression!(
            g,
            select(less(rest, divisor), rest, select(less(less, 0.0), add(less, divisor), less))
        );
    }
    let has_value = expression!(g, bitwise_and(less(abs(a), [f32::INFINITY]), less(0.0, abs(b))));
    let signed = with_sign(g, rest, a)?;
    Ok(expression!(g, select(has_value, signed, [f32::NAN])))
}

fn pow(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let base = n.input(0)?;
    let exponent = n.input(1)?;
    let x = g.value(base)?;
    if let Some(literal @ (2.0 | 3.0)) = exponent.literal()? {
        let x = g.view(x, &shape::broadcast([&base.shape[..], &exponent.shape])?)?;
        return g
            .arithmetic(base.element, &[x], |g, x| fold(g, "mul", &vec![x[0]; literal as usize]));
    }
    let y = g.value(exponent)?;
    let [float_x, float_y] = [g.cast(x, F32)?, g.cast(y, F32)?];
    let mut power = g.pow(float_x, float_y)?;
    if base.element.is_float() {
        // Whether an exponent is one constant can depend on the batch's size, so the shortcut above must change no bit.
        let square = g.mul(float_x, float_x)?;
        power = expression!(
            g,
            select(
                equal(float_y, 2.0),
                square,
                select(equal(float_y, 3.0), mul(square, float_x), power)
            )
        );
    } else {
        let whole_y = g.cast(y, I32)?;
        let exact = integer_power(g, x, whole_y)?;
        let truncated = g.cast(power, I32)?;
        let is_whole = expression!(g, equal(round(float_y), float_y));
        let estimate = expression!(g, select(equal(float_x, 0.0), 0.0, power));
        power = expression!(g, select(is_whole, exact, truncated));
        if base.element == ElementType::I64 {
            g.expect_near(power, estimate)?;
        }
    }
    g.computed(base.element, power)
}

/// Square and multiply. A negative exponent gives the truncated reciprocal.
fn integer_power(g: &mut Builder<'_>, x: Value, y: Value) -> Result<Value> {
    let magnitude = g.abs(y)?;
    let mut square = x;
    let mut power = g.scalar(1);
    for bit in 0..31 {
        power = expression!(
            g,
            select(equal(bitwise_and(magnitude, [1 << bit]), 0), power, mul(power, square))
        );
        square = g.mul(square, square)?;
    }
    Ok(expression!(g, select(bitwise_or(less_equal(0, y), equal(abs(x), 1)), power, 0)))
}

fn sign(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 1)?;
    let x = values[0];
    let zero = g.scalar_like(x, 0)?;
    let one = g.scalar_like(x, 1)?;
    let sign = expression!(g, select(less(zero, x), one, select(less(x, zero), neg(one), abs(x))));
    g.moved(element, sign)
}

fn clip(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let mut x = g.value(input)?;
    for (number, name, op, widest) in
        [(1, "min", "maximum", f32::MIN), (2, "max", "minimum", f32::MAX)]
    {
        let default = (n.opset < 11).then_some(widest);
        if let Some(bound) = n.optional_float(name)?.or(default) {
            let bound = g.scalar(bound);
            x = g.op(op, &[x, bound], &Attrs::new())?;
        }
        let Some(bound) = n.optional(number) else { continue };
        Node::expect_alike(input, bound)?;
        // Exporters write the ends of int64 for a side that is open.
        let is_open = |&value: &i64| {
            if number == 1 { value < i32::MIN.into() } else { value > i32::MAX.into() }
        };
        if !bound.on_host().is_some_and(|values| values.iter().all(is_open)) {
            let bound = g.value(&bound.reshape([])?)?;
            x = g.op(op, &[x, bound], &Attrs::new())?;
        }
    }
    g.computed(input.element, x)
}

pub(super) fn cast(g: &mut Builder<'_>, input: &Operand, to: ElementType) -> Result<Operand> {
    if input.element == to {
        return Ok(input.clone());
    }
    if let Some(values) = input.on_host() {
        if to.is_float() {
            return Operand::floats(to, &input.shape, |index| values[index] as f32);
        }
        return Ok(Operand::integers(
            to,
            &input.shape,
            values.iter().map(|&value| to.wrap(value)).collect(),
        ));
    }
    let x = g.value(input)?;
    // A 16-bit float may still be unrounded.
    let x = g.cast(x, input.element.dtype())?;
    if to == ElementType::I64 && input.element.is_float() {
        // ONNX leaves open what a float beyond int64 becomes, and models do cast infinities that they then discard.
        let is_past_i32 = expression!(
            g,
            bitwise_or(less(x, [i32::MIN as f32]), less_equal([i32::MAX as f32], x))
        );
        let overflows = expression!(g, bitwise_and(is_past_i32, less(abs(x), [i64::MAX as f32])));
        g.report_overflow(overflows)?;
    }
    let converted = g.cast(x, to.dtype())?;
    g.computed(to, converted)
}

fn bit_cast(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let to = n.element_type("to", None)?;
    match (input.element, to) {
        (from, to) if from == to => Ok(input.clone()),
        (ElementType::F32, ElementType::I32) | (ElementType::I32, ElementType::F32) => {
            let x = g.value(input)?;
            let bits = g.bitcast(x)?;
            g.moved(to, bits)
        }
        (from, to) => Err(Error::unsupported(format!("from {from} to {to} is not supported"))),
    }
}
