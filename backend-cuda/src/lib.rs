//! The backend for NVIDIA GPUs. It prints the kernels of `gpu-kernels` as PTX, which the driver compiles.
//!
//! | Module | Holds |
//! |---|---|
//! | `ptx` | The printer |
//! | `library` | Loading NVIDIA's driver, and its errors |
//! | `driver` | Opening a device, and the self-test |
//! | `context`, `memory` | What a device owns, and buffers |
//! | `module`, `step` | Compiled kernels, and a step as a CUDA graph |
//! | `stream` | Submitting work, and the proof that it finished |
//! | `signature` | The parameters of a user's PTX |

mod context;
mod driver;
mod library;
mod memory;
mod module;
mod ptx;
mod signature;
mod step;
mod stream;

use std::sync::{Arc, LazyLock};

use isobit_core::{Backend, DeviceOptions, Driver, Kernel, Result, register_backend};
use isobit_gpu_kernels::{Arithmetic, Exporter, GpuKernel, Target};

const NAME: &str = "cuda";

/// Every GPU from sm_75 on. PTX defines its rounded instructions as IEEE 754 does.
const TARGET: Target = Target {
    arithmetic: Arithmetic::Ieee,
    warp_shuffles: true,
    large_tiles: true,
    shared_bytes: 48 << 10,
    loop_cap: None,
};

struct Cuda;

impl Backend for Cuda {
    fn name(&self) -> &str {
        NAME
    }

    /// With no device there is still one entry, whose error says why.
    fn devices(&self) -> Vec<DeviceOptions> {
        let numbered = |index| DeviceOptions::new().with("device", index);
        library::device_count()
            .map_or(vec![DeviceOptions::new()], |count| (0..count).map(numbered).collect())
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(driver::Gpu::open(options, true)?))
    }

    fn open_untested(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(driver::Gpu::open(options, false)?))
    }

    fn open_for_export(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&[])?;
        let extra_files = &[("finish.ptx", module::FINISH), ("transfer.ptx", module::TRANSFER)];
        Ok(Arc::new(Exporter { target: TARGET, extension: "ptx", print: ptx::print, extra_files }))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        static KERNELS: LazyLock<Vec<GpuKernel>> =
            LazyLock::new(|| GpuKernel::exact(NAME, |_| Ok(TARGET)));
        KERNELS.iter().map(|kernel| kernel as &dyn Kernel).collect()
    }
}

register_backend!(Cuda);
