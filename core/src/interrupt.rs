//! Giving up a long call, for a host such as Python that handles signals only when it is asked to.
//!
//! The library polls before each step, before it packs each constant, and as it downloads. An interruption is an error
//! like any other, so it leaves everything usable.

use std::cell::Cell;

use crate::{Error, ErrorKind, Result};

thread_local! {
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Sets what [`poll`] asks on this thread from now on.
pub fn set_check(is_interrupted: fn() -> bool) {
    IS_INTERRUPTED.set(Some(is_interrupted));
}

/// An error if this thread's work should end. Locks may be held, so the check must not call the library.
pub fn poll() -> Result<()> {
    if IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        return Err(Error::new(ErrorKind::Io, "interrupted"));
    }
    Ok(())
}

/// Runs `work` to its end. This is for a check that would take an interruption for a fault, and remember it.
pub fn masked<T>(work: impl FnOnce() -> T) -> T {
    let check = IS_INTERRUPTED.take();
    let result = work();
    IS_INTERRUPTED.set(check);
    result
}
