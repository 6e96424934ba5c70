//! Sums of products, which gradients are full of. As single ops, a kernel need not store the products.

use super::formula::Formula;
use super::prelude::*;

/// `sum(a * b)` along the last axis, by rule 4 (sum).
fn mul_sum(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    ensure!(call.inputs()[0] == call.inputs()[1], "the shapes differ");
    let products = g.mul(inputs[0], inputs[1])?;
    Ok(vec![g.op("sum", &[products], call.attrs())?])
}

/// `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`: the gradient of a linear layer's weight, sequence by sequence.
fn add_products(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let [total, a, b] = [0, 1, 2].map(|input| call.inputs()[input].shape());
    let fits = matches!(
        (total, a, b),
        (&[m, n], &[sequences, k, columns], _) if columns == m && b == [sequences, k, n]
    );
    ensure!(fits, "the shapes must be [M, N], [S, K, M] and [S, K, N]");
    let products = g.op("matmul", &inputs[1..], &Attrs::new().with("transpose_a", true))?;
    // Scattering every product to the only row of a table adds them in ascending order.
    let table = g.reshape(inputs[0], &[1, total[0], total[1]])?;
    let ids = g.full(&[a[0]], 0)?;
    let sum = g.scatter_add(table, ids, products)?;
    Ok(vec![g.reshape(sum, total)?])
}

fn add_products_cost(call: &Call) -> Cost {
    let a = &call.inputs()[1];
    let columns = call.inputs()[0].shape()[1];
    Cost::of_one_pass(call).with_products(a.len() as f64 * columns as f64)
}

const MUL_SUM_ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("keepdims", AttrKind::Bool).or("false")];

register_op! {
    const { Formula::new("mul_sum", 2..=2, mul_sum).with_attributes(MUL_SUM_ATTRIBUTES) },
    const {
        Formula::new("add_products", 3..=3, add_products)
            .with_in_place(1)
            .with_cost(add_products_cost)
    },
}
