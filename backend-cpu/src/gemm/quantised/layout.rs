//! The layout of a constant `[n, k]` of GGUF blocks. It is as large as the blocks are, and the same on every ISA.
//!
//! Each panel is contiguous, and the last is padded with zeros to [`NR`] columns. Every field is stored for all of a
//! panel's columns side by side, so each SIMD lane decodes its own column:
//!
//! ```text
//! for each chunk of up to 256 steps of k:
//!     for each run of 32 steps of k:
//!         for each bit of a code:             [u32; NR]
//!     for each block, its header:
//!         for each of its f16 values:         [u16; NR]
//!         for each of its multiplier bytes:   [u8; NR]
//! ```
//!
//! A run has eight quads. Byte `j` of a column's words, read from the first word to the last, is one stream of bits:
//! code `j` of each quad in turn. So a shift and a mask leave a quad's four codes in the four bytes of a word.
//! The headers come last, so that an unaligned load of the last codes stays inside the chunk.

use isobit_core::{BlockFormat, Layout, Result, Tensor, TensorType};

use super::{CHUNK, QUAD, RUN};
use crate::gemm::NR;

/// One word of each column.
pub(super) type WordRow = [u32; NR];

pub(crate) struct QuantisedPanels(pub(crate) BlockFormat);

/// The bytes of the whole blocks in `k` steps of one column.
#[inline(always)]
fn column_bytes(format: BlockFormat, k: usize) -> usize {
    (k >> format.block_len().ilog2()) * format.block_bytes()
}

/// The bytes of a block that are not codes.
#[inline(always)]
pub(super) fn header_bytes(format: BlockFormat) -> usize {
    2 * format.scale_offsets().len() + format.multiplier_bytes().len()
}

impl Layout for QuantisedPanels {
    fn key(&self) -> String {
        "cpu quantised panels".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.shape()[0].next_multiple_of(NR) * column_bytes(self.0, ty.row_len())
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        let column_len = column_bytes(self.0, tensor.ty().row_len()).max(1);
        let chunk_len = column_bytes(self.0, CHUNK);
        let panels = tensor.bytes().chunks(NR * column_len).zip(packed.chunks_mut(NR * column_len));
        for (columns, panel) in panels {
            for (start, chunk) in (0..).step_by(chunk_len).zip(panel.chunks_mut(NR * chunk_len)) {
                for (column, blocks) in columns.chunks(column_len).enumerate() {
                    let blocks = &blocks[start..][..chunk.len() / NR];
                    with_constant_format!(self.0, |FORMAT| pack_column(
                        FORMAT, blocks, column, chunk
                    ));
                }
            }
        }
        Ok(())
    }

    fn rows_per_piece(&self) -> Option<usize> {
        Some(NR)
    }
}

/// Packs one column's blocks of a chunk. It is inlined for each format.
#[inline(always)]
fn pack_column(format: BlockFormat, blocks: &[u8], column: usize, chunk: &mut [u8]) {
    let bits = format.coding().bits;
    let runs = format.block_len() / RUN;
    let blocks = blocks.chunks_exact(format.block_bytes());
    let (codes, headers) =
        chunk.split_at_mut(chunk.len() - blocks.len() * header_bytes(format) * NR);
    let headers = headers.chunks_exact_mut(header_bytes(format) * NR);
    let codes = bytemuck::cast_slice_mut::<_, u32>(codes).as_chunks_mut::<NR>().0;

    for ((block, header), codes) in blocks.zip(headers).zip(codes.chunks_exact_mut(runs * bits)) {
        let (halves, multipliers) = header.split_at_mut(2 * format.scale_offsets().len() * NR);
        for (row, &at) in halves.chunks_exact_mut(2 * NR).zip(format.scale_offsets()) {
            row[2 * column..][..2].copy_from_slice(&block[at..][..2]);
        }
        for (row, &byte) in multipliers.chunks_exact_mut(NR).zip(&block[format.multiplier_bytes()])
        {
            row[column] = byte;
        }

        for run in 0..runs {
            let mut bytes = [0; RUN];
            for (j, code) in bytes.iter_mut().enumerate() {
                *code = format.code(block, run, j);
            }
            // This keeps the loop above in vectors, where the compiler would merge it into the scalar code below.
            let quads = std::hint::black_box(&bytes).as_chunks::<QUAD>().0;
            for (row, word) in codes[run * bits..][..bits].iter_mut().zip(pack_run(quads, bits)) {
                row[column] = word;
            }
        }
    }
}

/// A run's codes of `bits` bits, in the first `bits` words.
#[inline(always)]
fn pack_run(quads: &[[u8; QUAD]], bits: usize) -> [u32; 8] {
    let mut words = [0; 8];
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        let codes = u32::from_le_bytes(quads[quad]);
        let word = quad * bits / 8;
        let shift = quad * bits % 8;
        let fitting = codes & low_bits_of_bytes(8 - shift);
        words[word] |= fitting << shift;
        if shift + bits > 8 {
            words[word + 1] |= (codes ^ fitting) >> (8 - shift);
        }
    });
    words
}

/// A mask of the low `bits` bits of each byte.
#[inline(always)]
pub(super) const fn low_bits_of_bytes(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// One panel of a matrix in [`QuantisedPanels`].
#[derive(Clone, Copy)]
pub(crate) struct QuantisedPanel<'a> {
    pub(super) format: BlockFormat,
    bytes: &'a [u8],
}

/// One chunk of a panel.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    /// All of it, starting with the codes.
    pub(super) bytes: &'a [u8],
    pub(super) headers: &'a [u8],
    pub(super) codes: &'a [WordRow],
}

impl Chunk<'_> {
    /// Where to start prefetching a chunk's worth of bytes. This is some way into the next chunk, since that one's
    /// headers are its last bytes and are needed first.
    #[inline(always)]
    pub(super) fn prefetch_start(self) -> *const u8 {
        self.bytes.as_ptr_range().end.wrapping_add(self.bytes.len() / 2)
    }
}

impl<'a> QuantisedPanel<'a> {
    /// The panel that holds `column`, in a matrix of `k` rows. Past the matrix's last panel, the result is empty.
    pub(crate) fn containing(
        matrix: &'a [u8],
        format: BlockFormat,
        k: usize,
        column: usize,
    ) -> Self {
        let len = NR * column_bytes(format, k);
        let index = column / NR;
        Self { format, bytes: matrix.get(index * len..(index + 1) * len).unwrap_or_default() }
    }

    /// The panel's memory, from the chunk that holds `row` on.
    pub(crate) fn bytes_from(self, row: usize) -> &'a [u8] {
        let start = NR * column_bytes(self.format, row / CHUNK * CHUNK);
        self.bytes.get(start..).unwrap_or_default()
    }

    /// The panel's chunks, from the one that holds `row` on.
    pub(super) fn chunks_from(self, row: usize) -> impl Iterator<Item = Chunk<'a>> {
        let format = self.format;
        self.bytes_from(row).chunks(NR * column_bytes(format, CHUNK)).map(move |bytes| {
            let headers_len = bytes.len() / format.block_bytes() * header_bytes(format);
            let (codes, headers) = bytes.split_at(bytes.len() - headers_len);
            Chunk { bytes, headers, codes: bytemuck::cast_slice(codes).as_chunks().0 }
        })
    }
}
