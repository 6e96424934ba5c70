//! Error names and details, and the boundary that every call crosses.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use parking_lot::Mutex;

use super::{Out, give};
use crate::driver::Driver;
use crate::error::{Code, Error, Result, error};

static LATEST_IN_PROCESS: Mutex<BTreeMap<Code, String>> = Mutex::new(BTreeMap::new());

thread_local! {
    static LATEST_IN_THREAD: RefCell<BTreeMap<Code, String>> = const { RefCell::new(BTreeMap::new()) };
}

/// Logs a call, runs it, stops any panic, and keeps the detail of any error.
pub(super) fn call(name: &str, body: impl FnOnce() -> Result) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        // The log is looked for afterwards because `cuInit` is what opens it.
        let result = body();
        result.and(Driver::started().map_or(Ok(()), |driver| driver.settings.log_call(name)))
    }));
    let Error { code, detail } = match outcome {
        Ok(Ok(())) => return Code::Success as u32,
        Ok(Err(error)) => error,
        Err(_) => error!(Unknown, "the emulator panicked in {name}"),
    };
    // A thread that is ending falls back on the process's record.
    _ = LATEST_IN_THREAD.try_with(|latest| latest.borrow_mut().insert(code, detail.clone()));
    LATEST_IN_PROCESS.lock().insert(code, detail);
    code as u32
}

fn latest_detail(code: Code) -> &'static CStr {
    /// Callers may keep these strings for ever.
    static GIVEN: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());

    let own = LATEST_IN_THREAD.try_with(|latest| latest.borrow().get(&code).cloned());
    let detail = own.ok().flatten().or_else(|| LATEST_IN_PROCESS.lock().get(&code).cloned());
    let Some(detail) = detail.and_then(|detail| CString::new(detail).ok()) else {
        return code.name();
    };
    let mut given = GIVEN.lock();
    let kept = given
        .get(detail.as_c_str())
        .copied()
        .unwrap_or_else(|| Box::leak(detail.into_boxed_c_str()));
    given.insert(kept);
    kept
}

fn give_text(number: u32, out: Out<*const c_char>, text: fn(Code) -> &'static CStr) -> Result {
    let code = Code::from_number(number);
    give(out, || Ok(code.map_or(ptr::null(), |code| text(code).as_ptr())))?;
    code.map(drop).ok_or_else(|| error!(InvalidValue, "{number} is not a known result code"))
}

export! {
    /// Gives the name of a result code.
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        give_text(code, name, Code::name)
    }

    /// Gives the detail of the latest error with this code, preferring the calling thread's.
    fn cuGetErrorString(code: u32, detail: Out<*const c_char>) {
        give_text(code, detail, latest_detail)
    }
}
