//! Builds, compiles and binds a graph of the given number of nodes on `cpu`, and prints the time as JSON.

use std::time::Instant;

use isobit::{DType, Device, Error, Graph, Ops, Result, Tensor};

const WIDTH: usize = 16;

/// Layers with weights of their own, fused kernels, elementwise chains, decompositions, state and long-lived values.
fn graph(nodes: usize) -> Result<Graph> {
    let mut g = Graph::new();
    let mut x = g.input("x", DType::F32, [4, WIDTH])?;
    let mut kept = Vec::new();
    while g.nodes().len() + kept.len() < nodes {
        let weight = g.constant(Tensor::new([WIDTH, WIDTH], &[0.5f32; WIDTH * WIDTH])?);
        let product = g.linear(x, weight)?;
        let gate = g.silu(product)?;
        let gated = g.mul(gate, product)?;
        let mean = g.mean(gated, 0)?;
        let centred = g.sub(gated, mean)?;
        let weights = g.softmax(centred, -1)?;
        let state = g.state(&kept.len().to_string(), DType::F32, [4, WIDTH])?;
        x = g.add(state, weights)?;
        g.assign(state, x)?;
        kept.push(product);
    }
    let total = kept.into_iter().rev().try_fold(x, |total, value| g.add(total, value))?;
    g.output("total", total).map(|()| g)
}

fn main() -> Result<()> {
    let nodes = std::env::args().nth(1).and_then(|nodes| nodes.parse().ok());
    let nodes = nodes.ok_or_else(|| Error::invalid("usage: compile-time NODES"))?;
    let (device, start) = (Device::open("cpu")?, Instant::now());
    let graph = graph(nodes)?;
    let _instance = device.compile(&graph)?.instance()?;
    let (nodes, seconds) = (graph.nodes().len(), start.elapsed().as_secs_f64());
    println!(r#"{{"nodes": {nodes}, "seconds": {seconds}}}"#);
    Ok(())
}
