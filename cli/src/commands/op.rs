use std::path::PathBuf;
use std::process::ExitCode;

use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::{Error, Graph, Result};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::options::{AttrArgs, read_npy};
use crate::output;

/// Run one op on NumPy files: ground truth for kernel authors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  isobit op rms_norm x.npy weight.npy --set eps=1e-6 -o y.npy")]
pub(crate) struct Op {
    /// The op, such as matmul, softmax or rms_norm
    name: String,
    /// Its inputs
    #[arg(value_name = "A.npy")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    settings: AttrArgs,
    /// The file to write; repeat for an op with several outputs
    #[arg(short, long, value_name = "F.npy", required = true)]
    output: Vec<PathBuf>,
    /// Show the kernels that run, on stderr
    #[arg(long)]
    plan: bool,
    /// Print each output's type and hash as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Op {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let attrs = self.settings.attrs()?;
        let mut graph = Graph::new();
        let inputs = self
            .inputs
            .iter()
            .map(|path| Ok(graph.constant(read_npy(path)?)))
            .collect::<Result<Vec<_>>>()?;
        let outputs = graph.apply_named(&self.name, &inputs, &attrs)?;
        if outputs.len() != self.output.len() {
            let (name, has, given) = (&self.name, outputs.len(), self.output.len());
            return Err(Error::invalid(format!(
                "{name} needs one -o for each output: it has {has}, not {given}"
            )));
        }
        let named: Vec<_> = self.output.iter().map(|path| ("-o", Some(path.as_path()))).collect();
        expect_distinct(&named)?;
        outputs
            .into_iter()
            .enumerate()
            .try_for_each(|(index, value)| graph.output(&index.to_string(), value))?;
        let files =
            self.output.iter().map(|path| OutputFile::new(path)).collect::<Result<Vec<_>>>()?;

        let program = self.device.open()?.compile_with(&graph, &self.device.compile())?;
        if self.plan {
            output::note(program.plan().to_string().trim_end());
        }
        let results = program.run(&[])?;
        let mut transaction = isobit::internal::files::Transaction::default();
        for (file, tensor) in files.iter().zip(&results) {
            file.stage_npy(&mut transaction, tensor)?;
        }
        transaction.commit()?;

        if self.json {
            let describe = |t: &isobit::Tensor| json!({ "dtype": t.dtype().name(), "shape": t.shape(), "hash": t.hash().to_string() });
            let outputs: Vec<_> = results.iter().map(describe).collect();
            output::print_line(
                json!({ "outputs": outputs, "bounded_kernels": program.plan().bounded_kernels() }),
            )?;
        } else {
            for (tensor, path) in results.iter().zip(&self.output) {
                output::print_line(format_args!(
                    "{}  {}  {}",
                    tensor.hash(),
                    tensor.ty(),
                    path.display()
                ))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
