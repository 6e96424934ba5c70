//! The counters that cover one device, and the estimate for whatever they do not.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use isobit_core::{Cost, DeviceInfo, Hardware, Result};

use crate::coefficients::terms;
use crate::gauge::{Found, Gauge, PERIODS};
use crate::zone::Tally;
use crate::{
    Activity, Energy, EnergyModel, Joules, MeterOptions, MeterStatus, Part, Power, Processor,
    Source, counters,
};

/// Gives the energy of a device and its host. Clones share its counters.
#[derive(Clone)]
pub struct Meter(Arc<Inner>);

struct Inner {
    model: EnergyModel,
    /// Which processor runs the launches, and on how many threads.
    worker: (Processor, usize),
    /// The last covers the worker.
    supplies: Vec<Supply>,
}

/// Processors that one meter covers together.
pub(crate) struct Supply {
    pub(crate) covers: Vec<Processor>,
    gauge: Result<Gauge>,
}

/// A stretch of time that has begun.
pub struct Window {
    meter: Meter,
    started: SystemTime,
    start: Instant,
    tallies: Vec<Vec<Tally>>,
}

impl Meter {
    /// Finds the counters for a device. One that cannot be read is no error: its part is estimated, and says why.
    #[doc(hidden)]
    pub fn open(device: &DeviceInfo, options: &MeterOptions) -> Result<Self> {
        let (model, hardware) = (options.energy_model()?, device.hardware());
        let worker = match *hardware {
            Hardware::Cpu { threads, .. } => (Processor::Cpu, threads),
            Hardware::NeuralEngine => (Processor::Ane, 1),
            _ => (Processor::Gpu, 1),
        };
        let supply = |covers: &[Processor], gauge| Supply { covers: covers.into(), gauge };
        let host = |covers: &[Processor]| supply(covers, counters::host(covers, options));
        let beside_host = |gauge| vec![host(&[Processor::Cpu]), supply(&[worker.0], gauge)];
        let supplies = match (device.energy_counter(), hardware) {
            (Some(own), Hardware::Cpu { .. }) => {
                vec![supply(&[Processor::Cpu], counters::own(Some(own)))]
            }
            (None, Hardware::Cpu { .. }) => vec![host(&[Processor::Cpu])],
            (None, Hardware::IntegratedGpu | Hardware::NeuralEngine) => {
                vec![host(&[Processor::Cpu, worker.0])]
            }
            (None, Hardware::NvidiaGpu { name, pci_address, .. }) => {
                beside_host(counters::nvml(name, pci_address.as_deref(), options))
            }
            (own, _) => beside_host(counters::own(own)),
        };
        Ok(Self(Arc::new(Inner { model, worker, supplies })))
    }

    /// The coefficients of its estimates.
    pub fn model(&self) -> &EnergyModel {
        &self.0.model
    }

    /// Each meter that the device needs. This waits until their periods are known.
    pub fn status(&self) -> Vec<MeterStatus> {
        let status = |supply: &Supply| {
            let working = supply.working();
            let is_measured = working.as_ref().is_ok_and(|(gauge, _)| !gauge.describe().1);
            MeterStatus {
                covers: supply.covers.clone(),
                source: if is_measured { Source::Measured } else { Source::Estimated },
                period: working.as_ref().ok().map(|&(_, period)| period),
                description: working.map(|(gauge, _)| {
                    format!("{} ({})", gauge.name(), gauge.describe().0.join(", "))
                }),
            }
        };
        self.0.supplies.iter().map(status).collect()
    }

    /// The shortest time that its counters can measure, or zero if none works. This waits until that is known.
    pub fn shortest_window(&self) -> Duration {
        let periods = self.0.supplies.iter().filter_map(|supply| Some(supply.working().ok()?.1));
        PERIODS * periods.max().unwrap_or_default()
    }

    /// Begins a stretch of time.
    #[doc(hidden)]
    pub fn start(&self) -> Window {
        let tallies = self.read();
        Window { meter: self.clone(), started: SystemTime::now(), start: Instant::now(), tallies }
    }

