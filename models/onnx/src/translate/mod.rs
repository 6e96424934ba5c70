//! From a model and its inputs to a graph. Functions are inlined, and of an `If` only the branch that is taken.
//!
//! | Module | Job |
//! |---|---|
//! | `operand` | An ONNX value: integers on the host, a constant, or a value of the graph |
//! | `node` | One node's inputs and attributes, as a mapping reads them |
//! | `builder` | The graph, with ONNX's types on its values |
//! | `evaluator` | Computing a value now, because a shape depends on it |

mod builder;
mod evaluator;
mod node;
mod operand;

use std::collections::{BTreeSet, HashMap, HashSet};

use isobit_core::{Error, Graph, Result, Tensor, ensure};
use isobit_ops::Ops;
use isobit_runtime::Device;

pub(crate) use self::builder::{Builder, MAX_LIST_LEN};
pub(crate) use self::node::Node;
use self::operand::BYTES_PER_OPERAND;
pub(crate) use self::operand::{Doubles, MAX_HOST_ELEMENTS, OnnxValue, Operand, narrow};
use crate::file::{Attribute, FunctionDef, GraphDef, MAX_RANK, ModelDef, NodeDef, Opsets};
use crate::{ElementType, OnnxModel, mapping, quote};

/// The most levels of function calls and branches within each other.
const MAX_DEPTH: usize = 64;
/// The most operands and attributes of all the nodes, with those of a function counted at every call. So that
/// the host's time and memory are bounded too, names, lists and whatever the host computes also count, by their size.
const MAX_OPERANDS: usize = 1 << 22;

pub(crate) struct Translation {
    /// Its outputs are named by number. If there are `overflow_labels`, it has one more: an i32 flag for each.
    pub(crate) graph: Graph,
    /// The places of the inputs whose values decided a shape, so that the graph is right only for those values.
    pub(crate) bound_inputs: BTreeSet<usize>,
    /// The nodes whose int64 results might not fit in 32 bits.
    pub(crate) overflow_labels: Vec<String>,
}

/// `inputs` have been checked. If a shape depends on much computation, `device` does that.
pub(crate) fn translate(
    model: &OnnxModel,
    inputs: &[(String, Tensor)],
    device: Option<&Device>,
) -> Result<Translation> {
    let definition = model.definition();
    let mut walker =
        Walker { model: definition, builder: Builder::new(inputs, device), operands: 0 };
    let mut scope = Scope::new(None);
    scope.define_initializers(&definition.graph)?;
    let declared: HashMap<&str, ElementType> =
        model.inputs().iter().map(|input| (&*input.name, input.element)).collect();
    for (name, tensor) in inputs {
        let value = walker.builder.input(name, tensor.dtype(), tensor.shape())?;
        let operand = walker.builder.moved(declared[name.as_str()], value)?;
        scope.values.insert(name, OnnxValue::Tensor(operand));
    }
    let frame = Frame { opsets: &definition.opsets, attributes: HashMap::new() };
    walker.nodes(&definition.graph.nodes, &mut scope, &frame, 0)?;

    let mut builder = walker.builder;
    for (number, output) in model.outputs().iter().enumerate() {
        let about_output = |error: Error| error.about(format_args!("output {output}"));
        let operand = scope.find(&output.name)?.tensor().map_err(about_output)?;
        let found = operand.element;
        ensure!(
            found == output.element,
            "the model declares the output {output}, but computes {found}"
        );
        let value = builder.value(operand).map_err(about_output)?;
        let value = builder.cast(value, found.dtype())?;
        builder.output(&number.to_string(), value)?;
    }
    builder.finish()
}

/// The named values of a graph or of a function's body. A branch also sees those of the graph around it.
struct Scope<'a, 'p> {
    values: HashMap<&'a str, OnnxValue>,
    /// A function's inputs that its caller left out.
    absent: HashSet<&'a str>,
    parent: Option<&'p Scope<'a, 'p>>,
}

impl<'a, 'p> Scope<'a, 'p> {
    fn new(parent: Option<&'p Self>) -> Self {
        Self { values: HashMap::new(), absent: HashSet::new(), parent }
    }

