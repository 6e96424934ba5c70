//! Constant folding: a node whose inputs are all constants becomes a constant, with the reference's bits.
//!
//! A result that depends on no input and no state is not folded, nor is anything that leads to it. Computing it is all
//! that the caller asked of the device.
//!
//! Small values are computed at once. Large ones are lazy, so that the host keeps no copy, and are
//! [shared](Constant::shared) through their source, so that every program shares one copy on the device.

use std::collections::HashMap;
use std::fmt::Write;

use isobit_core::{Call, Constant, Graph, Node, Result, Source, Tensor, TensorType, Value};
use isobit_ops::Ops;

use super::dead_code;
use crate::{CompileOptions, Device};

/// A value of up to this many bytes is small.
pub(super) const SMALL_BYTES: usize = 64 << 10;
/// The most arithmetic that is left to the slow reference, apart from one operation for each byte that a node moves.
const MAX_OPERATIONS: f64 = (1 << 24) as f64;
/// Folding loads all of a node's inputs, so a slice or a gather is left alone if they are this much more than it moves.
const MAX_SOURCE_RATIO: f64 = 8.0;
/// The most nodes that loading one lazy constant computes. Nothing is kept between loads, so a shared input counts twice.
const MAX_LAZY_NODES: usize = 32;

/// For each node of a graph, whether it may be folded.
pub(super) fn foldable_nodes(graph: &Graph, results: &[Value]) -> Result<Vec<bool>> {
    let mut is_constant = Vec::with_capacity(graph.values().len());
    for value in graph.values() {
        is_constant.push(match graph.source(value)? {
            Source::Constant(_) => true,
            &Source::Node(node) => {
                graph.nodes()[node].inputs().iter().all(|input| is_constant[input.index()])
            }
            _ => false,
        });
    }
    let next_states = graph.assignments().iter().map(|&(_, next)| next);
    let constant_results =
        results.iter().copied().chain(next_states).filter(|value| is_constant[value.index()]);
    let mut is_foldable = vec![true; graph.nodes().len()];
    for node in dead_code::ancestors(graph, constant_results) {
        is_foldable[node] = false;
    }
    Ok(is_foldable)
}

/// Whether a call makes something large out of much less, as a broadcast does. That is cheaper to repeat than to keep.
pub(super) fn expands(call: &Call) -> bool {
    bytes(call.outputs()) > SMALL_BYTES && bytes(call.outputs()) >= 2 * bytes(call.inputs())
}

fn bytes(types: &[TensorType]) -> usize {
    types.iter().map(TensorType::byte_len).sum()
}

/// Whether a call gathers all of a large table, which folding would keep a second time.
fn unpacks_table(call: &Call) -> bool {
    call.op().name() == "gather"
        && bytes(call.outputs()) > SMALL_BYTES
        && call.outputs()[0].len() >= call.inputs()[0].len()
}

/// Folds the nodes of one graph.
#[derive(Default)]
pub(super) struct Folder {
    /// For each lazy constant made here, the nodes that loading it computes.
    lazy_nodes: HashMap<u64, usize>,
}

impl Folder {
    /// The constants that stand for a node's outputs, if its `inputs` are constants and folding is worthwhile.
    pub(super) fn fold(
        &mut self,
        graph: &Graph,
        node: &Node,
        inputs: &[Value],
    ) -> Result<Option<Vec<Constant>>> {
        let call = node.call();
        let mut constants = Vec::new();
        for &input in inputs {
            let Source::Constant(constant) = graph.source(input)? else { return Ok(None) };
            constants.push(constant.clone());
        }
        let cost = call.op().cost(call)?;
        let reads_little =
            bytes(call.inputs()) as f64 > (MAX_SOURCE_RATIO * cost.bytes).max(SMALL_BYTES as f64);
        let is_slow = cost.operations > cost.bytes + MAX_OPERATIONS;
        if expands(call) || unpacks_table(call) || reads_little || is_slow {
            return Ok(None);
        }
        let inherited: usize =
            constants.iter().filter_map(|constant| self.lazy_nodes.get(&constant.id())).sum();
        // Whatever the reference cannot compile is left to the device, which computes it or reports the error.
        let Ok(reference) = Device::open("reference") else { return Ok(None) };
        let Ok(subgraph) = subgraph(call, &constants) else { return Ok(None) };

        if inherited == 0 && bytes(call.inputs()).max(bytes(call.outputs())) <= SMALL_BYTES {
            let outputs = run(&reference, &subgraph).ok();
            return Ok(outputs.map(|tensors| tensors.into_iter().map(Constant::from).collect()));
        }
        if inherited >= MAX_LAZY_NODES || reference.plan(&subgraph, &CompileOptions::new()).is_err()
        {
            return Ok(None);
        }
        let Some(source) = constants.iter().max_by_key(|constant| constant.ty().byte_len()) else {
            return Ok(None);
        };
        let key = self.key(call, &constants)?;
        let mut folded = Vec::new();
        for (number, ty) in call.outputs().iter().enumerate() {
            let subgraph = subgraph.clone();
            let load = move || Ok(run(&Device::open("reference")?, &subgraph)?.swap_remove(number));
            let constant = source
                .shared(format!("output {number} of {key}"), || Constant::lazy(ty.clone(), load));
            self.lazy_nodes.insert(constant.id(), inherited + 1);
            folded.push(constant);
        }
        Ok(Some(folded))
    }

    /// Equal keys mean equal results. Each graph makes its own small constants, so those are known by their contents.
    fn key(&self, call: &Call, constants: &[Constant]) -> Result<String> {
        let mut key = format!("{call:?} at {:p} on", std::ptr::from_ref(call.op()).cast::<()>());
        for constant in constants {
            let is_small = constant.ty().byte_len() <= SMALL_BYTES
                && !self.lazy_nodes.contains_key(&constant.id());
            let name =
                if is_small { constant.hash()?.to_string() } else { constant.id().to_string() };
            let _ = write!(key, " {name}");
        }
        Ok(key)
    }
}

/// The graph of one call on constants, which it may read in other shapes than their own.
fn subgraph(call: &Call, constants: &[Constant]) -> Result<Graph> {
    let mut graph = Graph::new();
    let mut inputs = Vec::new();
    for (constant, ty) in constants.iter().zip(call.inputs()) {
        let value = graph.constant(constant);
        inputs.push(if constant.ty() == ty { value } else { graph.reshape(value, ty.shape())? });
    }
    for (number, output) in graph.apply(call.op(), &inputs, call.attrs())?.into_iter().enumerate() {
        graph.output(&number.to_string(), output)?;
    }
    Ok(graph)
}

fn run(reference: &Device, subgraph: &Graph) -> Result<Vec<Tensor>> {
    reference.compile(subgraph)?.run(&[])
}

#[cfg(test)]
mod tests;
