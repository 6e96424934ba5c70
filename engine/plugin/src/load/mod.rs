//! Loading a library.
//!
//! | Module | Job |
//! |---|---|
//! | `kernel` | A kernel's table, and what it lowers to |
//! | `cpu`, `gpu` | That as work for a built-in backend |
//! | `backend`, `device`, `executable` | A plug-in's own backend |
//!
//! Whoever calls [`Library::open`] guarantees that the library keeps the header's rules. Every `unsafe` block here that
//! reads its tables or calls its functions rests on that, and says what the host itself must have done.

mod backend;
#[cfg(feature = "cpu")]
mod cpu;
mod device;
mod executable;
#[cfg(feature = "gpu")]
mod gpu;
mod kernel;

use std::path::{Path, PathBuf};

use isobit_core::float::with_standard_mode;
use isobit_core::{Backend, Error, Hash, Kernel, Result, ensure};

use self::backend::LoadedBackend;
use self::kernel::LoadedKernel;
use crate::{ABI_VERSION, abi};

/// What a plug-in offers. None of it has been checked against the reference.
#[derive(Clone, Debug)]
pub struct Library {
    /// Where it is.
    pub path: PathBuf,
    /// The hash of the file's bytes when it was loaded.
    pub hash: Hash,
    /// Its own backends.
    pub backends: Vec<&'static dyn Backend>,
    /// Its kernels, for those and for built-in backends.
    pub kernels: Vec<&'static dyn Kernel>,
}

impl Library {
    /// Loads the file at this very path, with no search. It stays loaded, even after an error.
    ///
    /// # Safety
    /// The library's code runs in this process, and must keep the rules of `isobit_plugin.h`.
    pub unsafe fn open(path: &Path) -> Result<Self> {
        let whole = path.canonicalize().map_err(|error| Error::file(path, error))?;
        if !whole.is_file() {
            return Err(Error::io(path, "is not a file; give a shared library"));
        }
        let hash = Hash::of_file(&whole).map_err(|error| Error::file(path, error))?;
        // A library that was linked with `-ffast-math` turns on flushing as it loads.
        // SAFETY: the caller's duty.
        with_standard_mode(|| unsafe { Self::read(entry(&whole)?, path, hash) })
            .map_err(|error| error.in_file(path))
    }

    /// # Safety
    /// As for [`Self::open`].
    pub(crate) unsafe fn read(
        table: &'static abi::Plugin,
        path: &Path,
        hash: Hash,
    ) -> Result<Self> {
        let mut library =
            Self { path: path.into(), hash, backends: Vec::new(), kernels: Vec::new() };
        // SAFETY: the caller's duty.
        unsafe {
            if let Ok(reason) = abi::text(table.error, "") {
                return Err(Error::invalid(format!("the plug-in could not start: {reason}")));
            }
            for backend in abi::list(table.backends, table.backend_count)? {
                library.backends.push(Box::leak(Box::new(LoadedBackend::new(backend)?)));
            }
            for kernel in abi::list(table.kernels, table.kernel_count)? {
                let kernel =
                    LoadedKernel::new(kernel, &library.backends, std::ptr::from_ref(table).addr())?;
                library.kernels.push(Box::leak(Box::new(kernel)));
            }
        }
        ensure!(!library.kernels.is_empty(), "the plug-in has no kernels");
        Ok(library)
    }
}

/// # Safety
/// As for [`Library::open`].
unsafe fn entry(path: &Path) -> Result<&'static abi::Plugin> {
    // SAFETY: the caller's duty. Binding every symbol now makes a missing one an error, not a later crash.
    let library = unsafe {
        #[cfg(unix)]
        let library = {
            use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
            Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map(libloading::Library::from)
        };
        #[cfg(not(unix))]
        let library = libloading::Library::new(path);
        library.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            let cause = cause.trim_start_matches(&format!("{}: ", path.display()));
            Error::invalid(format!("cannot be loaded as a shared library: {cause}"))
        })?
    };
    let library = Box::leak(Box::new(library));
    let refuse = |found: &str| {
        Error::invalid(format!(
            "{found}, and this isobit loads plug-ins of ABI version {ABI_VERSION}"
        ))
    };

    // SAFETY: the caller's duty. The table's size is read first, and nothing past that.
    unsafe {
        let entry =
            library.get::<unsafe extern "C" fn(u32) -> *const abi::Plugin>(b"isobit_plugin");
        let table = entry
            .map_err(|_| refuse("it has no symbol `isobit_plugin`, so it has no ABI version"))?(
            ABI_VERSION,
        );
        let size =
            if table.is_null() || !table.is_aligned() { 0 } else { table.cast::<usize>().read() };
        if size < size_of::<usize>() + size_of::<u32>() {
            return Err(refuse("its table is NULL or has no size, so it has no ABI version"));
        }
        match (&raw const (*table).abi_version).read() {
            version @ 1..=ABI_VERSION => abi::table(table)
                .map_err(|error| refuse(&format!("it claims ABI version {version}, but {error}"))),
            0 => Err(refuse("it was built for ABI version 0")),
            version => Err(refuse(&format!("it was built for the later ABI version {version}"))),
        }
    }
}

/// A name that is safe in messages, command lines and file names.
///
/// # Safety
/// `name` is null, or a C string.
unsafe fn name(name: abi::Text, what: &str) -> Result<String> {
    // SAFETY: the caller's duty.
    let name = unsafe { abi::text(name, what)? };
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure!(
        is_plain && (1..=64).contains(&name.len()),
        "{what} must be 1 to 64 letters, digits, `-` and `_`, not {name:?}"
    );
    Ok(name)
}

fn required<F>(function: Option<F>, name: &str) -> Result<F> {
    function.ok_or_else(|| Error::invalid(format!("`{name}` is NULL")))
}
