//! The running sum and the sort that sampling needs.

use isobit_core::{DType, Result};

use super::fill::for_each;
use super::group::{Team, team_size};
use crate::job::Draft;
use crate::lang::{Array, Shared, U32, Var, barrier, fold, group, param, repeat, thread, when};

const THREADS: u32 = 256;
/// A merge joins this many sorted runs.
const FAN_IN: u32 = 8;

/// A team has a row. Each thread sums a stretch, learns the sum before it, and walks it again.
pub(super) fn cumsum(draft: &mut Draft<'_>) -> Result<()> {
    let (x, out, len) = (draft.input(0), draft.output(0), draft.call.inputs()[0].row_len());
    let (rows, members) = (x.len / len, team_size(len, THREADS));
    let teams = THREADS as usize / members;
    draft.pass("cumsum", (rows.div_ceil(teams), THREADS), || {
        let (team, stretch, len) = (Team::new(members), param(len.div_ceil(members)), param(len));
        let row = group() * param(teams) + team.number;
        let first = row.lt(param(rows)).select((team.member * stretch).min(len), len);
        let (start, places) = (row * len + first, (0, (len - first).min(stretch), 1));
        let (own, sums) =
            (fold(places, U32::ZERO, |sum, i| sum + x.word(start + i)), Shared::new(THREADS));
        let through_own = fold((0, team.shift, 1), own, |sum, level| {
            let distance = U32::from(1) << level;
            sums.set(thread(), sum);
            barrier();
            let earlier = sums.get(thread() - distance.min(thread()));
            barrier();
            sum + team.member.ge(distance).pick(earlier, 0)
        });
        fold(places, through_own - own, |before, i| {
            let sum = before + x.word(start + i);
            out.set_word(start + i, sum);
            sum
        });
    })
}

/// A merge sort of indices, in which each finds its place by counting those that rank before it. Only
/// the first `k` of a run are kept.
pub(super) fn top_k(draft: &mut Draft<'_>) -> Result<()> {
    let (x, [values, indices]) = (draft.input(0), [0, 1].map(|output| draft.output(output)));
    let (len, k) = (draft.call.inputs()[0].row_len(), draft.call.outputs()[0].row_len());
    let mut lists = [draft.scratch(DType::I32, x.len)?, draft.scratch(DType::I32, x.len)?];
    for_each(draft, "top_k_start", x.len, |i| lists[0].set_word(i, i.div_rem(param(len)).1))?;
    let mut run = 1;
    while run < len {
        merge(draft, x, lists, [len, run, k])?;
        lists.reverse();
        run *= FAN_IN as usize;
    }
    for_each(draft, "top_k_finish", values.len, |i| {
        let (row, place) = i.div_rem(param(k));
        let start = row * param(len);
        let index = lists[0].word(start + place);
        values.set_word(i, x.word(start + index));
        indices.set_word(i, index);
    })
}

fn merge(
    draft: &mut Draft<'_>,
    x: Array,
    [from, to]: [Array; 2],
    [len, run, k]: [usize; 3],
) -> Result<()> {
    let (kept, runs) = (run.min(k), len.div_ceil(run));
    let (rows, halvings) = (x.len / len, kept.ilog2() as usize + 1);
    for_each(draft, "top_k_merge", rows * runs * kept, |i| {
        let [len, run, k, kept, runs, halvings] = [len, run, k, kept, runs, halvings].map(param);
        let (rest, place) = i.div_rem(kept);
        let (row, own) = rest.div_rem(runs);
        let count = |number: U32| number.lt(runs).pick((len - number * run).min(kept), 0);
        let entry = |number: U32, place: U32| {
            let index = from.word(row * len + number * run + place);
            (index, x.float(row * len + index).rank())
        };
        when(place.lt(count(own)), || {
            let ((index, rank), first) = (entry(own, place), own & !(FAN_IN - 1));
            let place = fold((0, FAN_IN, 1), U32::ZERO, |place, sibling| {
                let (number, before) = (first + sibling, Var::new(U32::ZERO));
                repeat(0, halvings, 1, |halving| {
                    let tried = before.get() + (U32::from(1) << (halvings - 1 - halving));
                    when(count(number).ge(tried), || {
                        let (other, theirs) = entry(number, tried - 1);
                        let precedes = theirs.gt(rank) | (theirs.eq(rank) & other.lt(index));
                        before.set(precedes.select(tried, before.get()));
                    });
                });
                place + before.get()
            });
            when(place.lt(k), || to.set_word(row * len + first * run + place, index));
        });
    })
}
