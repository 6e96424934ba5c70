//! NVIDIA's energy counter, which covers a whole board. Its power reading is not used: on A100 and H100 that
//! samples only a quarter of the time.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isobit_core::{EnergyCounter, Error, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use parking_lot::Mutex;

use crate::gauge::{Gauge, Kind};
use crate::unavailable;
use crate::zone::{Role, Zone};

/// The least time between two queries of a board, since each takes time from the driver that is being measured.
const SHORTEST_POLL: Duration = Duration::from_millis(10);

/// A board's last reading, and when the query for it ended.
type LastReading = Mutex<Option<(Result<u64>, Instant)>>;

/// By NVML's index. All the meters of a board share one, so more meters or threads make no more queries.
static LAST_READINGS: Mutex<BTreeMap<u32, Arc<LastReading>>> = Mutex::new(BTreeMap::new());

/// Calls `query`, unless the board's last reading is younger than [`SHORTEST_POLL`].
fn rate_limited(index: u32, query: impl FnOnce() -> Result<u64>) -> Result<u64> {
    let last = LAST_READINGS.lock().entry(index).or_default().clone();
    let mut last = last.lock();
    if let Some((reading, time)) = &*last
        && time.elapsed() < SHORTEST_POLL
    {
        return reading.clone();
    }
    let reading = query();
    *last = Some((reading.clone(), Instant::now()));
    reading
}

struct Board {
    library: Nvml,
    index: u32,
}

fn failed(error: NvmlError) -> Error {
    unavailable(match error {
        NvmlError::NotSupported => {
            "NVML has no energy counter for this GPU; that takes Volta or later, and not a virtual GPU".into()
        }
        NvmlError::LibloadingError(_) => {
            "NVML was not found; install NVIDIA's driver utilities, or set ISOBIT_NVML to the library".into()
        }
        other => format!("NVML: {other}; see whether nvidia-smi works"),
    })
}

/// Indices are no use, since CUDA, Vulkan and NVML each have their own order.
pub(super) fn open(name: &str, address: Option<&str>, library: Option<&Path>) -> Result<Gauge> {
    let library = match library {
        None => Nvml::init().map_err(failed)?,
        Some(path) => Nvml::builder().lib_path(path.as_os_str()).init().map_err(|error| {
            unavailable(format!(
                "{} does not start as NVML ({error}); check ISOBIT_NVML",
                path.display()
            ))
        })?,
    };
    let index = find(&library, name, address)?;
    let zone = Zone::new(Arc::new(Board { library, index }), Role::Needed)?;
    let if_stuck = "a virtual GPU may hide it, so use a whole one";
    Gauge::new(Kind { name: "NVML", patience: Duration::from_secs(1), if_stuck }, vec![zone])
}

fn find(library: &Nvml, which: &str, address: Option<&str>) -> Result<u32> {
    if let Some(address) = address {
        let index = library.device_by_pci_bus_id(address).and_then(|device| device.index());
        return index.map_err(|error| failed(error).about(format_args!("the GPU at {address}")));
    }
    let is_named = |&index: &u32| {
        library
            .device_by_index(index)
            .and_then(|device| device.name())
            .is_ok_and(|name| name == which)
    };
    match (0..library.device_count().map_err(failed)?).filter(is_named).collect::<Vec<_>>()[..] {
        [index] => Ok(index),
        ref named => Err(unavailable(format!(
            "NVML lists {} GPUs named {which}, and the driver gave no PCI address; use the cuda backend",
            named.len()
        ))),
    }
}

impl EnergyCounter for Board {
    fn name(&self) -> &str {
        "gpu"
    }

    fn read(&self) -> Result<u64> {
        rate_limited(self.index, || {
            let device = self.library.device_by_index(self.index).map_err(failed)?;
            Ok(device.total_energy_consumption().map_err(failed)?.saturating_mul(1000))
        })
    }
}

#[test]
fn a_board_is_queried_at_most_every_10_ms_by_all_threads_even_when_it_fails() {
    let queries = Mutex::new(Vec::new());
    let query = || {
        let mut queries = queries.lock();
        queries.push(Instant::now());
        if queries.len() % 2 == 0 { Err(unavailable("lost")) } else { Ok(1) }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while queries.lock().len() < 5 {
                    let _ = rate_limited(0, query);
                    std::thread::yield_now();
                }
            });
        }
    });
    for pair in queries.lock().windows(2) {
        assert!(pair[1] - pair[0] >= Duration::from_millis(10), "{pair:?}");
    }
    assert_eq!(rate_limited(1, || Ok(7)).unwrap(), 7, "another board has its own reading");
}
