//! A model's tensors by name, as graphs take them.

use std::collections::BTreeMap;

use isobit_core::{Constant, DType, Graph, Result, Tensor, Value, ensure};
use isobit_runtime::State;
use parking_lot::Mutex;

use crate::weights::Weights;

pub(crate) enum Parameters {
    /// Constants, which a device packs. Each is fetched once, so that all programs share it.
    Fixed(Box<dyn Weights>, Mutex<BTreeMap<String, Constant>>),
    /// f32 state, which training changes under the programs that read it.
    Live(State, Vec<String>),
}

impl Parameters {
    pub(crate) fn fixed(weights: Box<dyn Weights>) -> Self {
        Self::Fixed(weights, Mutex::default())
    }

    pub(crate) fn value(&self, g: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
        let (weights, mut fetched) = match self {
            Self::Fixed(weights, fetched) => (weights, fetched.lock()),
            Self::Live(state, _) => {
                // State goes by name, so a second model would silently be the first.
                ensure!(
                    g.adopt_state(state.id()),
                    "a graph can hold only one trainable model; load the other as it is"
                );
                return g.find_state(name).map_or_else(|| g.state(name, DType::F32, shape), Ok);
            }
        };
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

    /// Whether a matrix's [value](Self::value) is the transpose of the one asked for.
    pub(crate) fn is_turned(&self, name: &str) -> bool {
        matches!(self, Self::Fixed(weights, _) if weights.is_turned(name))
    }

    /// The sorted names of those that a graph has asked for.
    pub(crate) fn names(&self) -> Vec<String> {
        match self {
            Self::Fixed(_, fetched) => fetched.lock().keys().cloned().collect(),
            Self::Live(_, names) => names.clone(),
        }
    }

    /// The shape of one of [`Self::names`], as it was asked for.
    pub(crate) fn shape(&self, name: &str) -> Result<Vec<usize>> {
        let mut shape = match self {
            Self::Fixed(_, fetched) => fetched.lock()[name].ty().shape().to_vec(),
            Self::Live(state, _) => state.ty(name)?.shape().to_vec(),
        };
        if self.is_turned(name) {
            shape.reverse();
        }
        Ok(shape)
    }

    /// One of [`Self::names`], in f32 and in that shape.
    pub(crate) fn widened(&self, name: &str) -> Result<Tensor> {
        let constant = match self {
            Self::Fixed(_, fetched) => fetched.lock()[name].clone(),
            Self::Live(state, _) => return state.get(name),
        };
        let tensor = constant.load()?.to_dtype(DType::F32)?;
        let (&[rows, columns], true) = (tensor.shape(), self.is_turned(name)) else {
            return Ok(tensor);
        };
        let values = tensor.values::<f32>()?;
        Tensor::new(
            [columns, rows],
            &(0..values.len()).map(|i| values[i % rows * columns + i / rows]).collect::<Vec<_>>(),
        )
    }
}
