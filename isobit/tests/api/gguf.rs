//! Loading GGUF files.

use std::path::{Path, PathBuf};

use isobit::models::{Message, Model, SaveOptions};
use isobit::{DType, Graph, Ops, Result, Tensor, TensorType};
use serde_json::json;

use crate::folders::{Folder, safetensors};
use crate::gguf_file::{File, TOKENS, config, load, weights};
use crate::{assert_error, cpu, every_device, mutations};

const IDS: [u32; 7] = [1, 2, 3, 4, 5, 1, 2];

#[test]
fn each_architecture_gives_the_bits_of_its_folder_and_saves_as_one() -> Result<()> {
    for architecture in ["llama", "qwen2", "qwen3", "gpt2"] {
        let (folder, saved) = (Folder::new(), tempfile::tempdir().unwrap());
        folder.write("model.safetensors", safetensors(weights(architecture).iter(), 0));
        let expected = folder.load(config(architecture))?.logits(&IDS, 7)?;
        let model = load(&File::new(architecture).bytes(), &cpu())?;
        model.save(saved.path())?;
        for (model, chunk) in
            [(model.trainable()?, 3), (Model::load(saved.path(), &cpu())?, 2), (model, 1)]
        {
            assert_eq!(model.logits(&IDS, chunk)?, expected, "{architecture}");
        }
    }
    Ok(())
}

/// A training receipt has the hashes of such files, and holds only while they are converted to the same bytes.
#[test]
fn the_folder_that_is_saved_from_a_file_keeps_its_bytes() -> Result<()> {
    let mut hasher = blake3::Hasher::new();
    for architecture in ["llama", "qwen2", "qwen3", "gpt2"] {
        let hashes = load(&File::new(architecture).bytes(), &cpu())?
            .saved_file_hashes(&SaveOptions::new())?;
        hasher.update(json!(hashes).to_string().as_bytes());
    }
    assert_eq!(
        hasher.finalize().to_hex().as_str(),
        "a6382a9d8f920fda61460fc636d251a394527f2b8475206fea883b513d1d39ed"
    );
    Ok(())
}

#[test]
fn a_quantised_file_gives_the_bits_of_its_weights_widened_and_stays_packed() -> Result<()> {
    for (&dtype, architecture) in DType::BLOCKS.iter().zip(["llama", "gpt2"].into_iter().cycle()) {
        let mut file = File::new(architecture).quantised(&[dtype]);
        let packed = file.bytes();
        file.tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::F32).unwrap());
        let expected = load(&file.bytes(), &cpu())?.logits(&IDS, 7)?;
        assert!(expected.values::<f32>()?.iter().all(|logit| logit.is_finite() && *logit != 0.0));
        for (device, chunk) in every_device().into_iter().zip([7, 1, 4].into_iter().cycle()) {
            assert_eq!(
                load(&packed, &device)?.logits(&IDS, chunk)?,
                expected,
                "{dtype} on {device}"
            );
        }
        let model = load(&packed, &cpu())?;
        let mut kernels = model.decode_program().plan().kernels();
        assert!(kernels.all(|kernel| !kernel.contains("matmul") || kernel == "cpu/matmul-blocks"));
    }
    Ok(())
}

#[test]
fn the_built_in_tokenizer_template_and_stop_token_are_used() -> Result<()> {
    let model = load(&File::new("llama").bytes(), &cpu())?;
    assert_eq!(
        (model.encode("ab ab 11</s>")?, model.stop_tokens()),
        (vec![0, 5, 6, 4, 7, 7, 1], &[1][..])
    );
    assert_eq!(
        (model.encode_chat(&[Message::user("ba")])?, model.decode(&[0, 5, 6])?),
        (vec![3, 2, 1], "ab ab".into())
    );

    let mut ends = TOKENS;
    ends[7] = "<|eot_id|>";
    assert_eq!(
        load(&File::new("llama").with("tokenizer.ggml.tokens", json!(ends)).bytes(), &cpu())?
            .stop_tokens(),
        [1, 7]
    );

    ends[7] = "<|end|>";
    let file = File::new("llama").with("tokenizer.ggml.tokens", json!(ends));
    assert_eq!(load(&file.bytes(), &cpu())?.stop_tokens(), [1, 7]);
    // A token that pads is still an ordinary one.
    let file = File::new("llama").with("tokenizer.ggml.pre", "smaug-bpe".into());
    let file = file.with("tokenizer.ggml.padding_token_id", 2.into());
    assert_eq!(load(&file.bytes(), &cpu())?.encode("ab ab")?, [0, 5, 6]);

    let mut pieces = File::new("llama").with("tokenizer.ggml.model", "llama".into());
    pieces.metadata.remove("tokenizer.ggml.merges");
    let pieces = pieces
        .with("tokenizer.ggml.tokens", json!(["<s>", "</s>", "a", "b", "▁", "▁a", "ab", "<0x21>"]));
    let model = load(
        &pieces
            .with("tokenizer.ggml.scores", json!([0.0, 0.0, -9.0, -9.0, -9.0, -2.0, -1.0, 0.0]))
            .bytes(),
        &cpu(),
    )?;
    assert_eq!(
        (model.encode("ab a!")?, model.decode(&[4, 6, 5, 7])?),
        (vec![0, 4, 6, 5, 7], "ab a!".into())
    );
    Ok(())
}

