use isobit_core::{DType, Graph, Result};
use isobit_ops::Ops;

use crate::testing::{f32_input, kernel_names, listing, plan, reference};
use crate::{CompileOptions, compiler};

/// `y = a · transpose(b)`, where both are `[2, 2, 2]`.
fn product_with_transposed(axes: &[usize]) -> Result<Graph> {
    let mut g = Graph::new();
    let a = f32_input(&mut g, "a", &[2, 2, 2])?;
    let b = f32_input(&mut g, "b", &[2, 2, 2])?;
    let b = g.transpose(b, axes)?;
    let y = g.matmul(a, b)?;
    g.output("y", y)?;
    Ok(g)
}

#[test]
fn a_transpose_of_the_last_two_axes_becomes_a_flag() -> Result<()> {
    let plan = plan(&reference(), &product_with_transposed(&[0, 2, 1])?)?;
    assert_eq!(listing(&plan), ["matmul: %0 = a, b"]);
    assert!(plan.launches()[0].call.attr::<bool>("transpose_b")?);
    Ok(())
}

#[test]
fn any_other_transpose_stays() -> Result<()> {
    for axes in [[1, 0, 2], [2, 1, 0], [1, 2, 0], [2, 0, 1]] {
        let plan = plan(&reference(), &product_with_transposed(&axes)?)?;
        assert_eq!(kernel_names(&plan), ["transpose", "matmul"], "{axes:?}");
    }
    Ok(())
}

#[test]
fn a_pinned_transpose_stays() -> Result<()> {
    let options = CompileOptions::new().pin("reference/transpose");
    let plan = compiler::compile(&reference(), &product_with_transposed(&[0, 2, 1])?, &options)?;
    assert_eq!(kernel_names(&plan), ["transpose", "matmul"]);
    Ok(())
}

#[test]
fn a_transpose_cancels_a_flag_and_a_narrow_operand_is_read_as_stored() -> Result<()> {
    let mut g = Graph::new();
    let a = f32_input(&mut g, "a", &[2, 3])?;
    let b = g.input("b", DType::BF16, [3, 5])?;
    let b = g.transpose(b, &[1, 0])?;
    let y = g.linear(a, b)?;
    g.output("y", y)?;
    let plan = plan(&reference(), &g)?;
    assert_eq!(listing(&plan), ["matmul: %0 = a, b"]);
    assert!(!plan.launches()[0].call.attr::<bool>("transpose_b")?);
    Ok(())
}

#[test]
fn a_cast_from_integers_stays() -> Result<()> {
    let mut g = Graph::new();
    let a = f32_input(&mut g, "a", &[2, 3])?;
    let b = g.input("b", DType::I32, [3, 5])?;
    let b = g.cast(b, DType::F32)?;
    let y = g.matmul(a, b)?;
    g.output("y", y)?;
    assert_eq!(kernel_names(&plan(&reference(), &g)?), ["cast", "matmul"]);
    Ok(())
}
