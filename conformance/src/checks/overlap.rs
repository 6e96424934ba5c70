//! Threads that compile and run programs on one device at the same time.

use isobit_core::{DType, Graph, Result, Tensor};
use isobit_ops::Ops;
use isobit_runtime::{Device, Program};

use super::{Miss, Verdict, expect_bits};
use crate::draw::{Data, Draw};

const THREADS: usize = 2;
const STEPS: usize = 8;
/// Enough for several tasks or groups.
const SHAPE: [usize; 2] = [24, 160];

/// Each thread runs a program that they share and then one of its own, on the same weights and with its own inputs.
pub(crate) fn check(device: &Device, reference: &Device, seed: u64) -> Verdict<usize> {
    let mut draw = Draw::new(seed, 0, Data::Ordinary);
    let graph = graph(draw.floats(&[SHAPE[1]; 2])?)?;
    let (shared, expected) = (device.compile(&graph)?, reference.compile(&graph)?);
    let inputs = (0..THREADS).map(|_| draw.floats(&SHAPE)).collect::<Result<Vec<_>>>()?;
    let expected = inputs.iter().map(|x| steps(&expected, x)).collect::<Result<Vec<_>>>()?;

    let start = std::sync::Barrier::new(THREADS);
    let work = |x: &Tensor, expected: &[Tensor]| {
        start.wait();
        expect_bits("overlap", &steps(&shared, x)?, expected)?;
        expect_bits("overlap", &steps(&device.compile(&graph)?, x)?, expected)
    };
    std::thread::scope(|scope| {
        let spawn = |i: usize| {
            let (x, expected) = (&inputs[i], &expected[i]);
            scope.spawn(move || work(x, expected))
        };
        // Every thread is joined before any verdict is given, so that no panic is left for the scope.
        let verdicts = std::array::from_fn::<_, THREADS, _>(spawn).map(|thread| thread.join());
        verdicts.into_iter().try_for_each(|verdict| {
            verdict.unwrap_or_else(|panic| {
                Err(Miss::Failed("running", isobit_core::internal::panic_message(&*panic).into()))
            })
        })
    })?;
    Ok(THREADS)
}

/// Each step builds on the last, so that a fault in any shows.
fn graph(weights: Tensor) -> Result<Graph> {
    let mut g = Graph::new();
    let (x, total) = (g.input("x", DType::F32, SHAPE)?, g.state("total", DType::F32, SHAPE)?);
    let (weights, mixed) = (g.constant(weights), g.add(x, total)?);
    let product = g.linear(mixed, weights)?;
    let next = g.mul(product, x)?;
    let size = g.scalar(SHAPE[1] as f32);
    let next = g.div(next, size)?;
    g.assign(total, next)?;
    g.output("total", next).map(|()| g)
}

fn steps(program: &Program, x: &Tensor) -> Result<Vec<Tensor>> {
    let mut instance = program.instance()?;
    let step = |_| {
        instance.set("x", x)?;
        instance.step()?;
        instance.get("total")
    };
    (0..STEPS).map(step).collect()
}
