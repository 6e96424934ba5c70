//! A model's inputs and outputs as NumPy's files.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result, Tensor, ensure};
use isobit_formats::output::{OutputFile, name_of};
use isobit_formats::{Transaction, npy, npz};

use crate::{ElementType, OnnxModel, TensorInfo, inputs, quote};

const MAX_NPY_HEADER_BYTES: u64 = 1 << 17;

/// Where some of a model's inputs come from.
#[derive(Clone, Debug)]
pub enum InputSource {
    /// Every array of an `.npz` archive.
    Archive(PathBuf),
    /// An `.npy` file, for the input of this name.
    Array(String, PathBuf),
    /// Only the shape of the input of this name.
    Shape(String, Vec<usize>),
}

impl InputSource {
    /// Reads `F.npz`, `NAME=F.npy` or `NAME=2x128`, or `F.npy` for a model that needs one input.
    pub fn parse(model: &OnnxModel, argument: &Path) -> Result<Self> {
        let text = argument.to_str().unwrap_or_default();
        // Both a name and a path may hold `=`, so the model's names decide where the name ends.
        let named = model.inputs().iter().filter_map(|input| {
            Some((&input.name, text.strip_prefix(&input.name)?.strip_prefix('=')?))
        });
        if let Some((name, value)) = named.max_by_key(|(name, _)| name.len()) {
            let sizes: Option<Vec<usize>> =
                value.split(['x', ',']).map(|size| size.parse().ok()).collect();
            return Ok(match sizes.or((value == "scalar").then(Vec::new)) {
                Some(shape) if !Path::new(value).exists() => Self::Shape(name.clone(), shape),
                _ => Self::Array(name.clone(), value.into()),
            });
        }
        if let Some((name, _)) = text.split_once('=').filter(|_| !argument.exists()) {
            return Err(inputs::unknown(model.inputs(), name));
        }
        if !name_of(argument).ends_with(".npy") {
            return Ok(Self::Archive(argument.into()));
        }
        let mut required = model.inputs().iter().filter(|input| !input.is_optional);
        match (required.next(), required.next()) {
            (Some(only), None) => Ok(Self::Array(only.name.clone(), argument.into())),
            _ => Err(Error::io(argument, "needs its input's name, as in NAME=F.npy")),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Archive(path) | Self::Array(_, path) => Some(path),
            Self::Shape(..) => None,
        }
    }
}

/// What some [`InputSource`]s hold.
#[derive(Default)]
pub struct Inputs {
    pub tensors: Vec<(String, Tensor)>,
    pub shapes: Vec<(String, Vec<usize>)>,
    /// A sentence for each input whose float64 values were rounded.
    pub notes: Vec<String>,
}

impl Inputs {
    pub fn read(model: &OnnxModel, sources: &[InputSource]) -> Result<Self> {
        let mut inputs = Self::default();
        let names: HashSet<&str> = model.inputs().iter().map(|input| &*input.name).collect();
        let expect_input = |name: &str, _| {
            if names.contains(name) { Ok(()) } else { Err(inputs::unknown(model.inputs(), name)) }
        };
        for source in sources {
            match source {
                InputSource::Archive(path) => {
                    npz::read(path, expect_input)?.into_iter().for_each(|array| inputs.add(array))
                }
                InputSource::Array(name, path) => {
                    let (tensor, rounded) = npy::read_rounding(path)?;
                    inputs.add(npz::Array { name: name.clone(), tensor, rounded });
                }
                InputSource::Shape(name, shape) => {
                    inputs.shapes.push((name.clone(), shape.clone()))
                }
            }
        }
        Ok(inputs)
    }

    fn add(&mut self, npz::Array { name, tensor, rounded }: npz::Array) {
        if rounded > 0 {
            let len = tensor.ty().len();
            self.notes.push(format!(
                "{}: {rounded} of {len} float64 values were rounded to f32",
                quote(&name)
            ));
        }
        self.tensors.push((name, tensor));
    }
}

/// Borrows named tensors as [`Session::run`](crate::Session::run) takes them.
pub fn borrowed(tensors: &[(String, Tensor)]) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

/// The file for a model's outputs: an `.npz` archive, or an `.npy` file if there is one output.
pub struct OutputArrays<'a> {
    file: OutputFile,
    outputs: &'a [TensorInfo],
    is_archive: bool,
}

