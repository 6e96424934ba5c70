//! Lowering: from the live nodes of a graph to a schedule of kernel launches.
//!
//! Nodes are visited in order, and each ends in one of these ways:
//!
//! - A view, such as `reshape`, launches nothing. Its output is forwarded to its input.
//! - A node whose outputs have no elements launches nothing either.
//! - A node that [repeats an earlier one](super::common_subexpressions) is forwarded to that one's outputs.
//! - A node that reads only constants is [folded](super::folding), and forwarded to new constants.
//! - A node that a [kernel accepts](super::kernel_selection) becomes one launch.
//! - A composite op that no kernel accepts is decomposed. The new nodes are appended to the graph and lowered at once,
//!   recursively, and the op's outputs are forwarded to theirs.
//! - A primitive that no kernel accepts is an error. Nothing falls back to another device.
//!
//! To forward a value is to replace all its uses by another value, so later passes never see it.
//! [Index operands are guarded](super::index_guards) on the way, since a decomposition can introduce more of them.

use std::collections::{BTreeSet, HashMap};

use isobit_core::{Attrs, Graph, Node, OpKind, Result, Value, ensure};
use isobit_ops::Ops;

use super::common_subexpressions::{CallKey, KnownCalls};
use super::folding::{self, Folder};
use super::index_guards::{IndexChecks, IndexGuards};
use super::kernel_selection::{KernelSelector, SelectedKernel, Selection};
use super::schedule::{PlannedLaunch, Schedule, StateUpdate};

/// Decompositions nested this deep are taken to be circular.
const MAX_DECOMPOSITION_DEPTH: usize = 32;

/// Lowers the nodes of `graph` whose indices are in `live_nodes`. `results` are the values that the caller will read.
pub(super) fn lower(
    selector: &KernelSelector<'_>,
    graph: &Graph,
    live_nodes: &[usize],
    results: &[Value],
) -> Result<Schedule> {
    let mut schedule = Schedule {
        graph: graph.clone(),
        launches: Vec::new(),
        results: Vec::new(),
        state_updates: Vec::new(),
        index_checks: IndexChecks::default(),
        rejections: BTreeSet::new(),
    };
    let mut lowerer = Lowerer::new(selector, &mut schedule);
    let is_foldable = folding::foldable_nodes(graph, results)?;
    for &node in live_nodes {
        lowerer.origin = Some(node);
        lowerer.may_fold = is_foldable[node];
        lowerer.lower_node(node, 0)?;
    }

    let Lowerer { forwarding, guards, .. } = lowerer;
    schedule.results = results.iter().map(|&result| forwarding.resolve(result)).collect();
    for &(state, next) in graph.assignments() {
        schedule.state_updates.push(StateUpdate { state, next: forwarding.resolve(next) });
    }
    schedule.index_checks = guards.into_checks();
    for check in &mut schedule.index_checks.after_step {
        check.value = forwarding.resolve(check.value);
    }
    Ok(schedule)
}

/// Appends a launch that copies `value`, and gives the copy. The copy of an empty value has no launch.
pub(super) fn append_copy(
    selector: &KernelSelector<'_>,
    schedule: &mut Schedule,
    value: Value,
) -> Result<Value> {
    let first_new = schedule.graph.nodes().len();
    let copy = schedule.graph.op("copy", &[value], &Attrs::new())?;
    Lowerer::new(selector, schedule).lower_nodes_from(first_new, 0)?;
    Ok(copy)
}

/// For the output of a view or of a decomposed node, the value that holds its bytes.
#[derive(Default)]
struct Forwarding(HashMap<Value, Value>);

impl Forwarding {
    /// The target is resolved first, so one look-up always suffices.
    fn insert(&mut self, value: Value, target: Value) {
        self.0.insert(value, self.resolve(target));
    }

    fn resolve(&self, value: Value) -> Value {
        self.0.get(&value).copied().unwrap_or(value)
    }
}

/// Appends launches to a schedule, node by node.
struct Lowerer<'a> {
    selector: &'a KernelSelector<'a>,
    schedule: &'a mut Schedule,
    forwarding: Forwarding,
    guards: IndexGuards,
    /// The node of the user's graph that is being lowered. Its decomposition and its guards are attributed to it.
    origin: Option<usize>,
    /// Whether that node, and the parts of its decomposition, may be folded.
    may_fold: bool,
    folder: Folder,
    known_calls: KnownCalls,
}

impl<'a> Lowerer<'a> {
    fn new(selector: &'a KernelSelector<'a>, schedule: &'a mut Schedule) -> Self {
        Self {
            selector,
            schedule,
            forwarding: Forwarding::default(),
            guards: IndexGuards::default(),
            origin: None,
            may_fold: false,
            folder: Folder::default(),
            known_calls: KnownCalls::default(),
        }
    }

