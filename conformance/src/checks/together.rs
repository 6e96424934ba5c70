//! One kernel on several cases at once, as in a model: all are compiled before any runs, and then they step in turn.
//!
//! This finds what one case alone cannot: state that nodes share, a table of nodes that fills up, a fault that comes after many steps, and a race that
//! is rarely lost.

use isobit_core::Kernel;
use isobit_runtime::{CompileOptions, Device, Guards};

use super::kernel::{FIRST_RUN, SECOND_RUN, audited, prepare};
use super::{Miss, Trial};

/// Each trial steps the number of times beside it, while the kernel holds `crowd` more nodes that never run. A miss comes with the index of its trial.
pub(crate) fn check(
    kernel: &dyn Kernel,
    device: &Device,
    trials: &[(Trial<'_>, usize)],
    crowd: usize,
) -> Result<(), (usize, Miss)> {
    let mut running = Vec::new();
    for (index, (trial, _)) in trials.iter().enumerate() {
        let instance =
            prepare(kernel, device, trial, Guards::Bytes).map_err(|miss| (index, miss))?;
        running.push((index, instance));
    }
    let options = CompileOptions::new().allow_bounded(true).pin(&kernel.id());
    let mut plans = Vec::new();
    for (index, (trial, _)) in trials.iter().enumerate().rev().cycle().take(crowd) {
        plans.push(device.plan(&trial.graph, &options).map_err(|error| (index, error.into()))?);
    }

    let mut step = 0;
    while !running.is_empty() {
        step += 1;
        let audit = if step % 2 == 1 { FIRST_RUN } else { SECOND_RUN };
        for (index, instance) in &mut running {
            let (trial, _) = &trials[*index];
            let got = audited(instance, audit);
            if let Err(miss) = got.and_then(|got| trial.judge(kernel.grade(), "together", &got)) {
                return Err((
                    *index,
                    miss.during(format_args!("at step {step}, beside other nodes")),
                ));
            }
        }
        // Some are released while others go on.
        running.retain(|&(index, _)| trials[index].1 > step);
    }
    Ok(())
}
