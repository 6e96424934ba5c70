//! GGUF files, written here as the converter would. `scripts/check_gguf.py` uses the converter itself.

use std::collections::BTreeMap;

use isobit::models::Model;
use isobit::{DType, Device, Random, Result, Tensor, TensorType};
use serde_json::{Value, json};

use crate::{cpu, uniform};

const WIDTH: usize = 256;
pub(crate) const TOKENS: [&str; 8] = ["<s>", "</s>", "a", "b", "Ġ", "ab", "Ġab", "1"];

type Tensors = BTreeMap<String, Tensor>;

/// Each layer's name in a folder and in GGUF, its weight's shape, and whether it has a bias.
fn layers(architecture: &str) -> Vec<(&'static str, &'static str, Vec<usize>, bool)> {
    let (square, narrow, row) = (vec![WIDTH, WIDTH], vec![WIDTH / 2, WIDTH], vec![WIDTH]);
    if architecture == "gpt2" {
        return vec![
            ("transformer.wte", "token_embd", vec![8, WIDTH], false),
            ("transformer.wpe", "position_embd", vec![16, WIDTH], false),
            ("transformer.ln_f", "output_norm", row.clone(), true),
            ("transformer.h.0.ln_1", "blk.0.attn_norm", row.clone(), true),
            ("transformer.h.0.attn.c_attn", "blk.0.attn_qkv", vec![WIDTH, 3 * WIDTH], true),
            ("transformer.h.0.attn.c_proj", "blk.0.attn_output", square.clone(), true),
            ("transformer.h.0.ln_2", "blk.0.ffn_norm", row, true),
            ("transformer.h.0.mlp.c_fc", "blk.0.ffn_up", square.clone(), true),
            ("transformer.h.0.mlp.c_proj", "blk.0.ffn_down", square, true),
        ];
    }
    let biased = architecture != "qwen3";
    let mut all = vec![
        ("model.embed_tokens", "token_embd", vec![8, WIDTH], false),
        ("model.norm", "output_norm", row.clone(), false),
        ("model.layers.0.input_layernorm", "blk.0.attn_norm", row.clone(), false),
        ("model.layers.0.self_attn.q_proj", "blk.0.attn_q", square.clone(), biased),
        ("model.layers.0.self_attn.k_proj", "blk.0.attn_k", narrow.clone(), biased),
        ("model.layers.0.self_attn.v_proj", "blk.0.attn_v", narrow, biased),
        (
            "model.layers.0.self_attn.o_proj",
            "blk.0.attn_output",
            square.clone(),
            architecture == "llama",
        ),
        ("model.layers.0.post_attention_layernorm", "blk.0.ffn_norm", row, false),
        ("model.layers.0.mlp.gate_proj", "blk.0.ffn_gate", square.clone(), false),
        ("model.layers.0.mlp.up_proj", "blk.0.ffn_up", square.clone(), false),
        ("model.layers.0.mlp.down_proj", "blk.0.ffn_down", square, false),
    ];
    if architecture == "qwen3" {
        all.push(("model.layers.0.self_attn.q_norm", "blk.0.attn_q_norm", vec![64], false));
        all.push(("model.layers.0.self_attn.k_norm", "blk.0.attn_k_norm", vec![64], false));
    }
    all
}

pub(crate) fn weights(architecture: &str) -> Tensors {
    let mut tensors = Tensors::new();
    for ((name, _, shape, biased), stream) in layers(architecture).into_iter().zip(0..) {
        let outputs = if architecture == "gpt2" { shape[shape.len() - 1] } else { shape[0] };
        tensors.insert(
            format!("{name}.weight"),
            uniform(stream, &shape, if shape.len() == 1 { 1.0 } else { 0.2 }),
        );
        tensors.extend(
            biased.then(|| (format!("{name}.bias"), uniform(stream + 50, &[outputs], 0.5))),
        );
    }
    tensors
}

pub(crate) fn config(architecture: &str) -> Value {
    json!({
        "model_type": architecture, "vocab_size": 8, "hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": 64,
        "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": architecture == "llama",
        "rms_norm_eps": 1e-5, "rope_theta": 1000.1, "n_embd": WIDTH, "n_inner": WIDTH, "n_head": 4, "n_layer": 1, "n_positions": 16,
    })
}

fn rearranged(tensor: &Tensor, split: &[usize], axes: &[usize], shape: &[usize]) -> Tensor {
    let attrs = isobit::Attrs::new().with("axes", axes);
    cpu().eval("transpose", &[tensor.reshape(split).unwrap()], &attrs).unwrap()[0]
        .reshape(shape)
        .unwrap()
}

#[derive(Clone)]
pub(crate) struct File {
    pub(crate) metadata: serde_json::Map<String, Value>,
    pub(crate) tensors: Tensors,
}

