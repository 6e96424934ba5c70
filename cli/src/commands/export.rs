use std::path::PathBuf;
use std::process::ExitCode;

use isobit::internal::Export as Files;
use isobit::{CompileOptions, Device, DeviceOptions, Result, Tensor};

use crate::options::SourceArgs;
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
    #[arg(long, conflicts_with_all = ["model", "context", "activations", "op"])]
    all: bool,
    #[command(flatten)]
    single: SingleOp,
    /// The arithmetic of WGSL's exact kernels [default: guarded]
    #[arg(long, value_parser = ["guarded", "integer"])]
    arithmetic: Option<String>,
    /// The GPUs that PTX is for; from sm_80, int8 products use tensor cores [default: sm_75]
    #[arg(long, value_name = "sm_N")]
    arch: Option<String>,
    /// Write the relaxed kernels where there are any
    #[arg(long)]
    allow_bounded: bool,
    #[command(flatten)]
    model: SourceArgs,
}

impl Export {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let written = match self.format {
            Format::Wgsl => self.kernels("wgpu")?.write(&self.output)?,
            Format::Ptx => self.kernels("cuda")?.write(&self.output)?,
            #[cfg(feature = "ane")]
            Format::Coreml => self.write_shards()?,
            Format::Header => Files::header().write(&self.output)?,
        };
        for path in written {
            output::print_line(path.display())?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn kernels(&self, backend: &str) -> Result<Files> {
        let mut device_options = DeviceOptions::new();
        if let Some(arithmetic) = &self.arithmetic {
            device_options = device_options.with("arithmetic", arithmetic);
        }
        if let Some(arch) = &self.arch {
            device_options = device_options.with("arch", arch);
        }
        let device = Device::open_for_export(backend, &device_options)?;
        let options = CompileOptions::new().allow_bounded(self.allow_bounded);
        if let Some(op) = self.single.graph(1, |ty, _| Tensor::zeros(ty))? {
            Files::program(&device.compile_with(&op.graph, &options)?)
        } else if self.all {
            Files::all_kernels(&device, &options)
        } else {
            Files::model(&self.model.load(&device, options)?)
        }
    }

    #[cfg(feature = "ane")]
    fn write_shards(&self) -> Result<Vec<PathBuf>> {
        if self.all
            || self.arithmetic.is_some()
            || self.arch.is_some()
            || self.single.graph(1, |ty, _| Tensor::zeros(ty))?.is_some()
        {
            return Err(isobit::Error::invalid(
                "coreml exports only whole models, so it takes no --all, --op, --arch or --arithmetic",
            ));
        }
        let options = self.model.options(CompileOptions::new());
        isobit::models::Model::export_coreml(self.model.model(), &options, &self.output)?;
        let entries = self.output.read_dir().into_iter().flatten().flatten();
        let mut written: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
        written.sort();
        Ok(written)
    }
}
