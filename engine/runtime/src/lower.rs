//! From a graph to a list of kernel launches.
//!
//! Each node is offered to the device's kernels. What none takes is decomposed, and the parts are
//! offered in turn.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use isobit_core::{
    Call, Error, ErrorKind, Grade, Graph, IndexRange, Kernel, Lowering, OpKind, Result, Site,
    Source, Value, ensure,
};
use isobit_ops::Ops;

use crate::{CompileOptions, Device};

/// Decompositions nested deeper than this are taken to be circular.
const MAX_DEPTH: usize = 32;
const NOT_ALLOWED: &str = "is bounded, which was not allowed";

/// One kernel launch.
pub(crate) struct Step {
    pub(crate) call: Call,
    pub(crate) kernel: &'static dyn Kernel,
    pub(crate) lowering: Lowering,
    /// Roots, never views.
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
    /// The node of the user's graph that this is part of, if any.
    pub(crate) origin: Option<usize>,
}

/// Values that must lie in an op's index range.
pub(crate) struct IndexCheck {
    op: &'static str,
    range: IndexRange,
    /// An input, checked when it is set; or the extreme of computed indices, checked after a step.
    pub(crate) value: Value,
}

impl IndexCheck {
    pub(crate) fn check(&self, indices: impl IntoIterator<Item = i32>) -> Result<()> {
        indices
            .into_iter()
            .try_for_each(|index| self.range.check(index))
            .map_err(|error| error.about(self.op))
    }
}

pub(crate) struct Lowerer<'a> {
    device: &'a Device,
    options: &'a CompileOptions,
    /// The user's graph, followed by the nodes that lowering adds.
    pub(crate) graph: Graph,
    /// For a view or a decomposed node's output, the value that holds its bytes.
    roots: HashMap<Value, Value>,
    /// For indices and a range, the root that is safe to give a kernel.
    guarded: HashMap<(Value, RangeInclusive<i32>), Value>,
    origin: Option<usize>,
    pub(crate) steps: Vec<Step>,
    pub(crate) input_checks: Vec<IndexCheck>,
    pub(crate) computed_checks: Vec<IndexCheck>,
    pub(crate) declined: BTreeSet<String>,
}

impl<'a> Lowerer<'a> {
    /// Lowers the nodes that `wanted` depends on.
    pub(crate) fn new(
        device: &'a Device,
        graph: &Graph,
        options: &'a CompileOptions,
        wanted: &[Value],
    ) -> Result<Self> {
        for pin in &options.pinned {
            let pinned =
                |kernel: &&dyn Kernel| kernel.backend() == device.backend() && kernel.id() == *pin;
            ensure!(
                device.registry().kernels().iter().any(pinned),
                "cannot pin `{pin}`: {device} has no such kernel"
            );
        }
        let mut lowerer = Self {
            device,
            options,
            graph: graph.clone(),
            roots: HashMap::new(),
            guarded: HashMap::new(),
            origin: None,
            steps: Vec::new(),
            input_checks: Vec::new(),
            computed_checks: Vec::new(),
            declined: BTreeSet::new(),
        };
        for node in live_nodes(graph, wanted) {
            lowerer.origin = Some(node);
            lowerer.lower(node, 0)?;
        }
        lowerer.origin = None;
        Ok(lowerer)
    }

    pub(crate) fn root(&self, value: Value) -> Value {
        self.roots.get(&value).copied().unwrap_or(value)
    }

    /// Adds nodes with `build`, and lowers them.
    pub(crate) fn append<T>(
        &mut self,
        depth: usize,
        build: impl FnOnce(&mut Graph) -> Result<T>,
    ) -> Result<T> {
        let first = self.graph.nodes().len();
        let built = build(&mut self.graph)?;
        (first..self.graph.nodes().len()).try_for_each(|node| self.lower(node, depth))?;
        Ok(built)
    }

    fn lower(&mut self, node: usize, depth: usize) -> Result<()> {
        let node = self.graph.nodes()[node].clone();
        let (call, op) = (node.call(), node.call().op());
        ensure!(depth < MAX_DEPTH, "the decomposition of `{}` never ends", op.name());
        if op.kind() == OpKind::View {
            let same_size = matches!((call.inputs(), call.outputs()), ([from], [to]) if from.byte_len() == to.byte_len() && from.dtype() == to.dtype());
            ensure!(same_size, "{call} cannot be a view");
            self.roots.insert(node.outputs()[0], self.root(node.inputs()[0]));
            return Ok(());
        }

        let mut inputs: Vec<_> = node.inputs().iter().map(|&input| self.root(input)).collect();
        for range in op.index_ranges(call)? {
            let input = range.input();
            inputs[input] = self.guard(inputs[input], op.name(), range, depth)?;
        }
        if call.outputs().iter().all(|ty| ty.is_empty()) {
            return Ok(());
        }

        let mut declined = Vec::new();
        if let Some((kernel, lowering)) = self.offer(call, &inputs, &mut declined)? {
            let (call, outputs) = (call.clone(), node.outputs().to_vec());
            self.steps.push(Step { call, kernel, lowering, inputs, outputs, origin: self.origin });
        } else if op.kind() == OpKind::Composite {
            let parts = self.append(depth + 1, |graph| graph.decompose(call, node.inputs()))?;
            for (&output, part) in node.outputs().iter().zip(parts) {
                self.roots.insert(output, self.root(part));
            }
        } else {
            // Why an exact kernel declined matters more than that a bounded one was not asked.
            declined.sort_by_key(|reason| reason.ends_with(NOT_ALLOWED));
            let reasons: String = declined.iter().map(|reason| format!("; {reason}")).collect();
            return Err(Error::unsupported(format!(
                "{} has no kernel for {call}{reasons}",
                self.device
            )));
        }
        self.declined.extend(declined);
        Ok(())
    }

