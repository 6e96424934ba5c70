use isobit_core::{DType, Graph, Result, Tensor, TensorType, Value};
use isobit_ops::{Ops, Window, expression};

use crate::testing::{FakeKernel, device_with, f32_input, kernel_names, listing, plan};
use crate::{CompileOptions, Device, Plan, compiler};

fn device() -> Device {
    let ops = ["chain", "relu", "conv", "matmul_chain", "conv_chain"];
    device_with(&ops.map(|op| FakeKernel::new(op, op, 0)))
}

/// A graph, and its product of `[6, 4]`.
fn product() -> Result<(Graph, Value)> {
    let mut g = Graph::new();
    let a = f32_input(&mut g, "a", &[6, 5])?;
    let b = f32_input(&mut g, "b", &[5, 4])?;
    let product = g.matmul(a, b)?;
    Ok((g, product))
}

fn planned(mut graph: Graph, y: Value) -> Result<Plan> {
    graph.output("y", y)?;
    plan(&device(), &graph)
}

#[test]
fn a_bias_and_an_activation_join_the_product_which_becomes_value_0() -> Result<()> {
    let (mut g, product) = product()?;
    let bias = f32_input(&mut g, "bias", &[4])?;
    let y = expression!(g, relu(sub(bias, product)));
    let plan = planned(g, y)?;
    assert_eq!(listing(&plan), ["matmul_chain: %0 = a, b, bias"]);
    assert_eq!(plan.launches()[0].call.attr::<&str>("program")?, "sub(1,0);relu(2)");
    assert_eq!(plan.origin(&plan.launches()[0]).op, "matmul");
    Ok(())
}

#[test]
fn a_convolution_takes_its_bias_past_the_launches_of_a_shortcut() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[1, 2, 5])?;
    let mut branches = Vec::new();
    for name in ["main", "shortcut"] {
        let weight = f32_input(&mut g, name, &[3, 2, 1])?;
        let bias = f32_input(&mut g, &format!("{name} bias"), &[3, 1])?;
        let product = g.conv(x, weight, &Window::new(), 1)?;
        branches.push(g.add(product, bias)?);
    }
    let y = g.add(branches[0], branches[1])?;
    assert_eq!(kernel_names(&planned(g, y)?), ["conv_chain"; 2]);
    Ok(())
}

#[test]
fn through_a_reshape_an_operand_joins_only_if_it_broadcasts_to_the_product() -> Result<()> {
    let cases: [(&[usize], &[&str]); 3] =
        [(&[4], &["matmul_chain"]), (&[2, 3, 1], &["matmul_chain"]), (&[3, 1], &["matmul", "add"])];
    for (shape, expected) in cases {
        let (mut g, product) = product()?;
        let view = g.reshape(product, &[2, 3, 4])?;
        let operand = f32_input(&mut g, "operand", shape)?;
        let y = g.add(view, operand)?;
        assert_eq!(kernel_names(&planned(g, y)?), expected, "{shape:?}");
    }
    Ok(())
}

#[test]
fn a_product_of_blocks_stays_since_the_fused_op_would_not_read_them() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[2, 32])?;
    let weight = g.constant(Tensor::zeros(TensorType::new(DType::Q4_0, [4, 32])?)?);
    let product = g.linear(x, weight)?;
    let y = g.relu(product)?;
    assert_eq!(kernel_names(&planned(g, y)?), ["matmul", "relu"]);
    Ok(())
}

#[test]
fn a_product_that_is_also_an_output_stays() -> Result<()> {
    let (mut g, product) = product()?;
    g.output("product", product)?;
    let y = g.neg(product)?;
    assert_eq!(kernel_names(&planned(g, y)?), ["matmul", "neg"]);
    Ok(())
}

#[test]
fn a_result_of_another_type_or_size_stays() -> Result<()> {
    let (mut g, x) = product()?;
    let y = expression!(g, less(x, 0.0));
    assert_eq!(kernel_names(&planned(g, y)?), ["matmul", "less"]);

    let (mut g, x) = product()?;
    let wider = f32_input(&mut g, "wider", &[2, 6, 4])?;
    let y = g.add(x, wider)?;
    assert_eq!(kernel_names(&planned(g, y)?), ["matmul", "add"]);
    Ok(())
}

#[test]
fn a_matmul_kernel_that_was_pinned_or_outranks_the_fused_one_stays() -> Result<()> {
    let (mut g, product) = product()?;
    let y = g.neg(product)?;
    g.output("y", y)?;
    let options = CompileOptions::new().pin("reference/matmul");
    assert_eq!(kernel_names(&compiler::compile(&device(), &g, &options)?), ["matmul", "neg"]);

    let kernels =
        [FakeKernel::new("fused", "matmul_chain", 0), FakeKernel::new("own", "matmul", 1)];
    assert_eq!(kernel_names(&plan(&device_with(&kernels), &g)?), ["own", "neg"]);
    Ok(())
}
