//! An open device: submitting work, and turning what goes wrong into errors.

use std::ops::Range;
use std::sync::{Arc, OnceLock, mpsc};

use isobit_core::{Error, ErrorKind, Reason, Result};
use parking_lot::Mutex;

use crate::completion::Completion;

/// Uploads wait in host memory until the next submission. Past this many bytes, they get a submission of their own.
const MAX_STAGED_BYTES: usize = 64 << 20;

/// The instructions in one submission, over all its threads. An integrated GPU of 100 billion a second takes a third of a
/// second, and the shortest watchdog, that of Windows, allows 2.
const SUBMISSION_INSTRUCTIONS: u64 = 1 << 35;
/// A discrete GPU is taken to be at least this many times as fast.
const DISCRETE_SPEED: u64 = 8;

pub(crate) struct Context {
    pub(crate) device: wgpu::Device,
    queue: wgpu::Queue,
    pub(crate) limits: wgpu::Limits,
    /// A step that is estimated to run more instructions than this is cut into several submissions.
    pub(crate) submission_instructions: u64,
    /// Why the device can no longer be used.
    lost: Arc<OnceLock<String>>,
    completion: Completion,
    /// It is locked from a submission until its proof, so no work runs after work that was lost.
    pub(crate) progress: Mutex<Progress>,
    /// A counter of the steps that have recorded their next commands in advance. Each holds a clone.
    pub(crate) prerecorded: Arc<()>,
    /// The part of each submission that is dropped, as a device may drop it.
    #[cfg(test)]
    pub(crate) dropped: Mutex<Option<Part>>,
}

#[derive(Default)]
pub(crate) struct Progress {
    /// The bytes that have been written since the last submission.
    staged: usize,
    pub(crate) submissions: u32,
}

/// The command buffers of a submission, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Writes,
    Pass,
    Copies,
}

/// A recorded compute pass, which ends with its part of the proof of completion.
pub(crate) struct RecordedPass(wgpu::CommandBuffer);

/// A range of a buffer, to be copied to the start of a staging buffer that is then mapped.
pub(crate) struct Readback<'a> {
    pub(crate) from: &'a wgpu::Buffer,
    pub(crate) range: Range<usize>,
    pub(crate) staging: wgpu::Buffer,
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}

fn lost(reason: &str) -> Error {
    failure(format!("the device was lost ({reason}); open it again"))
        .with_reason(Reason::DeviceLost)
}

