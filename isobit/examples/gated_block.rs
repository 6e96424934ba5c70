//! A small gated block, run twice on each backend. All four runs print the same hash.
//!
//! `cargo run --release --example gated_block`

use isobit::{DType, Device, Graph, Ops, Random, Result, Tensor};

const TOKENS: usize = 8;
const WIDTH: usize = 160;
const HIDDEN: usize = 448;

fn random(stream: u32, shape: &[usize], scale: f32) -> Result<Tensor> {
    let mut random = Random::new(7, stream);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| random.uniform() * scale).collect();
    Tensor::new(shape, &values)
}

fn gated_block() -> Result<Graph> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, [TOKENS, WIDTH])?;
    let gain = g.constant(random(1, &[WIDTH], 1.0)?);
    let w_gate = g.constant(random(2, &[HIDDEN, WIDTH], 0.2)?.to_dtype(DType::BF16)?);
    let w_up = g.constant(random(3, &[HIDDEN, WIDTH], 0.2)?.to_dtype(DType::BF16)?);
    let w_down = g.constant(random(4, &[WIDTH, HIDDEN], 0.2)?.to_dtype(DType::BF16)?);

    let normed = g.rms_norm(x, gain, 1e-5)?;
    let (gate, up) = (g.linear(normed, w_gate)?, g.linear(normed, w_up)?);
    let gate = g.silu(gate)?;
    let gated = g.mul(gate, up)?;
    let weights = g.softmax(gated, -1)?;
    let down = g.linear(weights, w_down)?;
    let y = g.add(x, down)?;
    g.output("y", y)?;
    Ok(g)
}

fn main() -> Result<()> {
    let (graph, x) = (gated_block()?, random(0, &[TOKENS, WIDTH], 1.0)?);
    let mut traces = Vec::new();
    for backend in ["reference", "cpu"] {
        let program = Device::open(backend)?.compile(&graph)?;
        let mut instance = program.instance()?;
        instance.set("x", &x)?;
        for run in 1..=2 {
            let trace = instance.step_traced()?;
            println!("{backend:<9} run {run}  {}", trace.outputs[0].1);
            traces.push(trace);
        }
        if backend == "cpu" {
            println!("\n{}\n{}", program.plan(), traces[traces.len() - 1]);
        }
    }
    assert!(traces.iter().all(|trace| trace.outputs == traces[0].outputs), "the hashes differ");
    Ok(())
}
