//! The steps after which a checkpoint is written.

use isobit_core::Result;

use crate::Trainer;

const DEFAULT_INTERVAL: usize = 100;
/// A checkpoint holds a hash and a loss for each step so far.
const HISTORY_BYTES_PER_STEP: usize = 73;
/// Writing this much takes less time than syncing any file does.
const NEGLIGIBLE_BYTES: usize = 256 << 10;

pub(super) enum CheckpointSchedule {
    /// A fixed interval that the caller asked for.
    Every(usize),
    /// Every 100 steps, and another 100 for each `allowance` bytes of history.
    ///
    /// Each checkpoint rewrites the whole history, so at a fixed interval their cost would grow with the square of the
    /// steps. A growing interval keeps the cost for each step constant.
    Default { allowance: usize },
}

impl CheckpointSchedule {
    pub(super) fn new(every: Option<usize>, trainer: &Trainer) -> Result<Self> {
        if let Some(every) = every {
            return Ok(Self::Every(every));
        }
        let mut state_bytes = 0;
        for name in &trainer.programs.state_names {
            state_bytes += trainer.state().ty(name)?.byte_len();
        }
        Ok(Self::for_state(state_bytes))
    }

    fn for_state(bytes: usize) -> Self {
        Self::Default { allowance: (bytes / 4).max(NEGLIGIBLE_BYTES) }
    }

    /// `saved_step` is the step of the last checkpoint, or 0.
    pub(super) fn is_due(&self, step: usize, saved_step: usize) -> bool {
        match *self {
            Self::Every(interval) => step.is_multiple_of(interval),
            Self::Default { allowance } => {
                let history_bytes = step.saturating_mul(HISTORY_BYTES_PER_STEP);
                let extra_steps = history_bytes / allowance * DEFAULT_INTERVAL;
                step.is_multiple_of(DEFAULT_INTERVAL) && step - saved_step > extra_steps
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checkpoints(schedule: &CheckpointSchedule, steps: usize) -> Vec<usize> {
        let mut saved = Vec::new();
        for step in 1..=steps {
            if schedule.is_due(step, saved.last().copied().unwrap_or(0)) {
                saved.push(step);
            }
        }
        saved
    }

    #[test]
    fn ten_times_the_steps_write_about_ten_times_the_bytes() {
        for state in [10_000, 1 << 20, 5 << 20, 1 << 30] {
            let written = |steps| -> u64 {
                let saved = checkpoints(&CheckpointSchedule::for_state(state), steps);
                saved.iter().map(|step| (state + step * HISTORY_BYTES_PER_STEP) as u64).sum()
            };
            assert!(written(100_000) < 14 * written(10_000), "{state}");
            assert!(written(1_000_000) < 12 * written(100_000), "{state}");
        }
    }

    #[test]
    fn a_large_model_and_an_interval_that_was_asked_for_skip_no_checkpoint() {
        assert_eq!(checkpoints(&CheckpointSchedule::for_state(1 << 30), 1_000_000).len(), 10_000);
        assert_eq!(checkpoints(&CheckpointSchedule::Every(100), 1_000_000).len(), 10_000);
        assert_eq!(checkpoints(&CheckpointSchedule::for_state(0), 300), [100, 200, 300]);
    }
}
