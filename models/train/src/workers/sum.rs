//! Adding the workers' gradients in the order of rule 9 (gradients).
//!
//! The parameters are laid end to end, and cut into an equal slice for each worker. A slice moves in pieces, so the
//! messages stay small.

use std::ops::Range;

use isobit_core::float::with_standard_mode;
use isobit_core::{Hash, Hasher, Result};
use isobit_runtime::State;

use super::Workers;
use crate::graph::GRADIENT_PREFIX;

/// About the most floats that a worker receives at once, from all the others together.
const EXCHANGE_FLOATS: usize = 1 << 22;
/// Smaller pieces than this would spend their time on latency.
const MIN_PIECE_FLOATS: usize = 1 << 18;

/// The gradients in a worker's state, each of which has a row for each sequence of a group.
pub(super) struct GradientRows<'a> {
    state: &'a State,
    /// Each gradient's name, and where a row of it lies among all the parameters.
    tensors: Vec<(String, Range<usize>)>,
    len: usize,
}

impl<'a> GradientRows<'a> {
    pub(super) fn new(state: &'a State, parameter_names: &[String]) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut len = 0;
        for name in parameter_names {
            let end = len + state.ty(name)?.len();
            tensors.push((format!("{GRADIENT_PREFIX}{name}"), len..end));
            len = end;
        }
        Ok(Self { state, tensors, len })
    }

    /// For each tensor in a range: its name, the offset in bytes within it, and its part of the range, from 0.
    fn parts(
        &self,
        row: usize,
        range: Range<usize>,
    ) -> impl Iterator<Item = (&str, usize, Range<usize>)> {
        let first = self.tensors.partition_point(|(_, tensor)| tensor.end <= range.start);
        self.tensors[first..].iter().map_while(move |(name, tensor)| {
            let start = tensor.start.max(range.start);
            let end = tensor.end.min(range.end);
            let offset = (row * tensor.len() + start - tensor.start) * size_of::<f32>();
            (start < end).then(|| (name.as_str(), offset, start - range.start..end - range.start))
        })
    }

    fn read(&self, row: usize, start: usize, floats: &mut [f32]) -> Result<()> {
        for (name, offset, part) in self.parts(row, start..start + floats.len()) {
            self.state.read_bytes(name, offset, bytemuck::cast_slice_mut(&mut floats[part]))?;
        }
        Ok(())
    }

    fn write_total(&self, start: usize, floats: &[f32]) -> Result<()> {
        for (name, offset, part) in self.parts(0, start..start + floats.len()) {
            self.state.write_bytes(name, offset, bytemuck::cast_slice(&floats[part]))?;
        }
        Ok(())
    }

    /// The hash of the first sequence's gradient.
    pub(super) fn hash_first(&self) -> Result<Hash> {
        let mut hasher = Hasher::default();
        let mut floats = Vec::new();
        for start in (0..self.len).step_by(EXCHANGE_FLOATS) {
            floats.resize(EXCHANGE_FLOATS.min(self.len - start), 0.0);
            self.read(0, start, &mut floats)?;
            // All NaNs are one value.
            floats.iter_mut().for_each(|x| *x = if x.is_nan() { f32::NAN } else { *x });
            hasher.bytes(bytemuck::cast_slice(&floats));
        }
        Ok(hasher.finish())
    }
}

/// One step's running total of this worker's slice.
pub(super) struct OrderedSum<'a> {
    workers: &'a dyn Workers,
    rows: GradientRows<'a>,
    totals: &'a mut Vec<f32>,
    piece_len: usize,
    outgoing: Vec<Vec<f32>>,
    incoming: Vec<Vec<f32>>,
}

