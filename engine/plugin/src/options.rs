//! Device options as names and values in turn, and then NULL.

use isobit_core::{DeviceOptions, Result};

use crate::abi::{self, Arena, Text};

pub(crate) fn with_options<T>(options: &DeviceOptions, work: impl FnOnce(*const Text) -> T) -> T {
    let mut arena = Arena::default();
    let words = options.iter().flat_map(<[&str; 2]>::from).map(|word| arena.text(word));
    work(words.chain([std::ptr::null()]).collect::<Vec<_>>().as_ptr())
}

/// # Safety
/// `words` is null, or as the module says.
pub(crate) unsafe fn read(mut words: *const Text) -> Result<DeviceOptions> {
    let mut options = DeviceOptions::new();
    // SAFETY: the caller's duty. A word after a name exists, if only as the NULL.
    unsafe {
        while !words.is_null() && !(*words).is_null() {
            options = options.with(
                &abi::text(*words, "a name")?,
                abi::text(*words.add(1), "an option's value")?,
            );
            words = words.add(2);
        }
    }
    Ok(options)
}
