//! Elementwise fusion: a group of elementwise launches becomes one launch of the `chain` op, so that the values between
//! them never reach memory. The pass does nothing on a device that has no kernel for `chain`.
//!
//! This is greedy producer-consumer fusion. The launches are visited backwards. Each fusible launch joins the group of
//! its consumers if [`Grouper::can_join`] allows it, and otherwise becomes the root of a new group. Only the root's
//! result leaves a group, and a producer is never duplicated, so nothing is computed twice.
//!
//! The fused launch takes its root's place in the schedule. If no kernel accepts it, the group stays as it was.

use std::collections::{HashMap, HashSet};

use isobit_core::{Attrs, OpKind, Result, TensorType, Value};
use isobit_ops::chain;

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

/// The op that a group is fused into.
const FUSED_OP: &str = "chain";

/// The most composite ops, such as `exp`, in a group. A GPU driver can take a second to compile each one that a shader
/// inlines, whereas an unfused one is compiled once for all its uses.
const MAX_COMPOSITE_OPS: usize = 3;

/// Replaces each group of elementwise launches by one launch.
pub(super) fn fuse(selector: &KernelSelector<'_>, mut schedule: Schedule) -> Result<Schedule> {
    let Some(fused_priority) = selector.highest_priority(FUSED_OP) else {
        return Ok(schedule);
    };
    // A kernel that the user pinned, or that outranks the fused kernel, was wanted for its op and keeps its launch.
    let is_fusible = |launch: &PlannedLaunch| {
        launch.call.op().is_elementwise()
            && !selector.is_pinned(launch.kernel)
            && launch.kernel.priority() <= fused_priority
    };

    let mut fused_by_root = HashMap::new();
    let mut replaced = HashSet::new();
    for group in find_groups(&schedule, is_fusible) {
        if group.members.len() > 1
            && let Some(fused) = lower_group(selector, &schedule, &group)?
        {
            fused_by_root.insert(group.root(), fused);
            replaced.extend(group.members);
        }
    }

    for (index, launch) in std::mem::take(&mut schedule.launches).into_iter().enumerate() {
        if let Some(fused) = fused_by_root.remove(&index) {
            schedule.launches.push(fused);
        } else if !replaced.contains(&index) {
            schedule.launches.push(launch);
        }
    }
    Ok(schedule)
}

/// Launches to fuse into one.
struct FusionGroup {
    /// Indices into the schedule, in execution order. The last is the root.
    members: Vec<usize>,
}

impl FusionGroup {
    /// The member whose result is the group's.
    fn root(&self) -> usize {
        self.members[self.members.len() - 1]
    }

    fn with_producer(&self, producer: usize) -> Self {
        Self { members: [&[producer], self.members.as_slice()].concat() }
    }

    fn launches<'a>(&self, schedule: &'a Schedule) -> impl Iterator<Item = &'a PlannedLaunch> {
        self.members.iter().map(|&member| &schedule.launches[member])
    }

    /// What the members read from outside the group, in order of first use.
    fn external_inputs<'a>(&self, schedule: &'a Schedule) -> Vec<TypedValue<'a>> {
        let mut inputs = Vec::new();
        for input in self.launches(schedule).flat_map(PlannedLaunch::typed_inputs) {
            let is_internal =
                self.launches(schedule).any(|launch| launch.outputs[0] == input.value);
            if !is_internal && !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        inputs
    }

    /// Whether one `chain` call can hold the group, and its kernel is quick enough to compile.
    fn is_within_limits(&self, schedule: &Schedule) -> bool {
        let is_composite = |launch: &&PlannedLaunch| launch.call.op().kind() == OpKind::Composite;
        self.members.len() <= chain::MAX_LINKS
            && self.launches(schedule).filter(is_composite).count() <= MAX_COMPOSITE_OPS
            && self.external_inputs(schedule).len() <= chain::MAX_INPUTS
    }
}

/// Partitions the fusible launches into groups, some of which have one member.
fn find_groups(
    schedule: &Schedule,
    is_fusible: impl Fn(&PlannedLaunch) -> bool,
) -> Vec<FusionGroup> {
    let mut grouper = Grouper::new(schedule);
    for (index, launch) in schedule.launches.iter().enumerate().rev() {
        if is_fusible(launch) {
            grouper.visit_fusible(index);
        } else {
            grouper.visit_unfusible(index);
        }
    }
    grouper.groups
}

/// Who reads a value, among the launches visited so far. When its producer is visited, these are all its readers.
#[derive(Clone, Copy, PartialEq)]
enum Consumers<'a> {
    /// Only members of one group, and all with the same type.
    OneGroup { group: usize, read_as: &'a TensorType },
    /// The value must be in memory: it is live out, or is read by an unfusible launch, by two groups or as two types.
    NeedMemory,
}

