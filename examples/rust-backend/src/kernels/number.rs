//! The contract's arithmetic on single numbers, where it differs from Rust's.

use bytemuck::Pod;

/// Rule 3: how many products are chained before they join the total.
pub(super) const CHUNK: usize = 128;

/// Rule 2: a storage type, which widens exactly.
pub(super) trait Widen: Pod + Into<f32> {}

impl<T: Pod + Into<f32>> Widen for T {}

/// Rule 7's order as an integer: -0 is below +0, and NaN is highest.
pub(super) fn rank(x: f32) -> i32 {
    let bits = bitcast(x);
    if bits < 0 { bits ^ i32::MAX } else { bits }
}

pub(super) fn maximum(a: f32, b: f32) -> f32 {
    if rank(a) < rank(b) { b } else { a }
}

pub(super) fn minimum(a: f32, b: f32) -> f32 {
    -maximum(-a, -b)
}

/// Rule 1: a NaN may have any bits in memory, but only one pattern may be seen.
pub(super) fn bitcast(x: f32) -> i32 {
    if x.is_nan() { 0x7fc0_0000 } else { x.to_bits() as i32 }
}

pub(super) fn mul_high(a: u32, b: u32) -> u32 {
    ((u64::from(a) * u64::from(b)) >> 32) as u32
}
