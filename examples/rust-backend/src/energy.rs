//! The device has no meter, so its energy counter is a model, and says so.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use isobit::Result;
use isobit::extend::EnergyCounter;

// Round figures that were fitted to nothing.
const IDLE_WATTS: u64 = 2;
const BUSY_WATTS: u64 = 8;

/// Idle power since the device opened, plus busy power while its kernels ran.
pub(crate) struct PowerModel {
    opened: Instant,
    busy_nanos: AtomicU64,
}

impl PowerModel {
    pub(crate) fn new() -> Self {
        Self { opened: Instant::now(), busy_nanos: AtomicU64::new(0) }
    }

    pub(crate) fn add_busy(&self, time: Duration) {
        self.busy_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }
}

impl EnergyCounter for PowerModel {
    fn name(&self) -> &str {
        crate::NAME
    }

    // A meter reads while steps run, so this must not wait in the queue behind one.
    fn read(&self) -> Result<u64> {
        let elapsed_micros = self.opened.elapsed().as_micros() as u64;
        let busy_micros = self.busy_nanos.load(Ordering::Relaxed) / 1000;
        Ok(IDLE_WATTS * elapsed_micros + BUSY_WATTS * busy_micros)
    }

    fn is_modelled(&self) -> bool {
        true
    }
}
