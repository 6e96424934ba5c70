use isobit_core::{Graph, Result, Value};
use isobit_ops::{Ops, expression};

use crate::testing::{FakeKernel, device_with, f32_input, kernel_names, plan};

const SIZE: usize = 3;

/// A way in which a graph may differ from the decomposition of `layer_norm`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Departure {
    None,
    UnbiasedVariance,
    MeanOfAnotherTensor,
    UncentredSquares,
    StatisticsAlongRows,
    WeightOfEachRow,
    NegativeEps,
}

fn written_out(departure: Departure) -> Result<Graph> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[SIZE, SIZE])?;
    let other = f32_input(&mut g, "other", &[SIZE, SIZE])?;
    let column: &[usize] = &[SIZE, 1];
    let row: &[usize] = &[SIZE];
    let has = |one| departure == one;
    let weight =
        f32_input(&mut g, "w", if has(Departure::WeightOfEachRow) { column } else { row })?;
    let bias = f32_input(&mut g, "b", row)?;
    let mean = |g: &mut Graph, x: Value, count: usize| -> Result<Value> {
        let quotient = expression!(g, div(sum(x), [count as f32]));
        g.reshape(quotient, if has(Departure::StatisticsAlongRows) { row } else { column })
    };

    let centre = mean(&mut g, if has(Departure::MeanOfAnotherTensor) { other } else { x }, SIZE)?;
    let centred = g.sub(x, centre)?;
    let squares = g.mul(centred, if has(Departure::UncentredSquares) { x } else { centred })?;
    let variance = mean(&mut g, squares, SIZE - usize::from(has(Departure::UnbiasedVariance)))?;
    let eps = g.scalar(if has(Departure::NegativeEps) { -0.25 } else { 0.25 });
    let y = expression!(g, add(mul(div(centred, sqrt(add(variance, eps))), weight), bias));
    g.output("y", y)?;
    Ok(g)
}

fn norm_kernel() -> FakeKernel {
    FakeKernel::new("layer_norm", "layer_norm", 0)
}

#[test]
fn a_written_out_norm_is_one_launch() -> Result<()> {
    let plan = plan(&device_with(&[norm_kernel()]), &written_out(Departure::None)?)?;
    assert_eq!(kernel_names(&plan), ["layer_norm"]);
    assert_eq!(plan.launches()[0].call.attr::<f32>("eps")?, 0.25);
    Ok(())
}

#[test]
fn a_graph_that_only_resembles_a_norm_is_left_alone() -> Result<()> {
    for departure in [
        Departure::UnbiasedVariance,
        Departure::MeanOfAnotherTensor,
        Departure::UncentredSquares,
        Departure::StatisticsAlongRows,
        Departure::WeightOfEachRow,
        Departure::NegativeEps,
    ] {
        let plan = plan(&device_with(&[norm_kernel()]), &written_out(departure)?)?;
        assert!(!kernel_names(&plan).contains(&"layer_norm"), "{departure:?}");
    }
    Ok(())
}
