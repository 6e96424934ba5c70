//! The ops that fuse a step's launches, from the truths of their parts.

use isobit_core::{Attrs, DType, Tensor};

use super::{Array, chain, element, indices};

/// Output number `which`, if the op is one of them.
pub(super) fn output(
    op: &str,
    x: &[Array],
    attrs: &Attrs,
    which: usize,
    output: &Tensor,
) -> Option<Vec<f64>> {
    match op {
        "linears" => Some(product(&x[0], &x[1 + which], attrs)?.values),
        "linear_transpose" => Some(whole("matmul", x, attrs, output.shape())?.values),
        "linear_chain" => {
            let (weights, operands) = x[1..].split_at(attrs.get("weights").unwrap_or(1));
            let products = weights.iter().map(|weight| product(&x[0], weight, attrs));
            let values = [products.collect::<Option<_>>()?, operands.to_vec()].concat();
            chain(attrs.get("program").ok()?, &values, DType::F32, output)
        }
        "paged_rope_write" => Some(paged_rope_write(x, which)?.values),
        _ => None,
    }
}

fn whole(op: &str, x: &[Array], attrs: &Attrs, shape: &[usize]) -> Option<Array> {
    let values = indices(shape).map(|index| element(op, x, attrs, &index));
    Some(Array { shape: shape.to_vec(), values: values.collect::<Option<_>>()? })
}

fn product(x: &Array, weight: &Array, attrs: &Attrs) -> Option<Array> {
    let op = if attrs.get("int8") == Ok(true) { "linear_int8" } else { "matmul" };
    let shape = [x.shape[0], weight.shape[0]];
    whole(op, &[x.clone(), weight.clone()], &Attrs::new().with("transpose_b", true), &shape)
}

fn paged_rope_write(x: &[Array], which: usize) -> Option<Array> {
    let for_every_head = |table: &Array| Array {
        shape: vec![table.shape[0], 1, table.shape[1]],
        values: table.values.clone(),
    };
    let rotated = |rows: &Array| {
        let operands = [rows.clone(), for_every_head(&x[5]), for_every_head(&x[6])];
        whole("rope", &operands, &Attrs::new(), &rows.shape)
    };
    let rows = match which {
        0 => rotated(&x[3])?,
        1 => x[4].clone(),
        _ => return rotated(&x[2]),
    };
    whole("paged_write", &[x[which].clone(), rows, x[7].clone()], &Attrs::new(), &x[which].shape)
}
