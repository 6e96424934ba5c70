//! Every registered kernel on its backend's default device, by time and by joules.
//!
//! `cargo bench -p isobit-benches -- time/cpu/matmul`, or `-- joules-.*/cpu/matmul`

mod joules;

use std::time::Duration;

use criterion::measurement::Measurement;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use isobit::extend::Registry;
use isobit::internal::{Workload, workloads};
use isobit::{Device, ErrorKind, Result};

use crate::joules::Metered;

const SAMPLES: u32 = 10;

/// Settings that the command line can override. Each sample can be as long as `shortest`.
fn criterion(shortest: Duration) -> Criterion {
    Criterion::default()
        .sample_size(SAMPLES as usize)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1).max(shortest * (SAMPLES + 1)))
}

fn group<'a, M: Measurement>(
    criterion: &'a mut Criterion<M>,
    name: String,
    workload: &Workload,
) -> BenchmarkGroup<'a, M> {
    let (mut group, cost) = (criterion.benchmark_group(name), workload.cost);
    group.sampling_mode(SamplingMode::Flat).throughput(if workload.is_product {
        Throughput::Elements(cost.operations as u64)
    } else {
        Throughput::BytesDecimal(cost.bytes as u64)
    });
    group
}

fn main() -> Result<()> {
    let registry = Registry::linked()?;
    let mut by_time = criterion(Duration::ZERO).configure_from_args();
    for backend in registry.backends().map(|backend| backend.name()) {
        let device = match Device::open(backend) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                eprintln!("skipped: {error}");
                continue;
            }
            device => device?,
        };
        let metered = Metered::new(device.meter()?);
        let mut by_joules = criterion(device.meter()?.shortest_window())
            .with_measurement(metered.clone())
            .configure_from_args();
        for &kernel in registry.kernels().iter().filter(|kernel| kernel.backend() == backend) {
            for mut workload in workloads(&device, kernel)? {
                // A case's name starts with its op and ends with its kind of data.
                let parts: Vec<&str> = workload.case.split('/').collect();
                let (case, cost) = (parts[1..parts.len() - 1].join("-"), workload.cost);
                let mut timing = group(&mut by_time, format!("time/{}", kernel.id()), &workload);
                // The label is part of the name, so that a baseline is never compared with another kind of figure.
                let mut metering = group(
                    &mut by_joules,
                    format!("joules-{}/{}", metered.source, kernel.id()),
                    &workload,
                );
                let mut step = || workload.instance.step().expect("the step failed");
                timing.bench_function(&case, |bencher| bencher.iter(&mut step));
                metering.bench_function(&case, |bencher| {
                    bencher.iter_custom(|calls| metered.sample(calls, cost, &mut step))
                });
            }
        }
    }
    by_time.final_summary();
    Ok(())
}
