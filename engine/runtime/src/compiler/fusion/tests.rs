use isobit_core::{DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::testing::{FakeKernel, device_with, f32_input, listing, plan};
use crate::{CompileOptions, Plan, compiler};

fn chain_kernel() -> FakeKernel {
    FakeKernel::new("chain", "chain", 0)
}

/// The program of each fused launch, and the kernel's name of each other launch.
fn programs(plan: &Plan) -> Vec<String> {
    let launches = plan.launches().iter();
    launches
        .map(|launch| launch.call.attr("program").unwrap_or(launch.kernel.name()).into())
        .collect()
}

/// [`programs`] of a graph with the output `y`, on a device that has a kernel for `chain`.
fn fused(mut graph: Graph, y: Value) -> Result<Vec<String>> {
    graph.output("y", y)?;
    Ok(programs(&plan(&device_with(&[chain_kernel()]), &graph)?))
}

/// A graph with one input, `x`, that is 2 by 2.
fn graph_with_input() -> Result<(Graph, Value)> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[2, 2])?;
    Ok((g, x))
}

/// `y = sqrt(abs(neg(x)))`.
fn three_unary_ops() -> Result<Graph> {
    let (mut g, x) = graph_with_input()?;
    let negated = g.neg(x)?;
    let magnitude = g.abs(negated)?;
    let y = g.sqrt(magnitude)?;
    g.output("y", y)?;
    Ok(g)
}

#[test]
fn producers_fuse_into_their_consumer_and_need_no_buffers() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let bias = f32_input(&mut g, "bias", &[2])?;
    let shifted = g.add(x, bias)?;
    let negated = g.neg(x)?;
    let y = g.sub(negated, shifted)?;
    g.output("y", y)?;

    let plan = plan(&device_with(&[chain_kernel()]), &g)?;
    assert_eq!(programs(&plan), ["add(0,1);neg(0);sub(3,2)"]);
    assert_eq!(listing(&plan), ["chain: %0 = x, bias"]);
    assert_eq!(plan.origin(&plan.launches()[0]).op, "sub");
    Ok(())
}

#[test]
fn a_result_with_several_readers_in_one_group_is_fused() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let shared = g.neg(x)?;
    let magnitude = g.abs(shared)?;
    let y = g.add(shared, magnitude)?;
    assert_eq!(fused(g, y)?, ["neg(0);abs(1);add(1,2)"]);
    Ok(())
}

#[test]
fn nothing_is_fused_unless_a_kernel_accepts_the_chain() -> Result<()> {
    let graph = three_unary_ops()?;
    for kernels in [&[][..], &[chain_kernel().declining()], &[chain_kernel().bounded()]] {
        assert_eq!(programs(&plan(&device_with(kernels), &graph)?), ["neg", "abs", "sqrt"]);
    }
    Ok(())
}

#[test]
fn a_pinned_kernel_keeps_its_launch() -> Result<()> {
    let options = CompileOptions::new().pin("reference/neg");
    let plan = compiler::compile(&device_with(&[chain_kernel()]), &three_unary_ops()?, &options)?;
    assert_eq!(programs(&plan), ["neg", "abs(0);sqrt(1)"]);
    Ok(())
}

#[test]
fn a_kernel_that_outranks_the_chain_kernel_keeps_its_launch() -> Result<()> {
    let device = device_with(&[chain_kernel(), FakeKernel::new("fast-sqrt", "sqrt", 1)]);
    assert_eq!(programs(&plan(&device, &three_unary_ops()?)?), ["neg(0);abs(1)", "fast-sqrt"]);
    Ok(())
}

#[test]
fn traced_nodes_are_not_fused() -> Result<()> {
    let options = CompileOptions::new().trace_nodes(true);
    let plan = compiler::compile(&device_with(&[chain_kernel()]), &three_unary_ops()?, &options)?;
    assert_eq!(programs(&plan), ["neg", "abs", "sqrt"]);
    Ok(())
}

#[test]
fn an_output_is_not_fused_away() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let negated = g.neg(x)?;
    let flat = g.flatten(negated)?;
    g.output("flat", flat)?;
    let y = g.abs(negated)?;
    assert_eq!(fused(g, y)?, ["neg", "abs"]);
    Ok(())
}

