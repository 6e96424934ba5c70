//! A Rust backend that panics wherever it is told to, exported and loaded again.

use std::sync::Arc;

use isobit_core::{
    Attrs, Backend, Buffer, DeviceInfo, DeviceOptions, Driver, ErrorKind, Executable, Kernel,
    Launch, Layout, Lowering, Registry, Result, RunContext, Site, Tensor, TensorType, Usage,
};
use isobit_runtime::Device;

use crate::Library;
use crate::internal::Export;

#[derive(Clone)]
struct Panicky(String);

impl Panicky {
    fn reach(&self, place: &str) {
        assert!(self.0 != place, "in {place} {}", "é".repeat(1000));
    }
}

struct Definition;

impl Backend for Definition {
    fn name(&self) -> &str {
        "panicky"
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        let driver = Panicky(options.get("in").unwrap_or_default().into());
        driver.reach("open");
        Ok(Arc::new(driver))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        vec![&Definition]
    }
}

impl Kernel for Definition {
    fn name(&self) -> &str {
        "neg"
    }

    fn backend(&self) -> &str {
        "panicky"
    }

    fn op(&self) -> &str {
        "neg"
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let driver = site.driver::<Panicky>()?;
        driver.reach("lower");
        Ok(Lowering::new(()).with_layout(0, driver.clone()))
    }
}

impl Layout for Panicky {
    fn key(&self) -> String {
        "same".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.byte_len()
    }

    fn pack(&self, _: &Tensor, _: &mut [u8]) -> Result<()> {
        self.reach("pack");
        Ok(())
    }
}

impl Driver for Panicky {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("nothing")
    }

    fn allocate(&self, _: usize, _: Usage) -> Result<Arc<dyn Buffer>> {
        self.reach("allocate");
        Ok(Arc::new(self.clone()))
    }

    fn link(&self, _: Vec<Launch>) -> Result<Box<dyn Executable>> {
        self.reach("link");
        Ok(Box::new(self.clone()))
    }
}

impl Buffer for Panicky {
    unsafe fn write(&self, _: usize, _: &[u8]) -> Result<()> {
        self.reach("write");
        Ok(())
    }

    unsafe fn read(&self, _: usize, _: &mut [u8]) -> Result<()> {
        self.reach("read");
        Ok(())
    }
}

impl Executable for Panicky {
    unsafe fn run(&mut self, _: &mut RunContext<'_>) -> Result<()> {
        self.reach("run");
        Ok(())
    }
}

impl Drop for Panicky {
    fn drop(&mut self) {
        self.reach("drop");
    }
}

#[test]
fn no_panic_crosses_the_boundary() -> Result<()> {
    static EXPORT: Export = Export::new(&[&Definition]);
    // SAFETY: the tables are our own.
    let library = unsafe {
        Library::read(&*EXPORT.table().cast(), "here".as_ref(), isobit_core::Hash::of_all([]))?
    };
    let mut registry = Registry::linked()?.clone();
    registry.add_backend(library.backends[0])?;
    registry.add_kernel(library.kernels[0])?;
    let negate = |place| {
        let device =
            Device::open_in(&registry, "panicky", &DeviceOptions::new().with("in", place))?;
        device.eval("neg", &[Tensor::scalar(1.0)], &Attrs::new())
    };
    for place in ["open", "lower", "pack", "allocate", "write", "link", "run", "read"] {
        let error = negate(place).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        // A long message is cut between characters.
        let whole = error.to_string();
        let message = whole.trim_end_matches("; the call was neg(f32[]) -> f32[]");
        assert!(message.contains(&format!("the plug-in panicked: in {place} é")), "{whole}");
        assert!(message.ends_with('é'), "{whole}");
    }
    negate("drop").and(negate("nowhere")).map(drop)
}
