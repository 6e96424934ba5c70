//! Streams, on which every submission proves that it ran to its end.
//!
//! The host clears a flag in mapped pinned memory, and the submission's last kernel sets it. A stream runs its work in
//! order, so if the flag is still clear after the wait, some of the work was dropped and its results are stale.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;
use isobit_core::{Error, ErrorKind, Reason, Result};
use parking_lot::Mutex;

use crate::context::{Context, Owned};
use crate::library::check;
use crate::memory::Pinned;
use crate::module::Function;

/// The arguments of one `cuLaunchKernel`.
pub(crate) struct KernelLaunch {
    pub(crate) function: Arc<Function>,
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) addresses: Vec<u64>,
    /// The array that is the kernel's last argument, unless it is empty.
    pub(crate) params: Vec<u32>,
}

/// # Safety
/// The context is current, and the calls' memory is live and as their kernels expect it.
pub(crate) unsafe fn queue<'a>(
    calls: impl IntoIterator<Item = &'a KernelLaunch>,
    stream: sys::CUstream,
) -> Result<()> {
    calls.into_iter().try_for_each(|call| {
        let addresses =
            call.addresses.iter().map(|address| ptr::from_ref(address).cast::<c_void>());
        let params = (!call.params.is_empty()).then_some(call.params.as_ptr().cast());
        let mut arguments: Vec<_> = addresses.chain(params).map(<*const _>::cast_mut).collect();
        let (function, arguments) = (call.function.handle, arguments.as_mut_ptr());
        // SAFETY: the caller's duty. The driver copies the arguments, which are those that the entry declares.
        check("launching a kernel", unsafe {
            sys::cuLaunchKernel(
                function,
                call.blocks[0],
                call.blocks[1],
                call.blocks[2],
                call.threads[0],
                call.threads[1],
                call.threads[2],
                0,
                stream,
                arguments,
                ptr::null_mut(),
            )
        })
    })
}

pub(crate) struct Stream {
    pub(crate) raw: Owned<sys::CUstream>,
    /// The launch that sets the flag.
    pub(crate) finish: KernelLaunch,
    /// It is locked for the length of a submission.
    flag: Mutex<Pinned>,
}

impl Stream {
    /// `finish` is the kernel of `finish.ptx`.
    pub(crate) fn new(context: &Arc<Context>, finish: &Arc<Function>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes a stream.
        let raw = unsafe {
            let create = |stream| sys::cuStreamCreate(stream, flags);
            context.own("creating a stream", create, sys::cuStreamDestroy_v2)?
        };
        let flag = Pinned::new(context, size_of::<u32>())?;
        let finish = KernelLaunch {
            function: finish.clone(),
            blocks: [1; 3],
            threads: [1; 3],
            addresses: vec![flag.mapped],
            params: Vec::new(),
        };
        Ok(Self { raw, finish, flag: Mutex::new(flag) })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.raw.context
    }

    /// Queues work and waits for it.
    pub(crate) fn run(
        &self,
        doing: &str,
        work: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        self.run_with_own_finish(doing, |stream| {
            work(stream)?;
            // SAFETY: the context is current, and the flag lives as long as the stream.
            unsafe { queue([&self.finish], stream) }
        })
    }

    /// [`Self::run`] for work that itself ends with [`Self::finish`], such as a graph.
    pub(crate) fn run_with_own_finish(
        &self,
        doing: &str,
        work: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        let context = self.context();
        let flag = self.flag.lock();
        let word = flag.host.handle.cast::<u32>();
        if !context.has_dropped_work.load(Ordering::Relaxed) {
            // SAFETY: the word is live and aligned, and with the lock held no kernel is writing it.
            unsafe { word.write_volatile(0) };
            context.enter(|| {
                let queued = work(self.raw.handle);
                // SAFETY: the stream is live.
                queued.and(check(doing, unsafe { sys::cuStreamSynchronize(self.raw.handle) }))
            })?;
            // SAFETY: as above, now that the stream is idle.
            if unsafe { word.read_volatile() } == 1 {
                return Ok(());
            }
            // State may be half updated, so no later result can be trusted either.
            context.has_dropped_work.store(true, Ordering::Relaxed);
        }
        let message =
            format!("{doing}: the device was lost (it stopped work before its end); open it again");
        Err(Error::new(ErrorKind::Device, message).with_reason(Reason::DeviceLost))
    }
}