#[test]
fn the_next_value_of_a_state_is_not_fused_away() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let state = g.state("state", DType::F32, [2, 2])?;
    let negated = g.neg(x)?;
    g.assign(state, negated)?;
    let y = g.abs(negated)?;
    assert_eq!(fused(g, y)?, ["neg", "abs"]);
    Ok(())
}

#[test]
fn a_result_that_an_unfusible_launch_reads_is_not_fused() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let negated = g.neg(x)?;
    let transposed = g.transpose(negated, &[1, 0])?;
    let y = g.add(negated, transposed)?;
    assert_eq!(fused(g, y)?, ["neg", "transpose", "add"]);
    Ok(())
}

#[test]
fn a_result_that_two_groups_read_is_not_computed_twice() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let shared = g.neg(x)?;
    let magnitude = g.abs(shared)?;
    g.output("magnitude", magnitude)?;
    let y = g.sqrt(shared)?;
    assert_eq!(fused(g, y)?, ["neg", "abs", "sqrt"]);
    Ok(())
}

#[test]
fn a_result_that_is_broadcast_is_not_fused() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let row = f32_input(&mut g, "row", &[2])?;
    let negated = g.neg(row)?;
    let y = g.add(x, negated)?;
    assert_eq!(fused(g, y)?, ["neg", "add"]);
    Ok(())
}

#[test]
fn a_result_that_is_read_through_a_view_is_not_fused() -> Result<()> {
    // The producer has the root's shape, so only the view stands in the way.
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[1, 4])?;
    let negated = g.neg(x)?;
    let flat = g.flatten(negated)?;
    let y = g.add(x, flat)?;
    assert_eq!(fused(g, y)?, ["neg", "add"]);
    Ok(())
}

#[test]
fn a_launch_that_frees_memory_is_not_sunk_past_an_unfusible_one() -> Result<()> {
    // `add` reads two temporaries. A transpose comes either before it, or between it and its consumer.
    let build = |transpose_between: bool| {
        let (mut g, x) = graph_with_input()?;
        let first = g.matmul(x, x)?;
        let second = g.matmul(first, x)?;
        let early = g.transpose(x, &[1, 0])?;
        let sum = g.add(first, second)?;
        let late = g.transpose(x, &[1, 0])?;
        let y = g.mul(sum, if transpose_between { late } else { early })?;
        fused(g, y)
    };
    assert_eq!(build(true)?, ["matmul", "matmul", "add", "transpose", "mul"]);
    assert_eq!(build(false)?, ["matmul", "matmul", "transpose", "add(0,1);mul(3,2)"]);
    Ok(())
}

#[test]
fn a_launch_that_frees_no_memory_is_sunk_past_an_unfusible_one() -> Result<()> {
    let (mut g, x) = graph_with_input()?;
    let product = g.matmul(x, x)?;
    let sum = g.add(product, x)?;
    let transposed = g.transpose(x, &[1, 0])?;
    let y = g.mul(sum, transposed)?;
    assert_eq!(fused(g, y)?, ["matmul", "transpose", "add(0,1);mul(3,2)"]);
    Ok(())
}

/// How many ops each launch computes.
fn op_counts(programs: &[String]) -> Vec<usize> {
    programs.iter().map(|program| program.split(';').count()).collect()
}

#[test]
fn a_group_has_at_most_16_ops() -> Result<()> {
    let (mut g, mut y) = graph_with_input()?;
    for _ in 0..18 {
        y = g.neg(y)?;
    }
    assert_eq!(op_counts(&fused(g, y)?), [2, 16]);
    Ok(())
}

#[test]
fn a_group_has_at_most_6_inputs() -> Result<()> {
    let (mut g, mut y) = graph_with_input()?;
    for number in 0..7 {
        let term = f32_input(&mut g, &format!("term{number}"), &[2, 2])?;
        y = g.add(y, term)?;
    }
    assert_eq!(op_counts(&fused(g, y)?), [2, 5]);
    Ok(())
}

#[test]
fn a_group_has_at_most_3_composite_ops() -> Result<()> {
    let (mut g, mut y) = graph_with_input()?;
    for _ in 0..5 {
        y = g.exp(y)?;
    }
    g.output("y", y)?;
    let device = device_with(&[chain_kernel(), FakeKernel::new("exp", "exp", 0)]);
    assert_eq!(op_counts(&programs(&plan(&device, &g)?)), [2, 3]);
    Ok(())
}
