//! What a CPU kernel lowers to: a parallel loop, and one iteration's view of the operands.

use std::ops::Range;

use isobit_core::{Error, Lowering, Result, Site};

use crate::driver::CpuDriver;
use crate::launch::BoundLaunch;
use crate::simd::CACHE_LINE;

mod sealed {
    /// A type that a task may view its operands as.
    pub trait Word: bytemuck::Pod {}
    impl Word for f32 {}
    impl Word for i32 {}
    impl Word for u32 {}
    impl Word for u64 {}
    impl Word for u16 {}
    impl Word for u8 {}
}
pub(crate) use sealed::Word;

/// A parallel loop: a number of tasks, which the device's threads run in any order, and the function that runs one.
pub struct Work {
    /// There is at least one. All of a stage's tasks finish before any of the next stage's start.
    pub(crate) stages: Vec<Stage>,
    /// The scratch memory of each thread, in whole cache lines.
    pub(crate) scratch_bytes: usize,
    /// The memory through which a stage passes results to later ones, in whole cache lines.
    pub(crate) shared_bytes: usize,
    pub(crate) streamed_input: Option<usize>,
    pub(crate) is_concurrent: bool,
}

pub(crate) struct Stage {
    pub(crate) tasks: usize,
    /// Counts the leading tasks that have anything to do in this step, where that depends on an input.
    pub(crate) active_tasks: Option<Box<CountFn>>,
    pub(crate) run: Box<TaskFn>,
}

