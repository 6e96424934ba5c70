//! Computes a value of a graph that is still being built, from the inputs that the caller gave.
//!
//! This is for a shape or a condition that the host's own integers do not decide. The inputs that the value depends on
//! are then *bound by value*: the program is reused only while they stay the same.

use std::collections::{BTreeSet, HashMap};

use isobit_core::{Error, Graph, Result, Source, Tensor, Value, ensure};
use isobit_runtime::Device;

/// With more operations than this, the session's device computes the value. Its bits are the reference's.
const MAX_REFERENCE_OPERATIONS: f64 = (1 << 22) as f64;
/// The most nodes that all the evaluations of one translation compute. Each starts again from the inputs.
const MAX_NODES: usize = 1 << 20;

pub(super) struct Evaluator<'a> {
    inputs: &'a [(String, Tensor)],
    device: Option<&'a Device>,
    known: HashMap<Value, Tensor>,
    bound_inputs: BTreeSet<usize>,
    nodes: usize,
}

impl<'a> Evaluator<'a> {
    pub(super) fn new(inputs: &'a [(String, Tensor)], device: Option<&'a Device>) -> Self {
        Self { inputs, device, known: HashMap::new(), bound_inputs: BTreeSet::new(), nodes: 0 }
    }

    pub(super) fn into_bound_inputs(self) -> BTreeSet<usize> {
        self.bound_inputs
    }

    pub(super) fn evaluate(&mut self, graph: &Graph, value: Value) -> Result<Tensor> {
        if let Some(tensor) = self.known.get(&value) {
            return Ok(tensor.clone());
        }
        let mut part = Graph::new();
        let mut copies = HashMap::new();
        let mut operations = 0.0;
        for index in self.find_ancestors(graph, value, &mut part, &mut copies)? {
            let node = &graph.nodes()[index];
            let call = node.call();
            let inputs: Vec<Value> = node.inputs().iter().map(|input| copies[input]).collect();
            let outputs = part.apply(call.op(), &inputs, call.attrs())?;
            copies.extend(node.outputs().iter().copied().zip(outputs));
            operations += call.op().cost(call)?.operations;
        }
        part.output("value", copies[&value])?;

        let device = match self.device {
            Some(device) if operations > MAX_REFERENCE_OPERATIONS => device.clone(),
            _ => Device::open("reference")?,
        };
        let tensor = device.compile(&part)?.run(&[])?.swap_remove(0);
        self.known.insert(value, tensor.clone());
        Ok(tensor)
    }

    /// The nodes that `value` depends on, in order. Every other value that they read is copied to `part` as a constant.
    fn find_ancestors(
        &mut self,
        graph: &Graph,
        value: Value,
        part: &mut Graph,
        copies: &mut HashMap<Value, Value>,
    ) -> Result<BTreeSet<usize>> {
        let mut nodes = BTreeSet::new();
        let mut unvisited = vec![value];
        while let Some(value) = unvisited.pop() {
            let copy = match (self.known.get(&value), graph.source(value)?) {
                _ if copies.contains_key(&value) => continue,
                (Some(tensor), _) => part.constant(tensor.clone()),
                (None, Source::Constant(constant)) => part.constant(constant),
                (None, &Source::Node(node)) => {
                    if nodes.insert(node) {
                        unvisited.extend(graph.nodes()[node].inputs());
                    }
                    continue;
                }
                (None, source) => {
                    let is_source = |(given, _): &(String, Tensor)| matches!(source, Source::Input(name) if name == given);
                    let input = self
                        .inputs
                        .iter()
                        .position(is_source)
                        .ok_or_else(|| Error::invalid("a value has no source"))?;
                    self.bound_inputs.insert(input);
                    part.constant(self.inputs[input].1.clone())
                }
            };
            copies.insert(value, copy);
        }
        self.nodes += nodes.len();
        ensure!(
            self.nodes <= MAX_NODES,
            "finding the shapes takes more than {MAX_NODES} ops, which is the limit"
        );
        Ok(nodes)
    }
}
