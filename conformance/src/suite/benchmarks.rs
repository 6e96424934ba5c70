//! Timing and metering the kernels that passed, one at a time.

use std::time::Duration;

use isobit_core::{Kernel, Result};

use super::{Event, Observer, Progress, Run, Target, guarded};
use crate::checks::Miss;
use crate::report::{Benchmark, DeviceEnergy, Spread};
use crate::workload::{Workload, workloads_among};
use crate::{Failure, Outcome, Status};

/// Each is a sample of the spread.
const WINDOWS: usize = 3;
/// Long enough for the clock, where there is no meter to ask for more.
const SHORTEST: Duration = Duration::from_millis(20);

impl Run<'_> {
    /// A kernel that fails while it is timed has failed.
    pub(super) fn benchmark(
        &self,
        outcomes: &mut [Outcome],
        observer: &Observer<'_>,
    ) -> Result<Vec<DeviceEnergy>> {
        let total = outcomes.iter().filter(|outcome| self.passed_kernel(outcome).is_some()).count();
        let mut found = Vec::new();
        let mut done = 0;
        for target in &self.targets {
            let meter = target.device.meter()?;
            let mut device = DeviceEnergy {
                device: target.name.clone(),
                meters: meter.status(),
                idle: meter.idle(),
                benchmarks: Vec::new(),
            };
            for outcome in outcomes.iter_mut().filter(|outcome| outcome.device == target.name) {
                let Some((target, kernel)) = self.passed_kernel(outcome) else { continue };
                let name = format!("timing {}", kernel.id());
                observer(Event::Started(Progress { name: &name, done, total }));
                done += 1;
                let timed = guarded(|| {
                    let workloads =
                        workloads_among(&self.families, self.registry, &target.device, kernel)?;
                    let time = |workload| measure(&meter, &device, kernel, workload);
                    Ok(workloads.into_iter().map(time).collect::<Result<Vec<_>>>()?)
                });
                match timed {
                    Ok(benchmarks) => device.benchmarks.extend(benchmarks),
                    Err(Miss::Declined(detail) | Miss::Failed(_, detail)) => {
                        outcome.status = Status::Failed(Box::new(Failure::new(
                            "",
                            "timing",
                            detail,
                            String::new(),
                        )));
                    }
                }
            }
            found.push(device);
        }
        Ok(found)
    }

    fn passed_kernel(&self, outcome: &Outcome) -> Option<(&Target, &'static dyn Kernel)> {
        let target = self.targets.iter().find(|target| target.name == outcome.device)?;
        let kernels = self.registry.kernels_for(target.device.backend(), outcome.op.as_ref()?);
        let kernel = kernels.iter().find(|kernel| kernel.name() == outcome.name)?;
        matches!(outcome.status, Status::Passed).then_some((target, *kernel))
    }
}

fn measure(
    meter: &isobit_energy::Meter,
    device: &DeviceEnergy,
    kernel: &dyn Kernel,
    workload: Workload,
) -> Result<Benchmark> {
    let Workload { case, call, cost, is_product, mut instance } = workload;
    // Caches fill, and a GPU finishes compiling.
    instance.step()?;
    let windows = (0..WINDOWS).map(|_| meter.repeat(SHORTEST, cost, || instance.step()));
    let mut windows = windows.collect::<Result<Vec<_>>>()?;
    let seconds =
        Spread::of(windows.iter().map(|(calls, energy)| energy.time.as_secs_f64() / *calls as f64));
    // Figures of unlike sources have no spread, so if the meter failed once, only the weakest are kept.
    let weakest = windows.iter().map(|(_, energy)| energy.total.source()).min();
    windows.retain(|(_, energy)| Some(energy.total.source()) == weakest);
    let mut each: Vec<_> = windows
        .iter()
        .filter_map(|(calls, energy)| Some((energy.total.per(*calls)?, *calls, energy)))
        .collect();
    each.sort_by(|a, b| a.0.value().total_cmp(&b.0.value()));
    let (joules, calls, energy) = each[each.len() / 2];
    let time = energy.time.div_f64(calls as f64);
    let per_call = |part: &isobit_energy::Part| {
        let mut part = part.clone();
        part.joules = part.joules.per(calls)?;
        let above = device.idle.parts.get(&part.name).map(|&idle| part.joules.above(idle, time));
        Some((part, above))
    };
    Ok(Benchmark {
        kernel: kernel.name().into(),
        grade: kernel.grade(),
        case,
        call,
        calls,
        seconds,
        gflop_s: is_product.then(|| cost.operations / seconds.median / 1e9),
        gb_s: cost.bytes / seconds.median / 1e9,
        joules: Spread { median: joules, least: each[0].0, most: each[each.len() - 1].0 },
        above_idle: joules.above(device.idle.total, time),
        parts: energy.parts.iter().filter_map(per_call).collect(),
    })
}
