//! From a failing case to a small one.

use crate::case::Case;

/// The most cases tried while shrinking one failure.
const ATTEMPTS: usize = 300;

/// Makes each size as small as it will go while `fails` still gives a failure.
pub(crate) fn shrink<'a, F>(
    mut case: Case<'a>,
    mut failure: F,
    fails: impl Fn(&Case<'a>) -> Option<F>,
) -> (Case<'a>, F) {
    let mut attempts = 0;
    loop {
        let before = case.sizes.clone();
        for axis in 0..before.len() {
            // Steps halve, so a fault that starts at some size is found as by bisection.
            let mut step = case.sizes[axis].saturating_sub(1);
            while step > 0 && attempts < ATTEMPTS {
                attempts += 1;
                let mut smaller = case.clone();
                smaller.sizes[axis] -= step;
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
