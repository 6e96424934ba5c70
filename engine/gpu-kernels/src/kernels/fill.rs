//! Passes in which each thread works alone, and the index arithmetic that they need.

use isobit_core::Result;
use isobit_ops::shape::IndexMap;

use crate::job::Draft;
use crate::lang::{Array, U32, Var, Word, fold, group, param, repeat, table, thread, when};

const THREADS: u32 = 128;

/// A pass that runs `body` once for each index below `count`.
pub(super) fn for_each(
    draft: &mut Draft<'_>,
    name: &str,
    count: usize,
    body: impl FnOnce(U32),
) -> Result<()> {
    draft.pass(name, (count.div_ceil(THREADS as usize), THREADS), || {
        let index = group() * THREADS + thread();
        when(index.lt(param(count)), || body(index));
    })
}

/// A pass that sets every element of `array`. One thread has all the narrow elements of a word.
pub(crate) fn fill<T: Word>(
    draft: &mut Draft<'_>,
    name: &str,
    array: Array,
    element: impl FnOnce(U32) -> T,
) -> Result<()> {
    let per_word = array.per_word();
    for_each(draft, name, array.len.div_ceil(per_word as usize), |index| {
        if per_word == 1 {
            return array.set_word(index, element(index));
        }
        let (first, bits) = (index * per_word, 32 / per_word);
        let (count, word) = ((param(array.len) - first).min(per_word), Var::new(U32::ZERO));
        // The rest of the last word is not ours to change.
        when(count.lt(per_word), || {
            word.set(array.word(index) >> (count * bits) << (count * bits))
        });
        let pack = |word, place: U32| word | (element(first + place).bits() << (place * bits));
        array.set_word(index, fold((0, count, 1), word.get(), pack));
    })
}

/// [`IndexMap::offset`]. The axes are a table, so the shader is the same at every rank.
pub(super) fn offset(map: &IndexMap, index: U32) -> U32 {
    let (&(_, outermost), inner) = map.axes().split_first().unwrap_or((&(1, 0), &[]));
    let words: Vec<_> = inner.iter().rev().flat_map(|&(size, stride)| [size, stride]).collect();
    let (axes, rest, offset) = (table(&words), Var::new(index), Var::new(U32::ZERO));
    repeat(0, param(words.len()), 2, |axis| {
        let (outer, place) = rest.get().div_rem(axes(axis));
        offset.set(offset.get() + place * axes(axis + 1));
        rest.set(outer);
    });
    offset.get() + rest.get() * param(outermost)
}
