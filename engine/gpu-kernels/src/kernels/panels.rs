//! Matrices as the matmul kernels load them: 16 bytes at a time, along the inner axis.
//!
//! A *line* is a row of the left operand or a column of the right, and a *quad* is 16 bytes of one line.
//! Lines are padded with zeros to whole steps of 8 terms, which changes no dot product. A line of GGUF blocks
//! is stored by words instead, and gives quads of f32 as it is decoded.

use isobit_core::{DType, Error, Layout, Result, Tensor, TensorType};

use super::blocks;
use super::fill::fill;
use crate::float::F32;
use crate::job::Draft;
use crate::lang::{Array, U32, Var, Word, param, when};

/// The terms in a step.
pub(super) const STEP: u32 = 8;
/// The most lines in a panel: as many as the threads whose loads coalesce.
const PANEL: usize = 32;

/// A batch of matrices as a tensor holds them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrices {
    pub(super) batches: usize,
    pub(super) lines: usize,
    pub(super) terms: usize,
    /// The distance between elements along a line. It is 1 or `lines`.
    pub(super) term_stride: usize,
    pub(super) line_stride: usize,
}

/// Lines in panels, whose quads are interleaved, so that neighbouring threads load neighbouring quads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Panels {
    from: Matrices,
    dtype: DType,
}

impl Panels {
    fn width(&self) -> usize {
        self.from.lines.next_power_of_two().min(PANEL)
    }

    /// The quads in a line, or for blocks the words.
    fn quads(&self) -> usize {
        if self.dtype.is_block() {
            return self.from.terms / self.dtype.block_len() * blocks::words_in_block(self.dtype);
        }
        self.from.terms.next_multiple_of(STEP as usize) * self.dtype.size() / 16
    }

    fn quads_in_batch(&self) -> usize {
        self.from.lines.next_multiple_of(self.width()) * self.quads()
    }

    fn words(&self) -> usize {
        self.from.batches * self.quads_in_batch() * if self.dtype.is_block() { 1 } else { 4 }
    }

    fn pack_blocks(&self, tensor: &Tensor, packed: &mut [u8]) {
        let (width, per_line) = (self.width(), self.from.terms / self.dtype.block_len());
        for (index, block) in tensor.bytes().chunks_exact(self.dtype.size()).enumerate() {
            let (line, words_before) =
                (index / per_line, index % per_line * blocks::words_in_block(self.dtype));
            let first = (line / width * self.quads() + words_before) * width + line % width;
            for (i, byte) in blocks::aligned(self.dtype, block).enumerate() {
                packed[4 * (first + i / 4 * width) + i % 4] = byte;
            }
        }
    }
}

impl Layout for Panels {
    fn key(&self) -> String {
        format!("{self:?}")
    }

    fn byte_len(&self, _: &TensorType) -> usize {
        4 * self.words()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        if self.dtype.is_block() {
            self.pack_blocks(tensor, packed);
            return Ok(());
        }
        let (Matrices { lines, terms, term_stride, line_stride, .. }, size) =
            (self.from, self.dtype.size());
        let (width, per_quad) = (self.width(), 16 / size);
        let packed = packed.as_chunks_mut::<16>().0;
        for (batch, line) in (0..self.from.batches * lines).map(|i| (i / lines, i % lines)) {
            let first =
                batch * self.quads_in_batch() + line / width * width * self.quads() + line % width;
            let start = batch * lines * terms + line * line_stride;
            for (quad, term) in (0..terms).step_by(per_quad).enumerate() {
                let (to, count) = (&mut packed[first + quad * width], per_quad.min(terms - term));
                let from = &tensor.bytes()[(start + term * term_stride) * size..];
                if term_stride == 1 {
                    to[..count * size].copy_from_slice(&from[..count * size]);
                } else {
                    let pairs =
                        to.chunks_mut(size).zip(from.chunks(term_stride * size)).take(count);
                    pairs.for_each(|(to, from)| to.copy_from_slice(&from[..size]));
                }
            }
        }
        Ok(())
    }
}

/// Lines on the device, in panels or one after another.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    array: Array,
    /// The lines in a panel. With 1, they lie one after another.
    width: usize,
    quads: usize,
    quads_in_batch: usize,
}

