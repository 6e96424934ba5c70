//! Whole graphs through the compiler and the memory planner, against the reference run op by op.

use std::collections::HashMap;

use isobit_core::{Attrs, DType, Graph, Result, Source, Tensor, Value};
use isobit_ops::Ops;
use isobit_runtime::{CompileOptions, Device, Guards, State};

use super::{Miss, Verdict, expect_bits};
use crate::draw::{Data, Draw};

const OPS: usize = 24;
const STEPS: usize = 3;

/// Checks `count` random graphs. A failure is reported for the fewest ops that show it.
pub(crate) fn check_random(
    device: &Device,
    reference: &Device,
    seed: u64,
    count: u32,
) -> Verdict<usize> {
    for number in 0..count {
        let check =
            |ops| check_graph(device, reference, &mut Draw::new(seed, number, Data::Ordinary), ops);
        check(OPS).map_err(|miss| {
            match (1..OPS).map(check).find_map(Result::err).unwrap_or(miss) {
                Miss::Failed(check, detail) => {
                    Miss::Failed(check, format!("graph {number}: {detail}"))
                }
                declined => declined,
            }
        })?;
    }
    Ok(count as usize)
}

fn check_graph(device: &Device, reference: &Device, draw: &mut Draw, ops: usize) -> Verdict {
    let graph = random_graph(draw, ops)?;
    let program = device.compile_with(&graph, &CompileOptions::new().audited(Guards::Bytes))?;
    let mut instance = program.instance()?;
    let mut values = HashMap::new();
    for _ in 0..STEPS {
        for value in graph.values() {
            let ty = graph.ty(value)?;
            let tensor = match graph.source(value)? {
                Source::Input(name) => {
                    let tensor = draw.tensor(ty.dtype(), ty.shape())?;
                    instance.set(name, &tensor).map(|()| tensor)?
                }
                Source::Constant(constant) => constant.load()?,
                Source::State(_) if !values.contains_key(&value) => Tensor::zeros(ty.clone())?,
                _ => continue,
            };
            values.insert(value, tensor);
        }
        for node in graph.nodes() {
            let inputs: Vec<_> = node.inputs().iter().map(|input| values[input].clone()).collect();
            values.extend(node.outputs().iter().copied().zip(reference.eval(
                node.call().op().name(),
                &inputs,
                node.call().attrs(),
            )?));
        }
        let mut expected: Vec<_> =
            graph.outputs().iter().map(|(_, value)| values[value].clone()).collect();
        let next: Vec<_> = graph
            .assignments()
            .iter()
            .map(|(state, next)| (*state, values[next].clone()))
            .collect();
        values.extend(next);

        // SAFETY: this is the program's only instance.
        unsafe { instance.step_audited(super::kernel::FIRST_RUN)? };
        let mut got = instance.outputs()?;
        for value in graph.values() {
            if let Source::State(name) = graph.source(value)? {
                got.push(instance.state().get(name)?);
                expected.push(values[&value].clone());
            }
        }
        expect_bits("bits", &got, &expected).map_err(|miss| match miss {
            Miss::Failed(check, detail) => {
                Miss::Failed(check, format!("{detail}, in\n{}", program.plan()))
            }
            declined => declined,
        })?;
    }
    Ok(())
}

/// A graph of square matrices, so that any value fits any place. With fewer `ops`, it starts the same.
fn random_graph(draw: &mut Draw, ops: usize) -> Result<Graph> {
    let (mut g, n) = (Graph::new(), 1 + draw.below(40));
    let states = [
        g.state("s", DType::F32, [n, n])?,
        g.state("t", DType::F32, [n, n])?,
        g.state("u", DType::F32, [n, n])?,
    ];
    let mut pool = vec![
        g.input("a", DType::F32, [n, n])?,
        g.input("b", DType::BF16, [n, n])?,
        g.constant(draw.floats(&[n, n])?),
    ];
    pool.extend(states);
    for _ in 0..ops {
        // Recent values are likelier, which makes chains whose memory can be reused.
        let [x, y] = [(); 2]
            .map(|()| pool[pool.len() - 1 - draw.below(pool.len()).min(draw.below(pool.len()))]);
        pool.push(random_op(&mut g, draw, x, y, n)?);
    }
    g.output("last", pool[pool.len() - 1])?;
    for name in ["one", "another"] {
        g.output(name, pool[draw.below(pool.len())])?;
    }
    for state in states.into_iter().take(1 + draw.below(3)) {
        let next =
            if draw.below(3) == 0 { states[draw.below(3)] } else { pool[draw.below(pool.len())] };
        let next = g.cast(next, DType::F32)?;
        g.assign(state, next)?;
    }
    Ok(g)
}

