//! Writing the code that a backend would run into a folder, in place of any earlier export.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isobit_formats::Transaction;
use isobit_formats::output::expect_replaceable;

use super::stale_exports::{DECODE, LAUNCHES, PREFILL, exported_files};
use crate::models::Model;
use crate::{CompileOptions, Device, Error, Program, Result};

/// The files of an export, by their paths inside its folder.
#[derive(Debug, Default)]
pub struct Export {
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// Whether it takes the place of kernels that were exported earlier.
    replaces_kernels: bool,
}

impl Export {
    /// The C header of plug-ins.
    pub fn header() -> Self {
        let header = ("isobit_plugin.h".into(), crate::extend::PLUGIN_HEADER.into());
        Self { files: [header].into(), replaces_kernels: false }
    }

    /// A program's kernels, and its list of launches.
    pub fn program(program: &Program) -> Result<Self> {
        let mut export = Self::default();
        export.add("", program)?;
        Ok(export)
    }

    /// A model's decode and prefill steps, each in a folder.
    pub fn model(model: &Model) -> Result<Self> {
        let mut export = Self::default();
        export.add(DECODE, model.decode_program())?;
        export.add(PREFILL, &model.prefill_program()?)?;
        Ok(export)
    }

    /// Every form of every kernel that the conformance cases reach.
    pub fn all_kernels(device: &Device, options: &CompileOptions) -> Result<Self> {
        let mut export = Self::default();
        for graph in isobit_conformance::case_graphs()? {
            export.add("", &device.compile_with(&graph, options)?)?;
        }
        // One list of launches cannot stand for thousands of programs.
        export.files.remove(Path::new(LAUNCHES));
        Ok(export)
    }

    /// Writes the files, all or none, and gives their paths. The unedited files of an earlier export are removed.
    pub fn write(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let stale = if self.replaces_kernels { self.stale_files(folder) } else { Vec::new() };
        let mut transaction = Transaction::default();
        let staging = transaction.contents(folder)?;
        for (name, bytes) in &self.files {
            let failed = |error| Error::file(&folder.join(name), error);
            expect_replaceable(&folder.join(name))?;
            let path = staging.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(&staging)).map_err(failed)?;
            std::fs::write(&path, bytes).map_err(failed)?;
        }
        for path in &stale {
            transaction.remove(path);
        }
        transaction.commit()?;
        for step_folder in [DECODE, PREFILL].map(|step| folder.join(step)) {
            if stale.iter().any(|path| path.starts_with(&step_folder)) {
                // This fails, as it should, if the folder holds anything else.
                let _ = std::fs::remove_dir(step_folder);
            }
        }
        Ok(self.files.keys().map(|name| folder.join(name)).collect())
    }

    fn add(&mut self, folder: &str, program: &Program) -> Result<()> {
        self.replaces_kernels = true;
        for artifact in program.export()? {
            self.files.insert(Path::new(folder).join(artifact.name), artifact.bytes);
        }
        Ok(())
    }

    /// The files of an earlier export that this one does not replace.
    fn stale_files(&self, folder: &Path) -> Vec<PathBuf> {
        let mut found = exported_files(folder);
        for step in [DECODE, PREFILL] {
            let step_folder = folder.join(step);
            // A link leads out of the folder, so it is followed only if this export writes there too.
            if !step_folder.is_symlink() || self.files.keys().any(|name| name.starts_with(step)) {
                found.extend(exported_files(&step_folder));
            }
        }
        found.retain(|path| {
            path.strip_prefix(folder).is_ok_and(|name| !self.files.contains_key(name))
        });
        found
    }
}
