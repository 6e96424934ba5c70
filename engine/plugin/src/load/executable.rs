//! A step on a plug-in's device, and waiting for it.

use std::sync::Arc;
use std::time::Duration;

use isobit_core::float::with_standard_mode;
use isobit_core::{Binding, Executable, Launch, Result, RunContext};
use parking_lot::{Condvar, Mutex};

use super::device::{Device, Memory};
use super::kernel::Lowered;
use super::required;
use crate::abi::{self, Arena, Opaque, Status, Table};
use crate::status::{check, from_status};

pub(super) struct PluginExecutable {
    handle: Opaque,
    nanoseconds: Vec<u64>,
    completion: Arc<Completion>,
    /// They hold the lowerings and the buffers.
    _launches: Vec<Launch>,
    device: Arc<Device>,
}

// SAFETY: the handle is only ever passed back, and the header lets any thread do that.
unsafe impl Send for PluginExecutable {}

#[derive(Default)]
struct Completion {
    result: Mutex<Option<Result<()>>>,
    came: Condvar,
}

unsafe extern "C" fn done(context: Opaque, status: Status, message: abi::Text) {
    // SAFETY: the context is a step's completion, and the step is waiting. Once woken it may be dropped, so this
    // thread takes a count of its own first.
    let (completion, result) = unsafe {
        Arc::increment_strong_count(context.cast::<Completion>());
        (
            Arc::from_raw(context.cast::<Completion>()),
            from_status(status, || abi::text(message, "").unwrap_or_default()),
        )
    };
    *completion.result.lock() = Some(result);
    completion.came.notify_one();
}

fn binding(binding: &Binding) -> Result<abi::Binding> {
    let buffer = binding.buffer::<Memory>()?.handle;
    Ok(abi::Binding {
        buffer,
        offset: binding.offset(),
        bytes: binding.byte_len(),
        ..Table::empty()
    })
}

impl PluginExecutable {
    pub(super) fn link(device: &Arc<Device>, launches: Vec<Launch>) -> Result<Self> {
        let (mut arena, mut tables, mut handle) =
            (Arena::default(), Vec::new(), std::ptr::null_mut());
        for launch in &launches {
            let lowered = launch.lowering.payload::<Arc<Lowered>>()?;
            tables.push(abi::Launch {
                call: lowered.site.call,
                lowering: lowered.table.state,
                inputs: arena.list(launch.inputs.iter().map(binding).collect::<Result<_>>()?),
                outputs: arena.list(launch.outputs.iter().map(binding).collect::<Result<_>>()?),
                scratch: launch
                    .scratch
                    .as_ref()
                    .map(binding)
                    .transpose()?
                    .map_or(std::ptr::null(), |table| arena.one(table)),
                ..Table::empty()
            });
        }
        let (link, list) = (required(device.table.link, "link")?, arena.list(tables));
        // SAFETY: the launches are whole, and the step keeps what they name.
        check(|error| unsafe {
            link(device.table.state, list, launches.len(), &mut handle, error)
        })?;
        let (nanoseconds, completion) = (vec![0; launches.len()], Arc::default());
        Ok(Self { handle, nanoseconds, completion, _launches: launches, device: device.clone() })
    }
}

impl Executable for PluginExecutable {
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        let (submit, times) = (required(self.device.table.submit, "submit")?, context.times());
        let run = abi::Run {
            nanoseconds: if times.is_some() {
                self.nanoseconds.as_mut_ptr()
            } else {
                std::ptr::null_mut()
            },
            context: Arc::as_ptr(&self.completion).cast_mut().cast(),
            done: Some(done),
            ..Table::empty()
        };
        let mut is_started = false;
        let submitted = check(|error| {
            // SAFETY: the caller's duties are the header's promises, and `run` lasts until the wait is over.
            let status = unsafe { submit(self.device.table.state, self.handle, &run, error) };
            is_started = status == 0;
            status
        });
        // A step that has started must end, even if submitting it broke a rule.
        let mut finished = Ok(());
        if is_started {
            let mut result = self.completion.result.lock();
            self.completion.came.wait_while(&mut result, |result| result.is_none());
            finished = result.take().unwrap_or(Ok(()));
        }
        submitted.and(finished)?;
        for (time, nanoseconds) in times.into_iter().flatten().zip(&mut self.nanoseconds) {
            *time = Duration::from_nanos(std::mem::take(nanoseconds));
        }
        Ok(())
    }
}

impl Drop for PluginExecutable {
    fn drop(&mut self) {
        if let Some(unlink) = self.device.table.unlink {
            // SAFETY: it is not running, and its launches are dropped after this.
            with_standard_mode(|| unsafe { unlink(self.device.table.state, self.handle) });
        }
    }
}