impl File {
    pub(crate) fn new(architecture: &str) -> Self {
        let mut tensors = Tensors::new();
        for (name, tensor) in weights(architecture) {
            let (stem, part) = name.rsplit_once('.').unwrap();
            let (stored, shape) = (
                layers(architecture).iter().find(|layer| layer.0 == stem).unwrap().1,
                tensor.shape(),
            );
            let tensor =
                if architecture == "llama" && (stored.ends_with("_q") || stored.ends_with("_k")) {
                    rearranged(
                        &tensor,
                        &[shape[0] / 64, 2, 32, tensor.ty().len() / shape[0]],
                        &[0, 2, 1, 3],
                        shape,
                    )
                } else if stem.contains(".c_") && part == "weight" {
                    rearranged(&tensor, shape, &[1, 0], &[shape[1], shape[0]])
                } else {
                    tensor.clone()
                };
            tensors.insert(format!("{stored}.{part}"), tensor);
        }
        let own = json!({
            "context_length": 16, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1,
            "attention.head_count": 4, "attention.head_count_kv": if architecture == "gpt2" { 4 } else { 2 },
            "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 1000.1,
        });
        let mut metadata = json!({
            "general.architecture": architecture, "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "smollm",
            "tokenizer.ggml.tokens": TOKENS, "tokenizer.ggml.token_type": [3, 3, 1, 1, 1, 1, 1, 1],
            "tokenizer.ggml.merges": ["a b", "Ġ ab"], "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1,
            "tokenizer.ggml.add_bos_token": true, "tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}",
        });
        own.as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| metadata[format!("{architecture}.{key}")] = value.clone());
        Self { metadata: metadata.as_object().unwrap().clone(), tensors }
    }

    pub(crate) fn with(mut self, key: &str, value: Value) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        fn number(value: usize, len: usize) -> Vec<u8> {
            (value as u64).to_le_bytes()[..len].to_vec()
        }
        fn text(text: &str) -> Vec<u8> {
            [&number(text.len(), 8), text.as_bytes()].concat()
        }
        fn typed(value: &Value) -> (usize, Vec<u8>) {
            match value {
                Value::Bool(value) => (7, vec![(*value).into()]),
                Value::String(value) => (8, text(value)),
                Value::Array(items) => {
                    let head = [number(typed(&items[0]).0, 4), number(items.len(), 8)];
                    (
                        9,
                        head.into_iter()
                            .chain(items.iter().map(|item| typed(item).1))
                            .flatten()
                            .collect(),
                    )
                }
                value if value.is_u64() => (4, number(value.as_u64().unwrap() as usize, 4)),
                value => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
            }
        }
        let mut header = vec![
            b"GGUF".to_vec(),
            number(3, 4),
            number(self.tensors.len(), 8),
            number(self.metadata.len(), 8),
        ];
        header.extend(
            BTreeMap::from_iter(&self.metadata)
                .into_iter()
                .flat_map(|(key, value)| [text(key), number(typed(value).0, 4), typed(value).1]),
        );
        let mut data = Vec::new();
        for (name, tensor) in &self.tensors {
            let kinds = "f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 - q2_k q3_k q4_k q5_k q6_k - - - - - iq4_nl - - iq4_xs";
            let kind =
                kinds.split(' ').position(|kind| kind == tensor.dtype().name()).unwrap_or(30);
            header.extend([text(name), number(tensor.shape().len(), 4)]);
            header.extend(tensor.shape().iter().rev().map(|&size| number(size, 8)));
            header.extend([number(kind, 4), number(data.len(), 8)]);
            data.extend(tensor.bytes());
            data.resize(data.len().next_multiple_of(32), 0);
        }
        let mut bytes = header.concat();
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, data].concat()
    }

    /// Every matrix as blocks of any numbers, whose scales are small. The matrices take the types in turn.
    pub(crate) fn quantised(mut self, dtypes: &[DType]) -> Self {
        let mut random = Random::new(2, 0);
        let matrices = self.tensors.values_mut().filter(|tensor| tensor.shape().len() == 2);
        for (tensor, &dtype) in matrices.zip(dtypes.iter().cycle()) {
            let ty = TensorType::new(dtype, tensor.shape()).unwrap();
            let bytes: Vec<u8> =
                (0..ty.byte_len()).map(|i| random.word() as u8 & [0xff, 0x87][i % 2]).collect();
            *tensor = Tensor::from_bytes(ty, &bytes).unwrap();
        }
        self
    }

    /// The parts that `llama-gguf-split` would make. Only the first has the model's metadata.
    pub(crate) fn split(&self, count: usize) -> Vec<Self> {
        let empty = Self { metadata: Default::default(), tensors: Tensors::new() };
        let mut parts = vec![empty; count];
        parts[0].metadata = self.metadata.clone();
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            parts[index * count / self.tensors.len()].tensors.insert(name.clone(), tensor.clone());
        }
        for (index, part) in parts.iter_mut().enumerate() {
            part.metadata.insert("split.no".into(), index.into());
            part.metadata.insert("split.count".into(), count.into());
            part.metadata.insert("split.tensors.count".into(), self.tensors.len().into());
        }
        parts
    }
}

pub(crate) fn load(bytes: &[u8], device: &Device) -> Result<Model> {
    let file = tempfile::Builder::new().prefix("modèle ").tempfile().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    Model::load(file.path(), device)
}
