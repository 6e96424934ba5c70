//! Model folders as people have them.

use std::collections::BTreeMap;

use isobit::models::{GenerateOptions, Message, Model, Stop};
use isobit::{DType, Result, Tensor};
use serde_json::{Value, json};

use crate::{assert_error, cpu, uniform};

/// A one-layer Llama whose `head_dim` is not its width over its heads.
pub(crate) struct Folder {
    pub(crate) root: tempfile::TempDir,
    pub(crate) tensors: BTreeMap<String, Tensor>,
    pub(crate) config: Value,
}

impl Folder {
    pub(crate) fn new() -> Self {
        let layer = [
            ("input_layernorm", &[12][..]),
            ("self_attn.q_proj", &[16, 12]),
            ("self_attn.k_proj", &[8, 12]),
            ("self_attn.v_proj", &[8, 12]),
            ("self_attn.o_proj", &[12, 16]),
            ("post_attention_layernorm", &[12]),
            ("mlp.gate_proj", &[20, 12]),
            ("mlp.up_proj", &[20, 12]),
            ("mlp.down_proj", &[12, 20]),
        ];
        let names = layer.into_iter().map(|(name, shape)| (format!("layers.0.{name}"), shape));
        let names = names.chain([("embed_tokens".into(), &[6, 12][..]), ("norm".into(), &[12])]);
        let tensor = |stream, shape| uniform(stream, shape, 1.0).to_dtype(DType::BF16).unwrap();
        let config = json!({
            "model_type": "llama", "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 1, "vocab_size": 6,
            "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": true,
            "eos_token_id": null,
        });
        let root = tempfile::Builder::new().prefix("modèle avec espaces").tempdir().unwrap();
        let tensors = names
            .zip(0..)
            .map(|((name, shape), i)| (format!("model.{name}.weight"), tensor(i, shape)))
            .collect();
        let folder = Self { root, tensors, config };
        let tokenizer = json!({
            "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 0, "a": 1, "b": 2, "c": 3, "d": 4, "e": 5 } },
            "pre_tokenizer": { "type": "Whitespace" },
            "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
            "padding": { "strategy": { "Fixed": 9 }, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?" },
        });
        folder.write("tokenizer.json", tokenizer.to_string());
        folder.write("model.safetensors", safetensors(folder.tensors.iter(), 0));
        folder
    }

    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.root.path().join(file), contents).unwrap();
    }

    /// Gives every linear layer a bias, and the settings that ask for those.
    pub(crate) fn add_biases(&mut self) -> Value {
        for ((name, weight), stream) in self
            .tensors
            .clone()
            .into_iter()
            .zip(50..)
            .filter(|((name, _), _)| name.contains("_proj"))
        {
            self.tensors
                .insert(name.replace("weight", "bias"), uniform(stream, &weight.shape()[..1], 1.0));
        }
        self.write("model.safetensors", safetensors(self.tensors.iter(), 0));
        json!({ "attention_bias": true, "mlp_bias": true })
    }

    pub(crate) fn remove(&self, file: &str) {
        std::fs::remove_file(self.root.path().join(file)).unwrap();
    }

    pub(crate) fn load(&self, settings: Value) -> Result<Model> {
        let mut config = self.config.clone();
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        self.write("config.json", format!("\u{feff}{config:#}").replace('\n', "\r\n"));
        Model::load(self.root.path(), &cpu())
    }

    fn logits(&self, settings: Value) -> Tensor {
        self.load(settings).unwrap().logits(&[1, 2, 3, 4, 5, 1, 2], 7).unwrap()
    }
}

pub(crate) fn safetensors<'a>(
    tensors: impl Iterator<Item = (&'a String, &'a Tensor)>,
    padding: usize,
) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, tensor) in tensors {
        let offsets = [data.len(), data.len() + tensor.bytes().len()];
        header[name] = json!({ "dtype": tensor.dtype().name().to_uppercase(), "shape": tensor.shape(), "data_offsets": offsets });
        data.extend(tensor.bytes());
    }
    let header = header.to_string() + &" ".repeat(padding);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