/// The state of the backward sweep.
struct Grouper<'a> {
    schedule: &'a Schedule,
    groups: Vec<FusionGroup>,
    consumers: HashMap<Value, Consumers<'a>>,
    /// The index of the first unfusible launch after the one being visited.
    next_unfusible: usize,
}

impl<'a> Grouper<'a> {
    fn new(schedule: &'a Schedule) -> Self {
        Self {
            schedule,
            groups: Vec::new(),
            consumers: schedule.live_out().map(|value| (value, Consumers::NeedMemory)).collect(),
            next_unfusible: schedule.launches.len(),
        }
    }

    fn visit_unfusible(&mut self, index: usize) {
        self.next_unfusible = index;
        for &input in &self.schedule.launches[index].inputs {
            self.consumers.insert(input, Consumers::NeedMemory);
        }
    }

    fn visit_fusible(&mut self, index: usize) {
        let group = self.join_or_start_group(index);
        for input in self.schedule.launches[index].typed_inputs() {
            let this_reader = Consumers::OneGroup { group, read_as: input.ty };
            let consumers = self.consumers.entry(input.value).or_insert(this_reader);
            if *consumers != this_reader {
                *consumers = Consumers::NeedMemory;
            }
        }
    }

    /// Puts a fusible launch in a group, and gives that group's index.
    fn join_or_start_group(&mut self, index: usize) -> usize {
        let result = self.schedule.launches[index].outputs[0];
        if let Some(&Consumers::OneGroup { group, read_as }) = self.consumers.get(&result)
            && self.can_join(index, &self.groups[group], read_as)
        {
            self.groups[group].members.insert(0, index);
            return group;
        }
        self.groups.push(FusionGroup { members: vec![index] });
        self.groups.len() - 1
    }

    /// Whether a producer may join the group that holds all its consumers, which read its result as `read_as`.
    fn can_join(&self, index: usize, group: &FusionGroup, read_as: &TensorType) -> bool {
        let producer = &self.schedule.launches[index];
        let result_type = &producer.call.outputs()[0];
        let root_type = &self.schedule.launches[group.root()].call.outputs()[0];

        // A chain has no way to reshape a value between its members.
        let is_read_through_view = read_as != result_type;
        // A result that is broadcast to the group's shape would be computed again for each repeat.
        let is_broadcast = result_type.shape() != root_type.shape();
        // Fusing sinks the producer to the root, which extends the live ranges of its inputs over all that lies
        // between.
        let sinks_past_unfusible = self.next_unfusible < group.root();
        let raises_memory_use = sinks_past_unfusible && self.frees_memory(producer);

        // A convolution's bias is better left next to it, for epilogue fusion.
        let follows_conv = self.schedule.launches[..index].last().is_some_and(|before| {
            before.op_name() == "conv" && producer.inputs.contains(&before.outputs[0])
        });
        let leaves_its_conv = sinks_past_unfusible && follows_conv;

        !is_read_through_view
            && !leaves_its_conv
            && !is_broadcast
            && !raises_memory_use
            && group.with_producer(index).is_within_limits(self.schedule)
    }

    /// Whether running a launch early is likely to free memory: several of its inputs are computed values with as many
    /// elements as its one result. The sum of two gradients is an example.
    fn frees_memory(&self, launch: &PlannedLaunch) -> bool {
        let result_len = launch.call.outputs()[0].len();
        let large_temporaries = launch
            .typed_inputs()
            .filter(|input| input.ty.len() == result_len && self.schedule.is_computed(input.value));
        large_temporaries.count() > 1
    }
}

/// The one launch that computes a group, if a kernel accepts it.
fn lower_group(
    selector: &KernelSelector<'_>,
    schedule: &Schedule,
    group: &FusionGroup,
) -> Result<Option<PlannedLaunch>> {
    let external_inputs = group.external_inputs(schedule);
    let program = chain_program(schedule, group, &external_inputs);
    let attrs = Attrs::new().with("program", program.as_str());
    let root = &schedule.launches[group.root()];
    selector.replacement(&schedule.graph, root, FUSED_OP, &external_inputs, &attrs)
}

/// The `program` attribute of a group's `chain` call, such as `silu(0);mul(2,1)`.
///
/// Operands are numbers: the external inputs count from 0, and each member's result takes the next number.
fn chain_program<'a>(
    schedule: &'a Schedule,
    group: &FusionGroup,
    external_inputs: &[TypedValue<'a>],
) -> String {
    let mut numbered = external_inputs.to_vec();
    let mut instructions = Vec::new();
    for launch in group.launches(schedule) {
        let number_of = |input| numbered.iter().position(|&known| known == input);
        instructions.push(chain::link(&launch.call, launch.typed_inputs().filter_map(number_of)));
        numbered.extend(launch.typed_outputs());
    }
    instructions.join(";")
}

#[cfg(test)]
mod tests;
