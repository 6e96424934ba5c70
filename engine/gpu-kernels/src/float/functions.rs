//! Rule 6 (functions) in a shader.
//!
//! The ops crate writes `exp`, `log` and the rest once, against its [`Machine`] trait. Evaluating such a function on a
//! machine whose values are registers records the function's instructions.

use isobit_ops::functions::{Function, Machine};

use super::{F32, exact_region};
use crate::lang::{Bool, U32, Word};

struct ShaderMachine;

impl F32 {
    /// `F(self)`, with one range check for the whole function.
    pub(crate) fn apply<F: Function>(self) -> Self {
        exact_region(|| F::eval(&ShaderMachine, self))
    }
}

/// Adds the `&self` that no method uses, so that the methods below read as a table.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        fn $name(&self, $($argument: $ty),*) -> $result $body
    )*};
}

impl Machine for ShaderMachine {
    type Float = F32;
    type Int = U32;
    type Bool = Bool;

    fn call<F: Function>(&self, x: F32) -> F32 {
        F::eval(self, x)
    }

    methods! {
        fn float(value: f32) -> F32 { value.into() }
        fn int(value: i32) -> U32 { (value as u32).into() }

        fn add(a: F32, b: F32) -> F32 { a + b }
        fn sub(a: F32, b: F32) -> F32 { a - b }
        fn mul(a: F32, b: F32) -> F32 { a * b }
        fn div(a: F32, b: F32) -> F32 { a / b }
        fn fma(a: F32, b: F32, c: F32) -> F32 { a.fma(b, c) }
        fn neg(x: F32) -> F32 { -x }
        fn abs(x: F32) -> F32 { x.abs() }
        fn less(a: F32, b: F32) -> Bool { a.lt(b) }
        fn less_equal(a: F32, b: F32) -> Bool { a.le(b) }
        fn select(condition: Bool, a: F32, b: F32) -> F32 { condition.select(a, b) }

        fn add_int(a: U32, b: U32) -> U32 { a + b }
        fn sub_int(a: U32, b: U32) -> U32 { a - b }
        fn mul_int(a: U32, b: U32) -> U32 { a * b }
        fn mul_high(a: U32, b: U32) -> U32 { a.mul_high(b) }
        fn and(a: U32, b: U32) -> U32 { a & b }
        fn or(a: U32, b: U32) -> U32 { a | b }
        fn xor(a: U32, b: U32) -> U32 { a ^ b }
        fn shift_left(x: U32, count: U32) -> U32 { x << count }
        fn shift_right(x: U32, count: U32) -> U32 { (x.signed() >> count).bits() }
        fn shift_right_logical(x: U32, count: U32) -> U32 { x >> count }
        fn less_int(a: U32, b: U32) -> Bool { a.signed().lt(b.signed()) }
        fn select_int(condition: Bool, a: U32, b: U32) -> U32 { condition.select(a, b) }

        fn bits(x: F32) -> U32 { x.bits() }
        fn with_bits(bits: U32) -> F32 { F32::from_bits(bits) }
        fn to_float(x: U32) -> F32 { F32::from_i32(x.signed()) }
    }
}
