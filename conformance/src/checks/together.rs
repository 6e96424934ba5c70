//! One kernel on several cases at once, as in a model: all are compiled before any runs, and then they step in turn.
//!
//! This finds what one case alone cannot: state that nodes share, a table of nodes that fills up, a fault that comes
//! after many steps, and a race that is rarely lost.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use isobit_core::{Kernel, Result, Tensor};
use isobit_runtime::{CompileOptions, Device, Guards, Instance};

use super::kernel::{FIRST_RUN, SECOND_RUN, audited, prepare, step};
use super::{Miss, Trial, Verdict};

/// More nodes than a large model's programs give one kernel.
const CROWD: usize = 2100;
/// The most steps of a case while another thread runs the same call.
const RIVALLED_STEPS: usize = 100;

pub(crate) struct Together<'a> {
    pub(crate) kernel: &'a dyn Kernel,
    pub(crate) device: &'a Device,
    /// Each case, and how many times it steps.
    pub(crate) trials: Vec<(Trial<'a>, usize)>,
    /// Whether other nodes are lowered and released meanwhile.
    pub(crate) is_crowded: bool,
    /// Another device, on which the same calls run at the same time.
    pub(crate) rival: Option<&'a Device>,
}

impl Together<'_> {
    /// After a miss, `current` is the index of its trial.
    pub(crate) fn check(&self, current: &mut usize) -> Verdict {
        let options = CompileOptions::new().allow_bounded(true).pin(&self.kernel.id());
        let mut running = Vec::new();
        for (index, (trial, _)) in self.trials.iter().enumerate() {
            *current = index;
            // An equal node comes before this one, and is released first.
            let _twin =
                self.is_crowded.then(|| self.device.plan(&trial.graph, &options)).transpose()?;
            running.push((index, prepare(self.kernel, self.device, trial, Guards::Bytes)?));
        }
        let mut crowd = Vec::new();
        for (trial, _) in
            self.trials.iter().rev().cycle().take(if self.is_crowded { CROWD } else { 0 })
        {
            crowd.push(self.device.plan(&trial.graph, &options)?);
        }
        crowd.truncate(CROWD / 2);

        let mut steps = 0;
        while !running.is_empty() {
            steps += 1;
            let audit = if steps % 2 == 1 { FIRST_RUN } else { SECOND_RUN };
            for (index, instance) in &mut running {
                *current = *index;
                let verdict = audited(instance, audit).and_then(|got| self.judge(*index, &got));
                verdict.map_err(|miss| {
                    miss.during(format_args!("at step {steps}, beside other nodes"))
                })?;
            }
            // Some are released while others go on.
            running.retain(|&(index, _)| self.trials[index].1 > steps);
        }

        let Some(rival) = self.rival else { return Ok(()) };
        for index in 0..self.trials.len() {
            *current = index;
            let verdict = self.check_beside(rival, index);
            verdict.map_err(|miss| {
                miss.during("while another thread ran the same call on other data")
            })?;
        }
        Ok(())
    }

    fn judge(&self, index: usize, got: &[Tensor]) -> Verdict {
        self.trials[index].0.judge(self.kernel.grade(), "together", got)
    }

    /// Steps a trial while another thread steps the same call on zeros, on another device.
    fn check_beside(&self, rival: &Device, index: usize) -> Verdict {
        let (trial, steps) = &self.trials[index];
        let mut own = prepare(self.kernel, self.device, trial, Guards::Bytes)?;
        let mut other = match prepare(self.kernel, rival, trial, Guards::Bytes) {
            Err(Miss::Declined(_)) => return Ok(()),
            other => other?,
        };
        for (name, tensor) in trial.example.feeds() {
            other.set(&name, &Tensor::zeros(tensor.ty().clone())?).ok();
        }

        let other_steps = AtomicUsize::new(0);
        let is_done = AtomicBool::new(false);
        let keep_stepping = |instance: &mut Instance| -> Result<()> {
            while !is_done.load(Relaxed) {
                instance.step()?;
                other_steps.fetch_add(1, Relaxed);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| keep_stepping(&mut other));
            while other_steps.load(Relaxed) == 0 && !thread.is_finished() {
                std::hint::spin_loop();
            }
            let verdict = crate::suite::guarded(|| {
                for _ in 0..RIVALLED_STEPS.min(steps / 4) {
                    self.judge(index, &step(&mut own)?)?;
                }
                Ok(())
            });
            is_done.store(true, Relaxed);
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            verdict
        })
    }
}
