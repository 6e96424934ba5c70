//! The inputs of an ONNX model, from arguments.

use std::path::{Path, PathBuf};

use isobit::internal::files::output::name_of;
use isobit::internal::onnx_arrays::{InputSource, Inputs};
use isobit::onnx::OnnxModel;
use isobit::{Error, Result, Tensor};

use crate::output;

pub(crate) fn is_onnx(model: &Path) -> bool {
    name_of(model).ends_with(".onnx") && !model.is_dir()
}

pub(crate) fn parse(model: &OnnxModel, arguments: &[PathBuf]) -> Result<Vec<InputSource>> {
    arguments.iter().map(|argument| InputSource::parse(model, argument)).collect()
}

/// Reads the files, with a note for each input whose float64 values were rounded.
pub(crate) fn read(model: &OnnxModel, sources: &[InputSource]) -> Result<Inputs> {
    let inputs = Inputs::read(model, sources)?;
    for note in &inputs.notes {
        output::note(format_args!("note: {note}"));
    }
    Ok(inputs)
}

/// For the commands that can also do without data.
#[derive(clap::Args)]
pub(crate) struct OnnxInputArgs {
    /// For an ONNX model: F.npz, NAME=F.npy, or NAME=2x128 for seeded data of that shape; may be repeated
    #[arg(long, value_name = "INPUT", requires = "model")]
    input: Vec<PathBuf>,
}

/// A model with a tensor for each input that it needs.
pub(crate) struct ModelWithInputs {
    pub(crate) model: OnnxModel,
    pub(crate) inputs: Vec<(String, Tensor)>,
}

impl OnnxInputArgs {
    /// The model and its inputs, if it is an ONNX file. `others` says which flags for other models were given.
    pub(crate) fn open(
        &self,
        model: Option<&Path>,
        others: &[(&str, bool)],
    ) -> Result<Option<ModelWithInputs>> {
        let Some(path) = model.filter(|model| is_onnx(model)) else {
            if self.input.is_empty() {
                return Ok(None);
            }
            return Err(Error::invalid("--input goes with --model MODEL.onnx"));
        };
        if let Some((flag, _)) = others.iter().find(|(_, is_given)| *is_given) {
            return Err(Error::invalid(format!("{flag} does not apply to an ONNX model")));
        }
        let model = OnnxModel::open(path)?;
        let Inputs { tensors, shapes, .. } = read(&model, &parse(&model, &self.input)?)?;
        let inputs = model.seeded_inputs(tensors, &shapes)?;
        Ok(Some(ModelWithInputs { model, inputs }))
    }
}
