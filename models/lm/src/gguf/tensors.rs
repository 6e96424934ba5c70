//! A GGUF file's tensors, by their Hugging Face names.

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Result, Tensor, TensorType};

use super::header::Entry;
use crate::architecture::Architecture;
use crate::data_file::DataFile;
use crate::folder::invalid;
use crate::weights::Weights;

/// The types by their numbers. Those that were withdrawn have no name.
#[rustfmt::skip]
const KINDS: &[&str] = &[
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64",
    "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
];

/// Each name in GGUF, for Llama's family, and for GPT-2. A layer's lack their prefix.
#[rustfmt::skip]
const NAMES: &[[&str; 3]] = &[
    ["token_embd", "model.embed_tokens", "transformer.wte"], ["position_embd", "", "transformer.wpe"],
    ["output_norm", "model.norm", "transformer.ln_f"], ["output", "lm_head", "lm_head"],
    ["attn_norm", "input_layernorm", "ln_1"], ["attn_qkv", "", "attn.c_attn"],
    ["attn_q", "self_attn.q_proj", ""], ["attn_k", "self_attn.k_proj", ""], ["attn_v", "self_attn.v_proj", ""],
    ["attn_q_norm", "self_attn.q_norm", ""], ["attn_k_norm", "self_attn.k_norm", ""],
    ["attn_output", "self_attn.o_proj", "attn.c_proj"], ["ffn_norm", "post_attention_layernorm", "ln_2"],
    ["ffn_gate", "mlp.gate_proj", ""], ["ffn_up", "mlp.up_proj", "mlp.c_fc"], ["ffn_down", "mlp.down_proj", "mlp.c_proj"],
];

pub(super) struct Tensors {
    file: Arc<DataFile>,
    is_gpt2: bool,
    constants: BTreeMap<String, Constant>,
    /// The head size, if the rows of each head of Q and K alternate between its halves.
    pub(super) interleaved: Option<usize>,
}

fn dtype(name: &str, kind: u32) -> Result<DType> {
    let known = KINDS.get(kind as usize).filter(|known| !known.is_empty());
    let dtype = known.and_then(|known| known.to_lowercase().parse::<DType>().ok());
    dtype.filter(|dtype| dtype.widened() == DType::F32).ok_or_else(|| {
        let kind = known.map_or(format!("of type {kind}"), ToString::to_string);
        Error::unsupported(format!("`{name}` is {kind}; F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q4_K, Q5_K and Q6_K are supported"))
    })
}

impl Tensors {
    pub(super) fn new(
        file: &Arc<DataFile>,
        architecture: &Architecture,
        entries: BTreeMap<String, Entry>,
    ) -> Result<Self> {
        let (mut constants, mut bytes) = (BTreeMap::new(), 0);
        for (name, Entry { shape, kind, offset }) in entries {
            let ty = TensorType::new(dtype(&name, kind)?, shape)
                .map_err(|error| error.about(format_args!("`{name}`")))?;
            isobit_core::ensure!(
                ty.rank() > 1 || !ty.dtype().is_block(),
                "`{name}` is a vector in blocks"
            );
            file.expect(offset.saturating_add(ty.byte_len() as u64))?;
            // Tensors that overlap could ask for any amount of memory.
            bytes += ty.byte_len() as u64;
            isobit_core::ensure!(bytes <= file.len(), "its tensors claim more bytes than it has");
            constants.insert(name, file.constant(ty, offset));
        }
        Ok(Self {
            file: file.clone(),
            is_gpt2: architecture.name == "gpt2",
            constants,
            interleaved: None,
        })
    }

    /// By its name in the file.
    pub(super) fn find(&self, name: &str) -> Option<&Constant> {
        self.constants.get(name)
    }

    fn stored_name(&self, name: &str) -> Option<String> {
        let (stem, part) = name.rsplit_once('.')?;
        let layer = stem.strip_prefix("model.layers.").or(stem.strip_prefix("transformer.h."));
        let (prefix, stem) = match layer.and_then(|rest| rest.split_once('.')) {
            Some((number, stem)) => (format!("blk.{number}."), stem),
            None => (String::new(), stem),
        };
        let row = NAMES.iter().find(|row| row[1 + usize::from(self.is_gpt2)] == stem)?;
        Some(format!("{prefix}{}.{part}", row[0]))
    }
}

impl Weights for Tensors {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let (stored, path) = (self.stored_name(name).unwrap_or(name.into()), self.file.path());
        let constant = self
            .find(&stored)
            .ok_or_else(|| invalid(path, format!("there is no tensor `{stored}`")))?
            .clone();
        let mut shape = shape.to_vec();
        if self.is_turned(name) {
            shape.reverse();
        }
        let found = constant.ty().shape();
        if found != shape {
            return Err(invalid(
                path,
                format!("`{stored}` has shape {found:?}, but the metadata implies {shape:?}"),
            ));
        }
        match self
            .interleaved
            .filter(|_| stored.contains(".attn_q.") || stored.contains(".attn_k."))
        {
            Some(head_size) => Ok(Constant::lazy(constant.ty().clone(), move || {
                by_halves(&constant.load()?, head_size)
            })),
            None => Ok(constant),
        }
    }

    fn is_turned(&self, name: &str) -> bool {
        self.is_gpt2 && name.contains(".c_") && name.ends_with(".weight")
    }

    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        vec![("model.gguf".into(), self.file.clone())]
    }
}

/// Undoes the converter's order, in which RoPE's pairs are neighbours. Whole rows move, so blocks stay whole.
fn by_halves(tensor: &Tensor, head_size: usize) -> Result<Tensor> {
    let (len, half) = (tensor.bytes().len() / tensor.shape()[0], head_size / 2);
    Tensor::filled_by(tensor.ty().clone(), |bytes| {
        for (row, to) in bytes.chunks_exact_mut(len).enumerate() {
            let from = row - row % head_size + row % half * 2 + row % head_size / half;
            to.copy_from_slice(&tensor.bytes()[from * len..][..len]);
        }
        Ok(())
    })
}
