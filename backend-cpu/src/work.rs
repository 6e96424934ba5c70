//! What a CPU kernel lowers to.

use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Binding, Error, Launch, Lowering, Result, Site, ensure};

use crate::driver::Cpu;
use crate::memory::Memory;
use crate::upcoming::Upcoming;

mod sealed {
    pub trait Word: bytemuck::Pod {}
    impl Word for f32 {}
    impl Word for i32 {}
    impl Word for u32 {}
    impl Word for u64 {}
    impl Word for u16 {}
    impl Word for u8 {}
}
pub(crate) use sealed::Word;

/// A number of tasks, which the threads run in any order, and the function that runs one.
pub struct Work {
    tasks: usize,
    scratch: usize,
    streamed: Option<usize>,
    overlaps: bool,
    run: Box<Run>,
}

type Run = dyn Fn(&mut Task<'_>) -> Result<()> + Send + Sync;

impl Work {
    /// Work that calls `run` once for each of `tasks`. A panic in it becomes the step's error.
    pub fn new(tasks: usize, run: impl Fn(&mut Task<'_>) + Send + Sync + 'static) -> Self {
        Self::fallible(tasks, move |task| {
            run(task);
            Ok(())
        })
    }

    /// Work whose tasks can fail. One such error becomes the step's.
    pub fn fallible(
        tasks: usize,
        run: impl Fn(&mut Task<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { tasks, scratch: 0, streamed: None, overlaps: false, run: Box::new(run) }
    }

    /// Asks for [scratch memory](Task::scratch) of this many bytes for each thread.
    #[must_use]
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch: padded(bytes), ..self }
    }

    /// Names the input that the tasks read once, each an equal part in order, so that idle threads can fetch it early.
    pub(crate) fn streaming(self, streamed: Option<usize>) -> Self {
        Self { streamed, ..self }
    }

    /// Lets it run beside neighbouring launches that it does not depend on.
    pub(crate) fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// The lowering that a kernel of the `cpu` backend returns.
    pub fn lower(self, site: &Site<'_>) -> Result<Lowering> {
        let scratch = self
            .scratch
            .checked_mul(Self::threads(site)?)
            .filter(|&bytes| bytes <= isize::MAX as usize);
        let scratch = scratch.ok_or_else(|| Error::out_of_memory(self.scratch))?;
        Ok(Lowering::new(self).with_scratch(scratch))
    }

    /// How many threads the device has. An exact kernel's results never depend on it.
    pub fn threads(site: &Site<'_>) -> Result<usize> {
        Ok(site.driver::<Cpu>()?.threads)
    }
}

/// Rounds up to whole cache lines. A size that cannot be stays too large to allocate.
fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(64).unwrap_or(usize::MAX)
}

/// One task's view of a launch. Memory is read as `f32`, `i32`, or an unsigned type of its width.
pub struct Task<'a> {
    index: usize,
    launch: &'a BoundWork,
    scratch: &'a mut [u8],
}

impl<'a> Task<'a> {
    /// The task's number.
    pub fn index(&self) -> usize {
        self.index
    }

    /// An input. One that the op changes in place is empty here: reach it as the output.
    pub fn input<T: Word>(&self, input: usize) -> &'a [T] {
        let Operand { start, len, .. } = self.launch.inputs[input];
        // SAFETY: the operand is aligned and alive, and nothing writes it during the launch.
        unsafe { std::slice::from_raw_parts(start.cast(), len / size_of::<T>()) }
    }

    /// A range of an output's elements.
    ///
    /// # Safety
    /// No other task of the launch, and no other live slice, uses any of them.
    pub unsafe fn output<T: Word>(&self, output: usize, range: Range<usize>) -> &'a mut [T] {
        assert!(
            range.start <= range.end
                && range.end <= self.launch.outputs[output].len / size_of::<T>()
        );
        // SAFETY: in bounds by the assertion, and exclusive by the caller's duty.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.launch.outputs[output].start.cast::<T>().add(range.start),
                range.len(),
            )
        }
    }

    /// The start of an output, for tasks whose shares are not contiguous. Panics unless it has `len`
    /// elements, so that work run on a node that it was not lowered for cannot stray.
    pub fn output_ptr<T: Word>(&self, output: usize, len: usize) -> *mut T {
        let operand = &self.launch.outputs[output];
        assert_eq!(len, operand.len / size_of::<T>(), "the output has another size");
        operand.start.cast()
    }

    /// Takes the next `len` elements of this thread's scratch memory, whose contents are unknown.
    /// Each piece is aligned to 64 bytes, and uses a multiple of that.
    pub fn scratch<T: Word>(&mut self, len: usize) -> &'a mut [T] {
        // Work that asked for none has no aligned address either.
        if len == 0 {
            return &mut [];
        }
        let bytes = padded(len.saturating_mul(size_of::<T>()));
        let (taken, rest) = std::mem::take(&mut self.scratch).split_at_mut(bytes);
        self.scratch = rest;
        &mut bytemuck::cast_slice_mut(taken)[..len]
    }
}

