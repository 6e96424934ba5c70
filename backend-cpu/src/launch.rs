//! A launch's [`Work`], bound to the addresses of its operands.

use std::sync::Arc;

use isobit_core::float::with_watched_mode;
use isobit_core::internal::Audit;
use isobit_core::{Binding, Error, ErrorKind, Launch, Result, ensure};

use crate::memory::HostBuffer;
use crate::prefetch::WeightStream;
use crate::simd::CACHE_LINE;
use crate::work::{Task, Work};

/// The bytes of one input, output or scratch area, aligned to a cache line.
pub(crate) struct BufferView {
    start: *mut u8,
    len: usize,
    _buffer: Arc<HostBuffer>,
}

// SAFETY: the pointer is into `_buffer`, which is `Send` and `Sync`.
unsafe impl Send for BufferView {}
// SAFETY: as for `Send`.
unsafe impl Sync for BufferView {}

impl BufferView {
    fn new(binding: &Binding) -> Result<Self> {
        let buffer = binding.buffer::<HostBuffer>()?;
        let len = binding.byte_len();
        ensure!(binding.offset().is_multiple_of(CACHE_LINE), "an operand is misaligned");
        Ok(Self { start: buffer.checked_ptr(binding.offset(), len), len, _buffer: buffer })
    }

    pub(crate) fn as_ptr<T>(&self) -> *mut T {
        self.start.cast()
    }

    /// The view's length in elements of type `T`.
    pub(crate) fn elements<T>(&self) -> usize {
        self.len / size_of::<T>()
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.start.addr() < other.start.addr() + other.len
            && other.start.addr() < self.start.addr() + self.len
    }
}

pub(crate) struct BoundLaunch {
    op: &'static str,
    work: Arc<Work>,
    inputs: Vec<BufferView>,
    outputs: Vec<BufferView>,
    /// Every thread's scratch memory, end to end.
    scratch: Option<BufferView>,
    shared: Option<BufferView>,
}

impl BoundLaunch {
    pub(crate) fn new(launch: &Launch, threads: usize) -> Result<Self> {
        let views =
            |bindings: &[Binding]| bindings.iter().map(BufferView::new).collect::<Result<Vec<_>>>();
        let op = launch.call.op();
        let work = launch.lowering.payload::<Work>()?;

        let scratch = launch.scratch.as_ref().map(BufferView::new).transpose()?;
        let scratch_bytes = scratch.as_ref().map_or(0, |scratch| scratch.len);
        ensure!(
            scratch_bytes >= work.scratch_bytes.saturating_mul(threads),
            "{}: the kernel must finish with `Work::lower`",
            op.name()
        );

        // An input that is updated in place aliases an output, so a task must not get a shared slice of it.
        let mut inputs = views(&launch.inputs)?;
        for input in inputs.iter_mut().take(op.in_place()) {
            input.len = 0;
        }
        let outputs = views(&launch.outputs)?;
        Ok(Self { op: op.name(), work, inputs, outputs, scratch, shared: None })
    }

    pub(crate) fn op(&self) -> &str {
        self.op
    }

    pub(crate) fn stages(&self) -> usize {
        self.work.stages.len()
    }

    /// The tasks of a stage that have anything to do in this step.
    ///
    /// # Safety
    /// The duties of [`Executable::run`](isobit_core::Executable::run) are met, and the earlier launches have run.
    pub(crate) unsafe fn active_tasks(&self, stage: usize) -> usize {
        let stage = &self.work.stages[stage];
        match &stage.active_tasks {
            Some(count) => count(&Task::new(0, self, &mut [])).min(stage.tasks),
            None => stage.tasks,
        }
    }

    /// Whether the launches have as many stages, each with as many tasks.
    pub(crate) fn has_tasks_of(&self, other: &Self) -> bool {
        let ours = self.work.stages.iter().map(|stage| stage.tasks);
        ours.eq(other.work.stages.iter().map(|stage| stage.tasks))
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.work.shared_bytes
    }

    /// Gives the launch its shared memory, at `offset` in `buffer`.
    pub(crate) fn bind_shared(&mut self, buffer: &Arc<HostBuffer>, offset: usize) {
        let len = self.shared_bytes();
        let start = buffer.checked_ptr(offset, len);
        self.shared = (len > 0).then(|| BufferView { start, len, _buffer: buffer.clone() });
    }

