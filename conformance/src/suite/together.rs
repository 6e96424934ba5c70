//! Choosing the cases of a kernel that run together, once each has passed alone.

use std::ops::Range;

use isobit_core::{Kernel, Result};

use super::isolation::Doing;
use super::op_checks::CHEAP;
use super::tally::Tally;
use super::{Run, guarded};
use crate::Failure;
use crate::case::Case;
use crate::checks::Miss;
use crate::checks::together::Together;

/// From about this many operations, kernels divide their work.
const SEVERAL_TASKS: f64 = 8192.0;

/// The cheap cases that a kernel has passed and whose data shows the order of a sum, with their operations.
pub(super) type Passed<'a> = Vec<(f64, Case<'a>)>;

impl Run<'_> {
    /// Runs a spread of the cases side by side, and the smallest of them many times.
    pub(super) fn check_together(
        &self,
        tally: &Tally<'_>,
        kernel: &dyn Kernel,
        mut passed: Passed<'_>,
    ) -> Result<Option<Failure>> {
        let is_extended = tally.is_outside || self.suite.thorough;
        // A step on any other device is a round trip.
        let (most_steps, more_steps) = match tally.target.device.backend() {
            "cpu" => (1100, if is_extended { 300 } else { 2 }),
            _ if is_extended && self.suite.sample => (130, 2),
            _ if is_extended => (300, 8),
            _ => return Ok(None),
        };
        passed.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut places = spread(0..passed.len(), 8);
        let Some(&smallest) = places.first() else { return Ok(None) };
        if is_extended {
            // Larger cases may have several tasks, or a path of their own.
            let count_below = |limit| passed.partition_point(|&(operations, _)| operations < limit);
            let first_large = count_below(SEVERAL_TASKS);
            places.extend(spread(count_below(SEVERAL_TASKS / 16.0)..first_large, 16));
            places.extend(spread(first_large..passed.len(), 24));
            places.sort();
            places.dedup();
        }

        let mut trials = Vec::new();
        for &place in &places {
            let (operations, case) = &passed[place];
            let wanted: usize = if place == smallest { most_steps } else { more_steps };
            let affordable = (2.0 * CHEAP / operations) as usize;
            trials.push((self.trial(tally.op, case)?, wanted.min(affordable)));
        }
        let rival = tally.target.variations.first().filter(|_| is_extended);
        let together = Together {
            kernel,
            device: &tally.target.device,
            trials,
            is_crowded: is_extended,
            rival,
        };
        self.announce(|| Doing {
            is_long: true,
            ..tally.doing(String::new(), self.replay_all_cases(tally))
        });
        let mut culprit = 0;
        let (check, detail) = match guarded(|| together.check(&mut culprit)) {
            Ok(()) => return Ok(None),
            Err(Miss::Failed(check, detail)) => (check, detail),
            Err(Miss::Declined(reason)) => {
                ("together", format!("it declines a case that it took before: {reason}"))
            }
        };
        Ok(Some(self.failure_among_others(tally, &passed[places[culprit]].1, check, detail)))
    }
}

/// Up to `count` places, evenly spaced, of which the last is the range's.
fn spread(range: Range<usize>, count: usize) -> Vec<usize> {
    let Some(span) = range.len().checked_sub(1) else { return Vec::new() };
    let mut places: Vec<usize> =
        (1..=count).map(|part| range.start + part * span / count).collect();
    places.dedup();
    places
}