#[test]
fn what_is_not_implemented_or_is_absurd_is_refused_by_name() {
    let with = |key, value| File::new("llama").with(key, value).bytes();
    let patched = |after: &[u8], skip: usize, new: &[u8]| {
        let mut bytes = File::new("llama").bytes();
        let at = bytes.windows(after.len()).position(|window| window == after).unwrap()
            + after.len()
            + skip;
        bytes[at..][..new.len()].copy_from_slice(new);
        bytes
    };
    let whole = File::new("llama").bytes();
    for (bytes, words) in [
        (with("general.architecture", "mamba".into()), "`general.architecture` is \"mamba\""),
        (with("tokenizer.ggml.pre", "tekken".into()), "\"tekken\""),
        (with("llama.rope.scaling.type", "yarn".into()), "`yarn`"),
        (with("llama.rope.dimension_count", 32.into()), "`llama.rope.dimension_count` is 32"),
        (with("llama.expert_count", 8.into()), "`llama.expert_count`"),
        (with("llama.attention.sliding_window", 8.into()), "`llama.attention.sliding_window`"),
        (with("tokenizer.ggml.merges", json!(["Ġab Ġab"])), "gives no token"),
        (with("split.count", 2.into()), "name it NAME-00001-of-00002.gguf"),
        (with("llama.block_count", 2_000_000_000.into()), "no tensor `blk.1."),
        (patched(b"token_embd.weight", 20, &[16]), "`token_embd.weight` is IQ2_XXS"),
        (patched(b"token_embd.weight", 4, &[0xff; 8]), "is too large"),
        (patched(b"GGUF", 0, &[1]), "version 1"),
        (patched(b"GGUF", 4, &[0xff; 8]), "the limit is 100000"),
        (patched(b"GGUF", 20, &[0xff; 8]), "claims more than 100000000 bytes"),
        (patched(b"tokenizer.ggml.tokens", 8, &[0xff; 8]), "arrays claim more"),
        (whole[..whole.len() - 40].to_vec(), "is cut off at"),
        (whole[..100].to_vec(), "is cut off inside its header"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (Vec::new(), "is cut off at 0"),
        (b"PK".to_vec(), "not GGUF"),
    ] {
        assert_error(load(&bytes, &cpu()), words);
    }
}

/// Writes the parts into a folder, and gives their paths.
fn write_parts(parts: &[File], folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for (number, part) in (1..).zip(parts) {
        let path = folder.join(format!("m-{number:05}-of-{:05}.gguf", parts.len()));
        std::fs::write(&path, part.bytes()).unwrap();
        paths.push(path);
    }
    paths
}

#[test]
fn a_model_in_parts_loads_from_any_of_them_with_the_bits_of_one_file() -> Result<()> {
    let file = File::new("llama").quantised(&[DType::Q4K, DType::Q8_0]);
    let expected = load(&file.bytes(), &cpu())?.logits(&IDS, 7)?;
    let folder = tempfile::tempdir().unwrap();
    for path in write_parts(&file.split(3), folder.path()) {
        assert_eq!(Model::load(path, &cpu())?.logits(&IDS, 7)?, expected);
    }
    Ok(())
}

#[test]
fn parts_that_do_not_make_one_model_are_refused_by_name() {
    let file = File::new("llama").quantised(&[DType::Q4K]);
    let load_changed = |change: &dyn Fn(&mut [File])| {
        let mut parts = file.split(3);
        change(&mut parts);
        let folder = tempfile::tempdir().unwrap();
        Model::load(&write_parts(&parts, folder.path())[0], &cpu())
    };
    assert_error(load_changed(&|parts| parts.swap(1, 2)), "does not hold part 2 of 3");
    assert_error(load_changed(&|parts| parts[2].tensors.clear()), "but the parts have");
    let repeated = load_changed(&|parts| parts[2].tensors = parts[1].tensors.clone());
    assert_error(repeated, "as an earlier part does");

    let folder = tempfile::tempdir().unwrap();
    let paths = write_parts(&file.split(3), folder.path());
    std::fs::remove_file(&paths[1]).unwrap();
    assert_error(Model::load(&paths[0], &cpu()), "m-00002-of-00003.gguf: there is no such file");
}

#[test]
fn no_damaged_header_causes_a_panic_or_a_hang() {
    let (whole, device) = (File::new("llama").quantised(&[DType::Q4K]).bytes(), cpu());
    let run = |bytes: &Vec<u8>| {
        load(bytes, &device).and_then(|model| model.logits(&model.encode("ab ab")?, 9))
    };
    assert!(
        (100..595).contains(
            &mutations(&whole, 1750).take(600).filter(|bytes| run(bytes).is_err()).count()
        )
    );
}

#[test]
fn only_a_constant_can_be_in_blocks() -> Result<()> {
    let mut g = Graph::new();
    assert_error(g.input("x", DType::Q8_0, [32]), "only a constant can be q8_0");
    assert_error(TensorType::new(DType::Q4K, [32]), "blocks of 256");
    let (blocks, floats) =
        (g.constant(Tensor::zeros(TensorType::new(DType::Q8_0, [32])?)?), g.full(&[32], 1.0)?);
    assert_error(g.output("y", blocks), "only a constant");
    assert_error(g.cast(floats, DType::Q8_0), "only a constant");
    let sum = g.add(blocks, floats)?;
    g.output("y", sum)?;
    assert_eq!(cpu().compile(&g)?.run(&[])?[0].values::<f32>()?, [1.0; 32]);
    Ok(())
}
