//! Comparisons, logic and bits.

use super::arithmetic::alike_values;
use super::prelude::*;
use super::{Mapping, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Equal", 7, 2, "", "`equal`", One(|g, n| compare(g, n, "equal"))),
    op("Less", 7, 2, "", "`less`", One(|g, n| compare(g, n, "less"))),
    op("LessOrEqual", 12, 2, "", "`less_equal`", One(|g, n| compare(g, n, "less_equal"))),
    op("Greater", 7, 2, "", "`greater`", One(|g, n| compare(g, n, "greater"))),
    op("GreaterOrEqual", 12, 2, "", "`greater_equal`", One(|g, n| compare(g, n, "greater_equal"))),
    op("IsNaN", 9, 1, "", "`not_equal(x, x)`", One(is_nan)),
    op("IsInf", 10, 1, "detect_negative detect_positive", "`equal`", One(is_inf)),
    op("And", 7, 2, "", "`bitwise_and`", One(|g, n| bitwise(g, n, "bitwise_and"))),
    op("Or", 7, 2, "", "`bitwise_or`", One(|g, n| bitwise(g, n, "bitwise_or"))),
    op("Xor", 7, 2, "", "`bitwise_xor`", One(|g, n| bitwise(g, n, "bitwise_xor"))),
    op("Not", 1, 1, "", "`bitwise_xor`", One(not)),
    op("BitwiseAnd", 18, 2, "", "`bitwise_and`", One(|g, n| bitwise(g, n, "bitwise_and"))),
    op("BitwiseOr", 18, 2, "", "`bitwise_or`", One(|g, n| bitwise(g, n, "bitwise_or"))),
    op("BitwiseXor", 18, 2, "", "`bitwise_xor`", One(|g, n| bitwise(g, n, "bitwise_xor"))),
    op("BitwiseNot", 18, 1, "", "`bitwise_xor`", One(not)),
    op("BitShift", 11, 2, "direction", "`shift_left` or `shift_right`. A count out of range shifts everything out", One(shift)),
    op("Where", 9, 3, "", "`select`", One(select)),
];

fn compare(g: &mut Builder<'_>, n: &Node<'_>, op: &str) -> Result<Operand> {
    let (element, mut values) = alike_values(g, n, 2)?;
    if element == ElementType::Bool {
        values = vec![g.cast(values[0], I32)?, g.cast(values[1], I32)?];
    }
    let result = g.op(op, &values, &Attrs::new())?;
    g.moved(ElementType::Bool, result)
}

fn is_nan(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let x = g.value(n.float_input(0)?)?;
    let result = g.not_equal(x, x)?;
    g.moved(ElementType::Bool, result)
}

fn is_inf(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let x = g.value(n.float_input(0)?)?;
    // Nothing equals NaN.
    let positive = if n.flag("detect_positive", true)? { f32::INFINITY } else { f32::NAN };
    let negative = if n.flag("detect_negative", true)? { f32::NEG_INFINITY } else { f32::NAN };
    let result = expression!(g, bitwise_or(equal(x, [positive]), equal(x, [negative])));
    g.moved(ElementType::Bool, result)
}

fn bitwise(g: &mut Builder<'_>, n: &Node<'_>, op: &str) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 2)?;
    let result = g.op(op, &values, &Attrs::new())?;
    g.moved(element, result)
}

fn not(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 1)?;
    let ones = g.scalar_like(values[0], -1)?;
    let result = g.bitwise_xor(values[0], ones)?;
    g.computed(element, result)
}

fn shift(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 2)?;
    let [x, count] = [values[0], values[1]];
    n.optional_text("direction")?.ok_or_else(|| Node::missing("direction"))?;
    let is_in_range = expression!(g, bitwise_and(less_equal(0, count), less(count, 32)));
    if n.choice("direction", &["LEFT", "RIGHT"])? == "RIGHT" {
        let shifted = expression!(g, shift_right(x, select(is_in_range, count, 31)));
        return g.moved(element, shifted);
    }
    let shifted = expression!(g, select(is_in_range, shift_left(x, count), 0));
    if element == ElementType::I64 {
        let counts = expression!(g, bitwise_and(less_equal(0, count), less(count, 64)));
        let overflows =
            expression!(g, bitwise_and(counts, not_equal(shift_right(shifted, count), x)));
        g.report_overflow(overflows)?;
    }
    g.computed(element, shifted)
}

fn select(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    Node::expect_alike(n.input(1)?, n.input(2)?)?;
    let [condition, a, b] = [g.value(n.input(0)?)?, g.value(n.input(1)?)?, g.value(n.input(2)?)?];
    let result = g.select(condition, a, b)?;
    g.moved(n.input(1)?.element, result)
}
