//! The CPU as a device.

use std::sync::Arc;

use isobit_core::{
    Backend, Buffer, DeviceInfo, DeviceOptions, Driver, Error, Executable, Hardware, Launch,
    Result, Usage, register_backend,
};
use parking_lot::Mutex;

use crate::memory::{Memory, Slabs};
use crate::pool::Pool;
use crate::simd::Isa;
use crate::step::Step;
use crate::work::BoundWork;

const MAX_THREADS: usize = 1024;

struct CpuBackend;

register_backend!(CpuBackend);

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        crate::NAME
    }

    fn devices(&self) -> Vec<DeviceOptions> {
        Isa::NAMES.map(|isa| DeviceOptions::new().with("isa", isa)).into()
    }

    fn variations(&self, device: &DeviceOptions) -> Vec<DeviceOptions> {
        [1, 2, 3].map(|threads| device.clone().with("threads", threads)).into()
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&["isa", "threads"])?;
        let isa = options.get("isa").map_or_else(|| Ok(Isa::best()), Isa::named)?;
        let threads = match options.get("threads") {
            None => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            Some(text) => text
                .parse()
                .ok()
                .filter(|threads| (1..=MAX_THREADS).contains(threads))
                .ok_or_else(|| {
                Error::invalid(format!("`threads` must be from 1 to {MAX_THREADS}, not {text}"))
            })?,
        };
        Ok(Arc::new(Cpu {
            isa,
            threads,
            pool: Arc::new(Mutex::new(Pool::new(threads)?)),
            slabs: Slabs::default(),
        }))
    }
}

pub(crate) struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) threads: usize,
    /// Steps take turns, each with every thread.
    pool: Arc<Mutex<Pool>>,
    slabs: Slabs,
}

impl Driver for Cpu {
    fn info(&self) -> DeviceInfo {
        let plural = if self.threads == 1 { "" } else { "s" };
        DeviceInfo::new(format!("{}, {} thread{plural}", self.isa.name(), self.threads))
            .on(Hardware::cpu(self.threads))
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(Memory::zeroed(bytes, matches!(usage, Usage::Intermediate))?))
    }

    fn upload(
        &self,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        let mut memory = self.slabs.zeroed(bytes)?;
        fill(memory.bytes_mut())?;
        Ok(Arc::new(memory))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let launches = launches.iter().map(|launch| BoundWork::new(launch, self.threads));
        Ok(Box::new(Step::new(launches.collect::<Result<_>>()?, self.pool.clone())))
    }
}
