//! Index guards: no kernel ever sees an index that is out of range, and the caller always hears of one.
//!
//! Kernels do no bounds checks, and backends have no way to report a fault from the device. Instead, each index operand
//! is checked as early as its values are known:
//!
//! | The indices are | They are checked | The kernel reads |
//! |---|---|---|
//! | A constant | Now, at compile time | The tensor that was checked |
//! | An input | On the host, each time that the input is set | The input |
//! | Computed, or state | After each step, from their minimum and maximum | The indices, clamped on the device |
//!
//! Each check fails with [`Reason::IndexOutOfRange`](isobit_core::Reason::IndexOutOfRange).

use std::collections::HashMap;
use std::ops::RangeInclusive;

use isobit_core::{Graph, IndexRange, Result, Source, Value, ensure};
use isobit_ops::Ops;

/// A bounds check that the host makes on the elements of a value.
pub(crate) struct IndexCheck {
    pub(crate) value: Value,
    op: &'static str,
    range: IndexRange,
}

impl IndexCheck {
    /// An error that names the op and the first index that is out of range, if there is one.
    pub(crate) fn check(&self, indices: impl IntoIterator<Item = i32>) -> Result<()> {
        for index in indices {
            self.range.check(index).map_err(|error| error.about(self.op))?;
        }
        Ok(())
    }
}

/// The bounds checks that are left for run time.
#[derive(Default)]
pub(crate) struct IndexChecks {
    /// Each is of an input, and is made when that input is set.
    pub(crate) on_input: Vec<IndexCheck>,
    /// Each is of one i32, the minimum or the maximum of some indices, and is made after a step.
    pub(crate) after_step: Vec<IndexCheck>,
}

/// The guards of one graph. Ops that use the same indices with the same range share one guard.
#[derive(Default)]
pub(super) struct IndexGuards {
    guarded: HashMap<(Value, RangeInclusive<i32>), Value>,
    checks: IndexChecks,
}

impl IndexGuards {
    /// Gives the value that a kernel of `op` can safely read in place of `indices`.
    ///
    /// This may append nodes to `graph`, which the caller must lower before the op.
    pub(super) fn guard(
        &mut self,
        graph: &mut Graph,
        op: &'static str,
        indices: Value,
        range: &IndexRange,
    ) -> Result<Value> {
        if graph.ty(indices)?.is_empty() {
            return Ok(indices);
        }
        let key = (indices, range.allowed());
        if let Some(&guarded) = self.guarded.get(&key) {
            return Ok(guarded);
        }

        let check_of = |value| IndexCheck { value, op, range: range.clone() };
        let guarded = match graph.source(indices)? {
            Source::Constant(constant) => {
                let tensor = constant.load()?;
                check_of(indices).check(tensor.values()?.iter().copied())?;
                // A lazy constant could load other values next time, so the device gets the tensor that was checked.
                graph.constant(tensor)
            }
            Source::Input(_) => {
                self.checks.on_input.push(check_of(indices));
                indices
            }
            // Clamping is safe for indices from any source.
            _ => {
                ensure!(
                    !range.allowed().is_empty(),
                    "{op}: no index can be in range, since the axis is empty"
                );
                let clamp = Clamp::build(graph, indices, range.allowed())?;
                self.checks.after_step.push(check_of(clamp.smallest));
                self.checks.after_step.push(check_of(clamp.largest));
                clamp.clamped
            }
        };
        self.guarded.insert(key, guarded);
        Ok(guarded)
    }

    pub(super) fn into_checks(self) -> IndexChecks {
        self.checks
    }
}

/// Indices clamped on the device, with the extremes that they had before.
struct Clamp {
    smallest: Value,
    largest: Value,
    clamped: Value,
}

impl Clamp {
    fn build(graph: &mut Graph, indices: Value, allowed: RangeInclusive<i32>) -> Result<Self> {
        let flat = graph.flatten(indices)?;
        let low = graph.scalar(*allowed.start());
        let high = graph.scalar(*allowed.end());
        let at_least_low = graph.maximum(flat, low)?;
        let smallest = graph.min(flat, 0)?;
        let largest = graph.max(flat, 0)?;
        let clamped = graph.minimum(at_least_low, high)?;
        Ok(Self { smallest, largest, clamped })
    }
}

#[cfg(test)]
mod tests;
