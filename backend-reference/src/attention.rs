//! Rule 5 (attention), one query at a time.
//!
//! Hidden keys follow the visible ones and count as zeros, and trailing zeros change no dot product or
//! sum. So they are never read.

use isobit_core::{Result, register_kernel};
use isobit_ops::functions::{CutExp, Function, Scalar};
use isobit_ops::shape::AttentionShape;

use crate::dot::dot;
use crate::driver::{Operands, Primitive};
use crate::order::maximum;
use crate::sum::sum;

fn attention(operands: &mut Operands<'_>) -> Result<()> {
    let s = AttentionShape::of(operands.call)?;
    let [q, k, v] = [0, 1, 2].map(|input| operands.input::<f32>(input));
    let visible = operands.input::<i32>(3);
    for (row, out) in operands.output::<f32>(0).chunks_mut(s.value_size).enumerate() {
        let (entry, first) = s.sources(row);
        let keys = first..first + visible[entry] as usize;
        if keys.is_empty() {
            out.fill(0.0);
            continue;
        }
        let query = &q[row * s.size..][..s.size];
        let scores: Vec<f32> =
            keys.clone().map(|key| dot(query, &k[key * s.size..][..s.size]) * s.scale).collect();
        let max = scores.iter().copied().fold(f32::NEG_INFINITY, maximum);
        let p: Vec<f32> =
            scores.iter().map(|score| CutExp::eval(&Scalar::<false>, score - max)).collect();
        let denominator = sum(&p);
        for (d, out) in out.iter_mut().enumerate() {
            let column: Vec<f32> = keys.clone().map(|key| v[key * s.value_size + d]).collect();
            *out = dot(&p, &column) / denominator;
        }
    }
    Ok(())
}

register_kernel!(Primitive("attention", attention));
