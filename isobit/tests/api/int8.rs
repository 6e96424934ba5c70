//! Models with int8 activations.

use std::path::Path;

use isobit::models::{Activations, GenerateOptions, Model, ModelOptions};
use isobit::{DType, Device, Graph, Ops, Result, Sampling, Tensor, TensorType};

use crate::gguf_file::{File, load};
use crate::{assert_error, cpu, every_device};

const CONTEXT: usize = 300;

fn file(architecture: &str, dtypes: &[DType]) -> Vec<u8> {
    let file = File::new(architecture).quantised(dtypes);
    if architecture == "gpt2" {
        return file.bytes();
    }
    file.with(&format!("{architecture}.context_length"), CONTEXT.into()).bytes()
}

fn load_int8(bytes: &[u8], device: &Device) -> Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::load_with(file.path(), device, &ModelOptions::new().activations(Activations::Int8))
}

fn ids(len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| i * i / 3 % 8).collect()
}

/// The model that the command's tests and the emulators run.
fn committed_model() -> Vec<u8> {
    use DType::{IQ4XS, Q2K, Q3K, Q4_0, Q4K, Q5K, Q6K, Q8_0};
    file("llama", &[Q8_0, Q2K, Q4K, Q6K, Q5K, Q4_0, IQ4XS, Q3K])
}

#[test]
fn the_committed_model_is_the_one_that_is_written_here() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/int8/tiny.gguf");
    assert!(std::fs::read(path).unwrap() == committed_model());
}

#[test]
fn every_block_type_gives_the_references_logits_and_is_near_f32() -> Result<()> {
    let reference = Device::open("reference")?;
    let architectures = ["llama", "gpt2", "qwen2", "qwen3"].into_iter().cycle();
    for (&dtype, architecture) in DType::BLOCKS.iter().zip(architectures) {
        let bytes = file(architecture, &[dtype]);
        let expected = load_int8(&bytes, &reference)?.logits(&ids(7), 7)?;
        for (device, chunk) in every_device().into_iter().zip([7, 1, 4, 2].into_iter().cycle()) {
            let logits = load_int8(&bytes, &device)?.logits(&ids(7), chunk)?;
            assert_eq!(logits, expected, "{dtype} on {device}");
        }

        let unrounded = load(&bytes, &cpu())?.logits(&ids(7), 7)?;
        let mut signal = 0.0;
        let mut noise = 0.0;
        for (wide, narrow) in unrounded.values::<f32>()?.iter().zip(expected.values::<f32>()?) {
            signal += wide * wide;
            noise += (wide - narrow) * (wide - narrow);
        }
        assert!(noise > 0.0 && noise < signal * 0.01, "{dtype}: {noise} in {signal}");
    }
    Ok(())
}

/// The prompt spans several blocks of rows, and enough keys that decoding divides them.
#[test]
fn logits_are_the_same_on_every_device_and_in_any_chunks() -> Result<()> {
    let bytes = committed_model();
    let expected = load_int8(&bytes, &Device::open("reference")?)?.logits(&ids(CONTEXT), 50)?;
    for device in every_device() {
        let model = load_int8(&bytes, &device)?;
        for chunk in [1, 7, CONTEXT] {
            assert!(model.logits(&ids(CONTEXT), chunk)? == expected, "{device}, chunks of {chunk}");
        }
    }
    Ok(())
}

#[test]
fn a_prompt_has_the_same_bits_alone_and_in_any_batch() -> Result<()> {
    let bytes = committed_model();
    let options = GenerateOptions::new()
        .max_tokens(6)
        .sampling(Sampling::temperature(1.0))
        .ignore_stops(true)
        .hash(true);
    let prompts = [1, 254, 9, 3, 40, 2, 5, 17, 4].map(ids);
    let hashes = |model: &Model, slots| -> Result<Vec<_>> {
        let mut batch = model.batch(slots)?;
        for prompt in &prompts {
            batch.add(prompt, &options)?;
        }
        Ok(batch.finish()?.iter().map(|completion| completion.hash().unwrap()).collect())
    };
    let alone = hashes(&load_int8(&bytes, &Device::open("reference")?)?, 1)?;
    for (device, slots) in every_device().into_iter().zip([2, 3, 8, 5].into_iter().cycle()) {
        assert_eq!(hashes(&load_int8(&bytes, &device)?, slots)?, alone, "{device}, {slots} slots");
    }
    Ok(())
}

#[test]
fn what_int8_cannot_do_is_refused() -> Result<()> {
    assert_error(load_int8(&File::new("llama").bytes(), &cpu()), "this model has none");
    assert_error(load_int8(&committed_model(), &cpu())?.trainable(), "int8");

    let mut g = Graph::new();
    let x = g.input("x", DType::F32, [2, 32])?;
    let floats = g.constant(Tensor::zeros(TensorType::new(DType::F16, [4, 32])?)?);
    assert_error(g.linear_int8(x, floats), "a matrix of a block type");
    let blocks = g.constant(Tensor::zeros(TensorType::new(DType::Q8_0, [4, 64])?)?);
    assert_error(g.linear_int8(x, blocks), "inner sizes differ, 32 and 64");
    Ok(())
}