impl<'a> OrderedSum<'a> {
    /// `round` is the most sequences that all the workers run at once. `totals` is memory that steps reuse.
    pub(super) fn new(
        workers: &'a dyn Workers,
        rows: GradientRows<'a>,
        round: usize,
        totals: &'a mut Vec<f32>,
    ) -> Self {
        let buffers = vec![Vec::new(); workers.count()];
        let piece_len = (EXCHANGE_FLOATS / round).max(MIN_PIECE_FLOATS);
        let sum =
            Self { workers, rows, totals, piece_len, outgoing: buffers.clone(), incoming: buffers };
        let len = sum.slice(workers.rank()).len();
        sum.totals.clear();
        sum.totals.resize(len, 0.0);
        sum
    }

    fn slice(&self, rank: usize) -> Range<usize> {
        let len = self.rows.len.div_ceil(self.workers.count());
        (rank * len).min(self.rows.len)..((rank + 1) * len).min(self.rows.len)
    }

    /// Where each piece starts within a slice. The first slice is the longest.
    fn offsets(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.slice(0).len()).step_by(self.piece_len)
    }

    fn piece(&self, rank: usize, offset: usize) -> Range<usize> {
        let slice = self.slice(rank);
        let start = (slice.start + offset).min(slice.end);
        start..(start + self.piece_len).min(slice.end)
    }

    /// Adds the gradients that the workers have just computed. Worker r has `counts[r]`, which follow worker r - 1's.
    pub(super) fn add_round(&mut self, counts: &[usize]) -> Result<()> {
        let own = self.workers.rank();
        for offset in self.offsets() {
            let own_len = self.piece(own, offset).len();
            for (rank, count) in counts.iter().enumerate() {
                let piece = self.piece(rank, offset);
                let buffer = &mut self.outgoing[rank];
                buffer.resize(counts[own] * piece.len(), 0.0);
                for (row, floats) in buffer.chunks_mut(piece.len().max(1)).enumerate() {
                    self.rows.read(row, piece.start, floats)?;
                }
                self.incoming[rank].resize(if rank == own { 0 } else { count * own_len }, 0.0);
            }
            exchange(self.workers, |rank| &self.outgoing[rank], &mut self.incoming)?;
            if own_len == 0 {
                continue;
            }
            let totals = &mut self.totals[offset..][..own_len];
            for rank in 0..counts.len() {
                let gradients =
                    if rank == own { &self.outgoing[own] } else { &self.incoming[rank] };
                for gradient in gradients.chunks(own_len) {
                    with_standard_mode(|| {
                        totals.iter_mut().zip(gradient).for_each(|(total, x)| *total += x)
                    });
                }
            }
        }
        Ok(())
    }

    /// Sends this worker's totals to all, and leaves every slice's in the first row of the gradients.
    pub(super) fn share_totals(mut self) -> Result<()> {
        let own = self.workers.rank();
        for offset in self.offsets() {
            let pieces: Vec<_> =
                (0..self.workers.count()).map(|rank| self.piece(rank, offset)).collect();
            for (rank, piece) in pieces.iter().enumerate() {
                self.incoming[rank].resize(if rank == own { 0 } else { piece.len() }, 0.0);
            }
            let totals = &self.totals[offset.min(self.totals.len())..][..pieces[own].len()];
            exchange(self.workers, |_| totals, &mut self.incoming)?;
            for (rank, piece) in pieces.iter().enumerate() {
                self.rows.write_total(
                    piece.start,
                    if rank == own { totals } else { &self.incoming[rank] },
                )?;
            }
        }
        Ok(())
    }
}

fn exchange<'a>(
    workers: &dyn Workers,
    message: impl Fn(usize) -> &'a [f32],
    incoming: &mut [Vec<f32>],
) -> Result<()> {
    let mut outgoing: Vec<&[u8]> =
        (0..incoming.len()).map(|rank| bytemuck::cast_slice(message(rank))).collect();
    outgoing[workers.rank()] = &[];
    let mut incoming: Vec<&mut [u8]> =
        incoming.iter_mut().map(|floats| bytemuck::cast_slice_mut(floats)).collect();
    workers.exchange(&outgoing, &mut incoming)
}