    /// Calls `work`, which costs `cost` each time, until `at_least` and the [shortest
    /// window](Self::shortest_window) have passed. Gives the number of calls, and the energy of them all.
    #[doc(hidden)]
    pub fn repeat(
        &self,
        at_least: Duration,
        cost: Cost,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<(usize, Energy)> {
        let at_least = at_least.max(self.shortest_window());
        let (window, mut calls) = (self.start(), 0);
        while calls == 0 || window.elapsed() < at_least {
            work()?;
            calls += 1;
        }
        Ok((calls, window.energy(Activity::new(window.elapsed(), cost * calls as f64))))
    }

    /// The power drawn while this thread sleeps for the shortest window.
    pub fn idle(&self) -> Power {
        self.rest().power()
    }

    pub(crate) fn rest(&self) -> Energy {
        let time = self.shortest_window();
        if !time.is_zero() {
            // Clocks and spinning threads take a while to come down.
            std::thread::sleep((time / 4).max(Duration::from_millis(50)));
        }
        let window = self.start();
        std::thread::sleep(time.max(Duration::from_micros(1)));
        window.energy(Activity::default())
    }

    /// The estimate for some activity within `time`, whatever counters there are.
    #[doc(hidden)]
    pub fn estimate(&self, time: Duration, activity: Activity) -> Joules {
        let processors = self.0.supplies.iter().flat_map(|supply| &supply.covers);
        processors.map(|&processor| self.estimate_one(processor, time, &activity)).sum()
    }

    pub(crate) fn estimate_one(
        &self,
        processor: Processor,
        time: Duration,
        activity: &Activity,
    ) -> Joules {
        Joules::new(
            self.0.model.get(processor).joules(self.terms(processor, time, activity)),
            Source::Estimated,
        )
    }

    pub(crate) fn terms(
        &self,
        processor: Processor,
        time: Duration,
        activity: &Activity,
    ) -> [f64; 4] {
        match self.0.worker {
            (worker, threads) if worker == processor => terms(time, threads, activity),
            // One of the host's threads waits for an accelerator.
            _ => terms(time, 1, &Activity::new(activity.busy, Cost::default())),
        }
    }

    /// The processor that runs the launches, and its supply.
    pub(crate) fn worker(&self) -> (Processor, &Supply) {
        (self.0.worker.0, &self.0.supplies[self.0.supplies.len() - 1])
    }

    fn read(&self) -> Vec<Vec<Tally>> {
        let read = |supply: &Supply| supply.gauge.as_ref().map(Gauge::read).unwrap_or_default();
        self.0.supplies.iter().map(read).collect()
    }
}

impl Supply {
    pub(crate) fn working(&self) -> Result<(&Gauge, Duration)> {
        let gauge = self.gauge.as_ref().map_err(Clone::clone)?;
        Ok((gauge, gauge.period()?))
    }
}

impl Window {
    /// The time since it began.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// The energy since it began. `activity` is for the parts that have to be estimated.
    pub fn energy(&self, activity: Activity) -> Energy {
        let time = self.elapsed();
        let ends = self.meter.read();
        let busy = (activity != Activity::default()).then_some(self.meter.0.worker.0);
        let mut parts = Vec::new();
        let mut apart = Vec::new();
        for (supply, (start, end)) in
            self.meter.0.supplies.iter().zip(self.tallies.iter().zip(ends))
        {
            let gauge = supply.gauge.as_ref().map_err(Clone::clone);
            let found = gauge.and_then(|gauge| gauge.between(start, &end, time, busy));
            let found = found.unwrap_or_else(|reason| {
                let unmetered = supply.covers.iter().map(|&processor| (processor, reason.clone()));
                Found { unmetered: unmetered.collect(), ..Found::default() }
            });
            parts.extend(found.parts);
            apart.extend(found.apart);
            for (processor, reason) in found.unmetered {
                parts.push(Part {
                    name: processor.name().into(),
                    joules: self.meter.estimate_one(processor, time, &activity),
                    meter: None,
                    unavailable: Some(reason.to_string()),
                });
            }
        }
        let total = parts.iter().map(|part| part.joules).sum();
        Energy { total, parts, apart, started: self.started, time, activity }
    }
}

impl std::fmt::Debug for Meter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Meter({})", self.0.worker.0.name())
    }
}

impl std::fmt::Debug for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Window({:.1?} so far)", self.elapsed())
    }
}
