//! An audited step, which catches kernels that reach where they must not. The conformance suite runs these.
//!
//! In an audited program, each input, constant and arena buffer has guard bytes (canaries) on both sides, or a fence on
//! one of them. Before the step, the guard bytes and the whole arena are filled with a poison byte. Afterwards, the
//! guard bytes, the inputs and the constants must be unchanged, and no fence may have been touched. A kernel that reads
//! uninitialised memory shows up too, as results that depend on the poison.

use std::borrow::Cow;
use std::ops::Range;

use isobit_core::internal::{Audit, Fence};
use isobit_core::{Driver, Error, ErrorKind, Result, RunContext, Usage, ensure};

use crate::Instance;
use crate::region::Region;

/// The guard bytes on one side of a buffer. This is wider than any vector or any row of a tile.
const GUARD_BYTES: usize = 1024;
/// From this size, guard bytes have a fence behind them, since a device reuses fenced memory and maps any other anew.
const LEAST_FENCED_BYTES: usize = 32 << 10;
/// What the guard bytes hold while a constant is packed.
const PACKING_POISON: u8 = 0xa5;
/// Buffers are filled and compared in pieces of this size, which stay in the cache. A small buffer is one transfer.
const PIECE_BYTES: usize = 256 << 10;

/// What surrounds the buffers of an audited program.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guards {
    /// Guard bytes on both sides.
    Bytes,
    /// A fence on one side, if the device has fences, and guard bytes elsewhere.
    Fenced(Fence),
}

impl Guards {
    /// Zeroed memory with `len` usable bytes.
    pub(crate) fn allocate(self, driver: &dyn Driver, len: usize, usage: Usage) -> Result<Region> {
        if let Some(region) = self.allocate_fenced(driver, len, usage)? {
            return Ok(region);
        }
        let buffer_len = len.saturating_add(2 * GUARD_BYTES);
        let buffer = driver.allocate(buffer_len, usage)?;
        Ok(Region { buffer, len, offset: GUARD_BYTES, buffer_len })
    }

    fn allocate_fenced(
        self,
        driver: &dyn Driver,
        len: usize,
        usage: Usage,
    ) -> Result<Option<Region>> {
        let (fence, before, after) = match self {
            Self::Bytes if len < LEAST_FENCED_BYTES => return Ok(None),
            // An output then lies just after an input of its size, modulo a page, where kernels avoid 4K aliasing.
            Self::Bytes if usage == Usage::Input => (Fence::After, GUARD_BYTES, GUARD_BYTES + 128),
            Self::Bytes => (Fence::After, GUARD_BYTES, GUARD_BYTES),
            Self::Fenced(Fence::Before) => (Fence::Before, 0, GUARD_BYTES),
            Self::Fenced(Fence::After) => (Fence::After, GUARD_BYTES, 0),
        };
        let buffer_len = len.saturating_add(before + after + 63) / 64 * 64;
        let buffer = driver.allocate_fenced(buffer_len, fence)?;
        Ok(buffer.map(|buffer| Region { buffer, len, offset: before, buffer_len }))
    }

    /// A constant of `len` bytes, which `pack` writes.
    pub(crate) fn upload(
        self,
        driver: &dyn Driver,
        len: usize,
        pack: &dyn Fn(&mut [u8]) -> Result<()>,
    ) -> Result<Region> {
        let buffer_len = len.saturating_add(2 * GUARD_BYTES);
        let Some(region) = self.allocate_fenced(driver, len, Usage::Constant)? else {
            let buffer =
                driver.upload(buffer_len, &mut |bytes| pack_between_guards(bytes, pack))?;
            return Ok(Region { buffer, len, offset: GUARD_BYTES, buffer_len });
        };
        let mut words: Vec<u32> = bytemuck::allocation::try_zeroed_vec(buffer_len.div_ceil(4))
            .map_err(|()| Error::out_of_memory(buffer_len))?;
        let staged = &mut bytemuck::cast_slice_mut(&mut words)[..buffer_len];
        pack_between_guards(staged, pack)?;
        // SAFETY: the region is new, so nothing else uses it.
        unsafe { region.write(&staged[GUARD_BYTES..][..len])? };
        Ok(region)
    }
}

/// Calls `pack` on all of `bytes` but the guard bytes at each end, which it must leave alone.
fn pack_between_guards(bytes: &mut [u8], pack: &dyn Fn(&mut [u8]) -> Result<()>) -> Result<()> {
    let (before, rest) = bytes.split_at_mut(GUARD_BYTES);
    let (packed, after) = rest.split_at_mut(rest.len() - GUARD_BYTES);
    before.fill(PACKING_POISON);
    after.fill(PACKING_POISON);
    // The compiler would take it that `pack` stays inside its slice, which is what is in doubt.
    let guards = std::hint::black_box([before, after]);
    pack(packed)?;
    if std::hint::black_box(guards).iter().all(|guard| is_all(guard, PACKING_POISON)) {
        Ok(())
    } else {
        Err(violation("wrote outside", "a constant as it packed it"))
    }
}

