//! A driver with no device. Linking a step prints its shaders, and the step can only be exported as files.

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{
    Artifact, Buffer, DeviceInfo, Driver, Error, Executable, Hasher, Launch, Result, RunContext,
    Usage,
};

use crate::ir::Shader;
use crate::{Payload, Target};

/// The driver that a GPU backend's [`Backend::open_for_export`](isobit_core::Backend::open_for_export) gives.
///
/// A step exports each distinct shader once, and `launches.txt`, which lists the dispatches of every launch.
pub struct Exporter {
    /// The device that kernels are lowered for.
    pub target: Target,
    /// The extension of the shader files.
    pub extension: &'static str,
    /// The backend's printer.
    pub print: fn(&Shader) -> String,
    /// The name and text of each hand-written shader that the backend runs as well.
    pub extra_files: &'static [(&'static str, &'static str)],
}

impl Exporter {
    /// A shader's file name. The hash of its text tells the variants of a kernel apart.
    fn file_name(&self, stem: &str, text: &str) -> String {
        let hash = Hasher::default().text(text).finish().to_string();
        format!("{stem}-{}.{}", &hash[..8], self.extension)
    }
}

impl Driver for Exporter {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("for export only")
    }

    fn allocate(&self, _: usize, _: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(NullBuffer))
    }

    fn upload(
        &self,
        _: usize,
        _: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(NullBuffer))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let mut files = BTreeMap::new();
        for &(name, text) in self.extra_files {
            files.insert(name.to_string(), text.to_string());
        }
        let mut listing = String::new();
        for launch in &launches {
            let Launch { call, lowering, .. } = launch;
            listing += &format!("{call}, with {} bytes of scratch\n", lowering.scratch());
            let job = match Payload::of(launch, self.target)? {
                Payload::Job(job) => job,
                Payload::Code(lowered) => {
                    let code = lowered.code();
                    let name = self.file_name("outside", &code.text);
                    listing +=
                        &format!("  {name}: {:?} groups, params {:?}\n", code.groups, code.params);
                    files.insert(name, code.text.clone());
                    continue;
                }
            };
            for dispatch in &job.dispatches {
                let shader = &dispatch.shader;
                let text = (self.print)(shader);
                let name = self.file_name(&shader.name, &text);
                listing += &format!(
                    "  {name}: {} groups of {}, buffers {:?}, params {:?}\n",
                    dispatch.workgroups, shader.workgroup_size, dispatch.buffers, dispatch.params
                );
                files.insert(name, text);
            }
        }
        files.insert("launches.txt".into(), listing);
        Ok(Box::new(ExportedStep { files }))
    }
}

fn no_device() -> Error {
    Error::unsupported("a device that was opened for export cannot compute")
}

/// A buffer that discards what is written to it.
struct NullBuffer;

impl Buffer for NullBuffer {
    unsafe fn write(&self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, _: usize, _: &mut [u8]) -> Result<()> {
        Err(no_device())
    }
}

struct ExportedStep {
    /// The text of each file, by name.
    files: BTreeMap<String, String>,
}

impl Executable for ExportedStep {
    unsafe fn run(&mut self, _: &mut RunContext<'_>) -> Result<()> {
        Err(no_device())
    }

    fn export(&self) -> Result<Vec<Artifact>> {
        Ok(self.files.iter().map(|(name, text)| Artifact::new(name, text.as_str())).collect())
    }
}
