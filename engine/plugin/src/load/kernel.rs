//! A plug-in's kernel.

use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{
    Backend, Error, ErrorKind, Grade, Kernel, Layout, Lowering, Precision, Result, Site, Tensor,
    TensorType, ensure,
};

use super::device::{Device, LoadedDriver};
use super::{name, required};
use crate::abi::{self, Arena, Table};
use crate::status::check;

pub(super) struct LoadedKernel {
    table: &'static abi::Kernel,
    name: String,
    backend: String,
    op: String,
    grade: Grade,
    /// Whether the backend is the plug-in's own.
    is_own: bool,
    /// Tells its plug-in from others.
    plugin: usize,
}

/// What a kernel filled in, which is given back when nothing needs it.
pub(super) struct Lowered {
    pub(super) table: abi::Lowering,
    /// The id of the kernel, for errors.
    pub(super) kernel: String,
    /// The site that it was made for. A task is shown its call again.
    pub(super) site: abi::Site,
    _arena: Arena,
    /// A device closes after its lowerings.
    _device: Option<Arc<Device>>,
}

impl Drop for Lowered {
    fn drop(&mut self) {
        if let Some(release) = self.table.release {
            // SAFETY: `lower` succeeded, and this is the last use of the state.
            with_standard_mode(|| unsafe { release(self.table.state) });
        }
    }
}

impl LoadedKernel {
    /// # Safety
    /// The table is as the header says.
    pub(super) unsafe fn new(
        table: &'static abi::Kernel,
        own: &[&dyn Backend],
        plugin: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's duty.
        let kernel = unsafe { name(table.name, "a kernel's name")? };
        let read = || {
            // SAFETY: the caller's duty.
            let (backend, op, bounded) = unsafe {
                let bounded =
                    (!table.bounded.is_null()).then(|| abi::table(table.bounded)).transpose()?;
                (name(table.backend, "its backend")?, name(table.op, "its op")?, bounded)
            };
            let is_own = own.iter().any(|own| own.name() == backend);
            ensure!(
                is_own || ["cpu", "cuda", "wgpu"].contains(&backend.as_str()),
                "its backend must be cpu, cuda, wgpu or one of the plug-in's own, not `{backend}`"
            );
            required(table.lower, "lower")?;
            let grade = bounded.map(precision).transpose()?.map_or(Grade::Exact, Grade::Bounded);
            Ok(Self { table, name: kernel.clone(), backend, op, grade, is_own, plugin })
        };
        read().map_err(|error: Error| error.about(format_args!("kernel `{kernel}`")))
    }

    fn describe(&self, site: &Site<'_>) -> Result<Arc<Lowered>> {
        let device = self
            .is_own
            .then(|| site.driver::<LoadedDriver>())
            .transpose()?
            .map(|driver| driver.device.clone());
        let (mut arena, mut table) = (Arena::default(), abi::Lowering::empty());
        let offered = abi::Site {
            call: arena.call(site.call(), |input| site.is_constant(input)),
            device: device.as_ref().map_or(std::ptr::null_mut(), |device| device.table.state),
            #[cfg(feature = "cpu")]
            threads: isobit_backend_cpu::Work::threads(site).unwrap_or(0),
            ..Table::empty()
        };
        let lower = required(self.table.lower, "lower")?;
        // SAFETY: the site and the lowering are whole, and the device is open.
        check(|error| unsafe { lower(self.table.data, &offered, &mut table, error) })?;
        let kernel = format!("{}/{}", self.backend, self.name);
        Ok(Arc::new(Lowered { table, kernel, site: offered, _arena: arena, _device: device }))
    }
}

fn precision(table: &abi::Precision) -> Result<Precision> {
    let format = |number| abi::numbered(&abi::FORMATS, "float format", number);
    let precision =
        Precision::new(format(table.input)?, format(table.accumulator)?, format(table.output)?);
    Ok(if table.flushes == 0 { precision } else { precision.flushing() })
}

impl Kernel for LoadedKernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> &str {
        &self.backend
    }

    fn op(&self) -> &str {
        &self.op
    }

    fn priority(&self) -> i32 {
        self.table.priority
    }

    fn grade(&self) -> Grade {
        self.grade
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.lower_whole(site).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => error,
            _ => error.with_remedy(format_args!("the call was {}", site.call())),
        })
    }
}

impl LoadedKernel {
    /// The kernel's description as work for its backend, with its layouts.
    fn lower_whole(&self, site: &Site<'_>) -> Result<Lowering> {
        let lowered = self.describe(site)?;
        let mut lowering = match self.backend.as_str() {
            _ if self.is_own => {
                Lowering::new(lowered.clone()).with_scratch(lowered.table.scratch_bytes)
            }
            #[cfg(feature = "cpu")]
            "cpu" => super::cpu::lower(lowered.clone(), site)?,
            #[cfg(feature = "gpu")]
            "cuda" | "wgpu" => super::gpu::lower(&lowered, site)?,
            other => return Err(Error::invalid(format!("`{other}` is not the built-in backend"))),
        };
        // SAFETY: what a lowering points to lasts until it is released, which `Packing` holds off.
        for table in unsafe { abi::list(lowered.table.layouts, lowered.table.layout_count)? } {
            ensure!(
                site.is_constant(table.input),
                "it asks to pack input {}, which is not a constant",
                table.input
            );
            // SAFETY: as above.
            let key = format!("plug-in {:x} {} {}", self.plugin, table.bytes, unsafe {
                abi::text(table.key, "a layout's key")?
            });
            lowering =
                lowering.with_layout(table.input, Packing { table, key, lowered: lowered.clone() });
        }
        Ok(lowering)
    }
}

struct Packing {
    /// It lasts as long as `lowered`.
    table: &'static abi::Layout,
    key: String,
    lowered: Arc<Lowered>,
}

impl Layout for Packing {
    fn key(&self) -> String {
        self.key.clone()
    }

    fn byte_len(&self, _: &TensorType) -> usize {
        self.table.bytes
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        let pack = required(self.table.pack, "pack")?;
        let Lowered { table, kernel, site, .. } = &*self.lowered;
        let from = tensor.bytes().as_ptr().cast();
        let to = packed.as_mut_ptr().cast();
        // SAFETY: the tensor has its input's type, and `packed` has the bytes that were asked for.
        check(|error| unsafe { pack(table.state, site.call, self.table.input, from, to, error) })
            .map_err(|error| error.about(kernel))
    }
}
