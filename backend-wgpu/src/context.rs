//! An open device: submitting work, and turning what goes wrong into errors.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use isobit_core::{Error, ErrorKind, Reason, Result};

/// Uploads wait in host memory until the next submission. Past this many bytes, they get a submission of their own.
const MAX_STAGED_BYTES: usize = 64 << 20;

pub(crate) struct Context {
    pub(crate) device: wgpu::Device,
    queue: wgpu::Queue,
    pub(crate) limits: wgpu::Limits,
    /// Why the device can no longer be used.
    lost: Arc<OnceLock<String>>,
    staged: AtomicUsize,
    /// A counter of the steps that have recorded their next commands in advance. Each holds a clone.
    pub(crate) prerecorded: Arc<()>,
    pub(crate) submissions: AtomicUsize,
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
            device,
            queue,
            limits,
            lost,
            staged: 0.into(),
            prerecorded: Arc::default(),
            submissions: 0.into(),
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
            self.checked(|| {
                self.queue.write_buffer(buffer, (offset + i * MAX_STAGED_BYTES) as u64, piece)
            })?;
            if self.staged.fetch_add(piece.len(), Ordering::Relaxed) + piece.len()
                >= MAX_STAGED_BYTES
            {
                self.wait(self.submit(Vec::new())?, &[])?;
            }
        }
        Ok(())
    }

    pub(crate) fn record(
        &self,
        commands: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::CommandBuffer> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            commands(&mut encoder);
            encoder.finish()
        })
    }

    pub(crate) fn submit(
        &self,
        commands: Vec<wgpu::CommandBuffer>,
    ) -> Result<wgpu::SubmissionIndex> {
        self.staged.store(0, Ordering::Relaxed);
        self.submissions.fetch_add(1, Ordering::Relaxed);
        self.checked(|| self.queue.submit(commands))?.ok_or_else(|| lost("it refuses work"))
    }

    /// Waits for a submission, and maps buffers that it filled.
    pub(crate) fn wait(
        &self,
        submission: wgpu::SubmissionIndex,
        to_map: &[&wgpu::Buffer],
    ) -> Result<()> {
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
