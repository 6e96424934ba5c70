//! The [`Machine`] that evaluates a function on the host, one value at a time.

use isobit_core::float::soft_fma;

use super::{Function, Machine};

/// Computes on single values.
///
/// Set `FMA` only in code compiled for a processor with the instruction. Elsewhere, `mul_add` goes to
/// the platform's library, which is slow and not always right.
#[derive(Clone, Copy, Debug)]
pub struct Scalar<const FMA: bool>;

macro_rules! inline {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(&self, $($argument: $ty),*) -> $result $body
    )*};
}

impl<const FMA: bool> Machine for Scalar<FMA> {
    type Float = f32;
    type Int = i32;
    type Bool = bool;

    #[inline(always)]
    fn call<F: Function>(&self, x: f32) -> f32 {
        F::eval(self, x)
    }

    inline! {
        fn float(value: f32) -> f32 { value }
        fn int(value: i32) -> i32 { value }

        fn add(a: f32, b: f32) -> f32 { a + b }
        fn sub(a: f32, b: f32) -> f32 { a - b }
        fn mul(a: f32, b: f32) -> f32 { a * b }
        fn div(a: f32, b: f32) -> f32 { a / b }
        fn fma(a: f32, b: f32, c: f32) -> f32 {
            if FMA { a.mul_add(b, c) } else { soft_fma(a, b, c) }
        }
        fn neg(x: f32) -> f32 { -x }
        fn abs(x: f32) -> f32 { x.abs() }
        fn less(a: f32, b: f32) -> bool { a < b }
        fn less_equal(a: f32, b: f32) -> bool { a <= b }
        fn select(condition: bool, a: f32, b: f32) -> f32 { if condition { a } else { b } }

        fn add_int(a: i32, b: i32) -> i32 { a.wrapping_add(b) }
        fn sub_int(a: i32, b: i32) -> i32 { a.wrapping_sub(b) }
        fn mul_int(a: i32, b: i32) -> i32 { a.wrapping_mul(b) }
        fn mul_high(a: i32, b: i32) -> i32 {
            (u64::from(a as u32).wrapping_mul(u64::from(b as u32)) >> 32) as i32
        }
        fn and(a: i32, b: i32) -> i32 { a & b }
        fn or(a: i32, b: i32) -> i32 { a | b }
        fn xor(a: i32, b: i32) -> i32 { a ^ b }
        fn shift_left(x: i32, count: i32) -> i32 { x.wrapping_shl(count as u32) }
        fn shift_right(x: i32, count: i32) -> i32 { x.wrapping_shr(count as u32) }
        fn shift_right_logical(x: i32, count: i32) -> i32 {
            (x as u32).wrapping_shr(count as u32) as i32
        }
        fn less_int(a: i32, b: i32) -> bool { a < b }
        fn select_int(condition: bool, a: i32, b: i32) -> i32 { if condition { a } else { b } }

        fn bits(x: f32) -> i32 { x.to_bits() as i32 }
        fn with_bits(bits: i32) -> f32 { f32::from_bits(bits as u32) }
        fn to_float(x: i32) -> f32 { x as f32 }
    }
}
