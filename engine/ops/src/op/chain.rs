//! A chain of elementwise ops as one node, so that a backend can generate one kernel for it.
//!
//! Its `program` is a list of links separated by `;`. A link is an op's name and, in parentheses, the
//! numbers of its operands and any `attribute=value` settings. The inputs are numbered from 0, and each link's
//! result takes the next number. The last is the output. So `silu(0);mul(2,1)` is `silu(a) * b`.

use super::elementwise::elementwise_ops;
use super::prelude::*;

/// The most inputs. With the output they fit the 8 buffers that any GPU can bind.
pub const MAX_INPUTS: usize = 6;
/// The most links, which keeps a generated kernel quick to compile.
pub const MAX_LINKS: usize = 16;

/// Whether a call can be a link.
pub fn can_link(call: &Call) -> bool {
    call.op().is_elementwise()
}

/// The text of the link for a call on the operands with these numbers.
pub fn link(call: &Call, operands: impl IntoIterator<Item = usize>) -> String {
    let operands = operands.into_iter().map(|number| number.to_string());
    let attrs = call.attrs().iter().map(|(name, value)| format!("{name}={value}"));
    format!("{}({})", call.op().name(), operands.chain(attrs).collect::<Vec<_>>().join(","))
}

/// The links of a `chain` call as a graph, whose first values are its inputs.
pub fn graph(call: &Call) -> Result<Graph> {
    let mut g = Graph::new();
    let inputs = super::formula::declare(&mut g, call)?;
    let output = build(&mut g, call, &inputs)?;
    g.output("0", output).map(|()| g)
}

fn build(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Value> {
    let (program, mut values) = (call.attr::<&str>("program")?, inputs.to_vec());
    ensure!(program.split(';').count() <= MAX_LINKS, "a chain has at most {MAX_LINKS} links");
    let mut is_used = vec![false; inputs.len()];
    for link in program.split(';').map(str::trim) {
        ensure!(!link.is_empty(), "a link is empty");
        let Some((op, words)) = link.strip_suffix(')').and_then(|link| link.split_once('(')) else {
            return Err(Error::invalid(format!("`{link}` is not a link such as `mul(0,1)`")));
        };
        let (mut operands, mut attrs) = (Vec::new(), Attrs::new());
        if !elementwise_ops().iter().any(|known| known.name() == op) {
            let names: Vec<_> = elementwise_ops().iter().map(|known| known.name()).collect();
            let names = names.join(", ");
            return Err(Error::invalid(format!("`{op}` cannot be a link; these can: {names}")));
        }
        for word in words.split(',').map(str::trim) {
            if let Some((name, value)) = word.split_once('=') {
                attrs = attrs.with(name, value);
                continue;
            }
            let number = word.parse::<usize>().ok().filter(|&number| number < values.len());
            let wrong = || {
                format!(
                    "in `{link}`, `{word}` is not an operand: those so far are 0 to {}",
                    values.len() - 1
                )
            };
            let number = number.ok_or_else(|| Error::invalid(wrong()))?;
            operands.push(values[number]);
            is_used[number] = true;
        }
        values.push(g.op(op, &operands, &attrs)?);
        is_used.push(false);
    }
    // So every value broadcasts to the output.
    let unused = is_used.iter().position(|used| !used).unwrap_or_default();
    ensure!(unused == values.len() - 1, "value {unused} is never used");
    Ok(values[unused])
}

struct Chain;

impl Op for Chain {
    signature!("chain", Composite, 1..=MAX_INPUTS, "program": Text);

    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let g = graph(call)?;
        Ok(vec![g.ty(g.outputs()[0].1)?.clone()])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![build(g, call, inputs)?])
    }
}

register_op!(Chain);
