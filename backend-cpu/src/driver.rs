//! The `cpu` backend and its device: an instruction set, a thread pool and host memory.

use std::sync::Arc;

use isobit_core::internal::Fence;
use isobit_core::{
    Backend, Buffer, DeviceInfo, DeviceOptions, Driver, Error, Executable, Hardware, Kernel,
    Launch, Result, Usage, register_backend,
};
use parking_lot::Mutex;

use crate::executable::CpuExecutable;
use crate::fence::FencePool;
use crate::launch::BoundLaunch;
use crate::memory::{HostBuffer, PageSize, WeightArena, free_memory};
use crate::pool::ThreadPool;
use crate::simd::{DotIsa, Isa, NamedIsa};

const MAX_THREADS: usize = 1024;

struct CpuBackend;

register_backend!(CpuBackend);

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        crate::NAME
    }

    #[cfg(not(test))]
    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        crate::kernels::elementwise_kernels()
    }

    fn devices(&self) -> Vec<DeviceOptions> {
        NamedIsa::NAMES.map(|isa| DeviceOptions::new().with("isa", isa)).into()
    }

    /// The last count is more than the cores, and more than a kernel's table of 16 threads would hold.
    fn variations(&self, device: &DeviceOptions) -> Vec<DeviceOptions> {
        let crowd = (cores() + 1).clamp(17, MAX_THREADS);
        [1, 2, 3, 4, 7, crowd].map(|threads| device.clone().with("threads", threads)).into()
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&["isa", "threads"])?;
        let NamedIsa { name: isa_name, isa, dot } = match options.get("isa") {
            Some(name) => NamedIsa::parse(name)?,
            None => NamedIsa::best(),
        };
        let threads = match options.get("threads") {
            Some(text) => parse_threads(text)?,
            None => cores().min(MAX_THREADS),
        };
        Ok(Arc::new(CpuDriver {
            isa_name,
            isa,
            dot,
            threads,
            pool: Arc::new(Mutex::new(ThreadPool::new(threads)?)),
            weights: WeightArena::default(),
            fences: FencePool::default(),
        }))
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn parse_threads(text: &str) -> Result<usize> {
    match text.parse() {
        Ok(threads @ 1..=MAX_THREADS) => Ok(threads),
        _ => Err(Error::invalid(format!("`threads` must be from 1 to {MAX_THREADS}, not {text}"))),
    }
}

pub(crate) struct CpuDriver {
    isa_name: &'static str,
    pub(crate) isa: Isa,
    pub(crate) dot: DotIsa,
    pub(crate) threads: usize,
    /// A step holds the lock while it runs, so concurrent steps take turns, each with every thread.
    pool: Arc<Mutex<ThreadPool>>,
    weights: WeightArena,
    fences: FencePool,
}

impl Driver for CpuDriver {
    fn info(&self) -> DeviceInfo {
        let plural = if self.threads == 1 { "" } else { "s" };
        DeviceInfo::new(format!("{}, {} thread{plural}", self.isa_name, self.threads))
            .on(Hardware::cpu(self.threads))
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        let pages =
            if matches!(usage, Usage::Intermediate) { PageSize::Huge } else { PageSize::Base };
        Ok(Arc::new(HostBuffer::zeroed(bytes, pages)?))
    }

    fn upload(
        &self,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        let mut buffer = self.weights.zeroed(bytes)?;
        fill(buffer.bytes_mut())?;
        Ok(Arc::new(buffer))
    }

    fn upload_threads(&self) -> usize {
        self.threads.min(cores())
    }

    fn free_memory(&self) -> Option<u64> {
        free_memory()
    }

    fn allocate_fenced(&self, bytes: usize, fence: Fence) -> Result<Option<Arc<dyn Buffer>>> {
        let buffer = HostBuffer::fenced(&self.fences, bytes, fence)?;
        Ok(buffer.map(|buffer| Arc::new(buffer) as Arc<dyn Buffer>))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let launches = launches
            .iter()
            .map(|launch| BoundLaunch::new(launch, self.threads))
            .collect::<Result<_>>()?;
        Ok(Box::new(CpuExecutable::new(launches, self.pool.clone())?))
    }
}
