//! Guarded arithmetic: exact results from instructions that flush subnormals or mishandle infinities and NaN.
//!
//! A region of code runs on the native instructions while a [`RangeTracker`] keeps the smallest and largest exponents
//! of their operands. If those are outside the safe range, the region runs again in soft float.
//!
//! The operands are in the safe range when:
//!
//! - none is subnormal, and all are below 2^45;
//! - every nonzero addend is at least 2^-103;
//! - the exponents of any nonzero left factor and any nonzero right factor add to -80 or more.
//!
//! A significand has 23 bits after the point, so every addend and product is then a multiple of 2^-126. So is every
//! result, which therefore is not subnormal, and flushing changes nothing. Nor can a sum of 2^31 products overflow.

use super::{F32, FloatMode, in_mode, in_soft_float};
use crate::Arithmetic;
use crate::lang::{self, Bool, U32, Var, Word, if_rarely, with_recorder};

/// The limits of the safe range, as biased exponents.
const EXPONENT_BIAS: u32 = 127;
const MIN_FACTOR_EXPONENT_SUM: u32 = 2 * EXPONENT_BIAS - 80;
const MIN_ADDEND_EXPONENT: u32 = EXPONENT_BIAS - 103;
const EXPONENT_LIMIT: u32 = EXPONENT_BIAS + 45;

/// The part that an operand plays in `left * right + addend`.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    LeftFactor,
    RightFactor,
    Addend,
}

/// Registers that hold the extreme magnitudes of a thread's operands so far.
///
/// A magnitude is a float's bits shifted left by one, which drops the sign and puts the exponent in the top byte.
#[derive(Clone, Copy)]
pub(crate) struct RangeTracker {
    /// For each [`Role`], the smallest nonzero magnitude, minus one.
    smallest: [Var<U32>; 3],
    largest: Var<U32>,
}

impl RangeTracker {
    pub(crate) fn new() -> Self {
        let smallest = std::array::from_fn(|_| Var::new(u32::MAX.into()));
        Self { smallest, largest: Var::new(U32::ZERO) }
    }

    pub(crate) fn track(self, role: Role, operand: F32) {
        with_recorder(|r| r.float.tracked_operands += 1);
        let magnitude = operand.bits() << 1;
        let smallest = self.smallest[role as usize];
        // Subtracting one wraps zero round to the largest word, so that zeros are ignored.
        smallest.set(smallest.get().min(magnitude - 1));
        self.largest.set(self.largest.get().max(magnitude));
    }

    pub(crate) fn range(self) -> ExponentRange {
        let mut packed = (self.largest.get() >> 24) ^ 0xff;
        for smallest in self.smallest {
            packed = (packed << 8) | (smallest.get() >> 24);
        }
        ExponentRange(packed)
    }
}

/// The exponents that a [`RangeTracker`] saw, packed into one word so that threads can exchange them.
///
/// From the top byte down: the largest exponent, inverted, and then the smallest exponent of a left factor, a right
/// factor and an addend. So in every byte, a smaller number is nearer to being unsafe.
#[derive(Clone, Copy)]
pub(crate) struct ExponentRange(U32);

impl Word for ExponentRange {
    fn bits(self) -> U32 {
        self.0
    }

    fn from_bits(bits: U32) -> Self {
        Self(bits)
    }
}

impl ExponentRange {
    /// The range that covers both: the minimum of each byte.
    pub(crate) fn union(self, other: Self) -> Self {
        let masks: [u32; 4] = [0xff, 0xff << 8, 0xff << 16, 0xff << 24];
        let bytes = masks.map(|mask| (self.0 & mask).min(other.0 & mask));
        Self(bytes[0] | bytes[1] | bytes[2] | bytes[3])
    }

    /// Whether an operand may have been outside the safe range, so that the native results cannot be trusted.
    pub(crate) fn needs_fallback(self) -> Bool {
        let [addend, right, left, inverted_largest] =
            [0, 8, 16, 24].map(|shift| (self.0 >> shift) & 0xff);
        let has_subnormal_factor = left.min(right).eq(0);
        has_subnormal_factor
            | (left + right).lt(MIN_FACTOR_EXPONENT_SUM)
            | addend.lt(MIN_ADDEND_EXPONENT)
            | (inverted_largest ^ 0xff).ge(EXPONENT_LIMIT)
    }
}

/// Whether the target uses guarded arithmetic.
pub(crate) fn is_guarded() -> bool {
    lang::target().arithmetic == Arithmetic::Guarded
}

/// Computes `body` with one range check for all of its float operations, in place of one for each.
///
/// Under guarded arithmetic `body` is recorded twice, natively and then as the soft-float fallback. So it must not
/// store, have a barrier, or set a [`Var`] that was declared outside it. Under any other arithmetic, or inside a region
/// that is already checked, this is just `body()`.
pub(crate) fn exact_region<T: Word>(body: impl Fn() -> T) -> T {
    if !matches!(FloatMode::current(), FloatMode::GuardEach) {
        return body();
    }
    let tracker = RangeTracker::new();
    let tracked_before = with_recorder(|r| r.float.tracked_operands);
    let result = Var::new(in_mode(FloatMode::Tracked(tracker), &body));
    if with_recorder(|r| r.float.tracked_operands) > tracked_before {
        if_rarely(tracker.range().needs_fallback(), || result.set(in_soft_float(&body)));
    }
    result.get()
}

/// Records the accumulation of dot products with no range checks. The caller must track the factors and provide the
/// fallback.
///
/// The error bound of a dot product allows any order of operations, so relaxed arithmetic also drops its fences here.
pub(crate) fn with_caller_range_check<T>(body: impl FnOnce() -> T) -> T {
    if lang::target().arithmetic == Arithmetic::Relaxed {
        return in_mode(FloatMode::Unfenced, body);
    }
    match FloatMode::current() {
        FloatMode::GuardEach | FloatMode::Tracked(_) => in_mode(FloatMode::Fenced, body),
        FloatMode::Unfenced | FloatMode::Fenced | FloatMode::Soft => body(),
    }
}
