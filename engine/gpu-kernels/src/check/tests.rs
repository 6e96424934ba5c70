//! That every shader which rounds floats has a self-test. No device is needed.

use std::collections::BTreeSet;

use isobit_core::{Attrs, Call, DType, Graph, Kernel, Result, Site, Tensor, TensorType};
use isobit_ops::elementwise_ops;

use super::shader_test::{cases, rounds_floats};
use crate::{Arithmetic, Exporter, GpuKernel, Job, Target};

/// Calls that between them reach each choice of each kernel: an op, its inputs, and its attributes.
const CALLS: &[&str] = &[
    "adamw 9 9 9 9 4 :bool",
    "argmax 3x2000",
    "attention 2x3x8 1x5x8 1x5x8 3:i32 scale=1",
    "attention 2x3x7 1x5x7 1x5x8 3:i32 scale=1",
    "attention 2x3x64 1x5000x64 1x5000x300 3:i32 scale=1",
    "attention 2x3x7 1x33x7 1x33x1 3:i32 scale=1",
    "attention 2x3x0 1x0x0 1x0x1 3:i32 scale=1",
    "broadcast_to 1x3 shape=2,3",
    "chain 4x3:f16 3 :bool program=silu(0);mul(3,1);select(2,4,1);cast(5,dtype=bf16)",
    "chain 3:i32 program=cast(0,dtype=f32);sin(1)",
    "cast 3 dtype=f16",
    "concat 2 3 axis=0",
    "copy 3",
    "cumsum 9:i32",
    "gather 9x3 2:i32",
    "gelu 3 approximate=tanh",
    "histogram 9 :f32",
    "layer_norm 3x5000 5000 5000",
    "linear_chain 1x7 5x7 5 program=add(0,1)",
    "linear_chain 3x8 5x8:bf16 5x8:f16 :bool 5:f16 weights=2 program=silu(0);mul(4,1);select(2,5,3)",
    "linears 1x8 5x8 3x8:bf16",
    "linears 32x0 5x0 3x0 3x0",
    "log_softmax 3x2",
    "log_softmax 3x9000",
    "max 3x2000",
    "min 3x2000",
    "paged_attention 2x2x8 1x3x4x8 1x3x4x8 2:i32 2x2:i32",
    "paged_attention 2x2x7 1x3x128x7 1x3x128x8 2:i32 1x40:i32",
    "paged_rope_write 1x2x4x6 1x2x4x5 3x2x6 3x1x6 3x1x5 3x3 3x3 3:i32",
    "paged_write 2x3x4x5 6x2x5 6:i32",
    "random_bits 4:i32 count=3",
    "rms_norm 3x1 1",
    "rope 2x3x8 3x4 3x4",
    "scatter_add 9x3 2000:i32 2000x3",
    "select 3:bool 3 3",
    "slice 9 start=1",
    "softmax 3x5000",
    "softmax 300x5000",
    "sum 3x0",
    "sum 3x2000",
    "sum 2x3000000",
    "top_k 3x9 k=2",
    "transpose 2x3 axes=1,0",
    "write 9x3 2x3 :i32",
];

/// The call in a line such as those of [`CALLS`], unless the builder refuses it or rewrites it to other ops.
fn parse(line: &str) -> Result<Option<Call>> {
    let mut words = line.split(' ');
    let op = words.next().unwrap();
    let mut graph = Graph::new();
    let mut inputs = Vec::new();
    let mut attrs = Attrs::new();
    for word in words {
        if let Some((name, value)) = word.split_once('=') {
            attrs = attrs.with(name, value);
            continue;
        }
        let (shape, dtype) = word.split_once(':').unwrap_or((word, "f32"));
        let shape: Vec<usize> = shape.split_terminator('x').map(|n| n.parse().unwrap()).collect();
        inputs.push(graph.constant(Tensor::zeros(TensorType::new(dtype.parse()?, shape)?)?));
    }
    graph.apply_named(op, &inputs, &attrs)?;
    Ok(graph.nodes().iter().map(|node| node.call()).rfind(|call| call.op().name() == op).cloned())
}

