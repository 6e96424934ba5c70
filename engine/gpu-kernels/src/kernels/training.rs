//! Kernels that only training needs: adding rows to a table, AdamW in one pass, and the histogram.

use isobit_core::{DType, Result};
use isobit_ops::{AdamWSettings, HISTOGRAM_BINS, shape};

use super::fill::{fill, for_each};
use crate::float::{F32, convert, exactly};
use crate::job::Draft;
use crate::lang::{Shared, U32, Var, Word, barrier, fold, group, param, repeat, thread, when};

/// Indices are compared with each other in blocks of this many, and each block is a pass.
const BLOCK: u32 = 1024;
/// A link's flag for an index that an earlier one in its block equals.
const FOLLOWS: u32 = 1 << 31;

/// A first pass links each index to the next equal one in its block. Then a thread for each first index and
/// column walks its list, so no two threads meet in the table and each adds in ascending order.
pub(super) fn scatter_add(draft: &mut Draft<'_>) -> Result<()> {
    let (ids, source, table) = (draft.input(1), draft.input(2), draft.output(0));
    let (_, rows, width) = shape::around(draft.call.inputs()[0].shape(), 0);
    let row = |place: U32| {
        let id = ids.word(place);
        id + id.signed().is_negative().pick(param(rows), 0)
    };
    let links = draft.scratch(DType::I32, ids.len)?;
    fill(draft, "scatter_links", links, |place| {
        let ((block, own), wanted) = (place.div_rem(BLOCK), row(place));
        let (next, follows) = (Var::new(U32::from(BLOCK)), Var::new(U32::ZERO));
        repeat(0, (param(ids.len) - block * BLOCK).min(param(ids.len).min(BLOCK)), 1, |other| {
            let equal = row(block * BLOCK + other).eq(wanted);
            next.set((equal & other.gt(own)).select(next.get().min(other), next.get()));
            follows.set((equal & other.lt(own)).pick(FOLLOWS, follows.get()));
        });
        next.get() | follows.get()
    })?;
    for first in (0..ids.len).step_by(BLOCK as usize) {
        let count = (ids.len - first).min(BLOCK as usize);
        for_each(draft, "scatter_add", count * width, |i| {
            let (first, width) = (param(first), param(width));
            let (own, column) = i.div_rem(width);
            when(links.word(first + own).lt(FOLLOWS), || {
                let target = row(first + own) * width + column;
                let sum = exactly(|| {
                    let (sum, at) = (Var::new(table.word(target)), Var::new(own));
                    repeat(0, param(count), 1, |_| {
                        when(at.get().lt(BLOCK), || {
                            let (a, b) =
                                (sum.get(), source.word((first + at.get()) * width + column));
                            sum.set(match table.dtype {
                                DType::I32 => a + b,
                                _ => (F32::from_bits(a) + F32::from_bits(b)).bits(),
                            });
                            at.set(links.word(first + at.get()) & !FOLLOWS);
                        });
                    });
                    sum.get()
                });
                table.set_word(target, sum);
            });
        })?;
    }
    Ok(())
}

pub(super) fn adamw(draft: &mut Draft<'_>) -> Result<()> {
    let AdamWSettings { beta1, beta2, eps, .. } = AdamWSettings::of(draft.call)?;
    let [w, m, v] = [0, 1, 2].map(|output| draft.output(output));
    let [gradient, factors, apply] = [3, 4, 5].map(|input| draft.input(input));
    for_each(draft, "adamw", w.len, |i| {
        when(apply.element(U32::ZERO).eq(1), || {
            let [scale, keep, rate, root] = [0, 1, 2, 3].map(|place| factors.float(place.into()));
            let [gain1, gain2, beta2, eps] = [1.0 - beta1, 1.0 - beta2, beta2, eps].map(F32::param);
            let [old_w, old_m, old_v, gradient] = [w, m, v, gradient].map(|array| array.float(i));
            let d = gradient * scale;
            let new_m = exactly(|| (d - old_m).fma(gain1, old_m));
            let new_v = exactly(|| (d * gain2).fma(d, old_v * beta2));
            let ratio = new_m / (new_v.sqrt() / root + eps);
            w.set_word(i, exactly(|| old_w * keep - ratio * rate));
            m.set_word(i, new_m);
            v.set_word(i, new_v);
        });
    })
}

/// Each thread counts up to 255 values in bytes of shared memory that are its own, so it needs no atomics.
pub(super) fn histogram(draft: &mut Draft<'_>) -> Result<()> {
    const BINS: u32 = HISTOGRAM_BINS as u32;
    const THREADS: u32 = BINS / 4;
    const SPAN: u32 = 255 * THREADS;
    let (x, limit, out) = (draft.input(0), draft.input(1), draft.output(0));
    let groups = x.len.div_ceil(SPAN as usize);
    if groups == 0 {
        return fill(draft, "histogram_empty", out, |_| U32::ZERO);
    }
    let parts = draft.scratch(DType::I32, groups * HISTOGRAM_BINS)?;
    draft.pass("histogram", (groups, THREADS), || {
        let (counts, start) = (Shared::<U32>::new(THREADS * THREADS), group() * SPAN);
        repeat(0, THREADS, 1, |word| counts.set(word * THREADS + thread(), U32::ZERO));
        repeat(thread(), (param(x.len) - start).min(SPAN), THREADS, |i| {
            let place =
                (x.float(start + i) / limit.float(U32::ZERO)).abs() * F32::from(BINS as f32);
            let (word, byte) = convert::float_to_int(place.bits()).min(BINS - 1).div_rem(4);
            let own = word * THREADS + thread();
            counts.set(own, counts.get(own) + (U32::from(1) << (byte * 8)));
        });
        barrier();
        for byte in 0..4 {
            let count =
                |other| counts.get(thread() * THREADS + ((other + thread()) & (THREADS - 1)));
            let sum = fold((0, THREADS, 1), U32::ZERO, |sum, other: U32| {
                sum + ((count(other) >> (byte * 8)) & 255)
            });
            parts.set_word(group() * BINS + thread() * 4 + byte, sum);
        }
    })?;
    fill(draft, "histogram_total", out, |bin| {
        fold((0, param(groups), 1), U32::ZERO, |sum, part| sum + parts.word(part * BINS + bin))
    })
}
