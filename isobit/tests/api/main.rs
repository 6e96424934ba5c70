//! The library as a user sees it.

mod adapters;
mod autograd;
mod batches;
mod chats;
mod checkpoints;
mod conversations;
mod datasets;
mod encoder_folder;
mod energy;
mod errors;
mod extending;
mod folders;
mod forger;
mod formats;
mod fusing;
mod gguf;
mod gguf_file;
mod graphs;
mod int8;
mod invariance;
mod letters;
mod onnx;
mod onnx_file;
mod real_model;
mod receipts;
mod records;
mod requests;
mod runs;
mod sampling;
mod saving;
mod scheduler;
mod tasks;
mod texts;
mod tokenizers;
mod training;
mod workers;

use isobit::{Device, DeviceOptions, Random, Result, Tensor};

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// The reference, and every ISA here at 1, 2 and 3 threads.
fn every_device() -> Vec<Device> {
    let cpu = |isa, threads| {
        Device::open_with("cpu", &DeviceOptions::new().with("isa", isa).with("threads", threads))
    };
    let cpus = ["scalar", "avx2", "avx2vnni", "avx512", "neon"]
        .into_iter()
        .flat_map(|isa| [1, 2, 3].map(|threads| cpu(isa, threads)))
        .flatten();
    [Device::open("reference").unwrap()].into_iter().chain(cpus).collect()
}

fn uniform(stream: u32, shape: &[usize], scale: f32) -> Tensor {
    let mut random = Random::new(5, stream);
    Tensor::new(
        shape,
        &(0..shape.iter().product()).map(|_| random.uniform() * scale).collect::<Vec<_>>(),
    )
    .unwrap()
}

fn prompt(len: usize) -> Vec<u32> {
    (1..=len as u32).map(|i| i * 7919 % 256).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[track_caller]
fn assert_error<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(expected), "`{message}` does not say `{expected}`");
}

/// Endless seeded copies of a file, each cut short or changed within its first `reach` bytes.
fn mutations(whole: &[u8], reach: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = Random::new(11, whole.len() as u32);
    std::iter::repeat_with(move || {
        let (mut bytes, place) = (whole.to_vec(), random.below(reach.min(whole.len())));
        // Changing a digit keeps a text well formed, so the damage reaches past its parser.
        let digit = (place..bytes.len()).find(|&i| bytes[i].is_ascii_digit()).unwrap_or(place);
        match random.below(7) {
            0 => bytes.truncate(place),
            1 => bytes[place] ^= 1 << random.below(8),
            2 => bytes[place] = [0, 1, 0x7f, 0xff][random.below(4)],
            3 => bytes[place..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            4 => drop(bytes.splice(digit..digit, *b"4294967295")),
            _ => bytes[digit] = b'0' + random.below(10) as u8,
        }
        bytes
    })
}
