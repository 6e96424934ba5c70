//! Error bounds: the results that a kernel which is not exact may give.
//!
//! A bounded kernel declares the formats that it rounds to. The conformance suite turns each input element into an
//! [`Interval`], and asks [`of_call`] for the intervals of each node's outputs under that [`Rounding`]. So no tolerance
//! is chosen by hand.
//!
//! A built-in op states its bound in its own file, with `register_bound!`. An op that states none, which includes every
//! op from outside this crate, gets the default for its kind.

mod interval;
mod rounding;

use std::any::Any;

pub use interval::Interval;
use isobit_core::{Call, OpKind, Result};
pub use rounding::Rounding;

/// How to find the results that a bounded kernel may give for a call.
#[derive(Clone, Debug)]
pub enum Bound {
    /// The only output's elements lie in these intervals.
    Within(Vec<Interval>),
    /// Intervals are carried through the op's decomposition.
    Decomposition,
    /// Each output element is an element of an input, moved.
    Movement,
    /// The result is discrete, and must be the reference's.
    Exact,
}

/// What a kernel with this rounding may give for a call, when each input's elements lie in these intervals.
pub fn of_call(call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
    for rule in inventory::iter::<BoundRule> {
        if let Some(bound) = (rule.apply)(call.op(), call, inputs, rounding) {
            return bound;
        }
    }
    Ok(match call.op().kind() {
        OpKind::Composite => Bound::Decomposition,
        OpKind::View => Bound::Movement,
        _ => Bound::Exact,
    })
}

/// Gives an op's bound, or `None` if the op is not of the Rust type that the rule was registered for.
type ApplyRule = fn(&dyn Any, &Call, &[&[Interval]], &Rounding) -> Option<Result<Bound>>;

/// What `register_bound!` submits.
pub(crate) struct BoundRule {
    pub(crate) apply: ApplyRule,
}

inventory::collect!(BoundRule);

/// States the bound of every op of a Rust type.
///
/// `register_bound!(Gather => Bound::Movement)` gives a bound that does not depend on the call.
/// `register_bound!(Matmul)` uses the type's own method `bound`, whose arguments are those of [`of_call`].
macro_rules! register_bound {
    ($op:ty => $bound:expr) => {
        inventory::submit! {
            $crate::bound::BoundRule { apply: |op, _, _, _| op.is::<$op>().then_some(Ok($bound)) }
        }
    };
    ($op:ty) => {
        inventory::submit! {
            $crate::bound::BoundRule {
                apply: |op, call, inputs, rounding| {
                    Some(op.downcast_ref::<$op>()?.bound(call, inputs, rounding))
                },
            }
        }
    };
}

pub(crate) use register_bound;