impl<'a> OutputArrays<'a> {
    /// Checks the path before the work is done.
    pub fn new(model: &'a OnnxModel, path: &Path) -> Result<Self> {
        let name = name_of(path);
        let is_archive = !name.ends_with(".npy");
        let outputs = model.outputs();
        let path_text = path.display();
        ensure!(
            !is_archive || name.ends_with(".npz") || isobit_formats::is_stream(path),
            "{path_text} must end in .npz or .npy"
        );
        ensure!(
            is_archive || outputs.len() == 1,
            "{path_text} holds one array, and the model has {} outputs; use .npz",
            outputs.len()
        );
        Ok(Self { file: OutputFile::new(path)?, outputs, is_archive })
    }

    pub fn stage(&self, transaction: &mut Transaction, tensors: &[Tensor]) -> Result<()> {
        // A model may list one output twice.
        let mut names = HashSet::new();
        let numbers: Vec<usize> =
            (0..tensors.len()).filter(|&number| names.insert(&self.outputs[number].name)).collect();
        let names: Vec<&str> =
            numbers.iter().map(|&number| self.outputs[number].name.as_str()).collect();
        let array = |place: usize, out: &mut dyn Write| {
            encode(out, self.outputs[numbers[place]].element, &tensors[numbers[place]])
        };
        transaction.file(self.file.path(), |out| {
            if self.is_archive { npz::encode(out, &names, array) } else { array(0, out) }
        })
    }
}

fn encode(out: &mut dyn Write, element: ElementType, tensor: &Tensor) -> io::Result<()> {
    match element {
        ElementType::U8 => npy::encode_integers::<u8>(out, tensor),
        ElementType::I8 => npy::encode_integers::<i8>(out, tensor),
        ElementType::U16 => npy::encode_integers::<u16>(out, tensor),
        ElementType::I16 => npy::encode_integers::<i16>(out, tensor),
        ElementType::I64 => npy::encode_integers::<i64>(out, tensor),
        ElementType::F32
        | ElementType::F16
        | ElementType::BF16
        | ElementType::I32
        | ElementType::Bool => npy::encode(out, tensor),
    }
}

/// A sentence on how a file of outputs differs from `tensors`, if it does.
pub fn difference(model: &OnnxModel, tensors: &[Tensor], path: &Path) -> Result<Option<String>> {
    let outputs = model.outputs();
    let by_name: HashMap<&str, &Tensor> =
        outputs.iter().map(|output| &*output.name).zip(tensors).collect();
    let not_that_output = |name: &str| format!("its array {} is not that output", quote(name));
    let arrays = if name_of(path).ends_with(".npy") {
        let (tensor, rounded) = npy::read_rounding(path)?;
        vec![npz::Array { name: outputs[0].name.clone(), tensor, rounded }]
    } else {
        // The archive is someone else's, so nothing is decompressed that could not be an output.
        let problem = Cell::new(None);
        let arrays = npz::read(path, |name, bytes| {
            problem.set(Some(match by_name.get(name) {
                None => format!("it has an array {}, which is not an output", quote(name)),
                Some(tensor) if bytes > 8 * tensor.ty().len() as u64 + MAX_NPY_HEADER_BYTES => {
                    not_that_output(name)
                }
                Some(_) => return Ok(()),
            }));
            Err(Error::invalid("it is not the outputs"))
        });
        if let Some(problem) = problem.take() {
            return Ok(Some(problem));
        }
        arrays?
    };
    let found: HashSet<&str> = arrays.iter().map(|array| &*array.name).collect();
    if let Some(missing) = outputs.iter().find(|output| !found.contains(&*output.name)) {
        return Ok(Some(format!("it has no array {}", quote(&missing.name))));
    }
    for array in &arrays {
        let widened = |tensor: &Tensor| tensor.to_dtype(tensor.dtype().widened());
        let expected = by_name[&*array.name];
        if array.tensor.shape() != expected.shape() {
            let shapes =
                format!("its shape is {:?}, not {:?}", array.tensor.shape(), expected.shape());
            return Ok(Some(format!("{}: {shapes}", not_that_output(&array.name))));
        }
        if array.rounded > 0 || widened(&array.tensor)? != widened(expected)? {
            return Ok(Some(format!("{}: its values differ", not_that_output(&array.name))));
        }
    }
    Ok(None)
}
