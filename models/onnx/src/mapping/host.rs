//! Shape arithmetic: elementwise ops on the host's integers, in 64 bits.

use isobit_ops::shape::IndexMap;

use super::prelude::*;
use crate::translate::MAX_HOST_ELEMENTS;

/// An element of the result from those of the inputs, or `None` if it overflows.
type Rule = fn(&[i64]) -> Option<i64>;

/// The result of a node, if it is elementwise and the host has all its inputs.
pub(super) fn elementwise(op: &str, node: &Node<'_>) -> Result<Option<Operand>> {
    let inputs: Option<Vec<&Operand>> =
        (0..node.inputs.len()).map(|input| node.optional(input)).collect();
    let Some(inputs) = inputs.filter(|inputs| inputs.iter().all(|input| input.on_host().is_some()))
    else {
        return Ok(None);
    };
    let Some(last) = inputs.last() else { return Ok(None) };
    let Some((rule, element)) = rule(op, node, inputs.len(), last.element)? else {
        return Ok(None);
    };
    let conditions = usize::from(op == "Where");
    inputs[conditions..].iter().try_for_each(|input| Node::expect_alike(input, last))?;

    let ty = TensorType::new(I32, shape::broadcast(inputs.iter().map(|input| &input.shape[..]))?)?;
    if ty.len() > MAX_HOST_ELEMENTS {
        return Ok(None);
    }
    let maps: Vec<IndexMap> =
        inputs.iter().map(|input| IndexMap::broadcast(&input.shape, ty.shape())).collect();
    let mut results = Vec::new();
    let mut operands = Vec::new();
    for index in 0..ty.len() {
        operands.clear();
        operands.extend(
            inputs
                .iter()
                .zip(&maps)
                .filter_map(|(input, map)| Some(input.on_host()?[map.offset(index)])),
        );
        let result = rule(&operands)
            .ok_or_else(|| Error::invalid(format!("it overflows on {operands:?}")))?;
        results.push(element.wrap(result));
    }
    Ok(Some(Operand::integers(element, ty.shape(), results)))
}

/// The rule of an op with this many inputs of a type, and the type of its result.
fn rule(
    op: &str,
    node: &Node<'_>,
    inputs: usize,
    element: ElementType,
) -> Result<Option<(Rule, ElementType)>> {
    let numeric: Option<Rule> = match (op, inputs) {
        ("Where", 3) => return Ok(Some((|x| Some(if x[0] != 0 { x[1] } else { x[2] }), element))),
        _ if !element.is_integer() => None,
        ("Add", 2) => Some(|x| x[0].checked_add(x[1])),
        ("Sub", 2) => Some(|x| x[0].checked_sub(x[1])),
        ("Mul", 2) => Some(|x| x[0].checked_mul(x[1])),
        ("Div", 2) => Some(|x| if x[1] == 0 { Some(0) } else { x[0].checked_div(x[1]) }),
        ("Mod", 2) if node.flag("fmod", false)? => {
            Some(|x| Some(x[0].checked_rem(x[1]).unwrap_or(0)))
        }
        ("Mod", 2) => Some(|x| {
            let rest = x[0].checked_rem(x[1]).unwrap_or(0);
            Some(if rest != 0 && (rest < 0) != (x[1] < 0) { rest + x[1] } else { rest })
        }),
        ("Neg", 1) => Some(|x| x[0].checked_neg()),
        ("Abs", 1) => Some(|x| x[0].checked_abs()),
        ("Min", _) => Some(|x| x.iter().copied().min()),
        ("Max", _) => Some(|x| x.iter().copied().max()),
        _ => None,
    };
    if let Some(rule) = numeric {
        return Ok(Some((rule, element)));
    }
    let logical: Rule = match (op, inputs) {
        ("Equal", 2) => |x| Some((x[0] == x[1]).into()),
        ("Less", 2) => |x| Some((x[0] < x[1]).into()),
        ("LessOrEqual", 2) => |x| Some((x[0] <= x[1]).into()),
        ("Greater", 2) => |x| Some((x[0] > x[1]).into()),
        ("GreaterOrEqual", 2) => |x| Some((x[0] >= x[1]).into()),
        _ if element != ElementType::Bool => return Ok(None),
        ("Not", 1) => |x| Some(1 - x[0]),
        ("And", 2) => |x| Some(x[0] & x[1]),
        ("Or", 2) => |x| Some(x[0] | x[1]),
        _ => return Ok(None),
    };
    Ok(Some((logical, ElementType::Bool)))
}
