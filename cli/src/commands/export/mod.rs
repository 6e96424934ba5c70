//! The `export` command. `stale` finds what an earlier export left.

mod stale;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use isobit::internal::case_graphs;
use isobit::internal::files::Transaction;
use isobit::internal::files::output::expect_replaceable;
use isobit::{
    Artifact, CompileOptions, Device, DeviceOptions, Error, Graph, Program, Result, Tensor,
};

use self::stale::{DECODE, LAUNCHES, PREFILL};
use crate::options::ModelSource;
use crate::output;
use crate::single_op::SingleOp;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The shaders of the wgpu backend
    Wgsl,
    /// The kernels of the cuda backend
    Ptx,
    /// A model as the shards of the ane backend
    #[cfg(feature = "ane")]
    Coreml,
    /// isobit_plugin.h, for writing a plug-in in C
    Header,
}

/// Write the code that a backend would run, which needs no GPU, or the header for plug-ins
#[derive(clap::Args)]
#[command(
    after_help = "For wgsl and ptx, without --op or --all, it writes the model's steps into DIR/decode and DIR/prefill.\n\n\
Examples:\n  isobit export wgsl --model random:tiny -o shaders\n  \
isobit export ptx --op matmul --shape 512x576 --shape 576x1536:bf16:constant -o shaders\n  \
isobit export header -o ."
)]
pub(crate) struct Export {
    /// What to write
    format: Format,
    /// The folder to write into
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Every form of every kernel that `conform` checks, instead of a model
    #[arg(long, conflicts_with_all = ["model", "context", "op"])]
    all: bool,
    #[command(flatten)]
    single: SingleOp,
    /// The arithmetic of WGSL's exact kernels [default: guarded]
    #[arg(long, value_parser = ["guarded", "integer"])]
    arithmetic: Option<String>,
    /// Write the relaxed kernels where there are any
    #[arg(long)]
    allow_bounded: bool,
    #[command(flatten)]
    model: ModelSource,
}

impl Export {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let backend = match self.format {
            Format::Wgsl => "wgpu",
            Format::Ptx => "cuda",
            #[cfg(feature = "ane")]
            Format::Coreml => return self.write_shards(),
            Format::Header => {
                let header = ("isobit_plugin.h".into(), isobit::extend::PLUGIN_HEADER.into());
                return self.write(&[header].into(), &[]);
            }
        };
        let options = self
            .arithmetic
            .iter()
            .fold(DeviceOptions::new(), |all, value| all.with("arithmetic", value));
        let device = Device::open_for_export(backend, &options)?;
        let mut files = BTreeMap::new();
        for (folder, program) in
            self.programs(&device, CompileOptions::new().allow_bounded(self.allow_bounded))?
        {
            let place = |Artifact { name, bytes, .. }| (Path::new(folder).join(name), bytes);
            files.extend(program.export()?.into_iter().map(place));
        }
        if self.all {
            // One list of launches cannot stand for thousands of programs.
            files.retain(|path, _| !path.ends_with(LAUNCHES));
        }
        self.write(&files, &self.stale_files(&files))
    }

    /// The files of an earlier export that `files` do not replace.
    fn stale_files(&self, files: &BTreeMap<PathBuf, Vec<u8>>) -> Vec<PathBuf> {
        let mut found = stale::exported_files(&self.output);
        for step in [DECODE, PREFILL] {
            let folder = self.output.join(step);
            // A link leads out of the folder, so it is followed only if this export writes there too.
            if !folder.is_symlink() || files.keys().any(|name| name.starts_with(step)) {
                found.extend(stale::exported_files(&folder));
            }
        }
        found.retain(|path| {
            path.strip_prefix(&self.output).is_ok_and(|name| !files.contains_key(name))
        });
        found
    }

    fn write(&self, files: &BTreeMap<PathBuf, Vec<u8>>, stale: &[PathBuf]) -> Result<ExitCode> {
        let mut transaction = Transaction::default();
        let draft = transaction.contents(&self.output)?;
        for (name, bytes) in files {
            expect_replaceable(&self.output.join(name))?;
            let path = draft.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(&draft))
                .and_then(|()| std::fs::write(&path, bytes))
                .map_err(|error| Error::file(&self.output.join(name), error))?;
        }
        for path in stale {
            transaction.remove(path);
        }
        transaction.commit()?;
        for folder in [DECODE, PREFILL].map(|step| self.output.join(step)) {
            if stale.iter().any(|path| path.starts_with(&folder)) {
                // This fails, as it should, if the folder holds anything else.
                let _ = std::fs::remove_dir(folder);
            }
        }
        files.keys().try_for_each(|name| output::print_line(self.output.join(name).display()))?;
        Ok(ExitCode::SUCCESS)
    }

    #[cfg(feature = "ane")]
    fn write_shards(&self) -> Result<ExitCode> {
        if self.all
            || self.arithmetic.is_some()
            || self.single.workload(1, Tensor::zeros)?.is_some()
        {
            return Err(Error::invalid(
                "coreml exports only whole models, so it takes no --all, --op or --arithmetic",
            ));
        }
        isobit::models::Model::export_coreml(
            &self.model.model,
            &self.model.options(CompileOptions::new()),
            &self.output,
        )?;
        let written =
            self.output.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        written
            .collect::<std::collections::BTreeSet<_>>()
            .iter()
            .try_for_each(|path| output::print_line(path.display()))?;
        Ok(ExitCode::SUCCESS)
    }

    fn programs(&self, device: &Device, options: CompileOptions) -> Result<Vec<(&str, Program)>> {
        let compile = |graph: &Graph| device.compile_with(graph, &options);
        if let Some(workload) = self.single.workload(1, Tensor::zeros)? {
            return Ok(vec![("", compile(&workload.graph)?)]);
        }
        if self.all {
            return case_graphs()?.iter().map(|graph| Ok(("", compile(graph)?))).collect();
        }
        let model = self.model.load(device, options.clone())?;

        Ok(vec![(DECODE, model.decode_program().clone()), (PREFILL, model.prefill_program()?)])
    }
}
