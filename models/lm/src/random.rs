//! Seeded Llamas whose tokens are bytes. They need no download, and their hashes are committed.

use std::num::NonZero;
use std::thread;

use isobit_core::{
    Constant, DType, Error, Hasher, Result, Storage, Tensor, TensorType, ensure, float,
};
use isobit_formats::folder::{self, Folder};
use isobit_formats::json::sorted;
use isobit_ops::host::Random;
use serde_json::json;

use crate::load::{ModelSource, Origin};
use crate::weights::Weights;

pub(crate) const PREFIX: &str = "random:";

/// The elements that are worth a thread. They are whole blocks of every type, and whole blocks of random words.
const ELEMENTS_PER_THREAD: usize = 1 << 22;

/// The seeded model that `SIZE` or `SIZE:TYPE` names, with the documents that saving it writes.
pub(crate) fn source(name: &str) -> Result<ModelSource> {
    let (size, dtype) = name.split_once(':').unwrap_or((name, "bf16"));
    let mut config = match size {
        "tiny" => json!({
            "vocab_size": 256, "hidden_size": 160, "intermediate_size": 224, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": false,
        }),
        "135m" => json!({
            "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
            "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": true,
        }),
        "8b" => json!({
            "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": false,
        }),
        _ => {
            return Err(Error::invalid(format!(
                "there is no model `{PREFIX}{name}`; use {PREFIX}tiny, {PREFIX}135m or {PREFIX}8b"
            )));
        }
    };
    let weights = RandomWeights::new(dtype, &config)
        .map_err(|error| error.about(format!("{PREFIX}{name}")))?;
    config["architectures"] = json!(["LlamaForCausalLM"]);
    config["model_type"] = json!("llama");
    config["hidden_act"] = json!("silu");
    config["max_position_embeddings"] = json!(8192);
    config["rms_norm_eps"] = json!(1e-5);
    config["rope_theta"] = json!(1e5);
    config["bos_token_id"] = json!(null);
    config["eos_token_id"] = json!(null);
    let documents = [
        (folder::CONFIG, sorted(config).to_string()),
        (folder::TOKENIZER, sorted(byte_tokenizer()).to_string()),
        (
            folder::TOKENIZER_CONFIG,
            json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string(),
        ),
        (folder::CHAT_TEMPLATE, r#"{{ messages | map(attribute="content") | join("\n") }}"#.into()),
    ];
    let documents = documents.map(|(file, text)| (file.into(), text));
    // A receipt names the model, so each has one name however it was spelt.
    let name = match weights.matrices {
        DType::BF16 => format!("{PREFIX}{size}"),
        dtype => format!("{PREFIX}{size}:{dtype}"),
    };
    let folder = Folder::in_memory(name.clone(), documents.into());
    let origin = Origin { name, revision: None };
    Ok(ModelSource { origin, has_byte_tokens: true, ..ModelSource::new(folder, weights) })
}

/// Byte-level BPE with no merges. It spells each byte that does not print as a character from U+0100 on.
fn byte_tokenizer() -> serde_json::Value {
    let mut substitutes = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => substitutes.next().unwrap_or_default(),
    };
    let vocabulary: serde_json::Map<_, _> =
        (0..=255).map(|byte| (spell(byte).into(), byte.into())).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}

/// Weights that are seeded by their names: matrices that keep about a unit variance, and bf16 gains near 1.
struct RandomWeights {
    matrices: DType,
}

impl RandomWeights {
    fn new(type_name: &str, config: &serde_json::Value) -> Result<Self> {
        let types = || {
            [DType::F32, DType::F16, DType::BF16].into_iter().chain(DType::BLOCKS.iter().copied())
        };
        let Some(matrices) = types().find(|dtype| dtype.name().eq_ignore_ascii_case(type_name))
        else {
            let names: Vec<_> = types().map(DType::name).collect();
            return Err(Error::invalid(format!(
                "the type of weights is one of {}",
                names.join(", ")
            )));
        };
        let width = config["hidden_size"].as_u64().unwrap_or_default() as usize;
        let block_len = matrices.block_len();
        ensure!(
            width.is_multiple_of(block_len),
            "{matrices} has blocks of {block_len}, which do not divide this model's width of {width}; use q4_0 or q8_0"
        );
        Ok(Self { matrices })
    }
}

impl Weights for RandomWeights {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let ty =
            TensorType::new(if shape.len() == 1 { DType::BF16 } else { self.matrices }, shape)?;
        let digest = Hasher::default().bytes(name.as_bytes()).finish();
        let seed = u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
        Ok(Constant::lazy(ty.clone(), move || {
            Tensor::filled_by(ty.clone(), |bytes| {
                fill_on_threads(&ty, seed, bytes);
                Ok(())
            })
        }))
    }
}

fn fill_on_threads(ty: &TensorType, seed: u64, bytes: &mut [u8]) {
    let dtype = ty.dtype();
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let part_len = ty.len().div_ceil(threads).next_multiple_of(ELEMENTS_PER_THREAD);
    let part_bytes = part_len / dtype.block_len() * dtype.size();
    let words_per_part = if dtype.is_block() { part_bytes / 4 } else { part_len };
    let fill_part = |number: usize, part: &mut [u8]| {
        let random = Random::new(seed, 0).from_block(number * words_per_part / 4);
        float::with_standard_mode(|| fill(ty, random, part));
    };
    let mut parts = bytes.chunks_mut(part_bytes).enumerate();
    let first = parts.next();
    thread::scope(|scope| {
        for (number, part) in parts {
            scope.spawn(move || fill_part(number, part));
        }
        if let Some((number, part)) = first {
            fill_part(number, part);
        }
    });
}

/// Fills a part of a tensor of type `ty`.
fn fill(ty: &TensorType, mut random: Random, bytes: &mut [u8]) {
    let (centre, radius) =
        if ty.rank() == 1 { (1.0, 0.25) } else { (0.0, (3.0 / ty.row_len() as f32).sqrt()) };
    let mut next = || random.uniform() * radius + centre;
    match ty.dtype().storage() {
        Storage::BF16 => {
            bytes.as_chunks_mut().0.fill_with(|| float::narrow_bf16(next()).to_le_bytes())
        }
        Storage::F16 => {
            bytes.as_chunks_mut().0.fill_with(|| float::narrow_f16(next()).to_le_bytes())
        }
        Storage::Block(format) => random.fill_blocks(format, radius, bytes),
        Storage::F32 | Storage::I32 | Storage::Bool => {
            bytes.as_chunks_mut().0.fill_with(|| next().to_le_bytes())
        }
    }
}

#[test]
fn a_tensor_has_the_same_bytes_however_many_threads_fill_it() -> Result<()> {
    for dtype in [DType::BF16, DType::Q4_0] {
        let ty = TensorType::new(dtype, [ELEMENTS_PER_THREAD / 4096 + 3, 4096])?;
        let [mut alone, mut shared] = [(); 2].map(|()| vec![0; ty.byte_len()]);
        fill(&ty, Random::new(7, 0), &mut alone);
        fill_on_threads(&ty, 7, &mut shared);
        assert!(alone == shared, "{dtype}");
    }
    Ok(())
}
