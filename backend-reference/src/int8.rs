//! Rule 10 (int8 activations): `linear_int8`.

use isobit_core::{Error, Result, Storage, register_kernel};
use isobit_ops::{INT8_BLOCK, INT8_CHUNK};

use crate::dot::fma;
use crate::driver::{Operands, Primitive};

fn step(block: &[f32]) -> f32 {
    let larger = |max: f32, x: &f32| if x.is_nan() || x.abs() > max { x.abs() } else { max };
    block.iter().fold(0.0, larger) / 127.0
}

/// The conversion turns NaN into 0.
fn quant(x: f32, step: f32) -> i8 {
    (x / step).clamp(-127.0, 127.0).round_ties_even() as i8
}

fn linear_int8(operands: &mut Operands<'_>) -> Result<()> {
    let Storage::Block(format) = operands.dtype(1).storage() else {
        return Err(Error::invalid("the weight is not in blocks"));
    };
    let n = operands.call.inputs()[1].shape()[0];
    let k = operands.call.inputs()[1].row_len();
    let group_len = format.coding().group_len;
    let x = operands.input::<f32>(0);
    let weight = operands.input::<u8>(1);

    let steps: Vec<f32> = x.chunks(INT8_BLOCK).map(step).collect();
    let quants: Vec<i8> = (0..x.len()).map(|i| quant(x[i], steps[i / INT8_BLOCK])).collect();

    let output = operands.output::<f32>(0);
    for j in 0..n {
        let row = j * k..(j + 1) * k;
        let weight_quants: Vec<i8> = row.clone().map(|index| format.quant(weight, index)).collect();
        let groups: Vec<_> =
            row.step_by(group_len).map(|index| format.scale_and_offset(weight, index)).collect();

        for (i, output) in output.chunks_mut(n).enumerate() {
            let mut total = 0.0;
            for chunk_start in (0..k).step_by(INT8_CHUNK) {
                let mut chunk = 0.0;
                for start in (chunk_start..k.min(chunk_start + INT8_CHUNK)).step_by(group_len) {
                    let a = &quants[i * k + start..][..group_len];
                    let b = &weight_quants[start..][..group_len];
                    let (scale, offset) = groups[start / group_len];

                    let integer: i32 =
                        a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
                    let mut product = integer as f32 * scale;
                    if let Some(offset) = offset {
                        let sum: i32 = a.iter().map(|&a| i32::from(a)).sum();
                        product = fma(sum as f32, offset, product);
                    }
                    chunk = fma(product, steps[(i * k + start) / INT8_BLOCK], chunk);
                }
                total += chunk;
            }
            output[j] = total;
        }
    }
    Ok(())
}

register_kernel!(Primitive("linear_int8", linear_int8));
