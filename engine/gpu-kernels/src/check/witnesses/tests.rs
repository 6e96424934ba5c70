//! That each `fma` of each function has a witness, and the search that finds them.

use std::cell::Cell;

use isobit_ops::functions::{
    Cos, CutExp, Erf, Exp, Function, GeluErf, GeluTanh, Log, Machine, Scalar, Sigmoid, Silu, Sin,
    Tanh,
};

use super::{ARGUMENTS, SCORE_GAPS};

const HOST: Scalar<{ cfg!(target_feature = "fma") }> = Scalar;

/// The host's arithmetic, except that one `fma` of a program may round its product first.
struct Splitting {
    split: Option<usize>,
    /// How many `fma` have run.
    count: Cell<usize>,
}

macro_rules! as_on_host {
    ($($name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($argument: $ty),*) -> $result {
            HOST.$name($($argument),*)
        }
    )*};
}

impl Machine for Splitting {
    type Float = f32;
    type Int = i32;
    type Bool = bool;

    #[inline(always)]
    fn call<F: Function>(&self, x: f32) -> f32 {
        F::eval(self, x)
    }

    #[inline(always)]
    fn fma(&self, a: f32, b: f32, c: f32) -> f32 {
        let index = self.count.replace(self.count.get() + 1);
        if self.split == Some(index) { a * b + c } else { HOST.fma(a, b, c) }
    }

    as_on_host! {
        float(value: f32) -> f32;
        int(value: i32) -> i32;
        add(a: f32, b: f32) -> f32;
        sub(a: f32, b: f32) -> f32;
        mul(a: f32, b: f32) -> f32;
        div(a: f32, b: f32) -> f32;
        neg(x: f32) -> f32;
        abs(x: f32) -> f32;
        less(a: f32, b: f32) -> bool;
        less_equal(a: f32, b: f32) -> bool;
        select(condition: bool, a: f32, b: f32) -> f32;
        add_int(a: i32, b: i32) -> i32;
        sub_int(a: i32, b: i32) -> i32;
        mul_int(a: i32, b: i32) -> i32;
        mul_high(a: i32, b: i32) -> i32;
        and(a: i32, b: i32) -> i32;
        or(a: i32, b: i32) -> i32;
        xor(a: i32, b: i32) -> i32;
        shift_left(x: i32, count: i32) -> i32;
        shift_right(x: i32, count: i32) -> i32;
        shift_right_logical(x: i32, count: i32) -> i32;
        less_int(a: i32, b: i32) -> bool;
        select_int(condition: bool, a: i32, b: i32) -> i32;
        bits(x: f32) -> i32;
        with_bits(bits: i32) -> f32;
        to_float(x: i32) -> f32;
    }
}

/// The first element of the softmax of `[0, -|x|]`, which shows the `exp` in the sum. Attention computes it too.
struct SoftmaxOfZero;

impl Function for SoftmaxOfZero {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let one = m.float(1.0);
        m.div(one, m.add(one, m.call::<CutExp>(m.neg(m.abs(x)))))
    }
}

/// The second element of that softmax, whose numerator is an `exp` of its own.
struct SoftmaxOfGap;

impl Function for SoftmaxOfGap {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let gap = m.neg(m.abs(x));
        let total = m.add(m.float(1.0), m.call::<Exp>(gap));
        m.div(m.call::<Exp>(gap), total)
    }
}

/// The first element of the `log_softmax` of `[0, -|x|]`, negated.
struct LogSoftmaxOfZero;

impl Function for LogSoftmaxOfZero {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        m.call::<Log>(m.add(m.float(1.0), m.call::<CutExp>(m.neg(m.abs(x)))))
    }
}

#[inline(always)]
fn is_witness<F: Function>(index: usize, bits: u32) -> bool {
    let result = |split| F::eval(&Splitting { split, count: Cell::new(0) }, f32::from_bits(bits));
    let fused = result(None);
    !fused.is_nan() && fused != result(Some(index))
}

