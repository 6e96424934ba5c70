//! Ops that find a table's rows by index.

use std::convert::identity;
use std::ops::Add;

use bytemuck::Pod;
use half::{bf16, f16};
use isobit::DType::{BF16, Bool, F16, F32, I32};
use isobit::Result;
use isobit::extend::{Lowering, Site, shape};

use super::panels::{LANES, Panels};
use super::{decline, lowering};

pub(super) fn gather(site: &Site<'_>) -> Result<Lowering> {
    let table = &site.call().inputs()[0];
    let (_, rows, width) = shape::around(table.shape(), 0);
    Ok(match table.dtype() {
        dtype if dtype.widened() == F32 && site.is_constant(0) => gather_packed(rows, width),
        F32 | I32 => gather_rows(rows, width, identity::<u32>),
        Bool => gather_rows(rows, width, identity::<u8>),
        F16 => gather_rows(rows, width, f16::to_f32),
        BF16 => gather_rows(rows, width, bf16::to_f32),
        dtype => return Err(decline(dtype)),
    })
}

pub(super) fn scatter_add(site: &Site<'_>) -> Result<Lowering> {
    let table = &site.call().inputs()[0];
    let (_, rows, width) = shape::around(table.shape(), 0);
    match table.dtype() {
        F32 => Ok(scatter_rows(rows, width, f32::add)),
        I32 => Ok(scatter_rows(rows, width, i32::wrapping_add)),
        dtype => Err(decline(dtype)),
    }
}

/// Asks for the layout of a transposed matmul weight, so that a tied embedding is stored once.
fn gather_packed(rows: usize, width: usize) -> Lowering {
    let panels = Panels { k: width, n: rows, strides: [1, width] };
    lowering(move |mut io| {
        for (y, &index) in io.output(0).chunks_mut(width).zip(io.input(1)) {
            let row = resolve(index, rows);
            for (y, line) in y.iter_mut().zip(panels.panel(io.input(0), 0, row / LANES)) {
                *y = line[row % LANES];
            }
        }
    })
    .with_layout(0, panels)
}

fn gather_rows<X: Pod, Y: Pod>(
    rows: usize,
    width: usize,
    widen: impl Fn(X) -> Y + Send + Sync + 'static,
) -> Lowering {
    lowering(move |mut io| {
        let table = io.input(0);
        for (y, &index) in io.output(0).chunks_mut(width).zip(io.input(1)) {
            for (y, &x) in y.iter_mut().zip(&table[resolve(index, rows) * width..]) {
                *y = widen(x);
            }
        }
    })
}

fn scatter_rows<T: Pod>(
    rows: usize,
    width: usize,
    add: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Lowering {
    lowering(move |mut io| {
        let table = io.output(0);
        for (x, &index) in io.input(2).chunks(width).zip(io.input(1)) {
            for (y, &x) in table[resolve(index, rows) * width..].iter_mut().zip(x) {
                *y = add(*y, x);
            }
        }
    })
}

/// A negative index counts from the end.
fn resolve(index: i32, rows: usize) -> usize {
    index.rem_euclid(rows as i32) as usize
}
