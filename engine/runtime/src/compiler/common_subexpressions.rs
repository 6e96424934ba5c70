//! Common subexpression elimination, by value numbering: a call that was already made on the same values is not repeated.
//!
//! Reusing a result keeps it in memory until its last use. Gradients recompute large values on purpose, to free them
//! meanwhile, so a large result is reused only soon after it was computed.

use std::collections::HashMap;

use isobit_core::{Call, DType, Graph, Result, Source, TensorType, Value};

use super::folding::{SMALL_BYTES, expands};

/// The most launches between a large result and a call that reuses it.
const MAX_DISTANCE: usize = 16;

/// Calls with equal keys give equal results.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CallKey {
    op: (&'static str, *const ()),
    attrs: String,
    inputs: Vec<Value>,
    types: Vec<TensorType>,
}

impl CallKey {
    /// `None` for a call that should be repeated.
    pub(super) fn of(call: &Call, inputs: &[Value]) -> Option<Self> {
        let op = call.op();
        if op.name() == "copy" || expands(call) {
            return None;
        }
        Some(Self {
            op: (op.name(), std::ptr::from_ref(op).cast()),
            attrs: format!("{:?}", call.attrs()),
            inputs: inputs.to_vec(),
            types: call.inputs().to_vec(),
        })
    }
}

struct EarlierCall {
    outputs: Vec<Value>,
    /// The outputs are reused while the schedule has at most this many launches.
    last_launch: usize,
}

/// The calls that have been lowered so far.
#[derive(Default)]
pub(super) struct KnownCalls {
    calls: HashMap<CallKey, EarlierCall>,
    scalars: HashMap<(DType, Vec<u8>), Value>,
    /// The answers of [`Self::canonical`], by the constant's id. Loading a folded scalar may take long.
    canonical: HashMap<u64, Value>,
}

impl KnownCalls {
    /// The first scalar constant that equals `value`, or else `value`. Builders make a new one for each use.
    pub(super) fn canonical(&mut self, graph: &Graph, value: Value) -> Result<Value> {
        match graph.source(value)? {
            Source::Constant(constant) if constant.ty().rank() == 0 => {
                if let Some(&known) = self.canonical.get(&constant.id()) {
                    return Ok(known);
                }
                let key = (constant.ty().dtype(), constant.load()?.bytes().to_vec());
                let first = *self.scalars.entry(key).or_insert(value);
                self.canonical.insert(constant.id(), first);
                Ok(first)
            }
            _ => Ok(value),
        }
    }

    /// The outputs of an equal call, when the schedule has this many `launches`.
    pub(super) fn find(&self, key: &CallKey, launches: usize) -> Option<Vec<Value>> {
        let earlier = self.calls.get(key).filter(|earlier| launches <= earlier.last_launch)?;
        Some(earlier.outputs.clone())
    }

    pub(super) fn insert(&mut self, key: CallKey, call: &Call, outputs: &[Value], launches: usize) {
        let is_small = call.outputs().iter().all(|ty| ty.byte_len() <= SMALL_BYTES);
        let last_launch = if is_small { usize::MAX } else { launches + MAX_DISTANCE };
        self.calls.insert(key, EarlierCall { outputs: outputs.to_vec(), last_launch });
    }
}

#[cfg(test)]
mod tests;
