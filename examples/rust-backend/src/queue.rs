//! The command queue, which is the host's only way to the device.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use isobit::{Error, ErrorKind, Result};

use crate::device::Device;

enum Command {
    Do(Box<dyn FnOnce(&mut Device) + Send>),
    Stop,
}

/// The device carries out commands one at a time, in the order that they were sent.
pub(crate) struct Queue {
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    /// Moves the device to a thread of its own, which relies on starting in the standard
    /// floating-point mode.
    pub(crate) fn start(mut device: Device) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let serve = move || {
            while let Ok(Command::Do(work)) = inbox.recv() {
                work(&mut device);
            }
        };
        let thread = thread::Builder::new().name(crate::NAME.into()).spawn(serve).map_err(|e| {
            Error::new(ErrorKind::Device, format!("cannot start the device's thread: {e}"))
        })?;
        Ok(Self { commands, thread: Some(thread) })
    }

    /// Sends a command without waiting for it.
    pub(crate) fn post(&self, work: impl FnOnce(&mut Device) + Send + 'static) {
        // If the device has stopped, the next `call` says so.
        let _ = self.commands.send(Command::Do(Box::new(work)));
    }

    /// Sends a command and waits for its result.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Device) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = mpsc::sync_channel(1);
        self.post(move |device| drop(reply.send(work(device))));
        result.recv().map_err(|_| Error::new(ErrorKind::Device, "the device has stopped"))
    }
}

impl Drop for Queue {
    /// Waits, so that neither the device's memory nor its code is in use once it is closed.
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
