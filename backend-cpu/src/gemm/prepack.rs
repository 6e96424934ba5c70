//! The layout that a constant B of floats is prepacked into, once, when its program is compiled.
//!
//! It keeps the stored type, so weights do not grow, and makes each panel of [`NR`] columns contiguous. It is the same
//! on every ISA.

use isobit_core::{Layout, Result, Tensor, TensorType};

use super::{NR, StoredFloat, transpose, with_stored_float};
use crate::simd::{LANES, NamedIsa, with_simd};

/// Floats as `[panel][k][column]`, with each row in the order of [`StoredFloat::packed_position`]. The last panel is
/// padded with zeros to a whole number of vectors.
pub(crate) struct FloatPanels {
    /// Whether the tensor is `[n, k]`, as a linear layer's weights are, rather than `[k, n]`.
    pub(crate) transposed: bool,
}

/// The stored width of the panel that starts at `column`, in [`FloatPanels`] of `n` columns.
pub(crate) fn panel_width(n: usize, column: usize) -> usize {
    NR.min((n - column).next_multiple_of(LANES))
}

impl FloatPanels {
    fn k_and_n(&self, ty: &TensorType) -> (usize, usize) {
        let rows = ty.shape()[0];
        let columns = ty.shape()[1];
        if self.transposed { (columns, rows) } else { (rows, columns) }
    }

    fn pack_as<F: StoredFloat>(&self, tensor: &Tensor, packed: &mut [u8]) {
        let (k, n) = self.k_and_n(tensor.ty());
        let (row_stride, column_stride) = if self.transposed { (1, k) } else { (n, 1) };
        let src: &[F::Bits] = bytemuck::cast_slice(tensor.bytes());
        let dst: &mut [F::Bits] = bytemuck::cast_slice_mut(packed);
        for (column, panel) in (0..n).step_by(NR).zip(dst.chunks_mut(NR * k.max(1))) {
            prepack_panel(
                &src[column * column_stride..],
                [row_stride, column_stride],
                NR.min(n - column),
                panel,
                panel_width(n, column),
                F::packed_position,
            );
        }
    }
}

impl Layout for FloatPanels {
    fn key(&self) -> String {
        format!("cpu float panels, transposed: {}", self.transposed)
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        let (k, n) = self.k_and_n(ty);
        n.next_multiple_of(LANES) * k * ty.dtype().size()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        with_stored_float!(tensor.dtype(), |F| self.pack_as::<F>(tensor, packed))
    }

    fn rows_per_piece(&self) -> Option<usize> {
        self.transposed.then_some(NR)
    }
}

/// `panel[row][position(column)] = src[row * row_stride + column * column_stride]` for the first `columns` columns,
/// where `panel` has rows of `width` elements.
fn prepack_panel<T: bytemuck::Pod>(
    src: &[T],
    [row_stride, column_stride]: [usize; 2],
    columns: usize,
    panel: &mut [T],
    width: usize,
    position: impl Fn(usize) -> usize,
) {
    if row_stride != 1 || columns < NR {
        for (row, dst) in panel.chunks_exact_mut(width).enumerate() {
            for column in 0..columns {
                dst[position(column)] = src[row * row_stride + column * column_stride];
            }
        }
        return;
    }

    // A full panel of a column-major matrix is the usual case for weights, and takes the SIMD transpose.
    let mut src_columns = [src; NR];
    for column in 0..NR {
        src_columns[position(column)] = &src[column * column_stride..];
    }
    match size_of::<T>() {
        2 => transpose_as_words::<T, 2>(&src_columns, panel),
        4 => transpose_as_words::<T, 1>(&src_columns, panel),
        size => unreachable!("no element has {size} bytes"),
    }
}

/// Transposes columns into a panel. Each `N` neighbouring columns are first zipped into one column of 32-bit words, so
/// that the f32 transpose serves every element size.
fn transpose_as_words<T: bytemuck::Pod, const N: usize>(src_columns: &[&[T]; NR], panel: &mut [T]) {
    /// The rows that are transposed at a time, so that they stay in L1.
    const ROWS: usize = 128;

    // The layout is the same on every ISA, so the fastest one may build it.
    let isa = NamedIsa::best().isa;
    let words_per_row = NR / N;
    let mut word_columns = [[0.0f32; ROWS]; NR];
    for (first_row, dst) in (0..).step_by(ROWS).zip(panel.chunks_mut(ROWS * NR)) {
        let rows = dst.len() / NR;
        for (group, words) in src_columns.as_chunks::<N>().0.iter().zip(&mut word_columns) {
            let group = group.map(|column| &column[first_row..][..rows]);
            let words = &mut bytemuck::cast_slice_mut::<_, T>(words).as_chunks_mut::<N>().0[..rows];
            for (row, word) in words.iter_mut().enumerate() {
                *word = std::array::from_fn(|i| group[i][row]);
            }
        }
        let src = word_columns.as_flattened();
        let dst = bytemuck::cast_slice_mut(dst);
        with_simd!(isa, |simd| {
            transpose(simd, src, ROWS, [words_per_row, rows], dst, words_per_row)
        });
    }
}