    /// The highest priority among the device's kernels for an op, if it has any.
    pub(crate) fn priority_for(&self, op: &str) -> Option<i32> {
        let kernels = self.device.registry().kernels_for(self.device.backend(), op);
        kernels.first().map(|kernel| kernel.priority())
    }

    pub(crate) fn is_pinned(&self, kernel: &dyn Kernel) -> bool {
        self.options.pinned.iter().any(|pin| *pin == kernel.id())
    }

    /// The first kernel that takes the call. The others' reasons go to `declined`.
    pub(crate) fn offer(
        &self,
        call: &Call,
        inputs: &[Value],
        declined: &mut Vec<String>,
    ) -> Result<Option<(&'static dyn Kernel, Lowering)>> {
        let (registry, op) = (self.device.registry(), call.op());
        let mut kernels = registry.kernels_for(self.device.backend(), op.name()).to_vec();
        if kernels.is_empty() || self.options.primitives_only && op.kind() == OpKind::Composite {
            return Ok(None);
        }
        // Kernels trust the shape rule of the registered op, and find it by name.
        let type_of = |op: &dyn Any| op.type_id();
        ensure!(
            type_of(registry.op(op.name())?) == type_of(op),
            "another op is registered as `{}`",
            op.name()
        );
        if !self.options.pinned.is_empty() {
            kernels.sort_by_key(|&kernel| !self.is_pinned(kernel));
        }

        let is_constant =
            |&input: &Value| matches!(self.graph.source(input), Ok(Source::Constant(_)));
        let constants: Vec<bool> = inputs.iter().map(is_constant).collect();
        for kernel in kernels {
            if kernel.grade() != Grade::Exact && !self.options.allow_bounded {
                declined.push(format!("{} {NOT_ALLOWED}", kernel.id()));
                continue;
            }
            match kernel.lower(&Site::new(call, &constants, self.device.driver())) {
                Ok(lowering) => {
                    let packs_variable =
                        (0..inputs.len()).any(|i| lowering.layout(i).is_some() && !constants[i]);
                    ensure!(
                        !packs_variable,
                        "{} asks to pack an input that is not constant",
                        kernel.id()
                    );
                    return Ok(Some((kernel, lowering)));
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    declined.push(format!("{}: {error}", kernel.id()))
                }
                Err(error) => return Err(error.about(kernel.id())),
            }
        }
        Ok(None)
    }

    /// Makes sure that no kernel sees an index out of range, and that the caller hears of one.
    ///
    /// Indices computed on the device are clamped there, and their extremes are read back. So no
    /// backend needs a way to report a fault.
    fn guard(
        &mut self,
        indices: Value,
        op: &'static str,
        range: IndexRange,
        depth: usize,
    ) -> Result<Value> {
        let (count, key) = (self.graph.ty(indices)?.len(), (indices, range.allowed()));
        if let Some(&safe) = self.guarded.get(&key) {
            return Ok(safe);
        }
        let check = |value| IndexCheck { op, range: range.clone(), value };
        let mut safe = indices;
        match self.graph.source(indices)? {
            _ if count == 0 => {}
            Source::Constant(constant) => {
                // The device gets the very tensor that was checked, not another load of it.
                let tensor = constant.load()?;
                check(indices).check(tensor.values()?.iter().copied())?;
                safe = self.graph.constant(tensor);
            }
            Source::Input(_) => self.input_checks.push(check(indices)),
            _ => {
                ensure!(
                    !range.allowed().is_empty(),
                    "{op}: no index can be in range, since the axis is empty"
                );
                let (extremes, clamped) = self.append(depth + 1, |g| {
                    let flat = g.reshape(indices, &[count])?;
                    let (low, high) =
                        (g.scalar(*range.allowed().start()), g.scalar(*range.allowed().end()));
                    let raised = g.maximum(flat, low)?;
                    Ok(([g.min(flat, 0)?, g.max(flat, 0)?], g.minimum(raised, high)?))
                })?;
                self.computed_checks.extend(extremes.map(check));
                safe = clamped;
            }
        }
        self.guarded.insert(key, safe);
        Ok(safe)
    }
}

/// The indices of the nodes that `wanted` depends on, in order.
fn live_nodes(graph: &Graph, wanted: &[Value]) -> Vec<usize> {
    let mut needed = vec![false; graph.values().len()];
    wanted.iter().for_each(|value| needed[value.index()] = true);
    let mut live = Vec::new();
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if node.outputs().iter().any(|output| needed[output.index()]) {
            node.inputs().iter().for_each(|input| needed[input.index()] = true);
            live.push(index);
        }
    }
    live.reverse();
    live
}
