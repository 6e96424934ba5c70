use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::thread;

use crate::gpu::{Gpu, HEADER, assert_fails, call};

#[test]
fn the_device_says_that_it_is_an_emulator() {
    let (_gpu, mut name) = (Gpu::new(), [0_u8; 64]);
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), 64, 0)).unwrap();
    assert!(CStr::from_bytes_until_nul(&name).unwrap().to_str().unwrap().contains("emulator"));
    assert_eq!([75, 76].map(|number| call!(cuDeviceGetAttribute(_, number, 0)).unwrap()), [7, 5]);
    assert_fails(call!(cuDeviceGet(_, 1)), "INVALID_DEVICE");
}

#[test]
fn a_context_is_current_only_on_threads_that_set_it() {
    let gpu = Gpu::new();
    assert_eq!(call!(cuCtxGetCurrent(_)), Ok(gpu.context));
    assert_fails(thread::spawn(|| call!(cuMemAlloc_v2(_, 4))).join().unwrap(), "INVALID_CONTEXT");
}

#[test]
fn allocations_are_aligned_not_empty_and_freed_once() {
    let gpu = Gpu::new();
    assert_fails(call!(cuMemAlloc_v2(_, 0)), "INVALID_VALUE");
    let buffer = gpu.upload(&[1]);
    assert_eq!(buffer % 256, 0);
    assert_fails(gpu.download(buffer, 2), "out-of-bounds");
    call!(cuMemFree_v2(buffer)).unwrap();
    assert_fails(call!(cuMemFree_v2(buffer)), "INVALID_VALUE");
}

#[test]
fn unwritten_bytes_may_be_copied_on_the_device_but_not_to_the_host() {
    let gpu = Gpu::new();
    let (from, to) = (call!(cuMemAlloc_v2(_, 8)).unwrap(), gpu.upload(&[0, 0]));
    call!(cuMemsetD8Async(from, 7, 5, gpu.stream)).unwrap();
    call!(cuMemcpyDtoDAsync_v2(to, from, 8, gpu.stream)).unwrap();
    assert_eq!(gpu.download(to, 1).unwrap(), [0x0707_0707]);
    assert_fails(gpu.download(to, 2), "offset 5");
    assert_fails(call!(cuMemcpyDtoDAsync_v2(to, to + 2, 4, gpu.stream)), "overlap");
}

#[test]
fn a_kernel_reads_and_writes_mapped_host_memory() {
    let gpu = Gpu::new();
    let host = call!(cuMemHostAlloc(_, 8, 2)).unwrap();
    // SAFETY: the allocation has two words.
    unsafe { host.cast::<u32>().write(41) };
    let buffer = call!(cuMemHostGetDevicePointer_v2(_, host, 0)).unwrap();
    let body = "ld.global.u32 %r1, [%rd0]; add.u32 %r1, %r1, 1; st.global.u32 [%rd0+4], %r1;";
    gpu.run_on(body, 1, 1, buffer).unwrap();
    // SAFETY: as above.
    assert_eq!(unsafe { host.cast::<[u32; 2]>().read() }, [41, 42]);
    call!(cuMemFreeHost(host)).unwrap();
    assert_fails(gpu.run_on(body, 1, 1, buffer), "freed memory");
}

#[test]
fn launches_stay_within_the_devices_and_the_kernels_limits() {
    let gpu = Gpu::new();
    let launch = |directive, grid, block| {
        let (_, function) =
            gpu.load(&format!("{HEADER}.visible .entry k() {directive} {{ ret; }}"))?;
        gpu.launch_with(function, grid, block, &mut [])
    };
    launch("", [1, 65535, 1], [1; 3]).unwrap();
    launch(".reqntid 32, 32", [1; 3], [32, 32, 1]).unwrap();
    for grid in [[0, 1, 1], [1 << 31, 1, 1], [1, 65536, 1], [1, 1, 65536]] {
        assert_fails(launch("", grid, [1; 3]), "grid");
    }
    for block in [[0, 1, 1], [1025, 1, 1], [33, 32, 1], [1, 1, 65]] {
        assert_fails(launch("", [1; 3], block), "block");
    }
    assert_fails(launch(".reqntid 64", [1; 3], [32, 2, 1]), ".reqntid");
    assert_fails(launch(".maxntid 64", [1; 3], [65, 1, 1]), ".maxntid");
}

#[test]
fn events_time_only_what_they_have_recorded() {
    let gpu = Gpu::new();
    let [start, end] = [(); 2].map(|()| call!(cuEventCreate(_, 0)).unwrap());
    call!(cuEventRecord(start, gpu.stream)).unwrap();
    assert_fails(call!(cuEventElapsedTime(_, start, end)), "INVALID_HANDLE");
    thread::sleep(std::time::Duration::from_millis(2));
    call!(cuEventRecord(end, gpu.stream)).unwrap();
    call!(cuEventSynchronize(end)).unwrap();
    assert!(call!(cuEventElapsedTime(_, start, end)).unwrap() > 1.0);
    call!(cuEventDestroy_v2(end)).unwrap();
    assert_fails(call!(cuEventSynchronize(end)), "INVALID_HANDLE");
}

#[test]
fn a_null_pointer_for_a_result_is_refused() {
    let (_gpu, mut free) = (Gpu::new(), MaybeUninit::uninit());
    assert_fails(call!(cuMemGetInfo_v2(Some(&mut free), None)), "INVALID_VALUE");
}
