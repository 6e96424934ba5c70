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

use isobit_core::{Backend, DeviceOptions, Driver, Error, Kernel, Result, Site, register_backend};
use isobit_gpu_kernels::{Arithmetic, Exporter, GpuKernel, Target};

const NAME: &str = "cuda";

/// The oldest compute capability that the backend runs on: Turing.
const OLDEST_CAPABILITY: i32 = 75;

/// The GPUs of a compute capability. PTX defines its rounded instructions as IEEE 754 does.
fn target_of(capability: i32) -> Target {
    Target {
        arithmetic: Arithmetic::Ieee,
        warp_shuffles: true,
        large_tiles: true,
        byte_permute: true,
        int8_mma: capability >= 80,
        max_bindings: u32::MAX,
        binding_bytes: u64::MAX,
        // This holds the attention of 32 rows of 32 heads of 128 over 32,768 keys.
        pass_bytes: 272 << 20,
        shared_bytes: 48 << 10,
        loop_cap: None,
    }
}

fn target(site: &Site<'_>) -> Result<Target> {
    let own = site.driver::<driver::Gpu>().map(|gpu| gpu.target);
    own.or_else(|_| Ok(site.driver::<Exporter>()?.target))
}

/// The compute capability in the `arch` option of an export.
fn capability_to_export(options: &DeviceOptions) -> Result<i32> {
    let Some(arch) = options.get("arch") else { return Ok(OLDEST_CAPABILITY) };
    // NVIDIA's suffixes, as in sm_90a, add features that no kernel here uses.
    let digits = arch.strip_prefix("sm_").map(|rest| rest.trim_end_matches(['a', 'f']));
    match digits.and_then(|digits| digits.parse().ok()) {
        Some(capability) if capability >= OLDEST_CAPABILITY => Ok(capability),
        _ => Err(Error::invalid(format!(
            "`arch` is sm_{OLDEST_CAPABILITY} or a later one, such as sm_90, not `{arch}`"
        ))),
    }
}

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
        options.expect_only(&["arch"])?;
        let target = target_of(capability_to_export(options)?);
        let extra_files = &[("finish.ptx", module::FINISH), ("transfer.ptx", module::TRANSFER)];
        Ok(Arc::new(Exporter { target, extension: "ptx", print: ptx::print, extra_files }))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        static KERNELS: LazyLock<Vec<GpuKernel>> = LazyLock::new(|| GpuKernel::exact(NAME, target));
        KERNELS.iter().map(|kernel| kernel as &dyn Kernel).collect()
    }
}

register_backend!(Cuda);
