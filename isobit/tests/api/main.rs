//! The library as a user sees it.

mod autograd;
mod checkpoints;
mod conversations;
mod datasets;
mod extending;
mod folders;
mod fusing;
mod graphs;
mod invariance;
mod real_model;
mod training;

use isobit::{Device, DeviceOptions, Random, Result, Tensor};

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// The reference, and every ISA here at 1, 2 and 3 threads.
fn every_device() -> Vec<Device> {
    let cpu = |isa, threads| {
        Device::open_with("cpu", &DeviceOptions::new().with("isa", isa).with("threads", threads))
    };
    let cpus = ["scalar", "avx2", "avx512", "neon"]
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