    /// Lowers the node with this index, which is `depth` decompositions below the user's graph.
    fn lower_node(&mut self, index: usize, depth: usize) -> Result<()> {
        let node = self.schedule.graph.nodes()[index].clone();
        let call = node.call();
        let op = call.op();
        ensure!(depth < MAX_DECOMPOSITION_DEPTH, "the decomposition of `{}` never ends", op.name());
        if op.kind() == OpKind::View {
            return self.lower_view(&node);
        }

        // A bad index is an error even where the output is empty, so the guards come first.
        let inputs = self.guarded_inputs(&node, depth)?;
        if call.outputs().iter().all(|ty| ty.is_empty()) {
            return Ok(());
        }

        let key = CallKey::of(call, &inputs);
        let launches = self.schedule.launches.len();
        if let Some(earlier) = key.as_ref().and_then(|key| self.known_calls.find(key, launches)) {
            self.forward_outputs(&node, earlier);
            return Ok(());
        }
        if !self.fold(&node, &inputs)? {
            self.launch_or_decompose(&node, inputs, depth)?;
        }
        if let Some(key) = key {
            self.known_calls.insert(key, call, node.outputs(), self.schedule.launches.len());
        }
        Ok(())
    }

    /// Replaces a node by constants, if it can be. A pinned kernel was wanted, so its op is never folded.
    fn fold(&mut self, node: &Node, inputs: &[Value]) -> Result<bool> {
        if !self.may_fold || self.selector.has_pinned_kernel(node.call().op().name()) {
            return Ok(false);
        }
        let graph = &mut self.schedule.graph;
        let Some(constants) = self.folder.fold(graph, node, inputs)? else { return Ok(false) };
        let values = constants.into_iter().map(|constant| graph.constant(constant)).collect();
        self.forward_outputs(node, values);
        Ok(true)
    }

    fn forward_outputs(&mut self, node: &Node, replacements: Vec<Value>) {
        for (&output, replacement) in node.outputs().iter().zip(replacements) {
            self.forwarding.insert(output, replacement);
        }
    }

    fn launch_or_decompose(&mut self, node: &Node, inputs: Vec<Value>, depth: usize) -> Result<()> {
        let call = node.call();
        let Selection { selected, rejections } =
            self.selector.select(&self.schedule.graph, call, &inputs)?;
        match selected {
            Some(SelectedKernel { kernel, lowering }) => {
                self.schedule.launches.push(PlannedLaunch {
                    call: call.clone(),
                    kernel,
                    lowering,
                    inputs,
                    outputs: node.outputs().to_vec(),
                    origin: self.origin,
                })
            }
            None if call.op().kind() == OpKind::Composite => self.decompose(node, depth)?,
            None => return Err(self.selector.no_kernel_error(call, rejections)),
        }
        self.schedule.rejections.extend(rejections.iter().map(ToString::to_string));
        Ok(())
    }

    /// Lowers the nodes that have been appended to the graph since it had `first` of them.
    fn lower_nodes_from(&mut self, first: usize, depth: usize) -> Result<()> {
        // Nodes that these append in turn are lowered by the recursion, and lie past `end`.
        let end = self.schedule.graph.nodes().len();
        for index in first..end {
            self.lower_node(index, depth)?;
        }
        Ok(())
    }

    fn lower_view(&mut self, node: &Node) -> Result<()> {
        let call = node.call();
        let keeps_bytes = match (call.inputs(), call.outputs()) {
            ([from], [to]) => from.dtype() == to.dtype() && from.byte_len() == to.byte_len(),
            _ => false,
        };
        ensure!(keeps_bytes, "{call} cannot be a view");
        self.forwarding.insert(node.outputs()[0], node.inputs()[0]);
        Ok(())
    }

    fn decompose(&mut self, node: &Node, depth: usize) -> Result<()> {
        let first_new = self.schedule.graph.nodes().len();
        let replacements = self.schedule.graph.decompose(node.call(), node.inputs())?;
        self.lower_nodes_from(first_new, depth + 1)?;
        self.forward_outputs(node, replacements);
        Ok(())
    }

    /// The values that a node's kernel reads, with each index operand replaced by one that is known to be in range.
    fn guarded_inputs(&mut self, node: &Node, depth: usize) -> Result<Vec<Value>> {
        let op = node.call().op();
        let mut inputs = Vec::new();
        for &input in node.inputs() {
            let input = self.forwarding.resolve(input);
            inputs.push(self.known_calls.canonical(&self.schedule.graph, input)?);
        }
        for range in op.index_ranges(node.call())? {
            let operand = range.input();
            let graph = &mut self.schedule.graph;
            let first_new = graph.nodes().len();
            let guarded = self.guards.guard(graph, op.name(), inputs[operand], &range)?;
            self.lower_nodes_from(first_new, depth + 1)?;
            inputs[operand] = self.forwarding.resolve(guarded);
        }
        Ok(inputs)
    }
}

#[cfg(test)]
mod add_products_tests;
#[cfg(test)]
mod tests;
