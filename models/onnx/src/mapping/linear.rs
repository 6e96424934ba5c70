//! Matrix products.

use super::prelude::*;
use super::{Mapping, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("MatMul", 1, 2, "", "`matmul`, for floats", Float(matmul)),
    op("Gemm", 7, 3, "alpha beta transA transB", "`matmul(A, B) * alpha + C * beta`, for floats. With a `beta` of 0, C is not read", Float(gemm)),
];

fn matmul(g: &mut Builder<'_>, n: &Node<'_>, a: Value) -> Result<Value> {
    Node::expect_alike(n.input(0)?, n.input(1)?)?;
    let b = g.value(n.input(1)?)?;
    g.matmul(a, b)
}

fn scaled(g: &mut Builder<'_>, x: Value, factor: f32) -> Result<Value> {
    Ok(if factor == 1.0 { x } else { expression!(g, mul(x, [factor])) })
}

fn gemm(g: &mut Builder<'_>, n: &Node<'_>, a: Value) -> Result<Value> {
    ensure!(n.input(1)?.rank() == 2, "B must be a matrix");
    Node::expect_alike(n.input(0)?, n.input(1)?)?;
    let b = g.value(n.input(1)?)?;
    let attrs = Attrs::new()
        .with("transpose_a", n.flag("transA", false)?)
        .with("transpose_b", n.flag("transB", false)?);
    let product = g.op("matmul", &[a, b], &attrs)?;
    let product = scaled(g, product, n.float("alpha", 1.0)?)?;
    let beta = n.float("beta", 1.0)?;
    let Some(c) = n.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    shape::expect_broadcast(&c.shape, &g.shape(product)?)?;
    let c = g.value(c)?;
    let c = scaled(g, c, beta)?;
    g.add(product, c)
}
