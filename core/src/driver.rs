//! An open device: its memory, and running a step.
//!
//! This is the unsafe layer. The runtime validates once, above it, and meets the duties that each
//! `unsafe fn` lists.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use crate::{Call, DeviceInfo, Error, Lowering, Result};

/// An open device. Its buffers and its steps may outlive it.
///
/// Failures are errors. A panic reaches the caller, or from a plug-in becomes an error.
pub trait Driver: Any + Send + Sync {
    /// Describes the device.
    fn info(&self) -> DeviceInfo;

    /// Allocates zeroed memory. `bytes` may be 0.
    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>>;

    /// Allocates memory for a constant. `fill` writes it, into zeroed bytes that are aligned to 4.
    fn upload(
        &self,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        let mut words: Vec<u32> = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4))
            .map_err(|()| Error::out_of_memory(bytes))?;
        let staged = &mut bytemuck::cast_slice_mut(&mut words)[..bytes];
        fill(staged)?;
        let buffer = self.allocate(bytes, Usage::Constant)?;
        // SAFETY: the buffer is new, so nothing else uses it, and it is `bytes` long.
        unsafe { buffer.write(0, staged)? };
        Ok(buffer)
    }

    /// How many threads should [upload](Self::upload) a program's constants at once.
    #[doc(hidden)]
    fn upload_threads(&self) -> usize {
        1
    }

    /// About how many more bytes can be allocated and used, if that is known.
    #[doc(hidden)]
    fn free_memory(&self) -> Option<u64> {
        None
    }

    /// Allocates zeroed memory whose one end touches a [`Fence`], if the device has such memory.
    #[doc(hidden)]
    fn allocate_fenced(&self, _bytes: usize, _fence: Fence) -> Result<Option<Arc<dyn Buffer>>> {
        Ok(None)
    }

    /// Prepares a whole step, so that running it can be one submission with no allocation.
    ///
    /// A backend that compiles whole graphs does so here: each launch carries its [`Call`].
    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>>;
}

/// What a buffer is for, which may decide where a device puts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// The host writes the buffer before steps.
    Input,
    /// The host reads the buffer after steps. Earlier launches may use it for other values.
    Output,
    /// The buffer is written once, before any step.
    Constant,
    /// The contents last between steps, and the host seldom touches them.
    State,
    /// Only launches use the buffer, within a step.
    Intermediate,
}

/// Which end of a buffer touches memory where even a read is noticed.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// The fence ends where the buffer starts.
    Before,
    /// The fence starts at the first multiple of 64 bytes from the buffer's end.
    After,
}

/// Memory on a device, which is freed on drop.
pub trait Buffer: Any + Send + Sync {
    /// Copies bytes to the device.
    ///
    /// # Safety
    /// The range lies inside the buffer, and nothing else reads or writes it meanwhile.
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies bytes from the device.
    ///
    /// # Safety
    /// The range lies inside the buffer, and nothing writes it meanwhile.
    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// For a buffer from [`Driver::allocate_fenced`], the side on which anything has reached a fence.
    #[doc(hidden)]
    fn touched_fence(&self) -> Option<Fence> {
        None
    }
}

/// A range of a buffer that holds one operand. Its offset is a multiple of 256.
#[derive(Clone)]
pub struct Binding {
    buffer: Arc<dyn Buffer>,
    offset: usize,
    byte_len: usize,
}

impl Binding {
    #[doc(hidden)]
    pub fn new(buffer: Arc<dyn Buffer>, offset: usize, byte_len: usize) -> Self {
        Self { buffer, offset, byte_len }
    }

    /// The buffer, as the backend's own type.
    pub fn buffer<B: Buffer>(&self) -> Result<Arc<B>> {
        let buffer: Arc<dyn Any + Send + Sync> = self.buffer.clone();
        buffer.downcast().map_err(|_| Error::invalid("the buffer belongs to another backend"))
    }

    /// Where the operand starts, in bytes.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The operand's size in bytes.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }
}

/// A lowered node with its operands bound to memory.
///
/// No output shares a buffer with another operand, unless the op [works in place].
///
/// [works in place]: crate::Op::in_place
#[derive(Clone)]
#[non_exhaustive]
pub struct Launch {
    /// The op, its attributes and its types.
    pub call: Call,
    /// The kernel's description of the work.
    pub lowering: Lowering,
    /// Where the inputs are.
    pub inputs: Vec<Binding>,
    /// Where the outputs go.
    pub outputs: Vec<Binding>,
    /// The scratch memory, in a buffer of its own, if the kernel asked for one byte or more.
    pub scratch: Option<Binding>,
}

impl Launch {
    #[doc(hidden)]
    pub fn new(
        call: Call,
        lowering: Lowering,
        inputs: Vec<Binding>,
        outputs: Vec<Binding>,
        scratch: Option<Binding>,
    ) -> Self {
        Self { call, lowering, inputs, outputs, scratch }
    }
}

/// What the caller of a step wants besides its results.
#[derive(Default)]
pub struct RunContext<'a> {
    times: Option<&'a mut [Duration]>,
    audit: Option<Audit>,
}

/// How an audited step makes the most of what a kernel may not assume.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Audit {
    /// The byte that fills all memory whose contents are unknown.
    pub poison: u8,
    /// Whether a launch's tasks start from the last.
    pub is_reversed: bool,
}

impl<'a> RunContext<'a> {
    #[doc(hidden)]
    pub fn timed(times: &'a mut [Duration]) -> Self {
        Self { times: Some(times), audit: None }
    }

    #[doc(hidden)]
    pub fn audited(audit: Audit) -> Self {
        Self { times: None, audit: Some(audit) }
    }

    #[doc(hidden)]
    pub fn audit(&self) -> Option<Audit> {
        self.audit
    }

    /// One slot for each launch's duration, if the caller wants them.
    pub fn times(&mut self) -> Option<&mut [Duration]> {
        self.times.as_deref_mut()
    }

    /// Runs launch number `index` on the host, timing it if the caller wants that.
    pub fn time<T>(&mut self, index: usize, launch: impl FnOnce() -> T) -> T {
        let Some(slot) = self.times().and_then(|times| times.get_mut(index)) else {
            return launch();
        };
        let start = std::time::Instant::now();
        let result = launch();
        *slot = start.elapsed();
        result
    }
}

/// A step's launches, linked and ready to run. An executable keeps its buffers alive.
pub trait Executable: Send {
    /// Runs every launch in order, and returns when all have finished.
    ///
    /// The calling thread is in the standard floating-point mode.
    ///
    /// # Safety
    /// - Each binding lies inside its buffer and holds its operand's type, in the layout asked for.
    /// - Index inputs are within their [`Op::index_ranges`](crate::Op::index_ranges).
    /// - Meanwhile nothing else writes the bound buffers, or reads those that the step writes.
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()>;

    /// The code of the step, from a driver that was [opened for export](crate::Backend::open_for_export).
    fn export(&self) -> Result<Vec<Artifact>> {
        Err(Error::unsupported("the device was not opened for export"))
    }
}

/// A file of what a backend would run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Artifact {
    /// A relative path, with `/` between its parts.
    pub name: String,
    /// The contents.
    pub bytes: Vec<u8>,
}

impl Artifact {
    /// A file with this name and these contents.
    pub fn new(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), bytes: bytes.into() }
    }
}
