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

/// The most elements of products that the decomposition of `add_products` holds at once, unless one product has more.
const MAX_HELD_ELEMENTS: usize = 1 << 22;

/// `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`: the gradient of a linear layer's weight, sequence by sequence.
///
/// Large products are computed and added one at a time, and small ones in groups, which saves launches. The additions
/// are in ascending order either way, so the grouping changes no bit.
fn add_products(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let group = MAX_HELD_ELEMENTS / call.inputs()[0].len().max(1);
    add_products_in_groups(g, call, inputs, group.max(1))
}

/// The form that autograd differentiates. Its nodes join the user's graph, whose hash is fixed, so all the sequences
/// are one group wherever their products fit a tensor.
fn add_products_to_differentiate(
    g: &mut Graph,
    call: &Call,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let group = TensorType::MAX_ELEMENTS / call.inputs()[0].len().max(1);
    add_products_in_groups(g, call, inputs, group)
}

fn add_products_in_groups(
    g: &mut Graph,
    call: &Call,
    inputs: &[Value],
    group: usize,
) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let [total, a, b] = [0, 1, 2].map(|input| call.inputs()[input].shape());
    let fits = matches!(
        (total, a, b),
        (&[m, n], &[sequences, k, columns], _) if columns == m && b == [sequences, k, n]
    );
    ensure!(fits, "the shapes must be [M, N], [S, K, M] and [S, K, N]");
    let sequences = a[0];

    let mut sum = inputs[0];
    for start in (0..sequences.max(1)).step_by(group) {
        let end = sequences.min(start + group);
        // A slice of all the sequences adds no node.
        let left = g.slice(inputs[1], 0, start as i64, end as i64)?;
        let right = g.slice(inputs[2], 0, start as i64, end as i64)?;
        let products = g.op("matmul", &[left, right], &Attrs::new().with("transpose_a", true))?;
        // Scattering every product to the only row of a table adds them in ascending order, in place.
        let table = g.reshape(sum, &[1, total[0], total[1]])?;
        let ids = g.full(&[end - start], 0)?;
        let table = g.scatter_add(table, ids, products)?;
        sum = g.reshape(table, total)?;
    }
    Ok(vec![sum])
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
            .with_differentiated_body(add_products_to_differentiate)
            .with_cost(add_products_cost)
    },
}
