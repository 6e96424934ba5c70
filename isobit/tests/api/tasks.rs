//! A decode step has work for every core of a large machine.

use isobit::extend::cpu::Work;
use isobit::{DType, Device, DeviceOptions, Graph, Ops, Result, Tensor, TensorType};

const ENOUGH_TASKS: usize = 32;

/// The tasks of the graph's only launch, on a device of 2 threads and on one of 16.
fn tasks(graph: &Graph) -> Result<[usize; 2]> {
    let mut counts = [0; 2];
    for (count, threads) in counts.iter_mut().zip([2, 16]) {
        let device = Device::open_with("cpu", &DeviceOptions::new().with("threads", threads))?;
        let program = device.compile(graph)?;
        let calls: Vec<_> = program.plan().calls().collect();
        assert_eq!(calls.len(), 1, "{}", program.plan());
        *count = calls[0].lowering.payload::<Work>()?.tasks();
    }
    Ok(counts)
}

/// These are the smallest of SmolLM2-1.7B's matrices.
#[test]
fn a_projection_of_one_token_has_enough_tasks() -> Result<()> {
    for (dtype, is_int8) in [(DType::BF16, false), (DType::Q4K, false), (DType::Q4K, true)] {
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [1, 2048])?;
        let weight = g.constant(Tensor::zeros(TensorType::new(dtype, [2048, 2048])?)?);
        let y = if is_int8 { g.linear_int8(x, weight)? } else { g.linear(x, weight)? };
        g.output("y", y)?;
        assert!(tasks(&g)?.iter().all(|&count| count >= ENOUGH_TASKS), "{dtype}");
    }
    Ok(())
}

/// The shapes are SmolLM2-135M's after 4,096 tokens, and SmolLM2-1.7B's.
#[test]
fn attention_of_one_token_has_enough_tasks() -> Result<()> {
    for [heads, kv_heads, keys] in [[9, 3, 4097], [32, 32, 128]] {
        let mut g = Graph::new();
        let q = g.input("q", DType::F32, [heads, 1, 64])?;
        let k = g.input("k", DType::F32, [kv_heads, keys, 64])?;
        let v = g.input("v", DType::F32, [kv_heads, keys, 64])?;
        let y = g.causal_attention(q, k, v)?;
        g.output("y", y)?;
        assert!(tasks(&g)?.iter().all(|&count| count >= ENOUGH_TASKS), "{heads} heads");
    }
    Ok(())
}