    fn define(&mut self, name: &'a str, value: OnnxValue) -> Result<()> {
        ensure!(self.values.insert(name, value).is_none(), "{} is defined twice", quote(name));
        Ok(())
    }

    fn define_initializers(&mut self, graph: &'a GraphDef) -> Result<()> {
        for (name, tensor) in &graph.initializers {
            self.define(name, tensor.clone().map_err(Error::unsupported)?)?;
        }
        Ok(())
    }

    fn find_optional(&self, name: &str) -> Result<Option<&OnnxValue>> {
        match (self.values.get(name), self.parent) {
            _ if name.is_empty() => Ok(None),
            (Some(operand), _) => Ok(Some(operand)),
            (None, Some(parent)) => parent.find_optional(name),
            (None, None) if self.absent.contains(name) => Ok(None),
            (None, None) => Err(undefined(name)),
        }
    }

    fn find(&self, name: &str) -> Result<&OnnxValue> {
        self.find_optional(name)?.ok_or_else(|| undefined(name))
    }
}

fn undefined(name: &str) -> Error {
    Error::invalid(format!("no input, initializer or earlier node defines {}", quote(name)))
}

/// What the nodes of the model, or of one call of a function, have in common.
struct Frame<'a> {
    opsets: &'a Opsets,
    attributes: HashMap<&'a str, &'a Attribute>,
}

struct Walker<'a> {
    model: &'a ModelDef,
    builder: Builder<'a>,
    /// See [`MAX_OPERANDS`].
    operands: usize,
}

impl<'a> Walker<'a> {
    fn spend(&mut self, operands: usize) -> Result<()> {
        self.operands += operands;
        ensure!(
            self.operands <= MAX_OPERANDS,
            "the model's operands, names and tables come to more than {MAX_OPERANDS} operands, which is the limit"
        );
        Ok(())
    }

