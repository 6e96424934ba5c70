//! The copy that packs a band.

use super::{BAND, transpose};
use crate::simd::{Isa, with_simd};

/// Rows at a time, so that they stay in the first-level cache.
const ROWS: usize = 128;

/// `to[k][place(j)] = from[k][j]` for `columns` values of `j`, where `to` has rows of `width`.
pub(super) fn interleave<T: bytemuck::Pod>(
    from: &[T],
    strides: [usize; 2],
    columns: usize,
    to: &mut [T],
    width: usize,
    place: impl Fn(usize) -> usize,
) {
    if strides[0] != 1 || columns < BAND {
        for (k, row) in to.chunks_exact_mut(width).enumerate() {
            (0..columns)
                .for_each(|column| row[place(column)] = from[k * strides[0] + column * strides[1]]);
        }
        return;
    }
    let mut sources = [from; BAND];
    (0..BAND).for_each(|column| sources[place(column)] = &from[column * strides[1]..]);
    match size_of::<T>() {
        1 => as_words::<T, 4>(&sources, to),
        2 => as_words::<T, 2>(&sources, to),
        _ => as_words::<T, 1>(&sources, to),
    }
}

/// Zips each `N` neighbouring columns into one of 32-bit words, which are then transposed as floats are.
fn as_words<T: bytemuck::Pod, const N: usize>(sources: &[&[T]; BAND], to: &mut [T]) {
    // A layout is the same on every ISA, so the best one may make it.
    let (mut words, isa) = ([[0.0f32; ROWS]; BAND], Isa::best());
    for (start, to) in (0..).step_by(ROWS).zip(to.chunks_mut(ROWS * BAND)) {
        let (rows, across) = (to.len() / BAND, BAND / N);
        for (sources, words) in sources.as_chunks::<N>().0.iter().zip(&mut words) {
            let sources = sources.map(|source| &source[start..][..rows]);
            let words = &mut bytemuck::cast_slice_mut::<_, T>(words).as_chunks_mut::<N>().0[..rows];
            for (k, word) in words.iter_mut().enumerate() {
                *word = std::array::from_fn(|i| sources[i][k]);
            }
        }
        let to = bytemuck::cast_slice_mut(to);
        with_simd!(isa, |simd| transpose(
            simd,
            words.as_flattened(),
            ROWS,
            [across, rows],
            to,
            across
        ));
    }
}
