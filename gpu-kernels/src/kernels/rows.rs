//! Softmax and the norms, fused: a group has one row, and makes the operations of rule 8 in their order.

use isobit_core::{Error, Result};
use isobit_ops::functions::{CutExp, Exp, Log};

use super::group::{TEAM, TWO_LEVELS, across_group, row_sum};
use crate::float::{F32, exactly};
use crate::job::Draft;
use crate::lang::{Array, U32, fold, group, param, repeat, thread, threads};

#[derive(Clone, Copy)]
struct Row {
    x: Array,
    out: Array,
    start: U32,
    len: U32,
}

impl Row {
    fn get(self, i: U32) -> F32 {
        self.x.float(self.start + i)
    }

    fn set_each(self, value: impl Fn(U32) -> F32) {
        repeat(thread(), self.len, threads(), |i| {
            self.out.set_word(self.start + i, exactly(|| value(i)))
        });
    }
}

fn for_each_row(draft: &mut Draft<'_>, body: impl FnOnce(Row)) -> Result<()> {
    let (x, out, len) = (draft.input(0), draft.output(0), draft.call.inputs()[0].row_len());
    if len > TWO_LEVELS {
        return Err(Error::unsupported(format!("it takes rows of at most {TWO_LEVELS}")));
    }
    let threads = if len <= 128 { TEAM } else { 256 };
    draft.pass(draft.call.op().name(), (x.len / len, threads), || {
        let len = param(len);
        body(Row { x, out, start: group() * len, len });
    })
}

pub(super) fn softmax(draft: &mut Draft<'_>) -> Result<()> {
    let logarithm = draft.call.op().name() == "log_softmax";
    for_each_row(draft, |row| {
        let own =
            fold((thread(), row.len, threads()), U32::ZERO, |all, i| all.max(row.get(i).rank()));
        let max = F32::from_rank(across_group(own, U32::max));
        let centred = |i| row.get(i) - max;
        if logarithm {
            let log_total = row_sum(row.len, |i| centred(i).apply::<CutExp>()).apply::<Log>();
            row.set_each(|i| centred(i) - log_total);
        } else {
            let total = row_sum(row.len, |i| centred(i).apply::<Exp>());
            row.set_each(|i| centred(i).apply::<Exp>() / total);
        }
    })
}

pub(super) fn norm(draft: &mut Draft<'_>) -> Result<()> {
    let (eps, len) = (draft.call.attr("eps")?, draft.call.inputs()[0].row_len());
    let (weight, bias) = (draft.input(1), (draft.call.inputs().len() == 3).then(|| draft.input(2)));
    for_each_row(draft, |row| {
        let count = F32::param(len as f32);
        let mean = bias.map(|_| row_sum(row.len, |i| row.get(i)) / count);
        let centred = |i| mean.into_iter().fold(row.get(i), |x, mean| x - mean);
        let squares = row_sum(row.len, |i| {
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