fn calls() -> Result<Vec<Call>> {
    let mut lines: Vec<String> = CALLS.iter().map(|line| line.to_string()).collect();
    let thin = [[1, 8, 1], [3, 0, 3], [3, 7, 3], [1, 7, 70], [3, 0, 70], [3, 7, 70], [3, 8, 70]];
    for [m, k, n] in thin.into_iter().chain([[70, 8, 70], [70, 7, 70], [2000, 8, 2000]]) {
        lines.push(format!("matmul {m}x{k} {n}x{k} transpose_b=true"));
        lines.push(format!("matmul {k}x{m} {k}x{n}:bf16 transpose_a=true"));
    }
    for dtype in [DType::F16, DType::BF16].iter().chain(DType::BLOCKS) {
        lines.push(format!("gather 9x512:{dtype} 2:i32"));
        for size in [1, 2, 70, 2000] {
            lines.push(format!("matmul {size}x256 {size}x256:{dtype} transpose_b=true"));
        }
    }
    for dtype in DType::BLOCKS {
        for rows in [1, 2, 70, 200] {
            lines.push(format!("linear_int8 {rows}x256 9x256:{dtype}"));
        }
        let weights = format!("9x256:{dtype} 9x256:q4_0");
        lines.push(format!(
            "linear_chain 1x256 {weights} weights=2 int8=true program=gelu(0);mul(2,1)"
        ));
    }
    let mut calls = Vec::new();
    for line in lines {
        calls.extend(parse(&line).map_err(|error| error.about(line))?);
    }
    for op in elementwise_ops() {
        for input in [" 3", " 3:i32"] {
            let line = format!("{}{}", op.name(), input.repeat(*op.arity().start()));
            // Not every op takes both types.
            calls.extend(parse(&line).ok().flatten());
        }
    }
    Ok(calls)
}

#[test]
fn every_shader_that_rounds_floats_has_a_sample_that_runs_it() -> Result<()> {
    let calls = calls()?;
    let guarded = Target {
        arithmetic: Arithmetic::Guarded,
        max_bindings: 16,
        shared_bytes: 48 << 10,
        ..Target::default()
    };
    let cuda = Target {
        arithmetic: Arithmetic::Ieee,
        warp_shuffles: true,
        large_tiles: true,
        byte_permute: true,
        int8_mma: true,
        ..guarded
    };
    let capped = Target { loop_cap: Some(65_535), max_bindings: 16, ..Target::default() };
    let mut tested = BTreeSet::new();
    for target in [guarded, cuda, capped] {
        let driver = Exporter { target, extension: "", print: |_| String::new(), extra_files: &[] };
        for kernel in GpuKernel::exact("", |site| Ok(site.driver::<Exporter>()?.target)) {
            let own: Vec<_> = calls.iter().filter(|call| call.op().name() == kernel.op()).collect();
            assert!(!own.is_empty(), "add calls of `{}` to this test", kernel.op());
            for call in own {
                let has_blocks = call.inputs().iter().any(|ty| ty.dtype().is_block());
                let has_weights = has_blocks || kernel.op().starts_with("linear");
                let constants = vec![has_weights; call.inputs().len()];
                let job = kernel.lower(&Site::new(call, &constants, &driver))?.payload::<Job>()?;
                for dispatch in job.dispatches.iter().filter(|own| rounds_floats(&own.shader)) {
                    cases(&driver, &job, job.recipe.unwrap(), dispatch)
                        .map_err(|error| error.about(call))?;
                    tested.insert(dispatch.shader.name.clone());
                }
            }
        }
    }
    for name in
        ["attention_scores", "chain", "gather_packed", "linear_int8_tiled", "matmul_blocks_tiled"]
    {
        assert!(tested.contains(name), "{tested:?}");
    }
    Ok(())
}
