//! Rule 5: attention, one query at a time.

use isobit::Result;
use isobit::extend::shape::AttentionShape;
use isobit::extend::{Lowering, Site};

use super::number::{CHUNK, maximum};
use super::rows::sum;
use super::{lowering, vectorised};
use crate::memory::Operands;

pub(super) fn lower(site: &Site<'_>) -> Result<Lowering> {
    let shape = AttentionShape::of(site.call())?;
    let lowering = lowering(move |io| {
        vectorised(
            #[inline(always)]
            || attend(&shape, io),
        );
    });
    Ok(lowering.with_scratch(shape.keys * size_of::<f32>()))
}

#[inline(always)]
fn attend(shape: &AttentionShape, mut io: Operands<'_>) {
    let AttentionShape { size, value_size, scale, .. } = *shape;
    let (q, k, v) = (io.input::<f32>(0), io.input::<f32>(1), io.input::<f32>(2));
    let (visible, y, scratch) = (io.input::<i32>(3), io.output::<f32>(0), io.output::<f32>(1));
    for (row, y) in y.chunks_mut(value_size).enumerate() {
        let (entry, first) = shape.sources(row);
        let p = &mut scratch[..visible[entry] as usize];
        if p.is_empty() {
            y.fill(0.0);
            continue;
        }
        for (j, score) in p.iter_mut().enumerate() {
            *score = dot(&q[row * size..][..size], |d| k[(first + j) * size + d]) * scale;
        }
        let max = p.iter().copied().fold(f32::NEG_INFINITY, maximum);
        for score in p.iter_mut() {
            *score = cut_exp(*score - max);
        }
        let total = sum(p);
        for (d, y) in y.iter_mut().enumerate() {
            *y = dot(p, |j| v[(first + j) * value_size + d]) / total;
        }
    }
}

/// Rule 3.
#[inline(always)]
fn dot(a: &[f32], b: impl Fn(usize) -> f32) -> f32 {
    let mut total = 0.0;
    for (chunk, a) in a.chunks(CHUNK).enumerate() {
        let mut partial = 0.0;
        for (i, a) in a.iter().enumerate() {
            partial = a.mul_add(b(chunk * CHUNK + i), partial);
        }
        total += partial;
    }
    total
}

/// Rule 6's `exp`, cut off below -32. `x` is never positive, so it needs no clamping.
#[inline(always)]
fn cut_exp(x: f32) -> f32 {
    if x < -32.0 {
        return 0.0;
    }
    let float = f32::from_bits;
    let t = x.mul_add(float(0x3fb8_aa3b), float(0x4b40_0000));
    let u = float(0x4b40_0000) - t;
    let r = u.mul_add(float(0xb102_e308), u.mul_add(float(0x3f31_7218), x));
    let mut y = float(0x3ab5_2749);
    for c in [0x3c09_1cbf, 0x3d2a_ac57, 0x3e2a_aa49, 0x3eff_fffe] {
        y = y.mul_add(r, float(c));
    }
    let y = y.mul_add(r, 1.0).mul_add(r, 1.0);
    let n = (t.to_bits() as i32).wrapping_sub(0x4b40_0000);
    let power_of_two = |e: i32| float(((e + 127) << 23) as u32);
    y * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}
