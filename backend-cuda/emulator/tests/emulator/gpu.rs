//! A fresh context for each test, and short ways to run a kernel in it.

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use isobit_cuda_emulator::*;
use parking_lot::{Mutex, MutexGuard};

/// Calls a driver function. An argument `_` is the pointer for a result, which this gives.
macro_rules! call {
    ($function:ident(_ $(, $argument:expr)*)) => {{
        let mut out = std::mem::MaybeUninit::uninit();
        $crate::gpu::call!($function(Some(&mut out) $(, $argument)*)).map(|()| {
            // SAFETY: a call that succeeds writes its result.
            unsafe { out.assume_init() }
        })
    }};
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the tests pass only null pointers and pointers to live values of the right size.
        let code = unsafe { isobit_cuda_emulator::$function($($argument),*) };
        $crate::gpu::outcome(code)
    }};
}
pub(crate) use call;

/// An error is its name and then its detail.
pub(crate) type Outcome<T = ()> = Result<T, String>;

pub(crate) fn outcome(code: u32) -> Outcome {
    if code == 0 {
        return Ok(());
    }
    let [name, detail] = [cuGetErrorName, cuGetErrorString].map(|describe| {
        let mut text = MaybeUninit::uninit();
        // SAFETY: a call that succeeds gives a string that lasts for ever.
        unsafe {
            assert_eq!(describe(code, Some(&mut text)), 0);
            CStr::from_ptr(text.assume_init()).to_string_lossy()
        }
    });
    Err(format!("{name}: {detail}"))
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(outcome: Outcome<T>, expected: &str) {
    let error = outcome.expect_err(expected);
    assert!(error.contains(expected), "expected `{expected}` in `{error}`");
}

pub(crate) const HEADER: &str = ".version 7.0\n.target sm_75\n.address_size 64\n";

/// A kernel `k` whose body starts on line 10, with `%rd0` the buffer, `%r0` the thread's index and
/// `%rd1` the address of the thread's word.
pub(crate) fn kernel(body: &str) -> String {
    format!(
        "{HEADER}.visible .entry k(.param .u64 buffer) {{
        .reg .b32 %r<20>; .reg .f32 %f<9>; .reg .b64 %rd<9>; .reg .b16 %h<4>; .reg .pred %p<4>;
        .shared .align 16 .b8 tile[256]; /* a word for each of
        64 threads */ ld.param.u64 %rd0, [buffer]; cvta.to.global.u64 %rd0, %rd0;
        mov.u32 %r0, %tid.x; // only x
        mad.wide.u32 %rd1, %r0, 4, %rd0;
        {body}
        }}"
    )
}

pub(crate) struct Gpu {
    pub(crate) context: Handle,
    pub(crate) stream: Handle,
    /// A device has one primary context, so tests take turns.
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    pub(crate) fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock();
        call!(cuInit(0)).unwrap();
        let context = call!(cuDevicePrimaryCtxRetain(_, 0)).unwrap();
        call!(cuCtxSetCurrent(context)).unwrap();
        Self { context, stream: call!(cuStreamCreate(_, 1)).unwrap(), _turn: turn }
    }

    /// Gives the module and its kernel `k`, or the error's name and the JIT's log.
    pub(crate) fn load(&self, text: &str) -> Outcome<(Handle, Handle)> {
        let (text, mut log) = (CString::new(text).unwrap(), [0_u8; 400]);
        let mut options = [5, 6];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        let module = call!(cuModuleLoadDataEx(
            _,
            text.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ));
        let log = String::from_utf8_lossy(&log[..values[1].addr()]);
        let module =
            module.map_err(|error| format!("{}: {log}", error.split(':').next().unwrap()))?;
        Ok((module, call!(cuModuleGetFunction(_, module, c"k".as_ptr()))?))
    }

    pub(crate) fn upload(&self, words: &[u32]) -> u64 {
        let buffer = call!(cuMemAlloc_v2(_, size_of_val(words))).unwrap();
        call!(cuMemcpyHtoDAsync_v2(buffer, words.as_ptr().cast(), size_of_val(words), self.stream))
            .unwrap();
        buffer
    }

    pub(crate) fn download(&self, buffer: u64, count: usize) -> Outcome<Vec<u32>> {
        let mut words = vec![0_u32; count];
        call!(cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), buffer, 4 * count, self.stream))?;
        Ok(words)
    }

    pub(crate) fn launch_with(
        &self,
        function: Handle,
        grid: [u32; 3],
        block: [u32; 3],
        arguments: &mut [*mut c_void],
    ) -> Outcome {
        let ([gx, gy, gz], [bx, by, bz], arguments) = (grid, block, arguments.as_mut_ptr());
        call!(cuLaunchKernel(
            function,
            gx,
            gy,
            gz,
            bx,
            by,
            bz,
            0,
            self.stream,
            arguments,
            ptr::null_mut()
        ))
    }

    pub(crate) fn launch(
        &self,
        function: Handle,
        blocks: u32,
        threads: u32,
        mut buffer: u64,
    ) -> Outcome {
        self.launch_with(function, [blocks, 1, 1], [threads, 1, 1], &mut [(&raw mut buffer).cast()])
    }

    pub(crate) fn run_on(&self, body: &str, blocks: u32, threads: u32, buffer: u64) -> Outcome {
        self.launch(self.load(&kernel(body))?.1, blocks, threads, buffer)?;
        call!(cuStreamSynchronize(self.stream))
    }

    pub(crate) fn end_capture(&self) -> Outcome<Handle> {
        let mut graph = MaybeUninit::new(0);
        call!(cuStreamEndCapture(self.stream, Some(&mut graph)))?;
        // SAFETY: it began initialised.
        let graph = unsafe { graph.assume_init() };
        let executable = call!(cuGraphInstantiateWithFlags(_, graph, 0))?;
        call!(cuGraphDestroy(graph))?;
        Ok(executable)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        call!(cuDevicePrimaryCtxRelease_v2(0)).unwrap();
    }
}

/// Runs one block over a buffer of these words, and gives what the buffer then holds.
pub(crate) fn run(body: &str, threads: u32, words: &[u32]) -> Outcome<Vec<u32>> {
    let gpu = Gpu::new();
    let buffer = gpu.upload(words);
    gpu.run_on(body, 1, threads, buffer)?;
    gpu.download(buffer, words.len())
}

/// What `%r1` ends as in each thread.
pub(crate) fn per_thread(body: &str, threads: u32) -> Outcome<Vec<u32>> {
    run(&format!("{body}\nst.global.b32 [%rd1], %r1;"), threads, &vec![0; threads as usize])
}
