//! A model's tensors by name, as graphs take them.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use isobit_core::{Constant, DType, Graph, Result, Tensor, Value};
use isobit_runtime::State;

use crate::weights::Weights;

pub(crate) enum Parameters {
    /// Constants, which a device packs. Each is fetched once, so that all programs share it.
    Fixed(Box<dyn Weights>, Mutex<BTreeMap<String, Constant>>),
    /// f32 state, which training changes under the programs that read it.
    Live(State, Vec<String>),
}

impl Parameters {
    pub(crate) fn fixed(weights: impl Weights + 'static) -> Self {
        Self::Fixed(Box::new(weights), Mutex::default())
    }

    pub(crate) fn value(&self, g: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
        let Self::Fixed(weights, fetched) = self else {
            return g.find_state(name).map_or_else(|| g.state(name, DType::F32, shape), Ok);
        };
        let mut fetched = fetched.lock().unwrap_or_else(PoisonError::into_inner);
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

    /// The sorted names of those that a graph has asked for.
    pub(crate) fn names(&self) -> Vec<String> {
        match self {
            Self::Fixed(_, fetched) => {
                fetched.lock().unwrap_or_else(PoisonError::into_inner).keys().cloned().collect()
            }
            Self::Live(_, names) => names.clone(),
        }
    }

    /// The shape of one of [`Self::names`].
    pub(crate) fn shape(&self, name: &str) -> Result<Vec<usize>> {
        Ok(match self {
            Self::Fixed(_, fetched) => {
                fetched.lock().unwrap_or_else(PoisonError::into_inner)[name].ty().shape().into()
            }
            Self::Live(state, _) => state.ty(name)?.shape().into(),
        })
    }

    /// One of [`Self::names`], in f32.
    pub(crate) fn widened(&self, name: &str) -> Result<Tensor> {
        match self {
            Self::Fixed(_, fetched) => {
                let constant = fetched.lock().unwrap_or_else(PoisonError::into_inner)[name].clone();
                constant.load()?.to_dtype(DType::F32)
            }
            Self::Live(state, _) => state.get(name),
        }
    }
}