impl Lines {
    /// An input as lines: packed when it is compiled, read as it is, or packed by a pass, in that order
    /// of preference.
    pub(super) fn of(
        draft: &mut Draft<'_>,
        input: usize,
        from: Matrices,
        pack_constant: bool,
    ) -> Result<Self> {
        let source = draft.input(input);
        let panels = Panels { from, dtype: source.dtype };
        if u32::try_from(panels.words()).is_err() {
            return Err(Error::unsupported("an operand would take more than 16 GiB when packed"));
        }
        if pack_constant && draft.is_constant(input) {
            draft.pack(input, panels);
            return Ok(Self::in_panels(source, panels));
        }
        if from.term_stride == 1 && from.terms.is_multiple_of(STEP as usize) {
            let quads = panels.quads();
            return Ok(Self { array: source, width: 1, quads, quads_in_batch: from.lines * quads });
        }
        let panels = Panels { from, dtype: DType::F32 };
        let packed = draft.scratch(DType::F32, panels.words())?;
        fill(draft, "pack", packed, |index| {
            let (quad, place) = index.div_rem(4);
            let (batch, quad) = quad.div_rem(param(panels.quads_in_batch()));
            let shift = param(panels.width().ilog2() as usize);
            let (quad, line) = quad.split(shift);
            let (panel, quad) = quad.div_rem(param(panels.quads()));
            let (line, term, value) =
                ((panel << shift) + line, quad * 4 + place, Var::new(F32::ZERO));
            when(line.lt(param(from.lines)) & term.lt(param(from.terms)), || {
                let start = batch * param(from.lines * from.terms) + line * param(from.line_stride);
                value.set(source.float(start + term * param(from.term_stride)));
            });
            value.get()
        })?;
        // With no terms there is no scratch memory to bind, and nothing is loaded.
        Ok(Self::in_panels(if packed.len == 0 { source } else { packed }, panels))
    }

    fn in_panels(array: Array, panels: Panels) -> Self {
        Self {
            array,
            width: panels.width(),
            quads: panels.quads(),
            quads_in_batch: panels.quads_in_batch(),
        }
    }

    /// The terms in a quad.
    pub(super) fn per_quad(self) -> u32 {
        per_quad(self.array)
    }

    /// Whether neighbouring lines have neighbouring quads.
    pub(super) fn are_interleaved(self) -> bool {
        self.width > 1
    }

    pub(super) fn line(self, batch: U32, line: U32) -> Line {
        let shift = param(self.width.ilog2() as usize);
        let (panel, place) = line.split(shift);
        let first =
            batch * param(self.quads_in_batch) + panel * param(self.width * self.quads) + place;
        Line { array: self.array, first, shift }
    }
}

fn per_quad(array: Array) -> u32 {
    if array.dtype.is_block() { 4 } else { 4 * array.per_word() }
}

#[derive(Clone, Copy)]
pub(super) struct Line {
    array: Array,
    first: U32,
    shift: U32,
}

impl Line {
    pub(super) fn quad(self, quad: U32) -> [U32; 4] {
        if self.array.dtype.is_block() {
            let load = |word: U32| self.array.word(self.first + (word << self.shift));
            return blocks::decode(self.array.dtype, quad, load).map(F32::bits);
        }
        self.array.quad(self.first + (quad << self.shift))
    }

    pub(super) fn widen(self, quad: [U32; 4]) -> Vec<F32> {
        quad.into_iter().flat_map(|word| F32::unpack(self.array.dtype, word)).collect()
    }

    /// The terms of one step.
    pub(super) fn step(self, step: U32) -> Vec<F32> {
        let quads = STEP / per_quad(self.array);
        (0..quads).flat_map(|quad| self.widen(self.quad(step * quads + quad))).collect()
    }

    pub(super) fn term(self, term: U32) -> F32 {
        if self.array.dtype.is_block() {
            let (quad, place) = term.div_rem(4);
            let values = self.quad(quad);
            return F32::from_bits(
                (1..4).fold(values[0], |chosen, i| place.eq(i as u32).select(values[i], chosen)),
            );
        }
        let (word, place) = term.div_rem(self.array.per_word());
        let (quad, within) = word.div_rem(4);
        let word = self.array.word((self.first + (quad << self.shift)) * 4 + within);
        F32::widen(self.array.dtype, word >> (place * (32 / self.array.per_word())))
    }
}
