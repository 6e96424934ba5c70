//! The memory planner: where each value of a schedule is stored.
//!
//! Inputs, constants and state have memory of their own. Computed values share an arena of buffers, which an instance
//! allocates once. The planner works in three stages:
//!
//! 1. `in_place` takes the schedule out of SSA form. It aliases the result of each in-place op to its operand and the
//!    next value of each state to that state, and inserts a copy wherever that would destroy a value that is still
//!    needed.
//! 2. `liveness` finds where the live range of each set of aliased values ends.
//! 3. `buffer_assignment` gives each set a buffer, and reuses a buffer once its live range has ended.

mod buffer_assignment;
mod in_place;
mod liveness;
#[cfg(test)]
mod random_graph_tests;
#[cfg(test)]
mod tests;

use isobit_core::{Result, Value};

use self::buffer_assignment::BufferAssignment;
use self::in_place::Aliases;
use self::liveness::Liveness;
use super::kernel_selection::KernelSelector;
use super::schedule::Schedule;

/// Where each value of a schedule is stored.
pub(crate) struct MemoryPlan {
    aliases: Aliases,
    buffers: BufferAssignment,
}

/// Gives the schedule with its copies inserted and no update of state left pending, and the plan for its memory.
pub(super) fn plan_memory(
    selector: &KernelSelector<'_>,
    schedule: Schedule,
) -> Result<(Schedule, MemoryPlan)> {
    let (schedule, aliases) = in_place::alias_and_insert_copies(selector, schedule)?;
    let liveness = Liveness::analyse(&schedule, &aliases);
    let buffers = buffer_assignment::assign_buffers(&schedule, &aliases, &liveness)?;
    Ok((schedule, MemoryPlan { aliases, buffers }))
}

impl MemoryPlan {
    /// The value whose memory holds `value`. Unless `value` is computed in place or into state, this is `value` itself.
    pub(crate) fn owner(&self, value: Value) -> Value {
        self.aliases.owner(value)
    }

    /// The index of the arena buffer that holds a value. Panics unless the value's owner is computed.
    pub(crate) fn buffer(&self, value: Value) -> usize {
        self.buffers.by_owner[&self.owner(value)]
    }

    /// The index of the arena buffer for a launch's scratch memory, if its kernel asked for any.
    pub(crate) fn scratch_buffer(&self, launch: usize) -> Option<usize> {
        self.buffers.scratch_by_launch[launch]
    }

    /// The size in bytes of each buffer of the arena.
    pub(crate) fn buffer_sizes(&self) -> &[usize] {
        &self.buffers.sizes
    }
}
