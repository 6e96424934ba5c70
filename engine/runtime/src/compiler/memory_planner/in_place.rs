//! In-place execution and copy insertion.
//!
//! A graph is pure: `write` gives a new tensor, and state changes only when a step ends. Yet a KV cache must be updated
//! without being copied. So the kernel of an in-place op always overwrites its operand, and this stage inserts copies
//! wherever that could be observed:
//!
//! - before an in-place op whose operand is read-only or is used again (copy before write);
//! - for a result that would otherwise be read from an input, a constant or state;
//! - for each update of state whose next value was not computed in that state's memory.

use std::collections::{HashMap, HashSet};

use isobit_core::{Result, Value, ensure};

use crate::compiler::kernel_selection::KernelSelector;
use crate::compiler::lowering::append_copy;
use crate::compiler::schedule::{PlannedLaunch, Schedule, StateUpdate};

/// Sets of values that share memory. Each set has one owner: its first value, or the state that it is stored in.
#[derive(Default)]
pub(super) struct Aliases {
    owners: HashMap<Value, Value>,
}

impl Aliases {
    pub(super) fn owner(&self, value: Value) -> Value {
        self.owners.get(&value).copied().unwrap_or(value)
    }

    /// Stores `value` in the memory of `target`.
    fn insert(&mut self, value: Value, target: Value) {
        self.owners.insert(value, self.owner(target));
    }
}

/// Gives a schedule that has the graph's pure semantics when the values in each set of aliases share memory.
pub(super) fn alias_and_insert_copies(
    selector: &KernelSelector<'_>,
    schedule: Schedule,
) -> Result<(Schedule, Aliases)> {
    let updated_states = schedule.state_updates.iter().map(|update| update.state).collect();
    let mut inserter =
        CopyInserter { selector, schedule, aliases: Aliases::default(), updated_states };
    inserter.alias_in_place_ops()?;
    inserter.alias_unread_states()?;
    inserter.copy_results_into_arena()?;
    inserter.lower_state_updates()?;
    Ok((inserter.schedule, inserter.aliases))
}

struct CopyInserter<'a> {
    selector: &'a KernelSelector<'a>,
    schedule: Schedule,
    aliases: Aliases,
    /// The states that the graph assigns to. Any other state is read-only.
    updated_states: HashSet<Value>,
}

impl CopyInserter<'_> {
    /// Aliases each in-place output to its operand, or to a copy if the operand must survive the launch.
    fn alias_in_place_ops(&mut self) -> Result<()> {
        let mut remaining_uses = self.schedule.count_uses();
        // The schedule is rebuilt launch by launch, so a copy that is appended lands just before the launch that needs
        // it.
        for mut launch in std::mem::take(&mut self.schedule.launches) {
            let original_inputs = launch.inputs.clone();
            for i in 0..launch.call.op().in_place() {
                ensure_types_match_in_place(&launch, i)?;
                let operand = launch.inputs[i];
                // The count includes this use, and any other by the same launch.
                let is_last_use = remaining_uses[&operand] == 1;
                if !(is_last_use && self.is_writable(operand)) {
                    launch.inputs[i] = self.append_copy(operand)?;
                }
                self.aliases.insert(launch.outputs[i], launch.inputs[i]);
            }
            for input in original_inputs {
                remaining_uses.entry(input).and_modify(|uses| *uses -= 1);
            }
            self.schedule.launches.push(launch);
        }
        Ok(())
    }

    /// Inputs, constants and state that is not assigned to must keep their contents for the next step.
    fn is_writable(&self, value: Value) -> bool {
        self.schedule.is_computed(value) || self.updated_states.contains(&value)
    }

    /// If nothing reads a state's old value, the launch that computes its next value writes straight into it.
    fn alias_unread_states(&mut self) -> Result<()> {
        let uses = self.schedule.count_uses();
        for &StateUpdate { state, next } in &self.schedule.state_updates {
            let has_own_memory =
                self.schedule.is_computed(next) && self.aliases.owner(next) == next;
            if has_own_memory
                && !uses.contains_key(&state)
                && !self.schedule.graph.ty(next)?.is_empty()
            {
                self.aliases.insert(next, state);
            }
        }
        Ok(())
    }

    /// A result must outlast later changes to inputs and state, so one that is stored there is replaced by a copy.
    fn copy_results_into_arena(&mut self) -> Result<()> {
        for i in 0..self.schedule.results.len() {
            let result = self.schedule.results[i];
            if !self.schedule.is_computed(self.aliases.owner(result)) {
                self.schedule.results[i] = self.append_copy(result)?;
            }
        }
        Ok(())
    }

    /// Turns the pending updates of state into copies. They form a parallel copy: all states change at once.
    fn lower_state_updates(&mut self) -> Result<()> {
        let mut updates = std::mem::take(&mut self.schedule.state_updates);
        // A next value that was computed in place is in its state already.
        updates.retain(|update| self.aliases.owner(update.next) != update.state);

        // A next value that is stored in another updated state, as in a swap, is saved before any state is overwritten.
        for update in &mut updates {
            if self.updated_states.contains(&self.aliases.owner(update.next)) {
                update.next = self.append_copy(update.next)?;
            }
        }

        let first_state_copy = self.schedule.launches.len();
        for update in updates {
            let copy = self.append_copy(update.next)?;
            self.aliases.insert(copy, update.state);
        }
        hoist_state_copies(&mut self.schedule.launches, first_state_copy, &self.aliases);
        Ok(())
    }

    fn append_copy(&mut self, value: Value) -> Result<Value> {
        append_copy(self.selector, &mut self.schedule, value)
    }
}

/// An op may come from outside this workspace, and an output larger than its operand would overrun the memory.
fn ensure_types_match_in_place(launch: &PlannedLaunch, i: usize) -> Result<()> {
    let input = launch.call.inputs().get(i);
    let output = launch.call.outputs().get(i);
    ensure!(input.is_some() && input == output, "{} cannot change input {i} in place", launch.call);
    Ok(())
}

/// The launches from `first_copy` on copy next values into state. This moves each as early as its dependences allow.
///
/// This ends the live range of each next value early, so an optimiser that updates many tensors holds few at a time.
fn hoist_state_copies(launches: &mut Vec<PlannedLaunch>, first_copy: usize, aliases: &Aliases) {
    let copies = launches.split_off(first_copy);

    // By owner, the index of the last launch that writes its memory, and of the last that reads or writes it.
    let mut last_write = HashMap::new();
    let mut last_access = HashMap::new();
    for (index, launch) in launches.iter().enumerate() {
        for &output in &launch.outputs {
            last_write.insert(aliases.owner(output), index);
        }
        for operand in launch.operands() {
            last_access.insert(aliases.owner(operand), index);
        }
    }

    // Each launch is keyed by its own index, and each copy by that of the last launch that it depends on, if any.
    let mut keyed: Vec<(Option<usize>, PlannedLaunch)> =
        launches.drain(..).enumerate().map(|(index, launch)| (Some(index), launch)).collect();
    for copy in copies {
        let source_ready = last_write.get(&aliases.owner(copy.inputs[0])).copied();
        let state_free = last_access.get(&aliases.owner(copy.outputs[0])).copied();
        keyed.push((source_ready.max(state_free), copy));
    }
    // The sort is stable, so a copy lands after the launch that has its key. `None` sorts first.
    keyed.sort_by_key(|&(key, _)| key);
    launches.extend(keyed.into_iter().map(|(_, launch)| launch));
}
