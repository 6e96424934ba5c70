//! The host's side of the device. It holds only ids, and everything that it does is a command.

use std::sync::Arc;

use isobit::extend::{Binding, Buffer, Driver, Executable, Launch, RunContext, Usage};
use isobit::{DeviceInfo, Result};

use crate::device::{Device, Job, StepId};
use crate::energy::PowerModel;
use crate::memory::{BufferId, Memory, Region};
use crate::queue::Queue;

pub(crate) struct VaultDriver {
    queue: Arc<Queue>,
    info: DeviceInfo,
}

impl VaultDriver {
    pub(crate) fn open(limit_mib: Option<usize>) -> Result<Self> {
        let power = Arc::new(PowerModel::new());
        let queue = Arc::new(Queue::start(Device::new(Memory::new(limit_mib), power.clone()))?);
        let info = DeviceInfo::new(match limit_mib {
            Some(mib) => format!("a device thread, {mib} MiB"),
            None => "a device thread".into(),
        });
        Ok(Self { queue, info: info.with_energy_counter(power) })
    }
}

impl Driver for VaultDriver {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn allocate(&self, bytes: usize, _usage: Usage) -> Result<Arc<dyn Buffer>> {
        let id = self.queue.call(move |device| device.memory.allocate(bytes))??;
        Ok(Arc::new(VaultBuffer { id, queue: self.queue.clone() }))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let jobs = launches.iter().map(job).collect::<Result<_>>()?;
        let id = self.queue.call(move |device| device.link(jobs))?;
        Ok(Box::new(VaultStep { id, queue: self.queue.clone(), _launches: launches }))
    }
}

fn job(launch: &Launch) -> Result<Job> {
    Ok(Job {
        call: launch.call.clone(),
        code: launch.lowering.payload()?,
        inputs: launch.inputs.iter().map(region).collect::<Result<_>>()?,
        outputs: launch.outputs.iter().chain(&launch.scratch).map(region).collect::<Result<_>>()?,
    })
}

fn region(binding: &Binding) -> Result<Region> {
    Ok(Region::new(binding.buffer::<VaultBuffer>()?.id, binding.offset(), binding.byte_len()))
}

struct VaultBuffer {
    id: BufferId,
    queue: Arc<Queue>,
}

impl Buffer for VaultBuffer {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (region, staged) = (Region::new(self.id, offset, bytes.len()), bytes.to_vec());
        self.queue.call(move |device| device.memory.get_mut(region).copy_from_slice(&staged))
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let region = Region::new(self.id, offset, bytes.len());
        bytes.copy_from_slice(&self.queue.call(move |device| device.memory.get(region).to_vec())?);
        Ok(())
    }
}

impl Drop for VaultBuffer {
    fn drop(&mut self) {
        let id = self.id;
        self.queue.post(move |device| device.memory.free(id));
    }
}

struct VaultStep {
    id: StepId,
    queue: Arc<Queue>,
    /// The device knows buffers only by id, so these bindings are what keeps them allocated.
    _launches: Vec<Launch>,
}

impl Executable for VaultStep {
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        // The host cannot see a launch start or end, so the device does the timing.
        let (id, timed) = (self.id, context.times().is_some());
        let times = self.queue.call(move |device| device.run(id, timed))??;
        if let Some(slots) = context.times() {
            slots.copy_from_slice(&times);
        }
        Ok(())
    }
}

impl Drop for VaultStep {
    fn drop(&mut self) {
        let id = self.id;
        self.queue.post(move |device| device.unlink(id));
    }
}
