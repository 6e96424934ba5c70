//! An ONNX run's part of a receipt. It holds the inputs themselves, so that the model is all that a replay needs.

#[cfg(feature = "onnx")]
mod replay;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use isobit_core::{Error, Hasher, Result, Tensor, TensorType};
use serde::{Deserialize, Serialize};

#[cfg(feature = "onnx")]
pub(crate) use self::replay::load_session;
use crate::Cause;
use crate::escape::quote_name;
use crate::provenance::Provenance;
use crate::verdict::Check;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OnnxRecord {
    /// The version of the mapping from ONNX's ops.
    mapping: u32,
    inputs: Vec<InputRecord>,
    input_hash: String,
    outputs: Vec<ArrayDigest>,
    hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct InputRecord {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    /// The elements' bytes, in Base64.
    data: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ArrayDigest {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    hash: String,
}

impl InputRecord {
    fn tensor(&self) -> Result<Tensor> {
        let bytes = BASE64.decode(&self.data).map_err(|error| Error::invalid(error.to_string()))?;
        let tensor =
            Tensor::from_bytes(TensorType::new(self.dtype.parse()?, &self.shape[..])?, &bytes)?;
        isobit_core::ensure!(
            tensor.bytes() == bytes,
            "a NaN or a bool has other bits than the contract's"
        );
        Ok(tensor)
    }
}

impl OnnxRecord {
    fn hash_input(mapping: u32, inputs: &[(String, Tensor)], provenance: &Provenance) -> String {
        let mut hasher = Hasher::default();
        hasher.number(mapping.into()).number(inputs.len() as u64);
        for (name, tensor) in inputs {
            hasher.text(name).bytes(tensor.hash().as_bytes());
        }
        provenance.write_to(&mut hasher);
        hasher.finish().to_string()
    }

    /// The checks that need no model. Gives the inputs.
    pub(crate) fn check_alone(&self, provenance: &Provenance) -> Check<Vec<(String, Tensor)>> {
        let mut inputs = Vec::new();
        for input in &self.inputs {
            let damaged = |error| {
                Cause::Input
                    .halt(format_args!("its input {} is damaged: {error}", quote_name(&input.name)))
            };
            inputs.push((input.name.clone(), input.tensor().map_err(damaged)?));
        }
        if Self::hash_input(self.mapping, &inputs, provenance) != self.input_hash {
            return Err(
                Cause::Input.halt("an input or a name is not what the receipt was made with")
            );
        }
        Ok(inputs)
    }
}
