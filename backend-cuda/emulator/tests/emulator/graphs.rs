use std::thread;

use crate::gpu::{Gpu, Outcome, assert_fails, call, kernel};

const THREAD_LOCAL: u32 = 1;
const INCREMENT: &str =
    "ld.global.u32 %r1, [%rd1]; add.u32 %r1, %r1, 1; st.global.u32 [%rd1], %r1;";

#[test]
fn captured_work_runs_at_each_launch_of_the_graph_and_not_before() {
    let gpu = Gpu::new();
    let (buffer, (_, function)) = (gpu.upload(&[0]), gpu.load(&kernel(INCREMENT)).unwrap());
    let host = call!(cuMemHostAlloc(_, 4, 0)).unwrap();
    call!(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL)).unwrap();
    call!(cuMemcpyHtoDAsync_v2(buffer, host, 4, gpu.stream)).unwrap();
    gpu.launch(function, 1, 1, buffer).unwrap();
    call!(cuMemcpyDtoHAsync_v2(host, buffer, 4, gpu.stream)).unwrap();
    let graph = gpu.end_capture().unwrap();
    for launches in 0..3 {
        assert_eq!(gpu.download(buffer, 1).unwrap(), [launches]);
        call!(cuGraphLaunch(graph, gpu.stream)).unwrap();
    }
    call!(cuGraphExecDestroy(graph)).unwrap();
    assert_fails(call!(cuGraphLaunch(graph, gpu.stream)), "INVALID_HANDLE");
}

#[test]
fn synchronising_allocating_or_freeing_invalidates_a_capture() {
    let gpu = Gpu::new();
    let (buffer, other) = (gpu.upload(&[0]), call!(cuStreamCreate(_, 1)).unwrap());
    let actions: [&dyn Fn() -> Outcome; 6] = [
        &|| call!(cuStreamSynchronize(gpu.stream)),
        &|| call!(cuStreamSynchronize(other)),
        &|| call!(cuCtxSynchronize()),
        &|| call!(cuMemAlloc_v2(_, 4)).map(drop),
        &|| call!(cuMemHostAlloc(_, 4, 0)).map(drop),
        &|| call!(cuMemFree_v2(buffer)),
    ];
    for action in actions {
        call!(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL)).unwrap();
        assert_fails(action(), "CAPTURE_UNSUPPORTED");
        assert_fails(call!(cuMemsetD8Async(buffer, 0, 4, gpu.stream)), "CAPTURE_INVALIDATED");
        assert_fails(gpu.end_capture(), "CAPTURE_INVALIDATED");
    }
}

#[test]
fn only_a_global_capture_hinders_other_threads() {
    let gpu = Gpu::new();
    let context = gpu.context;
    for mode in [0, THREAD_LOCAL] {
        call!(cuStreamBeginCapture_v2(gpu.stream, mode)).unwrap();
        let other = thread::spawn(move || {
            call!(cuCtxSetCurrent(context))?;
            let (buffer, stream) = (call!(cuMemAlloc_v2(_, 4))?, call!(cuStreamCreate(_, 1))?);
            call!(cuStreamSynchronize(stream))?;
            call!(cuStreamDestroy_v2(stream))?;
            call!(cuMemFree_v2(buffer))
        });
        assert_eq!(other.join().unwrap().is_ok(), mode == THREAD_LOCAL);
        assert_eq!(gpu.end_capture().is_ok(), mode == THREAD_LOCAL);
    }
}

#[test]
fn a_graph_needs_its_memory_and_its_module() {
    let gpu = Gpu::new();
    let (buffer, (module, function)) = (gpu.upload(&[0]), gpu.load(&kernel(INCREMENT)).unwrap());
    call!(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL)).unwrap();
    gpu.launch(function, 1, 1, buffer).unwrap();
    let graph = gpu.end_capture().unwrap();
    call!(cuMemFree_v2(buffer)).unwrap();
    assert_fails(call!(cuGraphLaunch(graph, gpu.stream)), "freed memory");
    call!(cuModuleUnload(module)).unwrap();
    assert_fails(call!(cuGraphLaunch(graph, gpu.stream)), "module is unloaded");
    assert_fails(gpu.launch(function, 1, 1, buffer), "INVALID_HANDLE");
}
