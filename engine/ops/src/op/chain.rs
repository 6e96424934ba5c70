//! Elementwise fusion: a chain of elementwise ops as one node, so that a backend can generate one kernel for them all.
//!
//! The node's `program` attribute is a list of links separated by `;`. A link is one application of an op: the op's
//! name and, in parentheses, the numbers of its operands and any `attribute=value` settings. The inputs are numbered
//! from 0, and each link's result takes the next number. The last result is the output. So `silu(0);mul(2,1)` is
//! `silu(a) * b`.

use super::elementwise::elementwise_ops;
use super::formula::declare_inputs;
use super::prelude::*;

/// The most inputs. With the output they fit the 8 buffers that any GPU can bind.
pub const MAX_INPUTS: usize = 6;
/// The most ops in a chain, which keeps a generated kernel quick to compile.
pub const MAX_LINKS: usize = 16;

/// The text that stands for a call in a chain's program, given the numbers of its operands.
pub fn link(call: &Call, operands: impl IntoIterator<Item = usize>) -> String {
    let operands = operands.into_iter().collect();
    Link { op: call.op().name(), operands, attrs: call.attrs().clone() }.text()
}

/// The program of a `chain` call, with other numbers for its values.
pub fn renumbered(call: &Call, renumber: impl Fn(usize) -> usize) -> Result<String> {
    let mut links = Vec::new();
    for (defined, text) in (call.inputs().len()..).zip(call.attr::<&str>("program")?.split(';')) {
        let link = Link::parse(text.trim(), defined)?;
        let operands = link.operands.iter().map(|&number| renumber(number)).collect();
        links.push(Link { operands, ..link }.text());
    }
    Ok(links.join(";"))
}

/// The program of a `chain` call as a graph, whose first values are the call's inputs.
pub fn graph(call: &Call) -> Result<Graph> {
    let mut g = Graph::new();
    let inputs = declare_inputs(&mut g, call)?;
    let output = build_program(&mut g, call, &inputs)?;
    g.output("0", output)?;
    Ok(g)
}

/// One op of a chain's program.
struct Link<'a> {
    op: &'a str,
    /// The numbers of the operands, among the chain's inputs and the earlier results.
    operands: Vec<usize>,
    attrs: Attrs,
}

impl<'a> Link<'a> {
    fn text(&self) -> String {
        let operands = self.operands.iter().map(usize::to_string);
        let attrs = self.attrs.iter().map(|(name, value)| format!("{name}={value}"));
        let arguments: Vec<String> = operands.chain(attrs).collect();
        format!("{}({})", self.op, arguments.join(","))
    }

    /// Parses text such as `cast(3,dtype=f16)`, whose operands must be among the first `defined` values.
    fn parse(text: &'a str, defined: usize) -> Result<Self> {
        ensure!(!text.is_empty(), "a link is empty");
        let Some((op, arguments)) = text.strip_suffix(')').and_then(|text| text.split_once('('))
        else {
            return Err(Error::invalid(format!("`{text}` is not a link such as `mul(0,1)`")));
        };
        let names = || elementwise_ops().iter().map(|op| op.name());
        ensure!(
            names().any(|name| name == op),
            "`{op}` cannot be a link; these can: {}",
            names().collect::<Vec<_>>().join(", ")
        );

        let mut operands = Vec::new();
        let mut attrs = Attrs::new();
        for argument in arguments.split(',').map(str::trim) {
            if let Some((name, value)) = argument.split_once('=') {
                attrs = attrs.with(name, value);
            } else if let Ok(number) = argument.parse::<usize>()
                && number < defined
            {
                operands.push(number);
            } else {
                let last = defined - 1;
                return Err(Error::invalid(format!(
                    "in `{text}`, `{argument}` is not an operand: those so far are 0 to {last}"
                )));
            }
        }
        Ok(Self { op, operands, attrs })
    }
}

/// Adds a node for each op of the call's program, and gives the last result.
fn build_program(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Value> {
    let program: &str = call.attr("program")?;
    ensure!(program.split(';').count() <= MAX_LINKS, "a chain has at most {MAX_LINKS} links");
    let mut values = inputs.to_vec();
    let mut is_used = vec![false; inputs.len()];
    for text in program.split(';') {
        let link = Link::parse(text.trim(), values.len())?;
        let mut operands = Vec::new();
        for number in link.operands {
            operands.push(values[number]);
            is_used[number] = true;
        }
        values.push(g.op(link.op, &operands, &link.attrs)?);
        is_used.push(false);
    }
    // If every other value is used, they all broadcast to the output's shape, so a kernel needs only one loop.
    let output = values.len() - 1;
    if let Some(unused) = is_used[..output].iter().position(|used| !used) {
        return Err(Error::invalid(format!("value {unused} is never used")));
    }
    Ok(values[output])
}

struct FusedElementwise;

impl Op for FusedElementwise {
    signature!("chain", Composite, 1..=MAX_INPUTS, "program": Text);
    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let g = graph(call)?;
        let (_, output) = g.outputs()[0];
        Ok(vec![g.ty(output)?.clone()])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![build_program(g, call, inputs)?])
    }
}

register_op!(FusedElementwise);

/// Which ops a program may name is documented behaviour, and every backend's elementwise kernel must compute them all.
#[test]
fn a_chain_accepts_exactly_the_documented_ops() {
    let names: Vec<_> = elementwise_ops().iter().map(|op| op.name()).collect();
    let documented = "abs add bitcast bitwise_and bitwise_or bitwise_xor cast cos div equal erf exp fma gelu \
        less less_equal log maximum minimum mul mul_high neg relu select shift_left shift_right \
        shift_right_logical sigmoid silu sin sqrt sub tanh";
    assert_eq!(names.join(" "), documented);
}
