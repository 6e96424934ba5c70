use isobit_core::{DType, Graph, Result, Tensor, TensorType, Value};
use isobit_ops::{Ops, expression};

use crate::testing::{FakeKernel, device_with, f32_input, kernel_names, listing, plan};
use crate::{CompileOptions, Device, Plan, compiler};

fn device() -> Device {
    let ops = ["chain", "silu", "linears", "linear_chain"];
    device_with(&ops.map(|op| FakeKernel::new(op, op, 0)))
}

/// A graph, its `x` of `[2, 32]`, and the products of that with weights of these widths.
fn layers<const N: usize>(widths: [usize; N]) -> Result<(Graph, Value, [Value; N])> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[2, 32])?;
    let mut products = [x; N];
    for (number, width) in widths.into_iter().enumerate() {
        let weight = f32_input(&mut g, &format!("w{number}"), &[width, 32])?;
        products[number] = g.linear(x, weight)?;
    }
    Ok((g, x, products))
}

fn planned(mut g: Graph, outputs: &[Value]) -> Result<Plan> {
    for (number, &output) in outputs.iter().enumerate() {
        g.output(&number.to_string(), output)?;
    }
    plan(&device(), &g)
}

#[test]
fn up_to_three_layers_of_one_input_are_one_launch() -> Result<()> {
    let (g, _, products) = layers([8, 4, 4, 5])?;
    assert_eq!(
        listing(&planned(g, &products)?),
        ["linears: %0, %1, %2 = x, w0, w1, w2", "matmul: %3 = x, w3"]
    );
    Ok(())
}

#[test]
fn a_gate_joins_both_its_layers_in_their_order() -> Result<()> {
    let (mut g, x, [up, gate]) = layers([32, 32])?;
    let y = expression!(g, add(x, mul(silu(gate), up)));
    let plan = planned(g, &[y])?;
    assert_eq!(listing(&plan), ["linear_chain: %0 = x, w0, w1, x"]);
    assert_eq!(plan.launches()[0].call.attr::<&str>("program")?, "silu(1);mul(3,0);add(2,4)");
    assert_eq!(plan.origin(&plan.launches()[0]).op, "matmul");
    Ok(())
}

#[test]
fn a_product_that_is_read_elsewhere_stays_out_of_the_chain() -> Result<()> {
    let (mut g, _, [a, b]) = layers([4, 4])?;
    let y = g.mul(a, b)?;
    assert_eq!(kernel_names(&planned(g.clone(), &[y, a])?), ["matmul", "linear_chain"]);
    assert_eq!(kernel_names(&planned(g, &[y, b])?), ["linears", "mul"]);
    Ok(())
}

#[test]
fn a_layer_whose_weight_is_an_earlier_product_waits_for_it() -> Result<()> {
    let (mut g, x, [weight]) = layers([32])?;
    let y = g.linear(x, weight)?;
    assert_eq!(kernel_names(&planned(g, &[y])?), ["matmul", "matmul"]);
    Ok(())
}

#[test]
fn int8_layers_fuse_only_with_each_other() -> Result<()> {
    let (mut g, x, [float]) = layers([4])?;
    let mut outputs = vec![float];
    for dtype in [DType::Q4_0, DType::Q8_0] {
        let weight = g.constant(Tensor::zeros(TensorType::new(dtype, [4, 32])?)?);
        outputs.push(g.linear_int8(x, weight)?);
    }
    let plan = planned(g, &outputs)?;
    assert_eq!(kernel_names(&plan), ["matmul", "linears"]);
    assert!(plan.launches()[1].call.attr::<bool>("int8")?);
    Ok(())
}

#[test]
fn a_pinned_matmul_keeps_its_launches() -> Result<()> {
    let (mut g, _, [a, b]) = layers([4, 4])?;
    let y = g.mul(a, b)?;
    g.output("y", y)?;
    let plan = compiler::compile(&device(), &g, &CompileOptions::new().pin("reference/matmul"))?;
    assert_eq!(kernel_names(&plan), ["matmul", "matmul", "mul"]);
    Ok(())
}