fn fma_count<F: Function>() -> usize {
    let machine = Splitting { split: None, count: Cell::new(0) };
    F::eval(&machine, 1.0);
    machine.count.get()
}

/// The numbers of the `fma` of `F` that have no witness in `table`.
fn unwitnessed<F: Function>(table: &[u32]) -> Vec<usize> {
    let lacks_witness = |&index: &usize| !table.iter().any(|&bits| is_witness::<F>(index, bits));
    (0..fma_count::<F>()).filter(lacks_witness).collect()
}

/// Those that are listed here change the result for no argument in the search's range.
#[test]
fn every_fma_that_can_change_a_result_has_a_witness() {
    assert_eq!(unwitnessed::<Exp>(ARGUMENTS), [2]);
    assert_eq!(unwitnessed::<Log>(ARGUMENTS), [9, 10]);
    assert_eq!(unwitnessed::<Tanh>(ARGUMENTS), [5, 7]);
    assert_eq!(unwitnessed::<Erf>(ARGUMENTS), [13, 15, 16]);
    assert_eq!(unwitnessed::<Sin>(ARGUMENTS), [0; 0]);
    assert_eq!(unwitnessed::<Cos>(ARGUMENTS), [1, 2]);
    assert_eq!(unwitnessed::<Sigmoid>(ARGUMENTS), [2]);
    assert_eq!(unwitnessed::<Silu>(ARGUMENTS), [2]);
    assert_eq!(unwitnessed::<GeluTanh>(ARGUMENTS), [6, 8, 9]);
    assert_eq!(unwitnessed::<GeluErf>(ARGUMENTS), [13, 15, 16]);
    assert_eq!(unwitnessed::<SoftmaxOfZero>(SCORE_GAPS), [0, 2]);
    assert_eq!(unwitnessed::<SoftmaxOfGap>(SCORE_GAPS), [0, 2, 11]);
    assert_eq!(unwitnessed::<LogSoftmaxOfZero>(SCORE_GAPS), [0, 2, 18, 19]);
}

/// Adds a witness to `table` for each `fma` of `F` that lacks one. Every float from 2^-8 to 2^8 is tried, with both
/// signs.
fn search<F: Function>(table: &mut Vec<u32>) {
    const BATCH: u32 = 1024;
    let candidate = |i: u32| {
        // An odd multiplier permutes the 28 bits, so that the first candidates already span the range.
        let scattered = i.wrapping_mul(0x9e37_79b1);
        ((119 << 23) + (scattered & 0x07ff_ffff)) | (scattered >> 27 << 31)
    };
    for index in unwitnessed::<F>(table) {
        for start in (0..1 << 28).step_by(BATCH as usize) {
            let mut batch = (start..start + BATCH).map(candidate);
            // Counting vectorises, and finding does not.
            if batch.clone().map(|bits| u32::from(is_witness::<F>(index, bits))).sum::<u32>() > 0 {
                table.extend(batch.find(|&bits| is_witness::<F>(index, bits)));
                break;
            }
        }
    }
}

/// Prints the tables. The search is slow, so it is a test only in a release build with `-C target-feature=+fma`.
#[cfg_attr(all(target_feature = "fma", not(debug_assertions)), test)]
#[allow(dead_code)]
fn search_for_witnesses() {
    let mut arguments = Vec::new();
    for search in [
        search::<Exp>,
        search::<Log>,
        search::<Tanh>,
        search::<Erf>,
        search::<Sin>,
        search::<Cos>,
        search::<Sigmoid>,
        search::<Silu>,
        search::<GeluTanh>,
        search::<GeluErf>,
    ] {
        search(&mut arguments);
    }
    let mut gaps = Vec::new();
    for search in [search::<SoftmaxOfZero>, search::<SoftmaxOfGap>, search::<LogSoftmaxOfZero>] {
        search(&mut gaps);
    }
    println!("{arguments:#010x?}\n{gaps:#010x?}");
    assert!(arguments == ARGUMENTS && gaps == SCORE_GAPS, "the tables differ from those above");
}
