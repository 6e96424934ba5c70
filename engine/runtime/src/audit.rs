//! An audited step, which catches kernels that write where they must not. The conformance suite runs these.
//!
//! In an audited program, each input, constant and arena buffer has guard bytes (canaries) on both sides. Before the
//! step, the guard bytes and the whole arena are filled with a poison byte. Afterwards, the guard bytes, the inputs and
//! the constants must be unchanged. A kernel that reads uninitialised memory shows up too, as results that depend on
//! the poison.

use isobit_core::{Error, ErrorKind, Result, ensure};

use crate::Instance;
use crate::region::Region;

/// The guard bytes on each side of a buffer. This is wider than any vector or any row of a tile.
pub(crate) const GUARD_BYTES: usize = 1024;

impl Instance {
    /// Runs a step with outputs, scratch memory and guard bytes filled with `poison`. It is an error if a guard byte,
    /// an input or a constant changes.
    ///
    /// # Safety
    /// No other instance of the program steps meanwhile, since this writes to the buffers of the program's constants.
    #[doc(hidden)]
    pub unsafe fn step_audited(&mut self, poison: u8) -> Result<()> {
        ensure!(self.program.guard_len() > 0, "the program was not compiled to be audited");

        let mut watched = Vec::new();
        for input in &self.inputs {
            let name = format!("input `{}`", input.name);
            watched.push(WatchedBuffer::read_only(&name, &input.region, &input.host_copy, poison));
        }
        for region in self.program.constants().iter().flatten().flatten() {
            let mut contents = vec![0; region.len];
            // SAFETY: only an audited step writes a constant, and the caller guarantees that no other is running.
            unsafe { region.read(&mut contents)? };
            watched.push(WatchedBuffer::read_only("a constant", region, &contents, poison));
        }
        for region in &self.arena {
            watched.push(WatchedBuffer::writable("an output or scratch memory", region, poison));
        }

        for buffer in &watched {
            // SAFETY: the buffer is this instance's, which is borrowed mutably, or a constant, which the caller keeps
            // other instances away from.
            unsafe { buffer.initialise()? };
        }
        self.step()?;
        for buffer in &watched {
            // SAFETY: as for `initialise`, and the step is over.
            unsafe { buffer.verify()? };
        }
        Ok(())
    }
}

/// A buffer, and the bytes that it holds when the step begins.
struct WatchedBuffer {
    /// What an error calls the buffer.
    name: String,
    region: Region,
    is_read_only: bool,
    /// The whole buffer, guard bytes included.
    before: Vec<u8>,
}

impl WatchedBuffer {
    /// A buffer that starts as poison throughout, and that kernels may write between its guards.
    fn writable(name: &str, region: &Region, poison: u8) -> Self {
        let before = vec![poison; region.len + 2 * region.guard_len];
        Self { name: name.into(), region: region.clone(), is_read_only: false, before }
    }

    /// A buffer that must still hold `contents` after the step.
    fn read_only(name: &str, region: &Region, contents: &[u8], poison: u8) -> Self {
        let mut buffer = Self { is_read_only: true, ..Self::writable(name, region, poison) };
        buffer.before[region.guard_len..][..contents.len()].copy_from_slice(contents);
        buffer
    }

    /// # Safety
    /// Nothing else reads or writes the buffer meanwhile.
    unsafe fn initialise(&self) -> Result<()> {
        // SAFETY: the range is the whole buffer, and the caller guarantees exclusive access.
        unsafe { self.region.buffer.write(0, &self.before) }
    }

    /// An error that says where the step wrote, if it wrote where it must not.
    ///
    /// # Safety
    /// Nothing writes the buffer meanwhile.
    unsafe fn verify(&self) -> Result<()> {
        let mut after = vec![0; self.before.len()];
        // SAFETY: the range is the whole buffer, and the caller guarantees that nothing writes it.
        unsafe { self.region.buffer.read(0, &mut after)? };

        let start = self.region.guard_len;
        let end = start + self.region.len;
        let violation = if self.before[..start] != after[..start] {
            "wrote before the start of"
        } else if self.before[end..] != after[end..] {
            "wrote past the end of"
        } else if self.is_read_only && self.before != after {
            "changed"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Device, format!("{violation} {}", self.name)))
    }
}
