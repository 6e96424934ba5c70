//! The device's side: it keeps linked steps, and runs them on its own memory.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use isobit::extend::Call;
use isobit::{Error, ErrorKind, Result};

use crate::energy::PowerModel;
use crate::memory::{Memory, Operands, Region};

/// What this backend's kernels lower to. On a real device it would be machine code or a shader.
pub(crate) type Code = Box<dyn Fn(Operands<'_>) + Send + Sync>;

/// A launch as the device knows it.
pub(crate) struct Job {
    pub(crate) call: Call,
    pub(crate) code: Arc<Code>,
    pub(crate) inputs: Vec<Region>,
    /// The outputs, and then any scratch memory.
    pub(crate) outputs: Vec<Region>,
}

impl Job {
    fn run(&self, memory: &mut Memory) -> Result<()> {
        // A panic leaves only this step's results half written, and the error disowns those.
        let outcome = memory.lend(&self.inputs, &self.outputs, |operands| {
            catch_unwind(AssertUnwindSafe(|| (self.code)(operands)))
        });
        outcome.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Error::new(ErrorKind::Device, format!("{} panicked: {text}", self.call))
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StepId(u64);

pub(crate) struct Device {
    pub(crate) memory: Memory,
    steps: HashMap<StepId, Vec<Job>>,
    next_id: u64,
    power: Arc<PowerModel>,
}

impl Device {
    pub(crate) fn new(memory: Memory, power: Arc<PowerModel>) -> Self {
        Self { memory, steps: HashMap::new(), next_id: 0, power }
    }

    pub(crate) fn link(&mut self, jobs: Vec<Job>) -> StepId {
        let id = StepId(self.next_id);
        self.next_id += 1;
        self.steps.insert(id, jobs);
        id
    }

    pub(crate) fn unlink(&mut self, id: StepId) {
        self.steps.remove(&id);
    }

    /// Runs a step, and gives each launch's duration if it is `timed`.
    pub(crate) fn run(&mut self, id: StepId, timed: bool) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        for job in &self.steps[&id] {
            let start = Instant::now();
            job.run(&mut self.memory)?;
            let time = start.elapsed();
            self.power.add_busy(time);
            if timed {
                times.push(time);
            }
        }
        Ok(times)
    }
}
