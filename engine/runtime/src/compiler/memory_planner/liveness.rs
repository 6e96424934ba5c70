//! Liveness analysis.
//!
//! A schedule is straight-line code, so a live range is one interval of launch indices: from the first launch that has
//! the value as an operand to the last. Values that alias each other share one range, which is kept under their owner.
//! Buffer assignment meets the start of each range as it scans, so only the end is recorded.

use std::collections::HashMap;

use isobit_core::Value;

use super::in_place::Aliases;
use crate::compiler::schedule::Schedule;

/// Where each live range ends.
pub(super) struct Liveness {
    /// By owner, the index of the last launch that uses its memory. A value that is live out has no entry.
    last_use: HashMap<Value, usize>,
}

impl Liveness {
    pub(super) fn analyse(schedule: &Schedule, aliases: &Aliases) -> Self {
        let mut last_use = HashMap::new();
        for (index, launch) in schedule.launches.iter().enumerate() {
            for operand in launch.operands() {
                last_use.insert(aliases.owner(operand), index);
            }
        }
        for value in schedule.live_out() {
            last_use.remove(&aliases.owner(value));
        }
        Self { last_use }
    }

    /// Whether the live range of `owner` ends with the launch that has this index.
    pub(super) fn ends_at(&self, owner: Value, launch: usize) -> bool {
        self.last_use.get(&owner) == Some(&launch)
    }
}