struct Operand {
    start: *mut u8,
    len: usize,
    _memory: Arc<Memory>,
}

// SAFETY: the pointer is into `_memory`, which is `Send` and `Sync`.
unsafe impl Send for Operand {}
// SAFETY: as above.
unsafe impl Sync for Operand {}

impl Operand {
    fn new(binding: &Binding) -> Result<Self> {
        let (memory, len) = (binding.buffer::<Memory>()?, binding.byte_len());
        ensure!(binding.offset().is_multiple_of(64), "an operand is misaligned");
        Ok(Self { start: memory.range(binding.offset(), len), len, _memory: memory })
    }
}

/// Work with the addresses of its operands.
pub(crate) struct BoundWork {
    op: &'static str,
    work: Arc<Work>,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
    scratch: Option<Operand>,
}

impl BoundWork {
    pub(crate) fn new(launch: &Launch, threads: usize) -> Result<Self> {
        let operands =
            |bindings: &[Binding]| bindings.iter().map(Operand::new).collect::<Result<Vec<_>>>();
        let (op, work) = (launch.call.op(), launch.lowering.payload::<Work>()?);
        let scratch = launch.scratch.as_ref().map(Operand::new).transpose()?;
        let enough = scratch.as_ref().map_or(0, |scratch| scratch.len)
            >= work.scratch.saturating_mul(threads);
        ensure!(enough, "{}: the kernel must finish with `Work::lower`", op.name());
        let mut inputs = operands(&launch.inputs)?;
        inputs.iter_mut().take(op.in_place()).for_each(|input| input.len = 0);
        Ok(Self { op: op.name(), work, inputs, outputs: operands(&launch.outputs)?, scratch })
    }

    pub(crate) fn op(&self) -> &str {
        self.op
    }

    /// Whether their tasks may run in any order, on threads with different numbers.
    pub(crate) fn can_overlap(&self, other: &Self) -> bool {
        let meet = |a: &Operand, b: &Operand| {
            a.start.addr() < b.start.addr() + b.len && b.start.addr() < a.start.addr() + a.len
        };
        let disturbs = |writer: &Self, other: &Self| {
            let mut used = other.inputs.iter().chain(&other.outputs);
            used.any(|used| {
                writer.outputs.iter().chain(&writer.scratch).any(|written| meet(written, used))
            })
        };
        // Scratch memory can be shared if each thread has the same part of it in both.
        let shares_scratch =
            self.scratch.as_ref().zip(other.scratch.as_ref()).is_none_or(|(a, b)| {
                !meet(a, b) || (a.start, self.work.scratch) == (b.start, other.work.scratch)
            });
        self.work.overlaps
            && other.work.overlaps
            && shares_scratch
            && !disturbs(self, other)
            && !disturbs(other, self)
    }

    pub(crate) fn streamed(&self) -> Option<Upcoming> {
        let Operand { start, len, .. } = self.inputs[self.work.streamed?];
        Some(Upcoming { start: start.addr(), len, tasks: self.tasks() })
    }

    pub(crate) fn tasks(&self) -> usize {
        self.work.tasks
    }

    /// # Safety
    /// The duties of `Executable::run` are met, each task runs once, and `thread` is below the device's
    /// count and is not in use by another thread.
    pub(crate) unsafe fn run(&self, index: usize, thread: usize) -> Result<()> {
        let len = self.work.scratch;
        let scratch = self.scratch.as_ref().map_or(&mut [][..], |scratch| {
            // SAFETY: `new` checked that every thread has its part, and this one is the caller's alone.
            unsafe { std::slice::from_raw_parts_mut(scratch.start.add(thread * len), len) }
        });
        (self.work.run)(&mut Task { index, launch: self, scratch })
    }
}
