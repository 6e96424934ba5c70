//! Errors and panics, as a status and a message.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use isobit_core::internal::panic_message;
use isobit_core::{Error, ErrorKind, Result};

use crate::abi::{self, Status};

pub(crate) const ERROR_SIZE: usize = 1024;
/// Statuses from 1 on. Any other kind or status is the last.
pub(crate) const KINDS: [ErrorKind; 4] =
    [ErrorKind::Unsupported, ErrorKind::Unavailable, ErrorKind::Invalid, ErrorKind::Device];

#[cfg(feature = "load")]
pub(crate) fn from_status(status: Status, message: impl FnOnce() -> String) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let kind = abi::numbered(&KINDS, "status", status as u32).unwrap_or(ErrorKind::Device);
    let message = Some(message()).filter(|message| !message.is_empty());
    Err(Error::new(
        kind,
        message.unwrap_or_else(|| format!("the plug-in gave status {status} and no reason")),
    ))
}

/// Calls a plug-in's function with room for its error. It is an error too if the function leaves the floating-point
/// mode changed, which is then restored.
#[cfg(feature = "load")]
pub(crate) fn check(call: impl FnOnce(*mut c_char) -> Status) -> Result<()> {
    let mut message = [0u8; ERROR_SIZE];
    let (status, is_changed) =
        isobit_core::float::with_watched_mode(|| call(message.as_mut_ptr().cast()));
    if is_changed {
        let problem = "it left the floating-point mode changed; restore rounding and flushing before you return";
        return Err(Error::new(ErrorKind::Device, problem));
    }
    from_status(status, || {
        String::from_utf8_lossy(message.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    })
}

/// Keeps a panic from crossing into the host.
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        Err(Error::new(
            ErrorKind::Device,
            format!("the plug-in panicked: {}", panic_message(&*panic)),
        ))
    })
}

/// The body of an exported function.
///
/// # Safety
/// `to` has room for [`ERROR_SIZE`] bytes.
pub(crate) unsafe fn answer(to: *mut c_char, body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catch(body) else { return 0 };
    let message = error.to_string();
    let len = message.floor_char_boundary(ERROR_SIZE - 1);
    // SAFETY: the caller's duty, and `len` leaves room for the zero.
    unsafe {
        to.copy_from_nonoverlapping(message.as_ptr().cast(), len);
        to.add(len).write(0);
    }
    let kind = Some(error.kind()).filter(|kind| KINDS.contains(kind)).unwrap_or(ErrorKind::Device);
    abi::number(&KINDS, kind) as Status
}
