//! A driver with no device, whose steps are files.

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{
    Artifact, Buffer, DeviceInfo, Driver, Error, Executable, Hasher, Launch, Result, RunContext,
    Usage,
};

use crate::ir::Shader;
use crate::{Code, Job, Target};

/// What [`Backend::open_for_export`](isobit_core::Backend::open_for_export) gives.
///
/// A step exports each shader once, named by its kernel and its hash, and `launches.txt`.
pub struct Exporter {
    /// The device that kernels are lowered for.
    pub target: Target,
    /// The files' extension.
    pub extension: &'static str,
    /// The backend's printer.
    pub print: fn(&Shader) -> String,
    /// The name and the text of any code that the backend runs besides.
    pub fixed: &'static [(&'static str, &'static str)],
}

fn no_device<T>() -> Result<T> {
    Err(Error::unsupported("a device that was opened for export cannot compute"))
}

struct Nothing;

impl Buffer for Nothing {
    unsafe fn write(&self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, _: usize, _: &mut [u8]) -> Result<()> {
        no_device()
    }
}

struct Files(BTreeMap<String, String>);

impl Executable for Files {
    unsafe fn run(&mut self, _: &mut RunContext<'_>) -> Result<()> {
        no_device()
    }

    fn export(&self) -> Result<Vec<Artifact>> {
        Ok(self.0.iter().map(|(name, text)| Artifact::new(name, text.as_str())).collect())
    }
}

impl Driver for Exporter {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("for export only")
    }

    fn allocate(&self, _: usize, _: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(Nothing))
    }

    fn upload(
        &self,
        _: usize,
        _: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(Nothing))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let mut files: BTreeMap<_, _> =
            self.fixed.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let mut list = String::new();
        for launch in launches {
            list +=
                &format!("{}, with {} bytes of scratch\n", launch.call, launch.lowering.scratch());
            if let Ok(code) = launch.lowering.payload::<Code>() {
                let name = format!(
                    "outside-{}.{}",
                    &Hasher::default().text(&code.text).finish().to_string()[..8],
                    self.extension
                );
                list += &format!("  {name}: {:?} groups, params {:?}\n", code.groups, code.params);
                files.insert(name, code.text.clone());
                continue;
            }
            for pass in &launch.lowering.payload::<Job>()?.passes {
                let text = (self.print)(&pass.shader);
                let hash = Hasher::default().text(&text).finish().to_string();
                let name = format!("{}-{}.{}", pass.shader.name, &hash[..8], self.extension);
                let (groups, threads) = (pass.groups, pass.shader.threads);
                list += &format!(
                    "  {name}: {groups} groups of {threads}, buffers {:?}, params {:?}\n",
                    pass.operands, pass.params
                );
                files.insert(name, text);
            }
        }
        files.insert("launches.txt".into(), list);
        Ok(Box::new(Files(files)))
    }
}
