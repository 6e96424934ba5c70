//! Calls into the library: with the GIL released, open to Ctrl-C, and with errors as exceptions.
//!
//! A thread that holds one of the library's locks may wait for the GIL, to run signal handlers. So whatever takes a lock
//! must do so in [`detached`].

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use isobit::internal::interrupt;
use isobit::{Error, ErrorKind, Reason};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::forks::ActiveCall;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// When to run signal handlers next. `None` outside a call.
    static NEXT_SIGNAL_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler or a callback raised, while the library unwinds.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` with the GIL released.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> isobit::Result<T> + Send,
) -> PyResult<T> {
    if IS_IN_HANDLER.get() {
        return Err(PyRuntimeError::new_err(
            "a signal handler that interrupts isobit cannot call it; set a flag there, or raise an exception",
        ));
    }
    let _call = ActiveCall::begin().map_err(exception)?;
    interrupt::set_check(is_interrupted);
    let outer = NEXT_SIGNAL_CHECK.replace(Some(Instant::now() + SIGNAL_INTERVAL));
    let result = py.detach(work);
    NEXT_SIGNAL_CHECK.set(outer);
    match RAISED.take() {
        Some(raised) => Err(raised),
        None => result.map_err(exception),
    }
}

/// Runs Python from inside [`detached`]. An exception ends that call, and is raised from it.
pub(crate) fn call_back<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> isobit::Result<T> {
    interrupt::poll()?;
    Python::attach(work).map_err(|raised| {
        RAISED.set(Some(raised));
        Error::invalid("Python raised an exception")
    })
}

fn is_interrupted() -> bool {
    if RAISED.with_borrow(Option::is_some) {
        return true;
    }
    if NEXT_SIGNAL_CHECK.get().is_none_or(|time| Instant::now() < time) {
        return false;
    }
    IS_IN_HANDLER.set(true);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    IS_IN_HANDLER.set(false);
    NEXT_SIGNAL_CHECK.set(Some(Instant::now() + SIGNAL_INTERVAL));
    let is_raised = raised.is_some();
    RAISED.set(raised);
    is_raised
}

/// The exception of an error's kind, from `isobit.errors`.
pub(crate) fn exception(error: Error) -> PyErr {
    let class = match (error.kind(), error.reason()) {
        (_, Some(Reason::FileNotFound { .. })) => "NotFoundError",
        (ErrorKind::Invalid, _) => "InvalidError",
        (ErrorKind::Unsupported, _) => "UnsupportedError",
        (ErrorKind::Unavailable, _) => "UnavailableError",
        (ErrorKind::Io, _) => "FileError",
        (ErrorKind::Device, _) => "DeviceError",
        (ErrorKind::Diverged, _) => "DivergedError",
        _ => "Error",
    };
    let reason = match error.reason() {
        Some(Reason::ContextTooLong { .. }) => Some("context_too_long"),
        Some(Reason::IndexOutOfRange { .. }) => Some("index_out_of_range"),
        Some(Reason::FileNotFound { .. }) => Some("file_not_found"),
        Some(Reason::BadFile { .. }) => Some("bad_file"),
        Some(Reason::InUse { .. }) => Some("in_use"),
        Some(Reason::AlreadyExists { .. }) => Some("already_exists"),
        Some(Reason::CheckpointMismatch) => Some("checkpoint_mismatch"),
        Some(Reason::TextEncoder) => Some("text_encoder"),
        Some(Reason::OutOfMemory) => Some("out_of_memory"),
        Some(Reason::DeviceLost) => Some("device_lost"),
        Some(Reason::WrongResults) => Some("wrong_results"),
        _ => None,
    };
    // Messages quote files, and a traceback goes to a terminal.
    let message = error.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    Python::attach(|py| {
        let make = || {
            let value = py.import("isobit.errors")?.getattr(class)?.call1((message,))?;
            value.setattr("reason", reason)?;
            Ok(PyErr::from_value(value))
        };
        make().unwrap_or_else(|failure: PyErr| failure)
    })
}
