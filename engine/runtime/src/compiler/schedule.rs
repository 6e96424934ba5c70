//! The intermediate representation that the passes hand to each other.

use std::collections::{BTreeSet, HashMap};

use isobit_core::{Call, Grade, Graph, Kernel, Lowering, Result, Source, TensorType, Value};

use super::index_guards::IndexChecks;

/// Kernel launches in execution order, in SSA form: each value is written by at most one launch.
///
/// Views and decomposed nodes are gone. Every value named here is one that holds bytes, so a launch may read a value
/// with another shape than the graph gives it. The launch's [`Call`] has the types that its kernel sees.
pub(crate) struct Schedule {
    /// The user's graph, followed by the nodes that the passes added. It defines every value named here.
    pub(crate) graph: Graph,
    pub(crate) launches: Vec<PlannedLaunch>,
    /// The values that the caller can read after a step: the graph's outputs, then the outputs of each traced node.
    pub(crate) results: Vec<Value>,
    /// The updates of state that no launch performs yet. The memory planner turns them all into launches.
    pub(crate) state_updates: Vec<StateUpdate>,
    pub(crate) index_checks: IndexChecks,
    /// Why kernels rejected nodes that they were offered, for [`Plan::declined`](crate::Plan::declined).
    pub(crate) rejections: BTreeSet<String>,
}

/// A call with its kernel. Binding its values to memory makes it a [`Launch`](isobit_core::Launch).
pub(crate) struct PlannedLaunch {
    pub(crate) call: Call,
    pub(crate) kernel: &'static dyn Kernel,
    pub(crate) lowering: Lowering,
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
    /// The index of the node in the user's graph that the launch is part of. The memory planner's copies have none.
    pub(crate) origin: Option<usize>,
}

/// `state` holds `next` when a step ends.
#[derive(Clone, Copy)]
pub(crate) struct StateUpdate {
    pub(crate) state: Value,
    pub(crate) next: Value,
}

/// A value with the type that a launch sees it as. Through views, one value can have several.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TypedValue<'a> {
    pub(crate) value: Value,
    pub(crate) ty: &'a TensorType,
}

impl Schedule {
    /// Whether a launch produces the value, as opposed to its being an input, a constant or state.
    pub(crate) fn is_computed(&self, value: Value) -> bool {
        matches!(self.graph.source(value), Ok(Source::Node(_)))
    }

    /// The values that the host reads after a step: the results, and the smallest and largest of each tensor of indices
    /// that was computed on the device, for its range check.
    pub(crate) fn read_by_host(&self) -> impl Iterator<Item = Value> {
        let extremes = self.index_checks.after_step.iter().map(|check| check.value);
        self.results.iter().copied().chain(extremes)
    }

    /// The values that are still needed after the last launch, by the host or by an update of state.
    pub(crate) fn live_out(&self) -> impl Iterator<Item = Value> {
        self.read_by_host().chain(self.state_updates.iter().map(|update| update.next))
    }

    /// How many times each value is used, as an input of a launch or after the last launch.
    pub(super) fn count_uses(&self) -> HashMap<Value, usize> {
        let inputs = self.launches.iter().flat_map(|launch| launch.inputs.iter().copied());
        let mut uses = HashMap::new();
        for value in inputs.chain(self.live_out()) {
            *uses.entry(value).or_default() += 1;
        }
        uses
    }

    /// Replaces runs of consecutive launches by one launch each. `fuse` is given the launches from each place on, and gives
    /// the replacement of a run that starts there, with the run's length.
    pub(super) fn fuse_runs(
        &mut self,
        fuse: impl Fn(&Graph, &[PlannedLaunch]) -> Result<Option<(PlannedLaunch, usize)>>,
    ) -> Result<()> {
        let mut remaining = std::mem::take(&mut self.launches).into_iter();
        while remaining.len() > 0 {
            if let Some((fused, len)) = fuse(&self.graph, remaining.as_slice())? {
                self.launches.push(fused);
                remaining.nth(len - 1);
            } else {
                self.launches.extend(remaining.next());
            }
        }
        Ok(())
    }
}

impl PlannedLaunch {
    pub(crate) fn op_name(&self) -> &'static str {
        self.call.op().name()
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.kernel.grade() != Grade::Exact
    }

    /// The inputs, then the outputs. A value that is read twice appears twice.
    pub(crate) fn operands(&self) -> impl Iterator<Item = Value> {
        self.inputs.iter().chain(&self.outputs).copied()
    }

    pub(crate) fn typed_inputs(&self) -> impl Iterator<Item = TypedValue<'_>> {
        self.inputs.iter().zip(self.call.inputs()).map(|(&value, ty)| TypedValue { value, ty })
    }

    pub(crate) fn typed_outputs(&self) -> impl Iterator<Item = TypedValue<'_>> {
        self.outputs.iter().zip(self.call.outputs()).map(|(&value, ty)| TypedValue { value, ty })
    }
}
