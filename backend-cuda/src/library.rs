//! NVIDIA's driver library, which is loaded on first use, and its errors.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use isobit_core::{Error, ErrorKind, Reason, Result};

/// CUDA 12.0, which has every function that is called.
const OLDEST_DRIVER: i32 = 12;

/// The errors after which, according to `cuda.h`, all further work in the process fails.
const STICKY_ERRORS: [CUresult; 12] = [
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    CUresult::CUDA_ERROR_CONTAINED,
    CUresult::CUDA_ERROR_TENSOR_MEMORY_LEAK,
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
];

/// Turns what a driver function returned into a result. `doing` starts the message.
pub(crate) fn check(doing: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves the pointer null, or sets it to a C string that outlives the call.
    let text = unsafe {
        let known =
            sys::cuGetErrorString(code, &mut text) == CUresult::CUDA_SUCCESS && !text.is_null();
        if known { CStr::from_ptr(text).to_string_lossy() } else { "unknown error".into() }
    };
    let error = Error::new(ErrorKind::Device, format!("{doing}: {text} ({code:?})"));
    Err(match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => error.with_reason(Reason::OutOfMemory),
        _ if STICKY_ERRORS.contains(&code) => error.with_reason(Reason::DeviceLost),
        _ => error,
    })
}

/// The value that a driver function gives through its first argument.
///
/// # Safety
/// If `call` succeeds, it has written the value.
pub(crate) unsafe fn get<T>(doing: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's duty.
    check(doing, call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

pub(crate) fn unavailable(reason: impl ToString) -> Error {
    Error::new(ErrorKind::Unavailable, reason.to_string())
}

/// The number of GPUs, which is not 0. No other driver function may be called unless this succeeds.
pub(crate) fn device_count() -> Result<i32> {
    static COUNT: LazyLock<Result<i32>> = LazyLock::new(|| start().map_err(unavailable));
    COUNT.clone()
}

/// The major and minor number of the newest CUDA that the driver supports. The library must have been loaded.
pub(crate) fn driver_version() -> Result<(i32, i32)> {
    // SAFETY: the call writes the integer.
    let version =
        unsafe { get("asking the driver's version", |version| sys::cuDriverGetVersion(version))? };
    Ok((version / 1000, version % 1000 / 10))
}

fn start() -> Result<i32> {
    // SAFETY: loading the driver has no preconditions, and each call writes the integer that it is given.
    unsafe {
        // `cudarc` panics on a missing library or function, so both are ruled out first.
        if !sys::is_culib_present() {
            return Err(unavailable(
                "NVIDIA's driver library, libcuda, was not found; install the NVIDIA driver",
            ));
        }
        if sys::culib().get::<*const ()>(b"cuDriverGetVersion\0").is_err() {
            return Err(unavailable("the libcuda that was found is not NVIDIA's driver"));
        }
        let (major, minor) = driver_version()?;
        if major < OLDEST_DRIVER {
            return Err(unavailable(format!(
                "the NVIDIA driver is for CUDA {major}.{minor}, and 12.0 is needed; update it to release 525 or later"
            )));
        }
        check("starting the NVIDIA driver", sys::cuInit(0))?;
        match get("counting GPUs", |count| sys::cuDeviceGetCount(count))? {
            0 => Err(unavailable("the NVIDIA driver finds no GPU")),
            count => Ok(count),
        }
    }
}
