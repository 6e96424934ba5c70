//! From a failing case to a small one.

use crate::case::Case;

/// The work spent on one failure, at most. A case costs the product of its sizes, or at least
/// [`LEAST_COST`]. Counting work and not time makes the result repeatable.
const BUDGET: usize = 1 << 25;
const LEAST_COST: usize = BUDGET / 300;

/// Makes each size as small as it will go while `fails` still gives a failure.
pub(crate) fn shrink<'a, F>(
    mut case: Case<'a>,
    mut failure: F,
    fails: impl Fn(&Case<'a>) -> Option<F>,
) -> (Case<'a>, F) {
    let mut spent = 0usize;
    loop {
        let before = case.sizes.clone();
        for axis in 0..before.len() {
            // Steps halve, so a fault that starts at some size is found as by bisection.
            let mut step = case.sizes[axis].saturating_sub(1);
            while step > 0 && spent < BUDGET {
                let mut smaller = case.clone();
                smaller.sizes[axis] -= step;
                spent += smaller
                    .sizes
                    .iter()
                    .fold(1usize, |cost, &size| cost.saturating_mul(size))
                    .clamp(LEAST_COST, BUDGET / 4);
                match fails(&smaller) {
                    Some(found) => (case, failure) = (smaller, found),
                    None => step /= 2,
                }
                step = step.min(case.sizes[axis] - 1);
            }
        }
        if case.sizes == before {
            return (case, failure);
        }
    }
}
