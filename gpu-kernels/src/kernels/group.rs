//! Work across threads. A *team* is 32 neighbouring threads, one for each lane of rule 4.
//!
//! Every thread of a group must call these, since they may hold barriers.

use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::float::{F32, exactly};
use crate::ir::Op;
use crate::lang::{Shared, U32, Var, Word, barrier, fold, repeat, target, thread, threads, when};

pub(super) const TEAM: u32 = SUM_LANES as u32;
pub(super) const BLOCK: u32 = SUM_BLOCK as u32;
/// The longest row that two levels of rule 4 cover.
pub(super) const TWO_LEVELS: usize = SUM_BLOCK * SUM_BLOCK;

/// The thread's team in its group, and its lane in the team.
pub(super) fn team_and_lane() -> (U32, U32) {
    thread().div_rem(TEAM)
}

/// Combines a team's values by the tree of rule 4. `combine` is commutative, so every lane gets the result.
pub(super) fn across_team<T: Word>(value: T, combine: impl FnOnce(T, T) -> T) -> T {
    let exchange = (!target().shuffles).then(|| Shared::new(threads()));
    fold((0, TEAM.ilog2(), 1), value, |own, level| {
        let width = U32::from(TEAM / 2) >> level;
        let Some(exchange) = exchange else {
            return combine(own, T::from_bits(U32::op(Op::Shuffle, &[own.bits().0, width.0])));
        };
        exchange.set(thread(), own);
        barrier();
        let other = exchange.get(thread() ^ width);
        barrier();
        combine(own, other)
    })
}

/// Combines a group's values, where their order does not matter. Every thread gets the result.
pub(super) fn across_group(value: U32, combine: impl Fn(U32, U32) -> U32) -> U32 {
    let (teams, (team, lane)) = (threads() / TEAM, team_and_lane());
    let (own, results) = (across_team(value, &combine), Shared::new(teams));
    when(lane.eq(0), || results.set(team, own));
    barrier();
    (1..teams).fold(results.get(0), |all, team| combine(all, results.get(team)))
}

/// Rule 4 for up to one block, by one team. Each team has its own `count` and values.
pub(super) fn block_sum(count: U32, value: impl Fn(U32) -> F32) -> F32 {
    let lane = team_and_lane().1;
    let own = exactly(|| fold((lane, count.min(BLOCK), TEAM), F32::ZERO, |sum, i| sum + value(i)));
    across_team(own, |a, b| a + b)
}

/// Rule 4 for up to [`TWO_LEVELS`] values, with a block for each team. Every thread gets the result.
pub(super) fn row_sum(count: U32, value: impl Fn(U32) -> F32) -> F32 {
    let (blocks, (team, lane)) = (count.pieces(BLOCK), team_and_lane());
    let sums = Shared::new(BLOCK);
    repeat(0, blocks, threads() / TEAM, |first| {
        let (block, start) = (first + team, (first + team) * BLOCK);
        let sum = block_sum(count - start.min(count), |i| value(start + i));
        when(block.lt(blocks) & lane.eq(0), || sums.set(block, sum));
    });
    barrier();
    let total = Var::new(sums.get(0));
    when(blocks.gt(1), || total.set(block_sum(blocks, |block| sums.get(block))));
    total.get()
}
