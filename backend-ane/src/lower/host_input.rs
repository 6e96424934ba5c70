//! The inputs of a program, which the host makes from a tensor before each run.

use half::f16;
use isobit_core::{Result, Tensor};

use super::to_f16;
use crate::engine::Array;
use crate::mil::Var;

pub(crate) struct HostInput {
    /// The number of the host's tensor that the input is made from.
    pub(crate) source: usize,
    pub(crate) kind: HostInputKind,
    pub(crate) var: Var,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostInputKind {
    /// The values, in fp16.
    Floats,
    /// Indices into this many rows, none negative.
    Rows(usize),
    /// A mask `[batches × repeats, queries, 1, keys]` with 1 for each visible key, from counts `[batches, queries]`.
    AttentionMask { repeats: usize },
    /// 1 at a position, and 0 elsewhere.
    OneHot,
}

impl HostInputKind {
    pub(crate) fn fill(self, from: &Tensor, to: &mut Array) -> Result<()> {
        let flag = |truth: bool| if truth { f16::ONE } else { f16::ZERO };
        match self {
            Self::Floats => to.halves_mut().copy_from_slice(&to_f16(from)?),
            Self::Rows(rows) => {
                for (index, id) in to.ints_mut().iter_mut().zip(from.values::<i32>()?) {
                    *index = id.rem_euclid(rows as i32);
                }
            }
            Self::AttentionMask { repeats } => {
                let counts = from.values::<i32>()?;
                let queries = to.shape()[1];
                let keys = to.shape()[3];
                for (row, mask) in to.halves_mut().chunks_mut(keys).enumerate() {
                    let count = counts[row / queries / repeats * queries + row % queries];
                    for (key, element) in (0..).zip(mask) {
                        *element = flag(key < count);
                    }
                }
            }
            Self::OneHot => {
                let position = from.values::<i32>()?[0];
                for (index, element) in (0..).zip(to.halves_mut()) {
                    *element = flag(index == position);
                }
            }
        }
        Ok(())
    }
}
