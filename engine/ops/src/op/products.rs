//! Sums of products, which gradients are full of. As ops they let a kernel skip the products' memory.

use super::formula::Formula;
use super::prelude::*;

/// `sum(a * b)` along the last axis, by rule 4.
fn mul_sum(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    ensure!(call.inputs()[0] == call.inputs()[1], "the shapes differ");
    let products = g.mul(inputs[0], inputs[1])?;
    Ok(vec![g.op("sum", &[products], call.attrs())?])
}

/// `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`: a linear layer's gradient, sequence by sequence.
fn add_products(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let [total, a, b] = [0, 1, 2].map(|input| call.inputs()[input].shape());
    let fits = matches!((total, a, b), ([m, n], [s, k, am], [bs, bk, bn]) if (m, n, s, k) == (am, bn, bs, bk));
    ensure!(fits, "the shapes must be [M, N], [S, K, M] and [S, K, N]");
    let products = g.op("matmul", &inputs[1..], &Attrs::new().with("transpose_a", true))?;
    let (row, first) = (g.reshape(inputs[0], &[1, total[0], total[1]])?, g.full(&[a[0]], 0)?);
    let sum = g.scatter_add(row, first, products)?;
    Ok(vec![g.reshape(sum, total)?])
}

fn products(call: &Call) -> Cost {
    let (a, columns) = (&call.inputs()[1], call.inputs()[0].shape()[1]);
    Cost::of_one_pass(call).with_products(a.len() as f64 * columns as f64)
}

register_op! {
    const {
        Formula::new("mul_sum", 2..=2, mul_sum)
            .with(const { &[AttrSpec::new("keepdims", AttrKind::Bool).or("false")] })
    },
    const { Formula::new("add_products", 3..=3, add_products).changing(1).costing(products) },
}