fn the_same_weights_give_the_same_logits_however_they_are_stored() {
    let mut folder = Folder::new();
    let expected = folder.logits(json!({}));

    folder.write("model.safetensors", safetensors(folder.tensors.iter(), 1));
    assert_eq!(folder.logits(json!({})), expected, "data at another offset");
    assert_error(
        folder.load(json!({ "tie_word_embeddings": false })),
        "there is no tensor `lm_head.weight`",
    );

    folder
        .tensors
        .insert("lm_head.weight".into(), folder.tensors["model.embed_tokens.weight"].clone());
    folder.tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::F32).unwrap());
    folder.write("model.safetensors", safetensors(folder.tensors.iter(), 0));
    assert_eq!(folder.logits(json!({})), expected, "f32, tied, with a stored head");
    assert_eq!(folder.logits(json!({ "tie_word_embeddings": false })), expected, "f32, untied");

    // The first shard also holds a stale copy of a tensor that the index places in the second.
    folder.remove("model.safetensors");
    let (norm, stale) = ("model.norm.weight".to_string(), uniform(99, &[12], 1.0));
    folder.write(
        "1.safetensors",
        safetensors(folder.tensors.iter().take(5).chain([(&norm, &stale)]), 0),
    );
    let shards: BTreeMap<_, _> = folder
        .tensors
        .keys()
        .enumerate()
        .map(|(i, name)| (name, format!("{}.safetensors", 1 + i.min(5) / 5)))
        .collect();
    folder.write("model.safetensors.index.json", json!({ "weight_map": shards }).to_string());
    assert_error(folder.load(json!({})), "2.safetensors: is missing");
    folder.write("2.safetensors", safetensors(folder.tensors.iter().skip(5), 0));
    assert_eq!(folder.logits(json!({})), expected, "sharded");
}