type TaskFn = dyn Fn(&mut Task<'_>) -> Result<()> + Send + Sync;
type CountFn = dyn Fn(&Task<'_>) -> usize + Send + Sync;

impl Work {
    /// Work that calls `run` once for each of `tasks`. A panic in `run` becomes the step's error.
    pub fn new(tasks: usize, run: impl Fn(&mut Task<'_>) + Send + Sync + 'static) -> Self {
        Self::fallible(tasks, move |task| {
            run(task);
            Ok(())
        })
    }

    /// Work whose tasks can fail. Every task still runs, and one of their errors becomes the step's.
    pub fn fallible(
        tasks: usize,
        run: impl Fn(&mut Task<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            stages: vec![Stage { tasks, active_tasks: None, run: Box::new(run) }],
            scratch_bytes: 0,
            shared_bytes: 0,
            streamed_input: None,
            is_concurrent: false,
        }
    }

    /// Adds a stage, which starts when the tasks so far have finished.
    pub(crate) fn then(
        mut self,
        tasks: usize,
        run: impl Fn(&mut Task<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.stages.append(&mut Self::new(tasks, run).stages);
        self
    }

    /// Runs only as many of the last stage's tasks as `count` gives at each step. It may read the inputs.
    pub(crate) fn with_active_tasks(
        mut self,
        count: impl Fn(&Task<'_>) -> usize + Send + Sync + 'static,
    ) -> Self {
        if let Some(stage) = self.stages.last_mut() {
            stage.active_tasks = Some(Box::new(count));
        }
        self
    }

    /// Asks for [shared memory](Task::shared) of this many bytes.
    pub(crate) fn with_shared(self, bytes: usize) -> Self {
        Self { shared_bytes: round_to_cache_lines(bytes), ..self }
    }

    /// The most tasks of any stage, which is how many threads the work can keep busy.
    #[doc(hidden)]
    pub fn tasks(&self) -> usize {
        self.stages.iter().map(|stage| stage.tasks).max().unwrap_or(0)
    }

    /// Asks for [scratch memory](Task::scratch) of this many bytes for each thread.
    #[must_use]
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch_bytes: round_to_cache_lines(bytes), ..self }
    }

    /// Names an input that the tasks read once, in equal consecutive parts, so that idle threads can prefetch it.
    pub(crate) fn with_streamed_input(self, input: usize) -> Self {
        Self { streamed_input: Some(input), ..self }
    }

    /// Lets this work run at the same time as neighbouring launches that it does not depend on.
    pub(crate) fn concurrent(self) -> Self {
        Self { is_concurrent: true, ..self }
    }

    /// The lowering that a kernel of the `cpu` backend returns. It reserves the scratch memory of every thread.
    pub fn lower(self, site: &Site<'_>) -> Result<Lowering> {
        match self.scratch_bytes.checked_mul(Self::threads(site)?) {
            Some(bytes) if bytes <= isize::MAX as usize => {
                Ok(Lowering::new(self).with_scratch(bytes))
            }
            _ => Err(Error::out_of_memory(self.scratch_bytes)),
        }
    }

    /// How many threads the device has. An exact kernel's results never depend on this number.
    pub fn threads(site: &Site<'_>) -> Result<usize> {
        Ok(site.driver::<CpuDriver>()?.threads)
    }
}

/// Saturates on overflow, so that a size that is too large to allocate stays so.
fn round_to_cache_lines(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(CACHE_LINE).unwrap_or(usize::MAX)
}

/// One task's view of a launch. Memory is read as `f32`, `i32`, or an unsigned type of its width.
pub struct Task<'a> {
    index: usize,
    launch: &'a BoundLaunch,
    /// The part of the running thread's scratch memory that the task has not taken yet.
    scratch: &'a mut [u8],
}

impl<'a> Task<'a> {
    pub(crate) fn new(index: usize, launch: &'a BoundLaunch, scratch: &'a mut [u8]) -> Self {
        Self { index, launch, scratch }
    }

    /// The task's number, counting from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// An input's elements. An input that the op changes in place is empty here: reach it as the output.
    pub fn input<T: Word>(&self, input: usize) -> &'a [T] {
        let input = self.launch.input(input);
        // SAFETY: the input is aligned and alive, and nothing writes it during the launch.
        unsafe { std::slice::from_raw_parts(input.as_ptr(), input.elements::<T>()) }
    }

    /// A range of an output's elements. Panics if the range is out of bounds.
    ///
    /// # Safety
    /// No other task of the launch, and no other live slice, uses any of these elements.
    pub unsafe fn output<T: Word>(&self, output: usize, range: Range<usize>) -> &'a mut [T] {
        let output = self.launch.output(output);
        assert!(range.start <= range.end && range.end <= output.elements::<T>());
        // SAFETY: the range is in bounds by the assertion, and the caller guarantees exclusive access.
        unsafe {
            std::slice::from_raw_parts_mut(output.as_ptr::<T>().add(range.start), range.len())
        }
    }

    /// The start of an output, for a task whose elements are not contiguous. Panics unless the output has `len`
    /// elements, so that work cannot write out of bounds on a node that it was not lowered for.
    pub fn output_ptr<T: Word>(&self, output: usize, len: usize) -> *mut T {
        let output = self.launch.output(output);
        assert_eq!(len, output.elements::<T>(), "the output has another size");
        output.as_ptr()
    }

    /// A range of the launch's shared memory, which holds what its earlier stages wrote and is otherwise unknown.
    ///
    /// # Safety
    /// No task of this stage writes any of these elements.
    pub(crate) unsafe fn shared<T: Word>(&self, range: Range<usize>) -> &'a [T] {
        // SAFETY: the range is in bounds, and the caller excludes writers.
        unsafe { std::slice::from_raw_parts(self.shared_ptr(&range), range.len()) }
    }

    /// # Safety
    /// No other task of this stage, and no other live slice, uses any of these elements.
    pub(crate) unsafe fn shared_mut<T: Word>(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the range is in bounds, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.shared_ptr(&range), range.len()) }
    }

    fn shared_ptr<T>(&self, range: &Range<usize>) -> *mut T {
        let Some(shared) = self.launch.shared() else {
            assert!(range.is_empty());
            return std::ptr::dangling_mut();
        };
        assert!(range.start <= range.end && range.end <= shared.elements::<T>());
        shared.as_ptr::<T>().wrapping_add(range.start)
    }

    /// Takes the next `len` elements of this thread's scratch memory, whose contents are unknown.
    /// Each piece is aligned to 64 bytes, and uses a multiple of 64 bytes.
    pub fn scratch<T: Word>(&mut self, len: usize) -> &'a mut [T] {
        // Work that asked for no scratch memory has no aligned address to cast.
        if len == 0 {
            return &mut [];
        }
        let bytes = round_to_cache_lines(len.saturating_mul(size_of::<T>()));
        let (taken, rest) = std::mem::take(&mut self.scratch).split_at_mut(bytes);
        self.scratch = rest;
        &mut bytemuck::cast_slice_mut(taken)[..len]
    }
}