/// An error on one line.
fn explain(error: &impl ToString) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Context {
    pub(crate) fn new(adapter: &wgpu::Adapter) -> Result<Self> {
        let limits = adapter.limits();
        let is_discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let speed = if is_discrete { DISCRETE_SPEED } else { 1 };
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: limits.clone(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| Error::new(ErrorKind::Unavailable, explain(&error)))?;
        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| format!("{reason:?} {message}").trim().to_lowercase());
        });
        // Without a handler, wgpu panics.
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| explain(&error));
        }));
        Ok(Self {
            // An error in this goes to the handler above, and so to the first use of the device.
            completion: Completion::new(&device),
            device,
            queue,
            limits,
            submission_instructions: speed * SUBMISSION_INSTRUCTIONS,
            lost,
            progress: Mutex::default(),
            prerecorded: Arc::default(),
            #[cfg(test)]
            dropped: Mutex::default(),
        })
    }

    /// Runs calls to wgpu inside error scopes, since wgpu does not return their errors.
    pub(crate) fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes =
            [Internal, Validation, OutOfMemory].map(|kind| self.device.push_error_scope(kind));
        let result = calls();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        if !errors.is_empty() {
            // A loss may be their cause, and wgpu tells of one only when it is polled.
            let _ = self.device.poll(wgpu::PollType::Poll);
        }
        match (errors.first(), self.lost.get()) {
            (Some(wgpu::Error::OutOfMemory { .. }), _) => {
                Err(failure("out of memory on the device").with_reason(Reason::OutOfMemory))
            }
            (_, Some(reason)) => Err(lost(reason)),
            (Some(error), _) => Err(failure(explain(error))),
            (None, None) => Ok(result),
        }
    }

    pub(crate) fn buffer(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let most = self.limits.max_buffer_size;
        if size > most {
            return Err(failure(format!(
                "out of memory: cannot allocate {size} bytes, since this device's buffers hold at most {most}"
            )).with_reason(Reason::OutOfMemory));
        }
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(|| self.device.create_buffer(&descriptor))
            .map_err(|error| error.about(format_args!("cannot allocate {size} bytes")))
    }

    /// Queues a write of whole words, which happens before the next submission's commands.
    pub(crate) fn write(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (i, piece) in bytes.chunks(MAX_STAGED_BYTES).enumerate() {
            let start = (offset + i * MAX_STAGED_BYTES) as u64;
            let mut progress = self.progress.lock();
            if self.runs(Part::Writes) {
                self.checked(|| self.queue.write_buffer(buffer, start, piece))?;
            }
            progress.staged += piece.len();
            if progress.staged >= MAX_STAGED_BYTES {
                drop(progress);
                self.submit_and_wait(None, &[], || ())?;
            }
        }
        Ok(())
    }

    #[cfg(not(test))]
    fn runs(&self, _: Part) -> bool {
        true
    }

    #[cfg(test)]
    fn runs(&self, part: Part) -> bool {
        *self.dropped.lock() != Some(part)
    }

    fn record(
        &self,
        commands: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::CommandBuffer> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            commands(&mut encoder);
            encoder.finish()
        })
    }

    pub(crate) fn record_pass(
        &self,
        dispatches: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) -> Result<RecordedPass> {
        let commands = self.record(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            dispatches(&mut pass);
            self.completion.end_pass(&mut pass);
        })?;
        Ok(RecordedPass(commands))
    }

    /// Submits the queued writes, `pass` and the readbacks, runs `meanwhile`, and waits.
    ///
    /// Unless all of that is proved to have run, the device is lost: its state may be half updated.
    pub(crate) fn submit_and_wait(
        &self,
        pass: Option<RecordedPass>,
        readbacks: &[&Readback<'_>],
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let copies = self.record(|encoder| {
            for Readback { from, range, staging } in readbacks {
                let size = range.len() as u64;
                encoder.copy_buffer_to_buffer(from, range.start as u64, staging, 0, size);
            }
            self.completion.end_copies(encoder);
        })?;
        let has_pass = pass.is_some();
        let mut commands = Vec::new();
        commands.extend(pass.filter(|_| self.runs(Part::Pass)).map(|pass| pass.0));
        commands.extend(self.runs(Part::Copies).then_some(copies));
        let mut to_map: Vec<_> = readbacks.iter().map(|readback| &readback.staging).collect();
        to_map.push(&self.completion.staging);

        let mut progress = self.progress.lock();
        progress.staged = 0;
        progress.submissions = progress.submissions.wrapping_add(1);
        let number = progress.submissions;
        let run = || {
            let submission = self.checked(|| {
                if self.runs(Part::Writes) {
                    self.completion.end_writes(&self.queue, number);
                }
                self.queue.submit(commands)
            })?;
            let submission = submission.ok_or_else(|| lost("it refuses work"))?;
            meanwhile();
            self.wait(submission, &to_map)?;
            self.checked(|| self.completion.has_arrived(number, has_pass))
        };
        match run() {
            Ok(true) => Ok(()),
            Ok(false) => {
                Err(lost(self.lost.get_or_init(|| "it stopped work before its end".into())))
            }
            Err(error) => {
                self.lost.get_or_init(|| error.to_string());
                Err(error)
            }
        }
    }

    /// Waits for a submission, and maps buffers that it filled.
    fn wait(&self, submission: wgpu::SubmissionIndex, to_map: &[&wgpu::Buffer]) -> Result<()> {
        let (sender, mapped) = mpsc::channel();
        let polled = self.checked(|| {
            for (buffer, sender) in to_map.iter().zip(std::iter::repeat(sender)) {
                buffer.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
            }
            self.device
                .poll(wgpu::PollType::Wait { submission_index: Some(submission), timeout: None })
        })?;
        polled.map_err(|error| failure(explain(&error)).with_source(error))?;
        // Another thread's poll may be the one that calls back.
        mapped.iter().try_for_each(|result| {
            self.checked(|| result)?.map_err(|error| failure(explain(&error)).with_source(error))
        })
    }
}
