//! Softmax and the norms, fused: a team has one row, and makes the operations of rule 8 in their order.

use isobit_core::{Error, Result};
use isobit_ops::functions::{CutExp, Exp, Log};

use super::group::{TWO_LEVELS, Team, team_size};
use crate::float::{F32, exactly};
use crate::job::Draft;
use crate::lang::{Array, U32, fold, group, param, repeat};

const THREADS: u32 = 256;

#[derive(Clone, Copy)]
struct Row {
    x: Array,
    out: Array,
    start: U32,
    len: U32,
    team: Team,
    /// Teams past the last row repeat it, and store nothing.
    stored: U32,
}

impl Row {
    fn get(self, i: U32) -> F32 {
        self.x.float(self.start + i)
    }

    fn sum(self, value: impl Fn(U32) -> F32) -> F32 {
        self.team.sum(self.len, value)
    }

    fn set_each(self, value: impl Fn(U32) -> F32) {
        repeat(self.team.member, self.stored, self.team.size, |i| {
            self.out.set_word(self.start + i, exactly(|| value(i)))
        });
    }
}

fn for_each_row(draft: &mut Draft<'_>, body: impl FnOnce(Row)) -> Result<()> {
    let (x, out, len) = (draft.input(0), draft.output(0), draft.call.inputs()[0].row_len());
    if len > TWO_LEVELS {
        return Err(Error::unsupported(format!("it takes rows of at most {TWO_LEVELS}")));
    }
    let (rows, members) = (x.len / len, team_size(len, THREADS));
    let teams = THREADS as usize / members;
    draft.pass(draft.call.op().name(), (rows.div_ceil(teams), THREADS), || {
        let (team, len, last) = (Team::new(members), param(len), param(rows - 1));
        let row = group() * param(teams) + team.number;
        let stored = row.gt(last).pick(0, len).min(len);
        body(Row { x, out, start: row.min(last) * len, len, team, stored });
    })
}

pub(super) fn softmax(draft: &mut Draft<'_>) -> Result<()> {
    let logarithm = draft.call.op().name() == "log_softmax";
    for_each_row(draft, |row| {
        let own = fold((row.team.member, row.len, row.team.size), U32::ZERO, |all, i| {
            all.max(row.get(i).rank())
        });
        let max = F32::from_rank(row.team.combine(own, U32::max));
        let centred = |i| row.get(i) - max;
        if logarithm {
            let log_total = row.sum(|i| centred(i).apply::<CutExp>()).apply::<Log>();
            row.set_each(|i| centred(i) - log_total);
        } else {
            let total = row.sum(|i| centred(i).apply::<Exp>());
            row.set_each(|i| centred(i).apply::<Exp>() / total);
        }
    })
}

pub(super) fn norm(draft: &mut Draft<'_>) -> Result<()> {
    let (eps, len) = (draft.call.attr("eps")?, draft.call.inputs()[0].row_len());
    let (weight, bias) = (draft.input(1), (draft.call.inputs().len() == 3).then(|| draft.input(2)));
    for_each_row(draft, |row| {
        let count = F32::param(len as f32);
        let mean = bias.map(|_| row.sum(|i| row.get(i)) / count);
        let centred = |i| mean.into_iter().fold(row.get(i), |x, mean| x - mean);
        let squares = row.sum(|i| {
            let x = centred(i);
            x * x
        });
        let rms = (squares / count + F32::param(eps)).sqrt();
        row.set_each(|i| {
            let scaled = centred(i) / rms * weight.float(i);
            bias.map_or(scaled, |bias| scaled + bias.float(i))
        });
    })
}