fn random_op(g: &mut Graph, draw: &mut Draw, x: Value, y: Value, n: usize) -> Result<Value> {
    let (axis, cut) = (draw.below(2) as i64, draw.below(n + 1) as i64);
    match draw.below(14) {
        0 | 1 => g.op(["add", "sub", "mul", "maximum"][draw.below(4)], &[x, y], &Attrs::new()),
        2 => {
            g.op(["tanh", "silu", "gelu", "sin", "neg", "relu"][draw.below(6)], &[x], &Attrs::new())
        }
        3 => g.op(
            "matmul",
            &[x, y],
            &Attrs::new().with("transpose_a", axis == 0).with("transpose_b", cut % 2 == 0),
        ),
        4 => {
            g.op(["softmax", "log_softmax"][draw.below(2)], &[x], &Attrs::new().with("axis", axis))
        }
        5 => g.transpose(x, &[1, 0]),
        6 => g.reshape(x, &[n * n]).and_then(|flat| g.reshape(flat, &[n, n])),
        7 => g.sum(y, axis).and_then(|weight| g.rms_norm(x, weight, 1e-5)),
        8 => g.argmax(y, axis).and_then(|ids| g.gather(x, ids)),
        9 => g.less(x, y).and_then(|less| g.select(less, x, y)),
        10 => {
            let parts = [g.slice(x, axis, cut, n as i64)?, g.slice(y, axis, 0, cut)?];
            g.concat(&parts, axis)
        }
        11 => g.causal_attention(x, y, x),
        _ => {
            let (part, position) =
                (g.slice(y, axis, cut, n as i64)?, g.scalar(draw.below(cut as usize + 1) as i32));
            g.write(x, part, position, axis)
        }
    }
}

/// Attention over a KV cache, fed in chunks of several sizes, against the reference on the whole.
pub(crate) fn check_cache(device: &Device, reference: &Device, seed: u64) -> Verdict<usize> {
    const TOKENS: usize = 150;
    const CHUNKS: [usize; 4] = [1, 7, 64, TOKENS];
    let mut draw = Draw::new(seed, 0, Data::Ordinary);
    let qkv = [
        draw.floats(&[4, TOKENS, 24])?,
        draw.floats(&[2, TOKENS, 24])?,
        draw.floats(&[2, TOKENS, 24])?,
    ];
    let whole = reference.eval("attention", &qkv, &Attrs::new().with("causal", true))?.remove(0);
    for chunk in CHUNKS {
        let state = State::new(device);
        for start in (0..TOKENS).step_by(chunk) {
            let end = TOKENS.min(start + chunk);
            let attrs = Attrs::new().with("axis", 1).with("start", start).with("end", end);
            let cut = |tensor: &Tensor| {
                reference
                    .eval("slice", std::slice::from_ref(tensor), &attrs)
                    .map(|mut outputs| outputs.remove(0))
            };
            let mut g = Graph::new();
            let (q, position) = (g.constant(cut(&qkv[0])?), g.scalar(start as i32));
            let mut remember = |name, all: &Tensor| {
                let (cache, new) =
                    (g.state(name, DType::F32, [2, TOKENS + 10, 24])?, g.constant(cut(all)?));
                let next = g.write(cache, new, position, 1)?;
                g.assign(cache, next).map(|()| next)
            };
            let (k, v) = (remember("keys", &qkv[1])?, remember("values", &qkv[2])?);
            let visible = g.constant(Tensor::new(
                [end - start],
                &(start as i32 + 1..=end as i32).collect::<Vec<_>>(),
            )?);
            let mixed = g.attention(q, k, v, visible)?;
            g.output("mixed", mixed)?;
            let mut instance = device.compile(&g)?.bind(&state)?;
            instance.step()?;
            expect_bits("chunking", &instance.outputs()?, &[cut(&whole)?])?;
        }
    }
    Ok(CHUNKS.len())
}