    pub(crate) fn shared(&self) -> Option<&BufferView> {
        self.shared.as_ref()
    }

    /// # Safety
    /// No task of any launch that has the same shared memory is running.
    pub(crate) unsafe fn poison_shared(&self, poison: u8) {
        if let Some(shared) = &self.shared {
            // SAFETY: the view is valid, and the caller excludes races.
            unsafe { shared.start.write_bytes(poison, shared.len) };
        }
    }

    #[inline]
    pub(crate) fn input(&self, index: usize) -> &BufferView {
        &self.inputs[index]
    }

    #[inline]
    pub(crate) fn output(&self, index: usize) -> &BufferView {
        &self.outputs[index]
    }

    /// The weights that idle threads should prefetch before this launch.
    pub(crate) fn weight_stream(&self) -> Option<WeightStream> {
        let input = &self.inputs[self.work.streamed_input?];
        let tasks = self.work.stages.last()?.tasks;
        Some(WeightStream { address: input.start.addr(), len: input.len, tasks })
    }

    /// Whether the tasks of the two launches may run in any order, and at the same time on different threads.
    pub(crate) fn can_run_concurrently(&self, other: &Self) -> bool {
        self.work.is_concurrent
            && other.work.is_concurrent
            && self.has_compatible_scratch(other)
            && !self.writes_operand_of(other)
            && !other.writes_operand_of(self)
    }

    fn writes_operand_of(&self, other: &Self) -> bool {
        let written = || self.outputs.iter().chain(&self.scratch);
        let mut operands = other.inputs.iter().chain(&other.outputs);
        operands.any(|operand| written().any(|view| view.overlaps(operand)))
    }

    /// Two launches can use the same scratch memory if each thread has the same part of it in both.
    fn has_compatible_scratch(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.scratch, &other.scratch) else {
            return true;
        };
        let is_split_alike =
            ours.start == theirs.start && self.work.scratch_bytes == other.work.scratch_bytes;
        is_split_alike || !ours.overlaps(theirs)
    }

    /// Runs task number `index` of a stage with the scratch memory of `thread`.
    ///
    /// # Safety
    /// - The duties of [`Executable::run`](isobit_core::Executable::run) are met.
    /// - Each task runs once, after all those of the earlier stages.
    /// - `thread` is below the device's thread count, and no other thread is using that number.
    pub(crate) unsafe fn run_task(&self, stage: usize, index: usize, thread: usize) -> Result<()> {
        // SAFETY: the caller's duty.
        let scratch = unsafe { self.scratch_of(thread) };
        (self.work.stages[stage].run)(&mut Task::new(index, self, scratch))
    }

    /// Runs a task of an audited step. Its scratch memory holds only poison, and it must keep the floating-point mode.
    ///
    /// # Safety
    /// As for [`Self::run_task`]. The device has `threads` threads.
    pub(crate) unsafe fn run_audited_task(
        &self,
        stage: usize,
        index: usize,
        thread: usize,
        threads: usize,
        audit: Audit,
    ) -> Result<()> {
        // Thread 0 runs most tasks of a small case. It gets the last part, so that the guard bytes see an overrun.
        // SAFETY: the caller's duty, and each thread still has a part of its own.
        let scratch = unsafe { self.scratch_of(threads - 1 - thread) };
        scratch.fill(audit.poison);
        let (result, is_changed) = with_watched_mode(|| {
            (self.work.stages[stage].run)(&mut Task::new(index, self, scratch))
        });
        if is_changed {
            return Err(Error::new(ErrorKind::Device, "it left the floating-point mode changed"));
        }
        result
    }

    /// # Safety
    /// `part` is below the device's thread count, and nothing else uses that part while the slice lives.
    #[allow(clippy::mut_from_ref)]
    unsafe fn scratch_of(&self, part: usize) -> &mut [u8] {
        let len = self.work.scratch_bytes;
        match &self.scratch {
            // SAFETY: `new` checked that every thread has its part, and this part is the caller's alone.
            Some(all) => unsafe { std::slice::from_raw_parts_mut(all.start.add(part * len), len) },
            None => &mut [],
        }
    }
}
