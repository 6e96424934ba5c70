//! A parsed and checked model.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Graph, Hash, Result, Tensor, ensure};
use isobit_formats::DataFile;

use crate::file::{self, ModelDef, Storage, ValueDef};
use crate::{ElementType, inputs, quote, support, translate};

/// The most bytes in a model's own file, which is the limit of protocol buffers. Larger weights are external data.
const MAX_FILE_BYTES: u64 = 1 << 31;

/// An ONNX model whose every op is supported. It needs no device, and is cheap to clone.
#[derive(Clone)]
pub struct OnnxModel(Arc<Parts>);

struct Parts {
    definition: ModelDef,
    storage: Storage,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
}

/// One of a model's inputs or outputs. It prints as `name: type[shape]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub element: ElementType,
    /// Its shape, if the model declares one.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it is an input that the model has a value for, and which may therefore be left out.
    pub is_optional: bool,
}

/// The size of an axis, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// This size and no other.
    Fixed(usize),
    /// Any size. The name, such as `batch_size`, may be empty.
    Variable(String),
}

impl OnnxModel {
    /// Reads a model's file. Its weights stay there, or in its external data, until a device needs them.
    ///
    /// If the model needs anything that is not supported, the error lists it all.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.exists() {
            return Err(Error::not_found(
                path,
                "is missing; an ONNX model is a local file, so download it first",
            ));
        }
        let file = DataFile::open(path)?;
        expect_size(file.len()).map_err(|error| error.in_file(path))?;
        let mut bytes = vec![0; file.len() as usize];
        file.read(0, &mut bytes)?;
        Self::new(&bytes, Storage::of_file(file)).map_err(|error| error.in_file(path))
    }

    /// A model from the bytes of its file. It cannot have external data.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        let bytes = bytes.into();
        let model = expect_size(bytes.len() as u64)
            .and_then(|()| Self::new(&bytes, Storage::of_memory(bytes.clone())));
        model.map_err(|error| error.about("the model"))
    }

    fn new(bytes: &[u8], storage: Storage) -> Result<Self> {
        let definition = file::parse(bytes, &storage)?;
        support::check(&definition)?;
        let graph = &definition.graph;
        let defaults: HashSet<&str> =
            graph.initializers.iter().map(|(name, _)| name.as_str()).collect();
        let mut names = HashSet::new();
        let mut inputs = Vec::new();
        for input in &graph.inputs {
            ensure!(names.insert(&input.name), "has two inputs named {}", quote(&input.name));
            inputs.push(TensorInfo::of(input, defaults.contains(input.name.as_str()))?);
        }
        let outputs = graph
            .outputs
            .iter()
            .map(|output| TensorInfo::of(output, false))
            .collect::<Result<Vec<_>>>()?;
        ensure!(!outputs.is_empty(), "has no outputs");
        Ok(Self(Arc::new(Parts { definition, storage, inputs, outputs })))
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.0.inputs
    }

    /// The outputs, in the model's order, which is the order in which a run gives them.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.0.outputs
    }

    /// What the file says about itself.
    pub fn metadata(&self) -> &crate::Metadata {
        &self.0.definition.metadata
    }

    /// The path that the model was opened by.
    pub fn path(&self) -> Option<&Path> {
        self.0.storage.path()
    }

    /// That path, and those of its external data.
    #[doc(hidden)]
    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.storage.paths()
    }

    /// The hash of each of its files, by the name that a receipt gives it.
    #[doc(hidden)]
    pub fn file_hashes(&self) -> Result<BTreeMap<String, Hash>> {
        self.0.storage.hashes()
    }

    /// The graph that computes the outputs for inputs like these, and the tensors to set its inputs to.
    ///
    /// Its outputs are named by number, from `0`. If it computes with int64, it has one more, `overflows`, which is not
    /// all zeros when a result did not fit in 32 bits. A [`Session`](crate::Session) makes that an error.
    pub fn graph(&self, inputs: &[(&str, &Tensor)]) -> Result<(Graph, Vec<(String, Tensor)>)> {
        let inputs = self.check_inputs(inputs)?;
        let graph = with_standard_mode(|| translate::translate(self, &inputs, None))?.graph;
        Ok((graph, inputs))
    }

    /// The given tensors in the model's order and in its types, or an error that says which does not fit.
    #[doc(hidden)]
    pub fn check_inputs(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<(String, Tensor)>> {
        inputs::check(self.inputs(), inputs)
    }

    /// Seeded tensors for the inputs that are not `given`, for timing and checking a model without data.
    ///
    /// An input has its shape in `shapes`, or else the model's, where each variable size must follow from an axis of
    /// the same name. A first axis that nothing decides is as another input's, or 1.
    #[doc(hidden)]
    pub fn seeded_inputs(
        &self,
        given: Vec<(String, Tensor)>,
        shapes: &[(String, Vec<usize>)],
    ) -> Result<Vec<(String, Tensor)>> {
        inputs::fill(self.inputs(), given, shapes)
    }

    pub(crate) fn definition(&self) -> &ModelDef {
        &self.0.definition
    }
}

fn expect_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_FILE_BYTES,
        "has more than {MAX_FILE_BYTES} bytes, which is the limit for an ONNX file"
    );
    Ok(())
}

impl TensorInfo {
    fn of(value: &ValueDef, is_optional: bool) -> Result<Self> {
        let Some(Ok(element)) = value.element else {
            return Err(Error::invalid(format!(
                "does not declare the type of {}",
                quote(&value.name)
            )));
        };
        Ok(Self { name: value.name.clone(), element, shape: value.shape.clone(), is_optional })
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", quote(&self.name), self.element)?;
        let Some(shape) = &self.shape else { return Ok(()) };
        write!(f, "[{}]", shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Variable(name) if name.is_empty() => f.write_str("?"),
            Self::Variable(name) => f.write_str(quote(name).trim_matches('`')),
        }
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnnxModel({} nodes)", self.definition().graph.nodes.len())
    }
}
