//! Exact results from float instructions that flush subnormals or mishandle infinities and NaN.
//!
//! A stretch of code runs on the native instructions while a [`Watch`] notes the extremes of their
//! operands. If those leave any doubt, the stretch runs again in integer arithmetic.
//!
//! There is no doubt when no operand is subnormal or reaches 2^45, every nonzero addend is at least 2^-103, and the
//! exponents of any nonzero left and right factor add to -80 or more. Then every addend and product is a
//! multiple of 2^-126, and so is every result, which therefore is not subnormal. Nor can 2^31 such
//! products overflow.

use super::{F32, Mode, in_mode};
use crate::Arithmetic;
use crate::lang::{self, Bool, U32, Var, Word, when, with};

const BIAS: u32 = 127;

/// The extremes of the operands so far, as their bits without the sign, shifted left by one.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    /// One less than the least nonzero left factor, right factor and addend.
    least: [Var<U32>; 3],
    most: Var<U32>,
}

/// The part that an operand plays.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Left,
    Right,
    Addend,
}

/// The exponents that a [`Watch`] saw, one to a byte, arranged so that less is worse.
#[derive(Clone, Copy)]
pub(crate) struct Extremes(pub(crate) U32);

impl Watch {
    pub(crate) fn new() -> Self {
        Self { least: [(); 3].map(|()| Var::new(u32::MAX.into())), most: Var::new(U32::ZERO) }
    }

    pub(crate) fn note(self, role: Role, x: F32) {
        with(|r| r.watched_operations += 1);
        // Zero wraps round to the largest word, so it is never the least.
        let (doubled, least) = (x.bits() << 1, self.least[role as usize]);
        least.set(least.get().min(doubled - 1));
        self.most.set(self.most.get().max(doubled));
    }

    pub(crate) fn extremes(self) -> Extremes {
        let most = (self.most.get() >> 24) ^ 0xff;
        Extremes(self.least.iter().fold(most, |word, least| (word << 8) | (least.get() >> 24)))
    }
}

impl Extremes {
    /// The extremes of two threads together.
    pub(crate) fn merge(self, other: Self) -> Self {
        let bytes = [0, 8, 16, 24].map(|shift| 0xff << shift);
        let worse = bytes.map(|byte: u32| (self.0 & byte).min(other.0 & byte));
        Self(worse[0] | worse[1] | worse[2] | worse[3])
    }

    pub(crate) fn leave_doubt(self) -> Bool {
        let [addend, right, left, most] = [0, 8, 16, 24].map(|shift| (self.0 >> shift) & 0xff);
        left.min(right).eq(0)
            | (left + right).lt(2 * BIAS - 80)
            | addend.lt(BIAS - 103)
            | (most ^ 0xff).ge(BIAS + 45)
    }
}

/// Whether native arithmetic on this target needs a [`Watch`].
pub(crate) fn needs_watch() -> bool {
    lang::target().arithmetic == Arithmetic::Guarded
}

/// Computes `body` exactly, with one check for all of its float operations.
///
/// `body` may be recorded twice. It must not store, wait, or change a variable from outside.
pub(crate) fn exactly<T: Word>(body: impl Fn() -> T) -> T {
    if !matches!(with(|r| r.mode), Mode::Unchecked) {
        return body();
    }
    let (watch, before) = (Watch::new(), with(|r| r.watched_operations));
    let result = Var::new(in_mode(Mode::Watched(watch), &body));
    if with(|r| r.watched_operations) > before {
        when(watch.extremes().leave_doubt(), || result.set(in_integers(&body)));
    }
    result.get()
}

pub(crate) fn in_integers<T>(body: impl FnOnce() -> T) -> T {
    in_mode(Mode::Integer, body)
}

/// Records the steps of dot products, whose factors the caller watches.
///
/// Their bound allows any order, so in relaxed arithmetic they also go without fences.
pub(crate) fn vouched<T>(body: impl FnOnce() -> T) -> T {
    match with(|r| r.mode) {
        _ if lang::target().arithmetic == Arithmetic::Relaxed => in_mode(Mode::Bare, body),
        Mode::Unchecked | Mode::Watched(_) => in_mode(Mode::Fenced, body),
        _ => body(),
    }
}
