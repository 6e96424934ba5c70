//! Rows and lane masks.
//!
//! Everything here is a loop over all 32 lanes with no early exit, inlined into its caller, so
//! that it becomes vector code for the caller's instruction set.

use std::ops::{Index, IndexMut};

pub(super) const LANES: usize = 32;

/// A set of lanes, with lane 0 in the lowest bit.
pub(super) type Mask = u32;

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Row([u32; LANES]);

const LANE_BITS: Row = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    Row(bits)
};

impl Row {
    pub(super) const ZERO: Self = Self::splat(0);

    #[inline(always)]
    pub(super) const fn splat(value: u32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    pub(super) fn from_fn(value: impl Fn(usize) -> u32) -> Self {
        let mut row = Self::ZERO;
        for lane in 0..LANES {
            row[lane] = value(lane);
        }
        row
    }

    /// Takes the lanes of `mask` from `new`.
    #[inline(always)]
    pub(super) fn assign(&mut self, mask: Mask, new: &Self) {
        if mask == Mask::MAX {
            *self = *new;
        } else {
            for lane in 0..LANES {
                self[lane] ^= (self[lane] ^ new[lane]) & truth(mask & LANE_BITS[lane] != 0);
            }
        }
    }
}

impl Index<usize> for Row {
    type Output = u32;

    #[inline(always)]
    fn index(&self, lane: usize) -> &u32 {
        &self.0[lane]
    }
}

impl IndexMut<usize> for Row {
    #[inline(always)]
    fn index_mut(&mut self, lane: usize) -> &mut u32 {
        &mut self.0[lane]
    }
}

/// A predicate as a row holds it.
#[inline(always)]
pub(super) fn truth(holds: bool) -> u32 {
    u32::from(holds).wrapping_neg()
}

#[inline(always)]
pub(super) fn mask_where(holds: impl Fn(usize) -> bool) -> Mask {
    // If the compiler sees the bits, it treats some lanes specially and leaves them scalar.
    let bits = std::hint::black_box(&LANE_BITS);
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= truth(holds(lane)) & bits[lane];
    }
    mask
}

/// The lowest lane of a mask that is not empty.
#[inline(always)]
pub(super) fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

#[inline(always)]
pub(super) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first_lane(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Each lane's own index, hidden from the compiler for the same reason as in [`mask_where`].
#[inline(always)]
pub(super) fn lane_indices() -> &'static Row {
    const INDICES: Row = {
        let (mut indices, mut lane) = ([0; LANES], 0);
        while lane < LANES {
            indices[lane] = lane as u32;
            lane += 1;
        }
        Row(indices)
    };
    std::hint::black_box(&INDICES)
}
