use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use isobit::{
    Artifact, CompileOptions, DType, Device, DeviceOptions, Error, Graph, Program, Result,
};

use crate::options::{ModelSource, Settings};
use crate::output::{self, Draft};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The shaders of the wgpu backend
    Wgsl,
}

/// Write the code that a backend would run; no GPU is needed
#[derive(clap::Args)]
#[command(
    after_help = "Without --op, it writes the model's steps into DIR/decode and DIR/prefill.\n\n\
Examples:\n  isobit export wgsl --model random:tiny -o shaders\n  \
isobit export wgsl --op matmul --shape 512x576 --shape 576x1536:bf16:constant -o shaders"
)]
pub(crate) struct Export {
    format: Format,
    /// The folder to write into
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// One op instead of a model
    #[arg(long, value_name = "NAME", requires = "shape", conflicts_with_all = ["model", "context"])]
    op: Option<String>,
    /// An input of the op, such as 4x8, 4x8:bf16, 4x8:f32:constant or scalar:i32; repeat for each
    #[arg(long, requires = "op")]
    shape: Vec<String>,
    #[command(flatten)]
    settings: Settings,
    /// The arithmetic of WGSL's exact kernels [default: guarded]
    #[arg(long, value_parser = ["guarded", "integer"])]
    arithmetic: Option<String>,
    /// Write the relaxed kernels where there are any
    #[arg(long)]
    allow_bounded: bool,
    #[command(flatten)]
    model: ModelSource,
}

/// Enough tokens for the tiled matmul.
const PREFILL: usize = 64;

impl Export {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let backend = match self.format {
            Format::Wgsl => "wgpu",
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
            let place = |Artifact { name, bytes, .. }| (self.output.join(folder).join(name), bytes);
            files.extend(program.export()?.into_iter().map(place));
        }
        for (path, bytes) in files {
            let folder = path.parent().unwrap_or(&self.output);
            std::fs::create_dir_all(folder).map_err(|error| Error::io(folder, error))?;
            Draft::new(&path)?.finish(|file| file.write_all(&bytes))?;
            output::print_line(path.display())?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn programs(&self, device: &Device, options: CompileOptions) -> Result<Vec<(&str, Program)>> {
        let attrs = self.settings.attrs()?;
        let Some(op) = &self.op else {
            if attrs.iter().next().is_some() {
                return Err(Error::invalid("--set goes with --op"));
            }
            let model = self.model.load(device, options.clone())?;
            let (prefill, _) = model.logits_graph(&vec![0; PREFILL.min(model.context())])?;
            return Ok(vec![
                ("decode", model.decode_program().clone()),
                ("prefill", device.compile_with(&prefill, &options)?),
            ]);
        };
        let mut graph = Graph::new();
        let inputs = self.shape.iter().enumerate().map(|(i, shape)| declare(&mut graph, i, shape));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        for (i, output) in graph.apply_named(op, &inputs, &attrs)?.into_iter().enumerate() {
            graph.output(&i.to_string(), output)?;
        }
        Ok(vec![("", device.compile_with(&graph, &options)?)])
    }
}

/// An input for `SIZES[:TYPE][:constant]`.
fn declare(graph: &mut Graph, number: usize, text: &str) -> Result<isobit::Value> {
    let (typed, constant) =
        text.strip_suffix(":constant").map_or((text, false), |rest| (rest, true));
    let (sizes, dtype) = typed.split_once(':').unwrap_or((typed, "f32"));
    let sizes =
        sizes.split(['x', ',']).filter(|_| sizes != "scalar").map(|size| size.trim().parse());
    let shape = sizes.collect::<Result<Vec<usize>, _>>();
    let shape = shape.map_err(|_| {
        Error::invalid(format!("--shape takes sizes such as 4x8 or 4x8:bf16, not `{text}`"))
    })?;
    let dtype: DType = dtype.parse()?;
    if constant {
        return Ok(graph.constant(isobit::Tensor::zeros(isobit::TensorType::new(dtype, shape)?)?));
    }
    graph.input(&number.to_string(), dtype, shape)
}
