//! Opening a GPU.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute};
use isobit_core::{
    Buffer, DeviceInfo, DeviceOptions, Driver, Error, Executable, Hardware, Launch, Result, Usage,
};
use isobit_gpu_kernels::{Dispatch, Job, Target, failed_self_test, self_test};

use crate::context::Context;
use crate::library::{check, device_count, driver_version, get, unavailable};
use crate::memory::Heap;
use crate::module::{Function, Modules};
use crate::step::CudaStep;
use crate::stream::Stream;
use crate::{OLDEST_CAPABILITY, target_of};

pub(crate) struct Gpu {
    pub(crate) context: Arc<Context>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) modules: Modules,
    pub(crate) target: Target,
    info: DeviceInfo,
    has_self_tests: bool,
}

/// A device, its name and its compute capability.
fn identify(index: i32) -> Result<(sys::CUdevice, String, i32)> {
    let (doing, mut name) = ("asking about the GPU", [0u8; 256]);
    // SAFETY: each call writes its result, and the name's buffer is longer than stated.
    unsafe {
        let device = get(doing, |device| sys::cuDeviceGet(device, index))?;
        check(doing, sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        let attribute =
            |attribute| get(doing, |value| sys::cuDeviceGetAttribute(value, attribute, device));
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok((device, name.into(), 10 * major + minor))
    }
}

/// NVML numbers GPUs in another order, so its meter is found by PCI address.
fn hardware(device: sys::CUdevice, name: &str) -> Hardware {
    let mut address = [0u8; 32];
    // SAFETY: the buffer is longer than stated.
    let code = unsafe { sys::cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 31, device) };
    let address = CStr::from_bytes_until_nul(&address).unwrap_or_default().to_string_lossy();
    Hardware::nvidia_gpu(name, check("asking about the GPU", code).map_or("", |()| &address))
}

impl Gpu {
    pub(crate) fn open(options: &DeviceOptions, has_self_tests: bool) -> Result<Self> {
        options.expect_only(&["device"])?;
        let wanted = options.get("device").unwrap_or("0");
        let index: u16 = wanted
            .parse()
            .map_err(|_| Error::invalid(format!("`device` is an index, not `{wanted}`")))?;
        let count = device_count()?;
        if i32::from(index) >= count {
            return Err(unavailable(format!(
                "there is no device {index}; the last is {}",
                count - 1
            )));
        }
        let (device, name, capability) = identify(index.into()).map_err(unavailable)?;
        let (major, minor) = driver_version().map_err(unavailable)?;
        let description =
            format!("{name}, sm_{capability}, driver for CUDA {major}.{minor}, GPU {index}");
        if capability < OLDEST_CAPABILITY {
            return Err(unavailable(format!(
                "{name}: sm_{capability} is too old; sm_{OLDEST_CAPABILITY} or later is needed"
            )));
        }
        let info = DeviceInfo::new(&description).on(hardware(device, &name));
        Self::new(device, target_of(capability), info, has_self_tests)
            .map_err(|error| error.about(description))
    }

    fn new(
        device: sys::CUdevice,
        target: Target,
        info: DeviceInfo,
        has_self_tests: bool,
    ) -> Result<Self> {
        let context = Context::new(device).map_err(unavailable)?;
        // From here on the GPU is there, so an error is its failure and not its absence.
        let modules = Modules::new(&context).map_err(failed_self_test)?;
        let copies = Stream::new(&context, &modules.finish).map_err(failed_self_test)?;
        let gpu = Self { context, heap: Heap::new(copies), modules, target, info, has_self_tests };
        if has_self_tests {
            self_test(&gpu, target)?;
        }
        Ok(gpu)
    }

    /// An error unless `function`, which is the shader of one of a job's dispatches, passes its self-test.
    pub(crate) fn ensure_tested(
        &self,
        function: &Function,
        job: &Job,
        dispatch: &Dispatch,
    ) -> Result<()> {
        if !self.has_self_tests {
            return Ok(());
        }
        let outcome = function.test.ensure_passed(self, &|sample| self.link(sample), job, dispatch);
        outcome.map_err(|error| error.about(self.info.description()))
    }
}

impl Driver for Gpu {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(self.heap.allocate(bytes, usage)?))
    }

    fn free_memory(&self) -> Option<u64> {
        self.heap.free_bytes().ok()
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CudaStep::link(self, &launches)?))
    }
}
