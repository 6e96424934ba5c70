use isobit_core::{Constant, DType, Graph, Result, Source, Tensor, TensorType, Value};
use isobit_ops::Ops;

use super::SMALL_BYTES;
use crate::testing::{f32_input, kernel_names, plan, reference, vector};
use crate::{CompileOptions, Plan, compiler};

/// The graph of `y = x + build(constant)`.
fn added_to_input(
    constant: impl Into<Constant>,
    build: impl Fn(&mut Graph, Value) -> Result<Value>,
) -> Result<Graph> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[1])?;
    let constant = g.constant(constant);
    let term = build(&mut g, constant)?;
    let y = g.add(x, term)?;
    g.output("y", y)?;
    Ok(g)
}

/// The constant that the last launch adds.
fn added_constant(plan: &Plan) -> Constant {
    let value = plan.launches().last().unwrap().inputs[1];
    let Ok(Source::Constant(constant)) = plan.schedule.graph.source(value) else {
        panic!("{plan}")
    };
    constant.clone()
}

fn large() -> Result<TensorType> {
    TensorType::new(DType::F32, [SMALL_BYTES])
}

#[test]
fn nodes_on_constants_become_a_constant_with_the_references_bits() -> Result<()> {
    let values = vector(&[0.3, -7.0, f32::NAN]);
    let graph = added_to_input(values.clone(), |g, constant| g.exp(constant))?;
    let plan = plan(&reference(), &graph)?;
    assert_eq!(kernel_names(&plan), ["add"]);
    let expected = reference().eval("exp", &[values], &Default::default())?;
    assert_eq!(added_constant(&plan).load()?, expected[0]);
    Ok(())
}

#[test]
fn a_result_that_is_wholly_constant_is_computed_by_the_device() -> Result<()> {
    let mut g = Graph::new();
    let constant = g.constant(vector(&[4.0]));
    let root = g.sqrt(constant)?;
    let y = g.neg(root)?;
    g.output("y", y)?;
    assert_eq!(kernel_names(&plan(&reference(), &g)?), ["sqrt", "neg"]);
    Ok(())
}

#[test]
fn a_pinned_kernel_is_not_folded_away() -> Result<()> {
    let graph = added_to_input(vector(&[1.0]), |g, constant| g.neg(constant))?;
    let options = CompileOptions::new().pin("reference/neg");
    assert_eq!(kernel_names(&compiler::compile(&reference(), &graph, &options)?), ["neg", "add"]);
    Ok(())
}

#[test]
fn a_large_broadcast_is_not_kept() -> Result<()> {
    let graph = added_to_input(vector(&[1.0]), |g, one| g.broadcast_to(one, &[SMALL_BYTES]))?;
    assert_eq!(kernel_names(&plan(&reference(), &graph)?), ["broadcast_to", "add"]);
    Ok(())
}

#[test]
fn a_large_constant_is_not_read_while_planning() -> Result<()> {
    let unreadable = Constant::lazy(large()?, || panic!("it was read"));
    let graph = added_to_input(unreadable, |g, constant| g.neg(constant))?;
    assert_eq!(kernel_names(&plan(&reference(), &graph)?), ["add"]);
    Ok(())
}

#[test]
fn two_programs_share_a_large_result_only_if_they_compute_the_same() -> Result<()> {
    let weight = Constant::from(Tensor::zeros(large()?)?);
    let shifted_by = |shift: f32| {
        let graph = added_to_input(&weight, |g, weight| {
            let shift = g.scalar(shift);
            g.add(weight, shift)
        })?;
        Ok(added_constant(&plan(&reference(), &graph)?))
    };
    let [first, again, other] = [1.0, 1.0, 2.0].map(|shift| -> Result<_> { shifted_by(shift) });
    let (first, other) = (first?, other?);
    assert_eq!(first.id(), again?.id());
    assert_eq!(first.load()?.values::<f32>()?[0], 1.0);
    assert_eq!(other.load()?.values::<f32>()?[0], 2.0);
    Ok(())
}

#[test]
fn a_large_product_is_left_to_the_device() -> Result<()> {
    let matrix = Tensor::zeros(TensorType::new(DType::F32, [512, 512])?)?;
    let graph = added_to_input(matrix, |g, matrix| g.matmul(matrix, matrix))?;
    assert_eq!(kernel_names(&plan(&reference(), &graph)?), ["matmul", "add"]);
    Ok(())
}

#[test]
fn a_small_part_of_a_large_constant_is_not_folded() -> Result<()> {
    for (len, expected) in [(SMALL_BYTES / 3, &["add"][..]), (SMALL_BYTES / 100, &["slice", "add"])]
    {
        let graph =
            added_to_input(Tensor::zeros(large()?)?, |g, whole| g.slice(whole, 0, 0, len as i64))?;
        assert_eq!(kernel_names(&plan(&reference(), &graph)?), expected);
    }
    Ok(())
}
