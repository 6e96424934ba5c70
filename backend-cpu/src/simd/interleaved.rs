//! Evaluating a function of rule 6 (functions) on several independent values in step.
//!
//! Such a program is one long chain of dependent operations, and a processor looks only a few iterations of a loop ahead.
//! Interleaving the operations of several vectors keeps its units busy while each waits.

use isobit_ops::functions::{Function, Machine};

use super::Simd;

/// The values that are computed together. The loop around them is then vectorised.
const WAYS: usize = 4;
/// Each way takes a multiple of this many elements, so that its loop has no scalar remainder.
const STEP: usize = super::LANES;

/// `out[i] = F(argument(input[i]))`. Call it inside [`Simd::vectorize`].
#[inline(always)]
pub(crate) fn map_function<S: Simd, F: Function>(
    input: &[f32],
    argument: impl Fn(f32) -> f32,
    out: &mut [f32],
) {
    let machine = Interleaved(S::MACHINE);
    let part = out.len() / (WAYS * STEP) * STEP;
    let (x, rest) = input.split_at(WAYS * part);
    let (y, rest_out) = out.split_at_mut(WAYS * part);
    let (y0, y) = y.split_at_mut(part);
    let (y1, y) = y.split_at_mut(part);
    let (y2, y3) = y.split_at_mut(part);
    let [x0, x1, x2, x3] =
        [&x[..part], &x[part..][..part], &x[2 * part..][..part], &x[3 * part..][..part]];
    let y3 = &mut y3[..part];
    for i in 0..part {
        [y0[i], y1[i], y2[i], y3[i]] =
            F::eval(&machine, [argument(x0[i]), argument(x1[i]), argument(x2[i]), argument(x3[i])]);
    }
    for (out, &x) in rest_out.iter_mut().zip(rest) {
        *out = F::eval(&S::MACHINE, argument(x));
    }
}

struct Interleaved<M>(M);

/// Methods that apply the inner machine's to each way.
macro_rules! each_way {
    ($(fn $name:ident($($argument:ident: $ty:ident),*) -> $result:ident;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($argument: Self::$ty),*) -> Self::$result {
            [
                self.0.$name($($argument[0]),*),
                self.0.$name($($argument[1]),*),
                self.0.$name($($argument[2]),*),
                self.0.$name($($argument[3]),*),
            ]
        }
    )*};
}

impl<M: Machine> Machine for Interleaved<M> {
    type Float = [M::Float; WAYS];
    type Int = [M::Int; WAYS];
    type Bool = [M::Bool; WAYS];

    #[inline(always)]
    fn call<F: Function>(&self, x: Self::Float) -> Self::Float {
        F::eval(self, x)
    }

    #[inline(always)]
    fn float(&self, value: f32) -> Self::Float {
        [self.0.float(value); WAYS]
    }

    #[inline(always)]
    fn int(&self, value: i32) -> Self::Int {
        [self.0.int(value); WAYS]
    }

    each_way! {
        fn add(a: Float, b: Float) -> Float;
        fn sub(a: Float, b: Float) -> Float;
        fn mul(a: Float, b: Float) -> Float;
        fn div(a: Float, b: Float) -> Float;
        fn fma(a: Float, b: Float, c: Float) -> Float;
        fn neg(x: Float) -> Float;
        fn abs(x: Float) -> Float;
        fn less(a: Float, b: Float) -> Bool;
        fn less_equal(a: Float, b: Float) -> Bool;
        fn select(condition: Bool, a: Float, b: Float) -> Float;
        fn add_int(a: Int, b: Int) -> Int;
        fn sub_int(a: Int, b: Int) -> Int;
        fn mul_int(a: Int, b: Int) -> Int;
        fn mul_high(a: Int, b: Int) -> Int;
        fn and(a: Int, b: Int) -> Int;
        fn or(a: Int, b: Int) -> Int;
        fn xor(a: Int, b: Int) -> Int;
        fn shift_left(x: Int, count: Int) -> Int;
        fn shift_right(x: Int, count: Int) -> Int;
        fn shift_right_logical(x: Int, count: Int) -> Int;
        fn less_int(a: Int, b: Int) -> Bool;
        fn select_int(condition: Bool, a: Int, b: Int) -> Int;
        fn bits(x: Float) -> Int;
        fn with_bits(bits: Int) -> Float;
        fn to_float(x: Int) -> Float;
    }
}
