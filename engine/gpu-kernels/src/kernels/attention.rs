//! Rule 5, fused. A group has one query, and its scores never leave shared memory.
//!
//! Keys come in blocks of 1024, which are those of rule 4 and hold whole chunks of rule 3. One sweep finds
//! the true maximum. A second turns scores into weights, sums them, and mixes the values. With one block
//! the scores are still there, and with more they are computed again.

use isobit_core::{Error, Result};
use isobit_ops::functions::CutExp;
use isobit_ops::shape::AttentionShape;

use super::dot::{Split, Terms};
use super::group::{BLOCK, LANES, TWO_LEVELS, Team, team_size};
use crate::float::{F32, exactly};
use crate::job::Draft;
use crate::lang::{Array, Shared, U32, Var, Word, barrier, group, param, repeat, thread, when};

pub(super) fn attention(draft: &mut Draft<'_>) -> Result<()> {
    let s = AttentionShape::of(draft.call)?;
    if s.keys > TWO_LEVELS {
        return Err(Error::unsupported(format!("it takes at most {TWO_LEVELS} keys")));
    }
    let ([q, k, v, visible], out) = ([0, 1, 2, 3].map(|input| draft.input(input)), draft.output(0));
    let threads = if s.keys.max(s.value_size) <= 32 { LANES } else { 256 };
    let columns = s.value_size.next_power_of_two().min(threads as usize);
    let parts = s.value_size.div_ceil(columns);
    draft.pass("attention", (out.len / s.value_size * parts, threads), || {
        let (row, part) = group().div_rem(param(parts));
        let (head, query) = row.div_rem(param(s.queries));
        let entry = head.div_rem(param(s.heads)).0 * param(s.queries) + query;
        let first_key = head.div_rem(param(s.group())).0 * param(s.keys);
        let keys = visible.word(entry).min(param(s.keys));
        let in_block = |start: U32| (keys - start).min(keys.min(BLOCK));
        let score = |key: U32| score(&s, [(q, row), (k, first_key + key)]);

        let (scores, highest) = (Shared::new(BLOCK), Var::new(U32::ZERO));
        repeat(0, keys, BLOCK, |start| {
            repeat(thread(), in_block(start), threads, |key| {
                let score = score(start + key);
                scores.set(key, score);
                highest.set(highest.get().max(score.rank()));
            });
        });
        let max = Team::new(team_size(s.keys, threads)).combine(highest.get(), U32::max);
        let max = F32::from_rank(max);

        let (lanes, split, width) =
            (Team::new(team_size(s.keys, LANES)), Split::new(columns), param(s.value_size));
        let column = part * param(columns) + split.column;
        let first_value = first_key * width + column;
        let (mixed, block_sums) = (Var::new(F32::ZERO), Var::new(F32::ZERO));
        repeat(0, keys, BLOCK, |start| {
            let count = in_block(start);
            repeat(thread(), count, threads, |key| {
                when(keys.gt(BLOCK), || scores.set(key, score(start + key)));
                scores.set(key, exactly(|| (scores.get(key) - max).apply::<CutExp>()));
            });
            barrier();
            let sum = lanes.block_sum(lanes.number.eq(0).pick(count, 0), |key| scores.get(key));
            let block = start.div_rem(BLOCK).0;
            when(lanes.member.eq(block.div_rem(LANES).1), || {
                block_sums.set(block_sums.get() + sum)
            });
            let fetch = |key| vec![(scores.get(key), v.float(first_value + (start + key) * width))];
            split.add_chunks(
                mixed,
                &Terms { steps: count, per_step: 1, fetch: &fetch },
                column.lt(width),
            );
        });

        let (own, denominator) = (lanes.combine(block_sums.get(), |a, b| a + b), Shared::new(1));
        when(thread().eq(0), || denominator.set(0, own));
        barrier();
        when(split.row.eq(0) & column.lt(width), || {
            let result = keys.eq(0).select(F32::ZERO, mixed.get() / denominator.get(0));
            out.set_word(row * width + column, result);
        });
    })
}

/// The score for a row of the queries and a row of the keys.
fn score(s: &AttentionShape, rows: [(Array, U32); 2]) -> F32 {
    let per_step = if s.size.is_multiple_of(4) { 4 } else { 1 };
    let (steps, scale) = (param(s.size / per_step as usize), F32::param(s.scale));
    let fetch = |step: U32| {
        let [q, k] = rows.map(|(array, row)| {
            let index = row * steps + step;
            if per_step == 4 {
                array.quad(index).map(F32::from_bits).into()
            } else {
                vec![array.float(index)]
            }
        });
        q.into_iter().zip(k).collect()
    };
    exactly(|| Terms { steps, per_step, fetch: &fetch }.total() * scale)
}
