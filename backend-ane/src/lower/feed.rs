//! The inputs of a program, which the host makes from a tensor before each run.

use half::f16;
use isobit_core::{Result, Tensor};

use super::halves;
use crate::engine::Array;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feed {
    /// The values, in fp16.
    Floats,
    /// Indices into this many rows, none negative.
    Rows(usize),
    /// From counts `[batches, queries]`, `[batches × repeats, queries, 1, keys]`: 1 for each key that is seen.
    Seen { repeats: usize },
    /// 1 at a position, and 0 elsewhere.
    OneHot,
}

impl Feed {
    pub(crate) fn fill(self, from: &Tensor, to: &mut Array) -> Result<()> {
        let flag = |truth: bool| if truth { f16::ONE } else { f16::ZERO };
        match self {
            Self::Floats => to.halves_mut().copy_from_slice(&halves(from)?),
            Self::Rows(rows) => {
                to.ints_mut()
                    .iter_mut()
                    .zip(from.values::<i32>()?)
                    .for_each(|(to, id)| *to = id.rem_euclid(rows as i32));
            }
            Self::Seen { repeats } => {
                let (counts, queries, keys) = (from.values::<i32>()?, to.shape()[1], to.shape()[3]);
                for (row, seen) in to.halves_mut().chunks_mut(keys).enumerate() {
                    let count = counts[row / queries / repeats * queries + row % queries];
                    (0..).zip(seen).for_each(|(key, seen)| *seen = flag(key < count));
                }
            }
            Self::OneHot => {
                let position = from.values::<i32>()?[0];
                (0..).zip(to.halves_mut()).for_each(|(place, hot)| *hot = flag(place == position));
            }
        }
        Ok(())
    }
}
