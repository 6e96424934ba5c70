//! Reductions along rows. In each pass a team reduces one block of 1024, as rule 4 does.

use isobit_core::{DType, Result};

use super::group::{BLOCK, LANES, Team, team_size};
use crate::float::F32;
use crate::float::soft::SIGN;
use crate::job::Draft;
use crate::lang::{Array, U32, Var, Word, fold, group, param, repeat, when};

const THREADS: u32 = 128;

/// A team's share of a pass.
struct Block {
    team: Team,
    row: U32,
    /// Where it starts in its row, and in the pass's source.
    column: U32,
    start: U32,
    count: U32,
    /// The results of the pass before, if there was one.
    earlier: Option<Array>,
}

/// Reduces blocks, then blocks of their results, until each row has one.
fn in_passes(draft: &mut Draft<'_>, reduce: impl Fn(&Block) -> U32) -> Result<()> {
    let (out, name) = (draft.output(0), draft.call.op().name());
    let (mut len, mut earlier) = (draft.call.inputs()[0].row_len(), None);
    loop {
        let blocks = len.div_ceil(BLOCK as usize).max(1);
        let results = if blocks == 1 { out } else { draft.scratch(out.dtype, out.len * blocks)? };
        let lanes = team_size(len, LANES);
        let teams = THREADS as usize / lanes;
        draft.pass(name, (results.len.div_ceil(teams), THREADS), || {
            let (team, len) = (Team::new(lanes), param(len));
            let index = group() * param(teams) + team.number;
            let (exists, (row, block)) =
                (index.lt(param(results.len)), index.div_rem(param(blocks)));
            let column = block * BLOCK;
            let count = exists.pick(len - column, 0).min(BLOCK);
            let result =
                reduce(&Block { team, row, column, start: row * len + column, count, earlier });
            when(exists & team.member.eq(0), || results.set_word(index, result));
        })?;
        if blocks == 1 {
            return Ok(());
        }
        (len, earlier) = (blocks, Some(results));
    }
}

/// A word that sorts as rule 7 ranks the values of `dtype`.
pub(super) fn rank(dtype: DType, bits: U32) -> U32 {
    if dtype == DType::F32 { F32::from_bits(bits).rank() } else { bits ^ SIGN }
}

pub(super) fn from_rank(dtype: DType, rank: U32) -> U32 {
    if dtype == DType::F32 { F32::from_rank(rank).bits() } else { rank ^ SIGN }
}

/// Reverses the order of values, and leaves NaN above all.
pub(super) fn mirrored(dtype: DType, bits: U32) -> U32 {
    bits ^ if dtype == DType::F32 { SIGN } else { u32::MAX }
}

pub(super) fn reduce(draft: &mut Draft<'_>) -> Result<()> {
    let (x, op) = (draft.input(0), draft.call.op().name());
    in_passes(draft, |block| {
        let value = |i| block.earlier.unwrap_or(x).word(block.start + i);
        let combined = |key: &dyn Fn(U32) -> U32, combine: fn(U32, U32) -> U32| {
            let lanes = (block.team.member, block.count, LANES);
            block
                .team
                .combine(fold(lanes, U32::ZERO, |all, i| combine(all, key(value(i)))), combine)
        };
        let turn = |bits| if op == "min" { mirrored(x.dtype, bits) } else { bits };
        match (op, x.dtype) {
            ("sum", DType::F32) => {
                block.team.block_sum(block.count, |i| F32::from_bits(value(i))).bits()
            }
            ("sum", _) => combined(&|x| x, |a, b| a + b),
            _ => turn(from_rank(x.dtype, combined(&|bits| rank(x.dtype, turn(bits)), U32::max))),
        }
    })
}

/// Passes hand on indices, and look their values up again.
pub(super) fn argmax(draft: &mut Draft<'_>) -> Result<()> {
    let (x, len) = (draft.input(0), draft.call.inputs()[0].row_len());
    in_passes(draft, |block| {
        let (best, found) = (Var::new(U32::ZERO), Var::new(U32::from(u32::MAX)));
        repeat(block.team.member, block.count, LANES, |i| {
            let index = block.earlier.map_or(block.column + i, |all| all.word(block.start + i));
            let rank = rank(x.dtype, x.word(block.row * param(len) + index));
            let better = rank.gt(best.get()) | found.get().eq(u32::MAX);
            found.set(better.select(index, found.get()));
            best.set(best.get().max(rank));
        });
        let has_best = block.team.combine(best.get(), U32::max).eq(best.get());
        block.team.combine(has_best.pick(found.get(), u32::MAX), U32::min)
    })
}
