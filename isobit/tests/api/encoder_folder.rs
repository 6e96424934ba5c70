//! A tiny seeded BERT in sentence-transformers' layout. The command's tests use it too.

use std::path::Path;

use isobit::formats::safetensors;
use isobit::{Random, Tensor};
use serde_json::{Value, json};

const WIDTH: usize = 24;
const INNER: usize = 140;
const POSITIONS: usize = 200;

pub(crate) fn write_json(folder: &Path, file: &str, value: Value) {
    std::fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
    std::fs::write(folder.join(file), value.to_string()).unwrap();
}

/// Its words are single letters, and it reads up to 150 tokens.
pub(crate) fn write(folder: &Path) {
    let letters = ('a'..='z').map(String::from);
    let words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"].map(String::from).into_iter().chain(letters);
    let vocab: serde_json::Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let tokenizer = json!({
        "normalizer": { "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3] },
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocab,
        },
    });
    let config = json!({
        "model_type": "bert", "vocab_size": 30, "hidden_size": WIDTH, "intermediate_size": INNER,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": POSITIONS,
    });
    let module = |path: &str, class: &str| json!({ "path": path, "type": format!("sentence_transformers.models.{class}") });
    write_json(folder, "tokenizer.json", tokenizer);
    write_json(folder, "config.json", config);
    write_json(
        folder,
        "modules.json",
        json!([module("", "Transformer"), module("1", "Pooling"), module("2", "Normalize")]),
    );
    write_json(folder, "sentence_bert_config.json", json!({ "max_seq_length": 150 }));
    write_json(
        folder,
        "config_sentence_transformers.json",
        json!({ "prompts": { "query": "q " } }),
    );
    write_json(folder, "1/config.json", json!({ "pooling_mode_mean_tokens": true }));

    let mut shapes = Vec::new();
    for (kind, rows) in [("word", 30), ("position", POSITIONS), ("token_type", 2)] {
        shapes.push((format!("embeddings.{kind}_embeddings.weight"), vec![rows, WIDTH]));
    }
    let in_layer = |name: &str| format!("encoder.layer.0.{name}");
    let square = [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    ];
    let norms = [
        "embeddings.LayerNorm".into(),
        in_layer("attention.output.LayerNorm"),
        in_layer("output.LayerNorm"),
    ];
    let mut layers = vec![
        (in_layer("intermediate.dense"), vec![INNER, WIDTH]),
        (in_layer("output.dense"), vec![WIDTH, INNER]),
    ];
    layers.extend(square.map(|name| (in_layer(name), vec![WIDTH, WIDTH])));
    layers.extend(norms.map(|name| (name, vec![WIDTH])));
    for (name, shape) in layers {
        shapes.push((format!("{name}.bias"), vec![shape[0]]));
        shapes.push((format!("{name}.weight"), shape));
    }
    let mut random = Random::new(3, 0);
    let mut tensors = Vec::new();
    for (name, shape) in shapes {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_: usize| random.uniform()).collect();
        tensors.push((name, Tensor::new(shape, &values).unwrap()));
    }
    safetensors::write(
        folder.join("model.safetensors"),
        tensors.iter().map(|(name, tensor)| (&**name, tensor)),
    )
    .unwrap();
}
