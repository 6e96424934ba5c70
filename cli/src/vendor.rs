//! cuBLAS and the driver's copy, as peers. They run on a GPU that the cuda backend already has open, so the
//! driver is known to work. What they allocate lasts until the command ends.

use std::ffi::c_int;
use std::ptr;

use cudarc::cublas::sys as blas;
use cudarc::driver::sys;
use isobit::internal::{Runner, random_tensor};
use isobit::{DType, Error, ErrorKind, Result, TensorType};

fn driver(code: sys::CUresult) -> Result<()> {
    let failed = || Error::new(ErrorKind::Device, format!("the peer failed: {code:?}"));
    (code == sys::CUresult::CUDA_SUCCESS).then_some(()).ok_or_else(failed)
}

fn cublas(status: blas::cublasStatus_t) -> Result<()> {
    let failed = || Error::new(ErrorKind::Device, format!("cuBLAS failed: {status:?}"));
    (status == blas::cublasStatus_t::CUBLAS_STATUS_SUCCESS).then_some(()).ok_or_else(failed)
}

/// A stream, whose context stays current on this thread.
pub(crate) struct Gpu(sys::CUstream);

impl Gpu {
    pub(crate) fn open(index: c_int) -> Result<Self> {
        let (mut device, mut context, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call writes a handle that the next may use.
        unsafe {
            driver(sys::cuDeviceGet(&mut device, index))?;
            driver(sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
            driver(sys::cuCtxSetCurrent(context))?;
            driver(sys::cuStreamCreate(
                &mut stream,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
            ))?;
        }
        Ok(Self(stream))
    }

    /// Random values, since a GPU draws less power on zeros, and so runs faster.
    fn floats(&self, len: usize) -> Result<sys::CUdeviceptr> {
        let values = random_tensor(TensorType::new(DType::F32, [len.max(1)])?)?;
        let (values, mut address) = (values.bytes(), 0);
        // SAFETY: the allocation has the values' size, and the copy is waited for.
        unsafe {
            driver(sys::cuMemAlloc_v2(&mut address, values.len()))?;
            driver(sys::cuMemcpyHtoDAsync_v2(
                address,
                values.as_ptr().cast(),
                values.len(),
                self.0,
            ))?;
            driver(sys::cuStreamSynchronize(self.0)).map(|()| address)
        }
    }

    /// Reads and writes this many bytes.
    pub(crate) fn copy(self, bytes: usize) -> Result<Runner> {
        let (from, to) = (self.floats(bytes.div_ceil(4))?, self.floats(bytes.div_ceil(4))?);
        // SAFETY: both allocations hold that many bytes.
        Ok(Box::new(move || unsafe {
            driver(sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.0))?;
            driver(sys::cuStreamSynchronize(self.0))
        }))
    }

    /// Row-major `[m, k] × [k, n]`, which for cuBLAS is the transposed product.
    pub(crate) fn matmul(self, [m, k, n]: [usize; 3], copies: u32, tf32: bool) -> Result<Runner> {
        // SAFETY: loading the library has no preconditions.
        if !unsafe { blas::is_culib_present() } {
            let remedy = "cuBLAS was not found; put the folder of libcublas on LD_LIBRARY_PATH";
            return Err(Error::new(ErrorKind::Unavailable, remedy));
        }
        let operands = (0..copies)
            .map(|_| Ok([self.floats(m * k)?, self.floats(k * n)?, self.floats(m * n)?]));
        let (operands, mut handle) = (operands.collect::<Result<Vec<_>>>()?, ptr::null_mut());
        let mode = if tf32 {
            blas::cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH
        } else {
            blas::cublasMath_t::CUBLAS_DEFAULT_MATH
        };
        // SAFETY: the first call writes the handle that the others use.
        unsafe {
            cublas(blas::cublasCreate_v2(&mut handle))?;
            cublas(blas::cublasSetStream_v2(handle, self.0.cast()))?;
            cublas(blas::cublasSetMathMode(handle, mode))?;
        }
        let ([m, k, n], plain) =
            ([m, k, n].map(|size| size as c_int), blas::cublasOperation_t::CUBLAS_OP_N);
        // SAFETY: the allocations have the sizes of the matrices.
        Ok(Box::new(move || unsafe {
            for operands in &operands {
                let [a, b, c] = operands.map(|address| address as *mut f32);
                cublas(blas::cublasSgemm_v2(
                    handle, plain, plain, n, m, k, &1.0, b, n, a, k, &0.0, c, n,
                ))?;
            }
            driver(sys::cuStreamSynchronize(self.0))
        }))
    }
}
