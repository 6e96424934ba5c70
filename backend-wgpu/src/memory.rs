//! Buffers, and the way that results come back from them.

use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Buffer, Error, ErrorKind, Result, Usage};
use parking_lot::{Mutex, MutexGuard};
use wgpu::BufferUsages;

use crate::context::{Context, Readback, RecordedPass};

/// Buffers and bindings are padded to this size, since a shader may read their last bytes with a 16-byte load.
pub(crate) const ALIGNMENT: usize = 16;
/// The most that one copy to the host takes.
const MAX_READBACK_BYTES: usize = 64 << 20;
/// A result up to this size is always read back with its step, since a second submission would cost more.
const EAGER_READBACK_BYTES: usize = 256;

pub(crate) struct Memory {
    context: Arc<Context>,
    pub(crate) buffer: wgpu::Buffer,
    len: usize,
    pub(crate) usage: Usage,
    mirror: Mutex<Mirror>,
}

/// A copy of a result that the host can read.
///
/// A result that was read after one step comes back within the next step's submission. So a loop that
/// reads the same outputs each time makes one submission a step, and copies no others.
#[derive(Default)]
pub(crate) struct Mirror {
    staging: Option<wgpu::Buffer>,
    /// The bytes that `staging` holds, while it is mapped and they are current.
    holds: Option<Range<usize>>,
    was_read: bool,
}

fn whole_words(range: &Range<usize>) -> Range<usize> {
    range.start / 4 * 4..range.end.next_multiple_of(4)
}

impl Mirror {
    fn forget(&mut self) {
        if let (Some(_), Some(staging)) = (self.holds.take(), &self.staging) {
            staging.unmap();
        }
    }

    fn copy_to(&self, range: &Range<usize>, bytes: &mut [u8]) -> Result<bool> {
        let covers = |holds: &&Range<usize>| holds.start <= range.start && range.end <= holds.end;
        let (Some(holds), Some(staging)) = (self.holds.as_ref().filter(covers), &self.staging)
        else {
            return Ok(false);
        };
        let view = staging.get_mapped_range(..).map_err(|error| {
            Error::new(ErrorKind::Device, format!("cannot read a result: {error}"))
        })?;
        bytes.copy_from_slice(&view[range.start - holds.start..][..range.len()]);
        Ok(true)
    }
}

/// A range of a buffer on its way to a mirror.
pub(crate) struct Fetch<'a> {
    readback: Readback<'a>,
    mirror: MutexGuard<'a, Mirror>,
}

/// Submits `pass` with the copies after it, runs `meanwhile`, and waits.
pub(crate) fn submit_and_fetch(
    context: &Context,
    pass: Option<RecordedPass>,
    fetches: &mut [Fetch<'_>],
    meanwhile: impl FnOnce(),
) -> Result<()> {
    let readbacks: Vec<_> = fetches.iter().map(|fetch| &fetch.readback).collect();
    context.submit_and_wait(pass, &readbacks, meanwhile)?;
    for Fetch { readback, mirror } in fetches {
        mirror.holds = Some(readback.range.clone());
        mirror.staging = Some(readback.staging.clone());
    }
    Ok(())
}

impl Memory {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize, usage: Usage) -> Result<Self> {
        let size = bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let uses = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Ok(Self {
            context: context.clone(),
            buffer: context.buffer(size as u64, uses)?,
            len: bytes,
            usage,
            mirror: Mutex::default(),
        })
    }

    fn mirror(&self) -> MutexGuard<'_, Mirror> {
        self.mirror.lock()
    }

    fn fetch<'a>(
        &'a self,
        mut mirror: MutexGuard<'a, Mirror>,
        range: &Range<usize>,
    ) -> Result<Fetch<'a>> {
        mirror.forget();
        let (range, uses) = (whole_words(range), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let reused = mirror.staging.take().filter(|staging| staging.size() >= range.len() as u64);
        let staging = reused.map_or_else(|| self.context.buffer(range.len() as u64, uses), Ok)?;
        Ok(Fetch { readback: Readback { from: &self.buffer, range, staging }, mirror })
    }

    /// Prepares for a step that will write a result to `range`. Gives the readback to submit with the step, if the
    /// result is small or the host read the previous one.
    pub(crate) fn before_step(&self, range: &Range<usize>) -> Result<Option<Fetch<'_>>> {
        let mut mirror = self.mirror();
        mirror.forget();
        let wanted = range.len()
            <= if std::mem::take(&mut mirror.was_read) {
                MAX_READBACK_BYTES
            } else {
                EAGER_READBACK_BYTES
            };
        wanted.then(|| self.fetch(mirror, range)).transpose()
    }

    fn read_piece(&self, range: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let mut mirror = self.mirror();
        mirror.was_read = true;
        if mirror.copy_to(&range, bytes)? {
            return Ok(());
        }
        let mut fetches = [self.fetch(mirror, &range)?];
        submit_and_fetch(&self.context, None, &mut fetches, || ())?;
        let [Fetch { mut mirror, .. }] = fetches;
        mirror.copy_to(&range, bytes)?;
        // Steps keep only their outputs' mirrors current.
        if self.usage != Usage::Output {
            *mirror = Mirror::default();
        }
        Ok(())
    }
}

impl Buffer for Memory {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (range, words) =
            (offset..offset + bytes.len(), whole_words(&(offset..offset + bytes.len())));
        if bytes.is_empty() {
            return Ok(());
        }
        let mut padded = Vec::new();
        if range != words {
            // Copies move whole words, so the neighbours of the ends are fetched, unless they are padding.
            padded.resize(words.len(), 0);
            for edge in [words.start..range.start, range.end..words.end.min(self.len)] {
                if !edge.is_empty() {
                    self.read_piece(
                        edge.clone(),
                        &mut padded[edge.start - words.start..][..edge.len()],
                    )?;
                }
            }
            padded[offset - words.start..][..bytes.len()].copy_from_slice(bytes);
        }
        self.mirror().forget();
        self.context.write(&self.buffer, words.start, if range == words { bytes } else { &padded })
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let starts = (offset..).step_by(MAX_READBACK_BYTES);
        bytes
            .chunks_mut(MAX_READBACK_BYTES)
            .zip(starts)
            .try_for_each(|(piece, start)| self.read_piece(start..start + piece.len(), piece))
    }
}