    fn spend_on_names<'n>(&mut self, names: impl IntoIterator<Item = &'n String>) -> Result<()> {
        self.spend(names.into_iter().map(|name| 1 + name.len() / BYTES_PER_OPERAND).sum())
    }

    fn nodes(
        &mut self,
        nodes: &'a [NodeDef],
        scope: &mut Scope<'a, '_>,
        frame: &Frame<'a>,
        depth: usize,
    ) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            "functions and branches are nested more than {MAX_DEPTH} deep, which is the limit"
        );
        for node in nodes {
            let name = if node.name.is_empty() {
                node.outputs.first().unwrap_or(&node.name)
            } else {
                &node.name
            };
            let label = format!("{} {}", quote(&node.op.name).trim_matches('`'), quote(name));
            let outcome = self.node(node, &label, scope, frame, depth);
            // The outermost and the innermost nodes say enough, and deep recursion would name dozens.
            let is_named = depth == 0 || !self.model.functions.contains_key(&node.op);
            outcome.map_err(|error| {
                if is_named { error.about(format_args!("node {label}")) } else { error }
            })?;
        }
        Ok(())
    }

    fn node(
        &mut self,
        def: &'a NodeDef,
        label: &str,
        scope: &mut Scope<'a, '_>,
        frame: &Frame<'a>,
        depth: usize,
    ) -> Result<()> {
        self.spend(1)?;
        self.spend_on_names(
            [&def.op.domain, &def.op.name, &def.op.overload]
                .into_iter()
                .filter(|name| name.len() >= BYTES_PER_OPERAND),
        )?;
        self.spend_on_names(def.inputs.iter().chain(&def.outputs))?;
        self.spend_on_names(def.attributes.iter().map(|(name, _)| name))?;
        let mut attributes = HashMap::new();
        for (name, attribute) in &def.attributes {
            self.spend(attribute.size() / BYTES_PER_OPERAND)?;
            let resolved = match attribute {
                Attribute::Reference(outer) => frame.attributes.get(outer.as_str()).copied(),
                attribute => Some(attribute),
            };
            if let Some(attribute) = resolved {
                self.spend(attribute.size() / BYTES_PER_OPERAND)?;
                ensure!(
                    attributes.insert(name.as_str(), attribute).is_none(),
                    "it has two attributes {}",
                    quote(name)
                );
            }
        }
        let inputs = def.inputs.iter().map(|name| Ok(scope.find_optional(name)?.cloned()));
        let opset = frame.opsets.get("").copied().unwrap_or(0);
        let node = Node {
            inputs: inputs.collect::<Result<_>>()?,
            attributes,
            outputs: &def.outputs,
            opset,
        };

        self.builder.start_node(label);
        let outputs = if let Some(function) = self.model.functions.get(&def.op) {
            self.call(function, node, depth)?
        } else if def.op.name == "If" {
            self.branch(&node, scope, frame, depth)?
        } else {
            // These two read one item of a sequence, and any other op may read all of its inputs.
            if !matches!(def.op.name.as_str(), "SequenceAt" | "SequenceLength") {
                self.spend(node.inputs.iter().flatten().map(OnnxValue::cost).sum())?;
            }
            let outputs = mapping::apply(&def.op.name, &mut self.builder, &node)?;
            self.spend(outputs.iter().map(OnnxValue::cost).sum())?;
            let table_bytes = self.builder.new_table_bytes(&outputs)?;
            self.spend(table_bytes / BYTES_PER_OPERAND)?;
            outputs
        };
        self.builder.expect_room()?;

        let mut outputs = outputs.into_iter();
        for (number, name) in def.outputs.iter().enumerate() {
            match outputs.next() {
                _ if name.is_empty() => {}
                Some(output) => {
                    ensure!(
                        output.rank() <= MAX_RANK,
                        "its output has more than {MAX_RANK} axes, which is the limit"
                    );
                    scope.define(name, output)?;
                }
                None => {
                    return Err(Error::unsupported(format!(
                        "it has no output number {}",
                        number + 1
                    )));
                }
            }
        }
        Ok(())
    }

    fn call(
        &mut self,
        function: &'a FunctionDef,
        node: Node<'a>,
        depth: usize,
    ) -> Result<Vec<OnnxValue>> {
        self.spend_on_names(
            function.inputs.iter().chain(&function.outputs).chain(&function.attributes),
        )?;
        self.spend_on_names(function.defaults.iter().map(|(name, _)| name))?;
        ensure!(
            node.inputs.len() <= function.inputs.len(),
            "the function takes {} inputs",
            function.inputs.len()
        );
        let mut scope = Scope::new(None);
        let mut inputs = node.inputs.into_iter();
        for name in &function.inputs {
            match inputs.next().flatten() {
                Some(operand) => scope.define(name, operand)?,
                None => drop(scope.absent.insert(name)),
            }
        }
        let mut attributes: HashMap<_, _> =
            function.defaults.iter().map(|(name, value)| (name.as_str(), value)).collect();
        for (name, value) in node.attributes {
            let is_declared =
                attributes.insert(name, value).is_some() || function.attributes.contains(name);
            ensure!(is_declared, "the function has no attribute {}", quote(name));
            if let Attribute::Graph(_) = value {
                return Err(Error::unsupported(
                    "a graph as a function's attribute is not supported",
                ));
            }
        }
        let frame = Frame { opsets: &function.opsets, attributes };
        self.nodes(&function.nodes, &mut scope, &frame, depth + 1)?;
        function.outputs.iter().map(|name| scope.find(name).cloned()).collect()
    }

    fn branch(
        &mut self,
        node: &Node<'a>,
        scope: &Scope<'a, '_>,
        frame: &Frame<'a>,
        depth: usize,
    ) -> Result<Vec<OnnxValue>> {
        ensure!(node.inputs.len() == 1, "it takes 1 input");
        let is_true = self.builder.integer(node.input(0)?)? != 0;
        let name = if is_true { "then_branch" } else { "else_branch" };
        let Some(Attribute::Graph(graph)) = node.attributes.get(name) else {
            return Err(Error::invalid(format!("`{name}` must be a graph")));
        };
        self.spend_on_names(graph.initializers.iter().map(|(name, _)| name))?;
        self.spend_on_names(graph.outputs.iter().map(|output| &output.name))?;
        let mut inner = Scope::new(Some(scope));
        inner.define_initializers(graph)?;
        self.nodes(&graph.nodes, &mut inner, frame, depth + 1)?;
        graph.outputs.iter().map(|output| inner.find(&output.name).cloned()).collect()
    }
}
