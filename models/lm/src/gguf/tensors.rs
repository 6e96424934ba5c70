//! A GGUF file's tensors, by their Hugging Face names.

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{Constant, Error, Result};
use isobit_formats::DataFile;
use isobit_formats::gguf::GgufModel;

use crate::architecture::Architecture;
use crate::weights::Weights;

/// Each tensor's name in GGUF, in Llama's family and in GPT-2, without any layer's prefix.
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

pub(super) struct GgufWeights {
    files: Vec<Arc<DataFile>>,
    is_gpt2: bool,
    constants: BTreeMap<String, Constant>,
    /// `head_dim`, if the converter interleaved the two halves of each head's rows in the Q and K projections.
    pub(super) interleaved_head_dim: Option<usize>,
}

impl GgufWeights {
    pub(super) fn new(gguf: &GgufModel, architecture: &Architecture) -> Self {
        Self {
            files: gguf.files.clone(),
            is_gpt2: architecture.name == "gpt2",
            constants: gguf.constants.clone(),
            interleaved_head_dim: None,
        }
    }

    /// A tensor by its name in the file.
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

impl Weights for GgufWeights {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let stored = self.stored_name(name).unwrap_or(name.into());
        let path = self.files[0].path();
        let Some(constant) = self.find(&stored).cloned() else {
            return Err(Error::bad_file(path, format!("there is no tensor `{stored}`")));
        };
        let mut shape = shape.to_vec();
        if self.is_transposed(name) {
            shape.reverse();
        }
        let found = constant.ty().shape();
        if found != shape {
            return Err(Error::bad_file(
                path,
                format!("`{stored}` has shape {found:?}, but the metadata implies {shape:?}"),
            ));
        }
        let is_rotated = stored.contains(".attn_q.") || stored.contains(".attn_k.");
        if let Some(head_dim) = self.interleaved_head_dim
            && is_rotated
        {
            return Ok(deinterleaved(constant, head_dim));
        }
        Ok(constant)
    }

    fn is_transposed(&self, name: &str) -> bool {
        self.is_gpt2 && name.contains(".c_") && name.ends_with(".weight")
    }

    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        let name = |number: usize| match number {
            1 => "model.gguf".into(),
            _ => format!("model-{number:05}.gguf"),
        };
        (1..).map(name).zip(self.files.iter().cloned()).collect()
    }
}

/// Undoes the converter's order, in which RoPE's pairs are neighbours. Whole rows move, so blocks stay whole.
fn deinterleaved(stored: Constant, head_dim: usize) -> Constant {
    let ty = stored.ty().clone();
    let row_bytes = ty.byte_len() / ty.shape()[0];
    let half = head_dim / 2;
    Constant::by_rows(ty, move |rows, bytes| {
        let first = rows.start / head_dim * head_dim;
        let heads = stored.load_rows(first..rows.end.next_multiple_of(head_dim))?;
        for (row, destination) in rows.zip(bytes.chunks_exact_mut(row_bytes)) {
            let in_head = row % head_dim;
            let stored_row = row - in_head + 2 * (in_head % half) + in_head / half;
            destination
                .copy_from_slice(&heads.bytes()[(stored_row - first) * row_bytes..][..row_bytes]);
        }
        Ok(())
    })
}
