//! Dispatches in which every thread works alone on one index, and the index arithmetic that they need.

use isobit_core::Result;
use isobit_ops::shape::IndexMap;

use crate::job::JobBuilder;
use crate::lang::{
    Divisor, GlobalArray, ParamTable, U32, Var, Word, fold_range, for_range, if_then, param,
    thread_id, workgroup_id,
};

const WORKGROUP_SIZE: u32 = 128;

/// Adds a dispatch that runs `body(index)` in one thread for each index below `count`.
pub(super) fn for_each_index(
    job: &mut JobBuilder<'_>,
    name: &str,
    count: usize,
    body: impl FnOnce(U32),
) -> Result<()> {
    job.dispatch(name, count.div_ceil(WORKGROUP_SIZE as usize), WORKGROUP_SIZE, || {
        let index = workgroup_id() * WORKGROUP_SIZE + thread_id();
        if_then(index.lt(param(count)), || body(index));
    })
}

/// Adds a dispatch that sets `array[i] = element(i)` for every element.
///
/// Stores are whole words, so one thread computes all the narrow elements of a word. Their bits must be zero-extended.
pub(crate) fn fill<T: Word>(
    job: &mut JobBuilder<'_>,
    name: &str,
    array: GlobalArray,
    element: impl FnOnce(U32) -> T,
) -> Result<()> {
    let per_word = array.elements_per_word();
    if per_word == 1 {
        return for_each_index(job, name, array.len, |index| array.store(index, element(index)));
    }
    let element_bits = 32 / per_word;
    for_each_index(job, name, array.len.div_ceil(per_word as usize), |word_index| {
        let first = word_index * per_word;
        let count = (param(array.len) - first).min(per_word);
        // The bytes of the last word that are past the array's end keep their contents.
        let kept_bits = Var::new(U32::ZERO);
        if_then(count.lt(per_word), || {
            let old = array.load(word_index);
            kept_bits.set(old >> (count * element_bits) << (count * element_bits));
        });
        let word = fold_range(0, count, 1, kept_bits.get(), |word, i| {
            word | (element(first + i).bits() << (i * element_bits))
        });
        array.store(word_index, word);
    })
}

/// [`IndexMap::offset`] on the device: splits a row-major index into coordinates, and sums each times its stride.
///
/// The sizes and strides are a table among the parameters, so the shader is the same at every rank.
pub(super) fn strided_offset(map: &IndexMap, index: U32) -> U32 {
    // The outermost axis needs no division, so it is left out of the table.
    let (outermost_stride, inner_axes) = match map.axes() {
        [] => (0, &[][..]),
        [(_, stride), inner_axes @ ..] => (*stride, inner_axes),
    };
    let mut entries = Vec::new();
    for &(size, stride) in inner_axes.iter().rev() {
        entries.extend(Divisor::words(size));
        entries.push(stride);
    }
    let table = ParamTable::new(&entries);

    let outer_index = Var::new(index);
    let offset = Var::new(U32::ZERO);
    for_range(0, param(entries.len()), 3, |entry| {
        let size = Divisor::from_words([table.load(entry), table.load(entry + 1)]);
        let (quotient, coordinate) = size.divide(outer_index.get());
        offset.set(offset.get() + coordinate * table.load(entry + 2));
        outer_index.set(quotient);
    });
    offset.get() + outer_index.get() * param(outermost_stride)
}

/// Loads `ids[position]` as a row of a table that has `rows`. A negative id counts from the end.
///
/// The runtime has already checked that the id is in range.
pub(super) fn load_row_index(ids: GlobalArray, position: U32, rows: usize) -> U32 {
    let id = ids.load(position);
    id + id.signed().is_negative().select_u32(param(rows), 0)
}
