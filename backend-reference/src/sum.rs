//! Rule 4: the sum. Integer sums wrap, so they have no order.

use isobit_core::{DType, Result, register_kernel};
use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::driver::{Operands, Primitive};

/// The bits of the op `sum` on one row. Adding in order gives others.
pub fn sum(values: &[f32]) -> f32 {
    if values.len() > SUM_BLOCK {
        return sum(&values.chunks(SUM_BLOCK).map(sum).collect::<Vec<_>>());
    }
    let mut lanes = [0.0; SUM_LANES];
    for (i, value) in values.iter().enumerate() {
        lanes[i % SUM_LANES] += value;
    }
    for width in [16, 8, 4, 2, 1] {
        for j in 0..width {
            lanes[j] += lanes[j + width];
        }
    }
    lanes[0]
}

fn sum_rows(operands: &mut Operands<'_>) -> Result<()> {
    let n = operands.call.inputs()[0].row_len();
    if operands.dtype(0) == DType::I32 {
        let x = operands.input::<i32>(0);
        return operands.fill(|row| x[row * n..][..n].iter().copied().fold(0, i32::wrapping_add));
    }
    let x = operands.input::<f32>(0);
    operands.fill(|row| sum(&x[row * n..][..n]))
}

fn cumsum(operands: &mut Operands<'_>) -> Result<()> {
    let (n, x) = (operands.call.inputs()[0].row_len(), operands.input::<i32>(0));
    let mut total = 0;
    operands.fill(|i| {
        total = if i % n == 0 { x[i] } else { x[i].wrapping_add(total) };
        total
    })
}

register_kernel!(Primitive("sum", sum_rows), Primitive("cumsum", cumsum));
