//! The `run` command.

use std::path::PathBuf;
use std::process::ExitCode;

use isobit::internal::files::Transaction;
use isobit::internal::files::output::expect_distinct;
use isobit::internal::onnx_arrays::{InputSource, OutputArrays, borrowed};
use isobit::models::Receipt;
use isobit::onnx::{OnnxModel, Session, SessionOptions};
use isobit::{Error, Hash, Result, Tensor};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::options::note_bounded;
use crate::{onnx_inputs, output};

/// Run an ONNX model on NumPy files
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit run model.onnx inputs.npz -o outputs.npz\n  \
isobit run model.onnx pixel_values=image.npy -o logits.npy --receipt r.json")]
pub(crate) struct Run {
    /// The model's file
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
    /// Its inputs: F.npz with arrays of their names, NAME=F.npy, or F.npy if there is only one
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Write the outputs to this .npz file, or the only one to an .npy file
    #[arg(short, long, value_name = "F")]
    output: Option<PathBuf>,
    /// Also write a receipt, which holds the inputs, for `isobit verify`
    #[arg(long, value_name = "F")]
    receipt: Option<PathBuf>,
    /// Show the kernels that run, on stderr
    #[arg(long)]
    plan: bool,
    /// Print each output's name, type and hash as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Run {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let model = OnnxModel::open(&self.model)?;
        let sources = onnx_inputs::parse(&model, &self.inputs)?;
        self.expect_new_files(&model, &sources)?;
        let arrays =
            self.output.as_deref().map(|path| OutputArrays::new(&model, path)).transpose()?;
        let receipt_file = self.receipt.as_deref().map(Receipt::output_file).transpose()?;
        let inputs = onnx_inputs::read(&model, &sources)?;
        if let Some((name, _)) = inputs.shapes.first() {
            return Err(Error::invalid(format!(
                "the input {name:?} was given a shape, and needs a file of values"
            )));
        }
        let inputs = borrowed(&inputs.tensors);
        model.check_inputs(&inputs)?;
        if receipt_file.is_some() {
            Receipt::check_onnx_inputs(&model, &inputs)?;
        }

        let options = SessionOptions::new().compile(self.device.compile());
        let session = Session::new(&model, &self.device.open()?, &options);
        let program = session.program(&inputs)?;
        if self.plan {
            output::note(program.plan().to_string().trim_end());
        }
        let bounded_kernels = program.plan().bounded_kernels();
        note_bounded(&bounded_kernels);
        let outputs = session.run(&inputs)?;

        let mut transaction = Transaction::default();
        if let Some(arrays) = arrays {
            arrays.stage(&mut transaction, &outputs)?;
        }
        if let Some(file) = receipt_file {
            let receipt = Receipt::of_onnx(&session, &inputs, &outputs)?.to_json();
            transaction.file(file.path(), |out| out.write_all(receipt.as_bytes()))?;
        }
        transaction.commit()?;
        self.print(&model, &outputs, &bounded_kernels)?;
        Ok(ExitCode::SUCCESS)
    }

    /// An error if a file that is written is also one that is read.
    fn expect_new_files(&self, model: &OnnxModel, sources: &[InputSource]) -> Result<()> {
        let model_paths = model.paths();
        let of_model = model_paths.iter().map(|path| ("the model", path.as_path()));
        let of_inputs = sources.iter().filter_map(InputSource::path).map(|path| ("an input", path));
        for (role, path) in of_model.chain(of_inputs) {
            expect_distinct(&[
                (role, Some(path)),
                ("-o", self.output.as_deref()),
                ("--receipt", self.receipt.as_deref()),
            ])?;
        }
        Ok(())
    }

    fn print(
        &self,
        model: &OnnxModel,
        outputs: &[Tensor],
        bounded_kernels: &[String],
    ) -> Result<()> {
        let named = model.outputs().iter().zip(outputs);
        if self.json {
            let mut described = Vec::new();
            for (info, tensor) in named {
                let hash = tensor.hash().to_string();
                described.push(json!({ "name": info.name, "type": info.element.name(), "shape": tensor.shape(), "hash": hash }));
            }
            let hash = Hash::of_all(outputs.iter().map(Tensor::hash)).to_string();
            return output::print_line(
                json!({ "outputs": described, "hash": hash, "bounded_kernels": bounded_kernels }),
            );
        }
        for (info, tensor) in named {
            let name = info.name.escape_debug();
            output::print_line(format_args!(
                "{}  {}{:?}  {name}",
                tensor.hash(),
                info.element,
                tensor.shape()
            ))?;
        }
        Ok(())
    }
}
