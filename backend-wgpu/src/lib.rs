//! The backend for Vulkan, Metal and DX12. It prints the kernels of `gpu-kernels` as WGSL.
//!
//! | Module | Holds |
//! |---|---|
//! | `wgsl` | The printer |
//! | `adapter` | Finding and choosing an adapter |
//! | `driver` | Opening one: the probe, the choice of arithmetic and the self-test |
//! | `context`, `memory` | Submissions and errors, and buffers |
//! | `completion` | The proof that a submission ran to its end |
//! | `pipeline`, `dispatch` | Compiled shaders, and testing each before its first use |
//! | `step` | A linked step |
//! | `code` | WGSL that a user's kernel supplies |

mod adapter;
mod code;
mod completion;
mod context;
mod dispatch;
mod driver;
mod memory;
mod pipeline;
mod step;
#[cfg(test)]
mod tests;
mod wgsl;

use std::sync::{Arc, LazyLock};

use driver::Gpu;
use isobit_core::{Backend, DeviceOptions, Driver, Kernel, Result, Site, register_backend};
use isobit_gpu_kernels::{Arithmetic, Exporter, GpuKernel, Target};

const NAME: &str = "wgpu";

struct Wgpu;

impl Backend for Wgpu {
    fn name(&self) -> &str {
        NAME
    }

    /// With no adapter there is still one entry, whose error says why.
    fn devices(&self) -> Vec<DeviceOptions> {
        let count = adapter::all().len();
        let numbered = |index| DeviceOptions::new().with("adapter", index);
        if count == 0 { vec![DeviceOptions::new()] } else { (0..count).map(numbered).collect() }
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(Gpu::open(options, true)?))
    }

    fn open_untested(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(Gpu::open(options, false)?))
    }

    fn open_for_export(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&["arithmetic"])?;
        let arithmetic = driver::arithmetic(options)?.unwrap_or(Arithmetic::Guarded);
        Ok(Arc::new(Exporter {
            // An export binds every buffer whole.
            target: Target {
                arithmetic,
                shared_bytes: 32 << 10,
                binding_bytes: u64::MAX,
                ..Target::default()
            },
            extension: "wgsl",
            extra_files: &[],
            print: |shader| wgsl::print(shader, &wgsl::Paging::none(shader)),
        }))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        static KERNELS: LazyLock<[Vec<GpuKernel>; 2]> =
            LazyLock::new(|| [GpuKernel::exact(NAME, target), GpuKernel::relaxed(NAME, target)]);
        KERNELS.iter().flatten().map(|kernel| kernel as &dyn Kernel).collect()
    }
}

fn target(site: &Site<'_>) -> Result<Target> {
    site.driver::<Gpu>().map(|gpu| gpu.target).or_else(|_| Ok(site.driver::<Exporter>()?.target))
}

register_backend!(Wgpu);
