//! Which launches join into chains.

use isobit::{Attrs, CompileOptions, DType, Device, Graph, Ops, Result, Tensor, Value};

use crate::{assert_error, cpu};

/// The plan for a graph of a `[2, 3]` and a `[3]` input, with each chain as its program.
fn plan(
    options: CompileOptions,
    build: impl Fn(&mut Graph, Value, Value) -> Result<Vec<Value>>,
) -> Result<Vec<String>> {
    let mut g = Graph::new();
    let (x, row) = (g.input("x", DType::F32, [2, 3])?, g.input("row", DType::F32, [3])?);
    for (i, output) in build(&mut g, x, row)?.into_iter().enumerate() {
        g.output(&i.to_string(), output)?;
    }
    let program = cpu().compile_with(&g, &options)?;
    let text = program.plan().to_string();
    let launch = |(line, kernel): (&str, String)| {
        line.split_once("{program=")
            .map_or(kernel, |(_, rest)| rest.split('}').next().unwrap().into())
    };
    Ok(text.lines().skip(1).zip(program.plan().kernels()).map(launch).collect())
}

fn gated(g: &mut Graph, x: Value, row: Value) -> Result<Vec<Value>> {
    let sum = g.add(x, row)?;
    let gate = g.tanh(sum)?;
    Ok(vec![g.mul(gate, sum)?])
}

#[test]
fn launches_join_unless_a_result_is_needed_elsewhere_or_a_kernel_is_pinned() -> Result<()> {
    let plain = CompileOptions::new;
    assert_eq!(plan(plain(), gated)?, ["add(0,1);tanh(2);mul(3,2)"]);
    assert_eq!(plan(plain().pin("cpu/tanh"), gated)?, ["cpu/add", "cpu/tanh", "cpu/mul"]);
    assert_eq!(plan(plain().trace_nodes(true), gated)?, ["cpu/add", "cpu/tanh", "cpu/mul"]);
    let also_summed = |g: &mut Graph, x, row| {
        let sum = g.add(x, row)?;
        let (gate, total) = (g.tanh(sum)?, g.sum(sum, -1)?);
        Ok(vec![g.mul(gate, sum)?, total])
    };
    assert_eq!(plan(plain(), also_summed)?, ["cpu/add", "cpu/sum", "tanh(0);mul(1,0)"]);
    Ok(())
}

#[test]
fn a_broadcast_or_reshaped_result_is_computed_once_on_its_own() -> Result<()> {
    let broadcast = |g: &mut Graph, x, row| g.exp(row).and_then(|row| Ok(vec![g.add(x, row)?]));
    assert_eq!(plan(CompileOptions::new(), broadcast)?, ["cpu/exp", "cpu/add"]);
    let reshaped = |g: &mut Graph, x, _| {
        let power = g.exp(x)?;
        let turned = g.reshape(power, &[3, 2])?;
        Ok(vec![g.tanh(turned)?])
    };
    assert_eq!(plan(CompileOptions::new(), reshaped)?, ["cpu/exp", "cpu/tanh"]);
    Ok(())
}

#[test]
fn a_running_sum_is_not_delayed_until_all_its_terms_are_in_memory() -> Result<()> {
    let sum = |g: &mut Graph, x, _| {
        let first = g.softmax(x, -1)?;
        let second = g.log_softmax(x, -1)?;
        let sum = g.add(first, second)?;
        let third = g.op("max", &[x], &isobit::Attrs::new().with("keepdims", true))?;
        Ok(vec![g.add(sum, third)?])
    };
    assert_eq!(
        plan(CompileOptions::new(), sum)?,
        ["cpu/softmax", "cpu/log_softmax", "cpu/add", "cpu/max", "cpu/add"]
    );
    Ok(())
}

#[test]
fn a_long_run_is_cut_at_the_limits_of_a_chain() -> Result<()> {
    let deep = |g: &mut Graph, x, _| Ok(vec![(0..40).try_fold(x, |x, _| g.neg(x))?]);
    let links =
        |plan: Vec<String>| plan.iter().map(|chain| chain.split(';').count()).collect::<Vec<_>>();
    assert_eq!(links(plan(CompileOptions::new(), deep)?), [8, 16, 16]);
    let heavy = |g: &mut Graph, x, _| Ok(vec![(0..8).try_fold(x, |x, _| g.tanh(x))?]);
    assert_eq!(links(plan(CompileOptions::new(), heavy)?), [2, 3, 3]);
    let wide = |g: &mut Graph, x, _| {
        let add = |x, i| {
            let term = g.scalar(i as f32);
            g.add(x, term)
        };
        Ok(vec![(0..12).try_fold(x, add)?])
    };
    assert_eq!(links(plan(CompileOptions::new(), wide)?), [2, 5, 5]);
    Ok(())
}

#[test]
fn a_bad_program_is_an_error() -> Result<()> {
    for (program, words) in [
        ("neg(0);", "a link is empty"),
        ("neg 0", "is not a link"),
        ("sum(0)", "`sum` cannot be a link"),
        ("neg(1)", "`1` is not an operand: those so far are 0 to 0"),
        ("neg(0);abs(0)", "value 1 is never used"),
        ("add(0)", "takes 2 inputs"),
        ("neg(0,axis=1)", "axis"),
    ] {
        let attrs = Attrs::new().with("program", program);
        assert_error(
            Device::open("reference")?.eval("chain", &[Tensor::scalar(1.0)], &attrs),
            words,
        );
    }
    Ok(())
}
