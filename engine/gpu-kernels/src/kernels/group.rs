//! Work across threads. Every thread of a group must call these, since they may hold barriers.

use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::float::{F32, exactly};
use crate::ir::Op;
use crate::lang::{
    Shared, U32, Var, Word, barrier, fold, param, repeat, target, thread, threads, when,
};

pub(super) const LANES: u32 = SUM_LANES as u32;
pub(super) const BLOCK: u32 = SUM_BLOCK as u32;
/// The longest row that two levels of rule 4 cover.
pub(super) const TWO_LEVELS: usize = SUM_BLOCK * SUM_BLOCK;

/// Neighbouring threads that work together. A group is cut into teams of one size, a power of two.
///
/// The size is a parameter, so short rows share a group and need no shader of their own.
#[derive(Clone, Copy)]
pub(super) struct Team {
    threads: usize,
    pub(super) shift: U32,
    pub(super) size: U32,
    /// Its number in the group.
    pub(super) number: U32,
    /// The thread's number in it.
    pub(super) member: U32,
}

/// The size of a team with a thread for each of `len` values, up to `most`.
pub(super) fn team_size(len: usize, most: u32) -> usize {
    len.next_power_of_two().min(most as usize)
}

impl Team {
    pub(super) fn new(threads: usize) -> Self {
        let (shift, size) = (param(threads.ilog2() as usize), param(threads));
        Self { threads, shift, size, number: thread() >> shift, member: thread() & (size - 1) }
    }

    pub(super) fn whole_group() -> Self {
        Self::new(threads() as usize)
    }

    /// Combines the members' values by the tree of rule 4. `combine` is commutative, so all get the result.
    pub(super) fn combine<T: Word>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        let by_shuffle = if target().shuffles { self.shift.min(LANES.ilog2()) } else { U32::ZERO };
        let distance = |level: U32| self.size >> (level + 1);
        // Levels take turns in two halves, so each needs one barrier.
        let (exchange, by_memory) =
            (Shared::new(2 * threads()), self.shift.min(self.shift - by_shuffle));
        let value = fold((0, by_memory, 1), value, |own, level| {
            let half = (level & 1) * threads();
            exchange.set(half + thread(), own);
            barrier();
            combine(own, exchange.get(half + (thread() ^ distance(level))))
        });
        barrier();
        if !target().shuffles {
            return value;
        }
        fold((by_memory, self.shift, 1), value, |own, level| {
            combine(own, T::from_bits(U32::op(Op::Shuffle, &[own.bits().0, distance(level).0])))
        })
    }

    /// Rule 4 for up to one block. The team has 32 members, or one for each value: the lanes that a smaller
    /// team leaves out hold +0, which changes no sum.
    pub(super) fn block_sum(self, count: U32, value: impl Fn(U32) -> F32) -> F32 {
        let places = (self.member, count.min(BLOCK), LANES);
        let own = exactly(|| fold(places, F32::ZERO, |sum, i| sum + value(i)));
        self.combine(own, |a, b| a + b)
    }

    /// Rule 4 for up to [`TWO_LEVELS`] values, with 32 members to a block. All get the result.
    ///
    /// With more than one block, the team is the whole group.
    pub(super) fn sum(self, count: U32, value: impl Fn(U32) -> F32) -> F32 {
        let lanes = Self::new(team_size(self.threads, LANES));
        let (blocks, sums) = (count.pieces(BLOCK), Shared::new(BLOCK));
        repeat(0, blocks, param(self.threads / lanes.threads), |first| {
            let block = first + (self.member >> lanes.shift);
            let start = block * BLOCK;
            let sum = lanes.block_sum(count - start.min(count), |i| value(start + i));
            when(block.lt(blocks) & lanes.member.eq(0), || sums.set(self.number + block, sum));
        });
        barrier();
        let total = Var::new(sums.get(self.number));
        when(blocks.gt(1), || total.set(lanes.block_sum(blocks, |block| sums.get(block))));
        total.get()
    }
}
