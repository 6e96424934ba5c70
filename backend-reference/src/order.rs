//! Rule 7: extremes, ties, the order of `scatter_add`, and random bits.

use std::cmp::Ordering;

use isobit_core::{DType, Result, register_kernel};
use isobit_ops::host::philox;
use isobit_ops::shape;

use crate::driver::{Operands, Primitive};

/// NaN is above everything, and -0 is below +0.
fn compare(a: f32, b: f32) -> Ordering {
    if a.is_nan() || b.is_nan() { a.is_nan().cmp(&b.is_nan()) } else { a.total_cmp(&b) }
}

pub(crate) fn maximum(a: f32, b: f32) -> f32 {
    if compare(a, b).is_lt() { b } else { a }
}

pub(crate) fn minimum(a: f32, b: f32) -> f32 {
    -maximum(-a, -b)
}

fn extreme(
    operands: &mut Operands<'_>,
    float: fn(f32, f32) -> f32,
    int: fn(i32, i32) -> i32,
) -> Result<()> {
    fn fold<T: bytemuck::Pod>(operands: &mut Operands<'_>, pick: fn(T, T) -> T) -> Result<()> {
        let (n, x) = (operands.call.inputs()[0].row_len(), operands.input::<T>(0));
        operands.fill(|row| x[row * n..][..n].iter().copied().fold(x[row * n], pick))
    }
    if operands.dtype(0) == DType::I32 { fold(operands, int) } else { fold(operands, float) }
}

fn argmax(operands: &mut Operands<'_>) -> Result<()> {
    let n = operands.call.inputs()[0].row_len();
    let (floats, ints, is_int) =
        (operands.input::<f32>(0), operands.input::<i32>(0), operands.dtype(0) == DType::I32);
    let above = |i: usize, j: usize| {
        if is_int { ints[i] > ints[j] } else { compare(floats[i], floats[j]).is_gt() }
    };
    operands.fill(|row| {
        (0..n).fold(0, |best, i| if above(row * n + i, row * n + best) { i } else { best }) as i32
    })
}

fn top_k(operands: &mut Operands<'_>) -> Result<()> {
    let (n, k) = (operands.call.inputs()[0].row_len(), operands.call.outputs()[0].row_len());
    for (row, x) in operands.input::<f32>(0).chunks(n).enumerate() {
        let mut order: Vec<usize> = (0..n).collect();
        // The sort is stable, so ties keep the lower index first.
        order.sort_by(|&i, &j| compare(x[j], x[i]));
        for (place, &i) in order[..k].iter().enumerate() {
            operands.output(0)[row * k + place] = x[i];
            operands.output(1)[row * k + place] = i as i32;
        }
    }
    Ok(())
}

fn scatter_add(operands: &mut Operands<'_>) -> Result<()> {
    fn by<T: bytemuck::Pod>(operands: &mut Operands<'_>, add: fn(T, T) -> T) -> Result<()> {
        let (_, rows, width) = shape::around(operands.call.inputs()[0].shape(), 0);
        let (ids, source) = (operands.input::<i32>(1), operands.input::<T>(2));
        let table = operands.output::<T>(0);
        for (i, &value) in source.iter().enumerate() {
            let place = ids[i / width].rem_euclid(rows as i32) as usize * width + i % width;
            table[place] = add(table[place], value);
        }
        Ok(())
    }
    if operands.dtype(0) == DType::I32 {
        by(operands, i32::wrapping_add)
    } else {
        by(operands, |a: f32, b| a + b)
    }
}

fn random_bits(operands: &mut Operands<'_>) -> Result<()> {
    let (count, keys) = (operands.call.outputs()[0].row_len(), operands.input::<[i32; 4]>(0));
    operands.fill(|i| philox(keys[i / count], (i % count / 4) as u32)[i % count % 4])
}

register_kernel! {
    Primitive("max", |operands| extreme(operands, maximum, i32::max)),
    Primitive("min", |operands| extreme(operands, minimum, i32::min)),
    Primitive("argmax", argmax),
    Primitive("top_k", top_k),
    Primitive("scatter_add", scatter_add),
    Primitive("random_bits", random_bits),
}