#[test]
fn a_tied_config_takes_the_head_or_the_embedding_that_is_stored() -> Result<()> {
    let mut folder = Folder::new();
    let tied = folder.logits(json!({}));
    let store =
        |folder: &Folder| folder.write("model.safetensors", safetensors(folder.tensors.iter(), 0));

    folder.tensors.insert("lm_head.weight".into(), uniform(60, &[6, 12], 1.0));
    store(&folder);
    let untied = folder.logits(json!({ "tie_word_embeddings": false }));
    assert!(untied != tied && folder.logits(json!({})) == untied, "a head of its own");
    let saved = tempfile::tempdir().unwrap();
    folder.load(json!({}))?.save(saved.path())?;
    let config = std::fs::read_to_string(saved.path().join("config.json")).unwrap();
    assert!(config.contains(r#""tie_word_embeddings": false"#), "{config}");

    let embedding = folder.tensors.remove("model.embed_tokens.weight").unwrap();
    folder.tensors.insert("lm_head.weight".into(), embedding);
    store(&folder);
    assert_eq!(folder.logits(json!({})), tied, "only a head");

    let unprefixed = |(name, tensor): (String, Tensor)| (name.replace("model.", ""), tensor);
    folder.tensors = Folder::new().tensors.into_iter().map(unprefixed).collect();
    store(&folder);
    assert_eq!(folder.logits(json!({})), tied, "saved without the head's prefix");
    Ok(())
}

#[test]
fn aliases_and_settings_that_change_nothing_load_as_in_transformers() -> Result<()> {
    let folder = Folder::new();
    let expected = folder.logits(json!({}));
    for settings in [
        json!({ "hidden_act": "swish" }),
        json!({ "use_sliding_window": true, "sliding_window": 2, "max_window_layers": 1 }),
        json!({ "use_sliding_window": true, "sliding_window": 2048, "max_window_layers": 0 }),
        json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }),
        json!({ "rope_scaling": { "rope_type": "default" }, "rope_parameters": { "rope_theta": 50 } }),
    ] {
        assert_eq!(folder.logits(settings.clone()), expected, "{settings}");
    }
    let llama3 =
        json!({ "rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4 });
    assert_eq!(
        folder.logits(json!({ "rope_scaling": llama3, "max_position_embeddings": 99 })),
        folder.logits(json!({ "rope_scaling": llama3, "original_max_position_embeddings": 99 }))
    );
    assert!(folder.load(json!({ "eos_token_id": -1 }))?.stop_tokens().is_empty());

    let mut bare = Folder::new();
    bare.config.as_object_mut().unwrap().remove("eos_token_id");
    assert_eq!(bare.load(json!({}))?.stop_tokens(), [2]);
    bare.write("adapter_config.json", "{}");
    assert_error(
        bare.load(json!({})),
        "adapter_config.json: it is unclear whether the model beside it includes",
    );
    Ok(())
}

#[test]
fn every_spelling_of_rope_settings_is_honoured() {
    let folder = Folder::new();
    let theta = folder.logits(json!({ "rope_theta": 50 }));
    assert_ne!(theta, folder.logits(json!({})));
    assert_eq!(
        theta,
        folder.logits(json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 50.0 } }))
    );

    let linear = folder
        .logits(json!({ "rope_theta": 50, "rope_scaling": { "type": "linear", "factor": 2 } }));
    assert_ne!(linear, theta);
    assert_eq!(
        linear,
        folder.logits(
            json!({ "rope_parameters": { "rope_type": "linear", "factor": 2, "rope_theta": 50 } })
        )
    );

    let llama3 = json!({ "rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 1 });
    assert_eq!(
        linear,
        folder.logits(json!({ "rope_theta": 50, "rope_scaling": llama3 })),
        "every frequency is low"
    );
}

#[test]
fn settings_that_we_do_not_implement_are_refused_by_name() {
    let folder = Folder::new();
    for (settings, message) in [
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": 2 } }), "RoPE type `yarn`"),
        (json!({ "model_type": "mamba" }), "`model_type` is \"mamba\""),
        (
            json!({ "model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 0 }),
            "`use_sliding_window`",
        ),
        (
            json!({ "rope_parameters": { "full_attention": { "rope_theta": 50 } } }),
            "`full_attention`",
        ),
        (json!({ "transformers_weights": "other.safetensors" }), "`transformers_weights`"),
        (json!({ "model_type": "qwen3", "layer_types": ["sliding_attention"] }), "`layer_types`"),
        (json!({ "model_type": "gpt2", "activation_function": "relu" }), "`activation_function`"),
        (
            json!({ "model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true }),
            "`scale_attn_by_inverse_layer_idx`",
        ),
        (
            json!({ "rope_scaling": { "rope_type": "longrope", "short_factor": [1], "long_factor": [2] } }),
            "RoPE type `longrope`",
        ),
        (
            json!({ "head_dim": 65536, "max_position_embeddings": 2_000_000_000 }),
            "implies [131072, 12]",
        ),
        (json!({ "hidden_act": "gelu" }), "`hidden_act`"),
        (json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor`"),
        (json!({ "quantization_config": { "bits": 4 } }), "`quantization_config`"),
        (json!({ "attention_bias": true }), "no tensor `model.layers.0.self_attn.q_proj.bias`"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` cannot be 0"),
        (json!({ "num_hidden_layers": 2_000_000_000 }), "no tensor `model.layers.1."),
        (
            json!({ "hidden_size": 2_000_000_000 }),
            "has shape [6, 12], but config.json implies [6, 2000000000]",
        ),
    ] {
        assert_error(folder.load(settings), message);
    }
}

#[test]
fn a_broken_file_is_named_with_the_remedy() {
    let folder = Folder::new();
    let whole = safetensors(folder.tensors.iter(), 0);
    for len in (0..whole.len()).step_by(97) {
        folder.write("model.safetensors", &whole[..len]);
        assert_error(folder.load(json!({})), "model.safetensors: is cut off");
    }
    folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_error(folder.load(json!({})), "git lfs pull");
    folder.remove("model.safetensors");
    assert_error(folder.load(json!({})), "model.safetensors: is missing");
    folder.write("pytorch_model.bin", "PK");
    assert_error(folder.load(json!({})), "pytorch_model.bin: the weights are pickled");
    folder.write("model.safetensors", whole);
    folder.write("tokenizer.json", "{\"model\": {");
    assert_error(folder.load(json!({})), "tokenizer.json: ");
}

#[test]
fn logits_that_are_not_finite_end_a_generation_with_an_error() -> Result<()> {
    let mut folder = Folder::new();
    folder.tensors.insert("model.norm.weight".into(), Tensor::new([12], &[f32::NAN; 12])?);
    folder.write("model.safetensors", safetensors(folder.tensors.iter(), 0));
    let mut conversation = folder.load(json!({}))?.conversation();
    let mut generation = conversation.complete(&[1, 2], &GenerateOptions::new())?;
    assert_error(generation.text(), "the logits after 2 tokens are not finite");
    assert_eq!((generation.next(), generation.stop()), (None, Some(Stop::Failed)));
    Ok(())
}

#[test]
fn a_generation_stops_at_any_stop_id_from_either_file() -> Result<()> {
    let folder = Folder::new();
    let run = |settings| -> Result<_> {
        let mut conversation = folder.load(settings)?.conversation();
        let mut generation = conversation.complete(&[1], &GenerateOptions::new().max_tokens(3))?;
        Ok((generation.text()?, generation.tokens().to_vec(), generation.stop()))
    };
    let (_, tokens, stop) = run(json!({}))?;
    assert_eq!((tokens.len(), stop), (3, Some(Stop::MaxTokens)));
    let stopped = (String::new(), vec![tokens[0]], Some(Stop::StopToken));
    assert_eq!(run(json!({ "eos_token_id": [99, tokens[0]] }))?, stopped);
    folder.write("generation_config.json", json!({ "eos_token_id": tokens[0] }).to_string());
    assert_eq!(run(json!({ "eos_token_id": 99 }))?, stopped);
    Ok(())
}

#[test]
fn the_chat_template_is_used_from_either_file_and_no_prompt_is_cut_or_padded() -> Result<()> {
    let (folder, messages) = (Folder::new(), [Message::user(" b c ")]);
    assert_error(folder.load(json!({}))?.render(&messages), "no chat template");
    assert_eq!(folder.load(json!({}))?.encode("a b c d")?, [1, 2, 3, 4]);

    let template = "{{ bos_token }} {{ messages[0].content.strip() }}{% if add_generation_prompt %} e{% endif %}";
    folder.write(
        "tokenizer_config.json",
        json!({ "chat_template": template, "bos_token": { "content": "a" } }).to_string(),
    );
    assert_eq!(folder.load(json!({}))?.encode_chat(&messages)?, [1, 2, 3, 5]);
    folder.write(
        "chat_template.jinja",
        "{% for m in messages %}\r\n{{ m.role }}\r\n  {% endfor %}\r\n",
    );
    assert_eq!(folder.load(json!({}))?.render(&messages)?, "user\n");
    folder.write("chat_template.jinja", "{{ raise_exception('roles must alternate') }}");
    assert_error(folder.load(json!({}))?.render(&messages), "roles must alternate");
    Ok(())
}

#[test]
fn gpt2_loads_alike_with_or_without_its_prefix_and_mask_buffers() -> Result<()> {
    let (folder, settings) = (Folder::new(), crate::gguf_file::config("gpt2"));
    let mut tensors = crate::gguf_file::weights("gpt2");
    folder.write("model.safetensors", safetensors(tensors.iter(), 0));
    let expected = folder.logits(settings.clone());
    tensors = tensors
        .into_iter()
        .map(|(name, tensor)| (name.replace("transformer.", ""), tensor))
        .collect();
    tensors.extend([
        ("h.0.attn.bias".into(), uniform(1, &[1, 1, 9, 9], 1.0)),
        ("h.0.attn.masked_bias".into(), Tensor::scalar(-1e4)),
    ]);
    folder.write("model.safetensors", safetensors(tensors.iter(), 0));
    assert_eq!(folder.logits(settings), expected);
    Ok(())
}

#[test]
fn no_damaged_file_of_a_folder_causes_a_panic_or_a_hang() {
    let folder = Folder::new();
    folder.write(
        "tokenizer_config.json",
        json!({ "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}" })
            .to_string(),
    );
    folder.write("generation_config.json", r#"{"eos_token_id": [4, 5]}"#);
    let llama3 = json!({ "rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 9 });
    folder.load(json!({ "max_position_embeddings": 16, "rope_scaling": llama3 })).unwrap();
    let run = || {
        let options = GenerateOptions::new().max_tokens(2);
        Model::load(folder.root.path(), &cpu())?
            .conversation()
            .chat(&[Message::user("a b")], &options)?
            .text()
    };
    let damage = |file: &str| {
        let whole = std::fs::read(folder.root.path().join(file)).unwrap();
        let refused = crate::mutations(&whole, 1200).take(150).filter(|bytes| {
            folder.write(file, bytes);
            run().is_err()
        });
        assert!(refused.count() > 20, "{file}");
        folder.write(file, &whole);
        run().unwrap();
    };
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ]
    .into_iter()
    .for_each(damage);
    std::fs::rename(folder.root.path().join("model.safetensors"), folder.root.path().join("a"))
        .unwrap();
    let shards: BTreeMap<_, _> = folder.tensors.keys().map(|name| (name, "a")).collect();
    folder.write("model.safetensors.index.json", json!({ "weight_map": shards }).to_string());
    damage("model.safetensors.index.json");
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    let folder = Folder::new();
    folder.write("model.safetensors", u64::MAX.to_le_bytes());
    assert_error(folder.load(json!({})), "is not a safetensors file");
    let header =
        r#"{"a":{"dtype":"F32","shape":[1099511627776],"data_offsets":[0,4398046511104]}}"#;
    folder.write(
        "model.safetensors",
        [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
    );
    assert_error(folder.load(json!({})), "is cut off");
    std::fs::File::create(folder.root.path().join("generation_config.json"))
        .unwrap()
        .set_len(1 << 29)
        .unwrap();
    assert_error(folder.load(json!({})), "the limit is 268435456");
}
