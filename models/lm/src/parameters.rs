//! A model's tensors by name, as graphs take them.

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{Constant, DType, Graph, Result, Tensor, Value, ensure};
use isobit_formats::DataFile;
use isobit_runtime::State;
use parking_lot::Mutex;

use crate::weights::Weights;

pub(crate) enum Parameters {
    /// Constants, which a device packs. Each is fetched once, so that all programs share it.
    Frozen { weights: Box<dyn Weights>, fetched: Mutex<BTreeMap<String, Constant>> },
    /// f32 state, which training changes under the programs that read it.
    Trainable { state: State, names: Vec<String> },
}

impl Parameters {
    pub(crate) fn frozen(weights: Box<dyn Weights>) -> Self {
        Self::Frozen { weights, fetched: Mutex::default() }
    }

    /// Adds a parameter to a graph. An error if the files lack it, or give it another shape.
    pub(crate) fn value(&self, g: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
        match self {
            Self::Frozen { weights, fetched } => {
                let mut fetched = fetched.lock();
                if !fetched.contains_key(name) {
                    let mut constant = weights.get(name, shape)?;
                    // Vectors are small, so they are widened once and not at every step.
                    if shape.len() == 1 {
                        constant = constant.load()?.to_dtype(DType::F32)?.into();
                    }
                    fetched.insert(name.into(), constant);
                }
                Ok(g.constant(&fetched[name]))
            }
            Self::Trainable { state, .. } => {
                // State goes by name, so a second model would silently be the first.
                ensure!(
                    g.adopt_state(state.id()),
                    "a graph can hold only one trainable model; load the other as it is"
                );
                match g.find_state(name) {
                    Some(value) => Ok(value),
                    None => g.state(name, DType::F32, shape),
                }
            }
        }
    }

    /// Whether a matrix's [value](Self::value) is the transpose of the one asked for.
    pub(crate) fn is_transposed(&self, name: &str) -> bool {
        matches!(self, Self::Frozen { weights, .. } if weights.is_transposed(name))
    }

    /// The files that hold frozen weights, by the names that receipts use.
    pub(crate) fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        match self {
            Self::Frozen { weights, .. } => weights.files(),
            Self::Trainable { .. } => Vec::new(),
        }
    }

    /// The sorted names of the parameters that a graph has asked for.
    pub(crate) fn names(&self) -> Vec<String> {
        match self {
            Self::Frozen { fetched, .. } => fetched.lock().keys().cloned().collect(),
            Self::Trainable { names, .. } => names.clone(),
        }
    }

    /// The shape of one of [`Self::names`], as it was asked for.
    pub(crate) fn shape(&self, name: &str) -> Result<Vec<usize>> {
        let mut shape = match self {
            Self::Frozen { fetched, .. } => fetched.lock()[name].ty().shape().to_vec(),
            Self::Trainable { state, .. } => state.ty(name)?.shape().to_vec(),
        };
        if self.is_transposed(name) {
            shape.reverse();
        }
        Ok(shape)
    }

    /// One of [`Self::names`], in f32 and in its [shape](Self::shape).
    pub(crate) fn to_f32(&self, name: &str) -> Result<Tensor> {
        let constant = match self {
            Self::Frozen { fetched, .. } => fetched.lock()[name].clone(),
            Self::Trainable { state, .. } => return state.get(name),
        };
        let tensor = constant.load()?.to_dtype(DType::F32)?;
        match *tensor.shape() {
            [rows, columns] if self.is_transposed(name) => {
                let values = tensor.values::<f32>()?;
                let transposed: Vec<f32> =
                    (0..values.len()).map(|i| values[i % rows * columns + i / rows]).collect();
                Tensor::new([columns, rows], &transposed)
            }
            _ => Ok(tensor),
        }
    }
}