impl Instance {
    /// Runs a step with outputs, scratch memory and guard bytes filled with poison. It is an error if a guard byte,
    /// an input or a constant changes, or if a fence is touched.
    ///
    /// # Safety
    /// No other instance of the program steps meanwhile, since this writes to the buffers of the program's constants.
    #[doc(hidden)]
    pub unsafe fn step_audited(&mut self, audit: Audit) -> Result<()> {
        ensure!(self.program.guards().is_some(), "the program was not compiled to be audited");

        let mut constants = Vec::new();
        for region in self.program.constants().iter().flatten().flatten() {
            let mut contents = zeroed_bytes(region.len)?;
            // SAFETY: only an audited step writes a constant, and the caller guarantees that no other is running.
            unsafe { region.read(&mut contents)? };
            constants.push(contents);
        }

        let mut piece = Vec::new();
        for buffer in self.watched_buffers(&constants) {
            // SAFETY: the buffer is this instance's, which is borrowed mutably, or a constant, which the caller keeps
            // other instances away from.
            unsafe { buffer.poison(audit.poison, &mut piece)? };
        }
        self.execute(&mut RunContext::audited(audit))?;
        for buffer in self.watched_buffers(&constants) {
            // SAFETY: as for `poison`, and the step is over.
            unsafe { buffer.verify(audit.poison, &mut piece)? };
        }
        Ok(())
    }

    fn watched_buffers<'a>(
        &'a self,
        constants: &'a [Vec<u8>],
    ) -> impl Iterator<Item = WatchedBuffer<'a>> {
        let inputs = self.inputs.iter().map(|input| WatchedBuffer {
            role: Role::Input(&input.name),
            region: &input.region,
            contents: Some(&input.host_copy),
        });
        let regions = self.program.constants().iter().flatten().flatten();
        let constants = regions.zip(constants).map(|(region, contents)| WatchedBuffer {
            role: Role::Constant,
            region,
            contents: Some(contents),
        });
        let arena = self.arena.iter();
        let arena = arena.map(|region| WatchedBuffer { role: Role::Arena, region, contents: None });
        // An input that has not been set is reported by the step.
        let is_set = |buffer: &WatchedBuffer<'_>| {
            buffer.contents.is_none_or(|contents| contents.len() == buffer.region.len)
        };
        inputs.filter(is_set).chain(constants).chain(arena)
    }
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Input(&'a str),
    Constant,
    Arena,
}

struct WatchedBuffer<'a> {
    role: Role<'a>,
    region: &'a Region,
    /// What the usable bytes hold, if kernels may not write them.
    contents: Option<&'a [u8]>,
}

/// A range of a buffer, and where the usable bytes lie in that range.
struct Piece {
    start: usize,
    len: usize,
    usable: Range<usize>,
    /// The same bytes, counted from the first usable byte of the buffer.
    of_contents: Range<usize>,
}

impl Piece {
    fn has_guard_bytes(&self) -> bool {
        self.usable.len() < self.len
    }
}

impl WatchedBuffer<'_> {
    fn pieces(&self) -> impl Iterator<Item = Piece> {
        let &Region { offset, len: usable_len, buffer_len, .. } = self.region;
        (0..buffer_len).step_by(PIECE_BYTES).map(move |start| {
            let len = PIECE_BYTES.min(buffer_len - start);
            let in_piece = |place: usize| place.saturating_sub(start).min(len);
            let in_contents = |place: usize| place.saturating_sub(offset).min(usable_len);
            Piece {
                start,
                len,
                usable: in_piece(offset)..in_piece(offset + usable_len),
                of_contents: in_contents(start)..in_contents(start + len),
            }
        })
    }

    /// Fills the guard bytes, and all of a buffer that kernels write.
    ///
    /// # Safety
    /// Nothing else reads or writes the buffer meanwhile.
    unsafe fn poison(&self, poison: u8, bytes: &mut Vec<u8>) -> Result<()> {
        for piece in
            self.pieces().filter(|piece| self.contents.is_none() || piece.has_guard_bytes())
        {
            bytes.clear();
            bytes.resize(piece.len, poison);
            if let Some(contents) = self.contents {
                bytes[piece.usable].copy_from_slice(&contents[piece.of_contents]);
            }
            // SAFETY: the piece lies inside the buffer, and the caller guarantees exclusive access.
            unsafe { self.region.buffer.write(piece.start, bytes)? };
        }
        Ok(())
    }

    /// An error that says where the step reached, if it reached where it must not.
    ///
    /// # Safety
    /// Nothing writes the buffer meanwhile.
    unsafe fn verify(&self, poison: u8, bytes: &mut Vec<u8>) -> Result<()> {
        for piece in
            self.pieces().filter(|piece| self.contents.is_some() || piece.has_guard_bytes())
        {
            bytes.resize(piece.len, 0);
            // SAFETY: the piece lies inside the buffer, and the caller guarantees that nothing writes it.
            unsafe { self.region.buffer.read(piece.start, bytes)? };
            if !is_all(&bytes[..piece.usable.start], poison) {
                return Err(violation("wrote before the start of", &self.name()));
            } else if !is_all(&bytes[piece.usable.end..], poison) {
                return Err(violation("wrote past the end of", &self.name()));
            } else if self.contents.is_some_and(|all| all[piece.of_contents] != bytes[piece.usable])
            {
                return Err(violation("changed", &self.name()));
            }
        }
        match self.region.buffer.touched_fence() {
            Some(Fence::Before) => {
                Err(violation("read or wrote before the start of", &self.name()))
            }
            Some(Fence::After) => Err(violation("read or wrote past the end of", &self.name())),
            None => Ok(()),
        }
    }

    fn name(&self) -> Cow<'static, str> {
        match self.role {
            Role::Input(name) => format!("input `{name}`").into(),
            Role::Constant => "a constant".into(),
            Role::Arena => "an output or scratch memory".into(),
        }
    }
}

pub(crate) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(len))
}

/// It does not stop early, so that it vectorises.
fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.iter().fold(0, |differences, byte| differences | (byte ^ value)) == 0
}

fn violation(deed: &str, buffer: &str) -> Error {
    Error::new(ErrorKind::Device, format!("{deed} {buffer}"))
}
