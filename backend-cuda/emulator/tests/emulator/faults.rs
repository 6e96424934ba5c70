use crate::gpu::{Gpu, assert_fails, call, kernel, run};

#[track_caller]
fn assert_faults(body: &str, threads: u32, expected: &str) {
    assert_fails(run(body, threads, &[0; 64]), expected);
}

#[test]
fn a_fault_names_its_kernel_line_block_thread_and_address() {
    let body = "ld.global.u32 %r1, [%rd1+8];";
    let place = "ILLEGAL_ADDRESS: kernel `k`, line 10, block [0, 0, 0], thread [62, 0, 0]: ";
    assert_faults(body, 64, &format!("{place}out-of-bounds global access at address 0x4"));
}

#[test]
fn a_fault_is_sticky_from_the_next_synchronisation_until_the_context_is_destroyed() {
    let gpu = Gpu::new();
    let (_, function) = gpu.load(&kernel("st.global.u32 [%rd0], 1;")).unwrap();
    gpu.launch(function, 1, 1, 0).unwrap();
    gpu.launch(function, 1, 1, 0).unwrap();
    assert_fails(call!(cuStreamSynchronize(gpu.stream)), "address 0x0 ");
    assert_fails(call!(cuCtxSynchronize()), "ILLEGAL_ADDRESS");
    assert_fails(call!(cuMemAlloc_v2(_, 4)), "ILLEGAL_ADDRESS");
    drop(gpu);
    let _gpu = Gpu::new();
    assert_eq!(call!(cuCtxSynchronize()), Ok(()));
}

#[test]
fn accesses_must_be_in_bounds() {
    assert_faults("st.global.u32 [%rd0+-4], 1;", 1, "out-of-bounds");
    assert_faults("st.global.v2.u32 [%rd0+256], {%r0, %r0};", 1, "out-of-bounds global");
    assert_faults("st.shared.u32 [tile+256], 1;", 1, "out-of-bounds shared");
    let last_lane_over =
        "mov.u32 %r2, tile; mad.lo.u32 %r2, %r0, 4, %r2; st.shared.u32 [%r2+132], 1;";
    assert_faults(last_lane_over, 32, "[31, 0, 0]: out-of-bounds shared");
    assert_faults("ld.shared.u32 %r1, [%r0];", 1, "out-of-bounds shared");
    assert_faults(
        "mov.u64 %rd2, buffer; ld.param.u32 %r1, [%rd2+8];",
        1,
        "out-of-bounds parameter",
    );
    assert_faults("ld.param.u32 %r1, [buffer+8];", 1, "out-of-bounds parameter");
}

#[test]
fn accesses_must_be_aligned() {
    assert_faults("ld.global.v2.u32 {%r1, %r2}, [%rd1];", 2, "MISALIGNED_ADDRESS");
    assert_faults("st.shared.u32 [tile+2], 1;", 1, "misaligned shared");
    assert_faults(
        ".shared .align 4 .b8 loose[8]; st.shared.u64 [loose], 1;",
        1,
        "misaligned shared",
    );
    assert_faults("mov.u64 %rd2, buffer; ld.param.u32 %r1, [%rd2+2];", 1, "misaligned parameter");
}

#[test]
fn freed_memory_is_out_of_reach() {
    let gpu = Gpu::new();
    let buffer = gpu.upload(&[0]);
    call!(cuMemFree_v2(buffer)).unwrap();
    gpu.upload(&[0]);
    assert_fails(gpu.run_on("ld.global.u32 %r1, [%rd0];", 1, 1, buffer), "freed memory");
}

#[test]
fn every_byte_of_global_memory_must_be_written_before_it_is_read() {
    let gpu = Gpu::new();
    let buffer = call!(cuMemAlloc_v2(_, 128)).unwrap();
    call!(cuMemsetD8Async(buffer, 1, 127, gpu.stream)).unwrap();
    let body = "ld.global.u32 %r1, [%rd1];";
    gpu.run_on(body, 1, 31, buffer).unwrap();
    assert_fails(gpu.run_on(body, 1, 32, buffer), "[31, 0, 0]: read of unwritten global memory");
}

#[test]
fn shared_memory_starts_unwritten_in_each_block() {
    let gpu = Gpu::new();
    let body = "mov.u32 %r2, %ctaid.x; setp.eq.u32 %p0, %r2, 0; @%p0 st.shared.u32 [tile], 1;
        ld.shared.u32 %r1, [tile];";
    assert_fails(
        gpu.run_on(body, 2, 1, 0),
        "block [1, 0, 0], thread [0, 0, 0]: read of unwritten shared",
    );
}

#[test]
fn a_launch_may_not_write_the_words_that_it_loads_as_non_coherent() {
    let (load, store) = ("ld.global.nc.u32 %r1, [%rd1];", "st.global.u32 [%rd1+124], %r0;");
    assert_faults(&format!("{load} {store}"), 32, "ld.global.nc");
    assert_faults(&format!("{store} {load}"), 32, "ld.global.nc");
    assert!(run(&format!("{load} {store}"), 31, &[0; 64]).is_ok());
    assert!(run(&format!("{load} st.global.u32 [%rd1+128], %r1;"), 32, &[0; 64]).is_ok());
}

#[test]
fn shared_memory_races_are_found_within_and_between_warps() {
    let (write, read) = ("st.shared.u32 [tile], 1;", "ld.shared.u32 %r1, [tile];");
    for other in [1, 40] {
        let pick = format!("setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r0, {other};");
        assert_faults(&format!("{pick} @%p0 {write} @%p1 {write}"), 64, "write after a write");
        assert_faults(&format!("{pick} @%p0 {write} @%p1 {read}"), 64, "read after a write");
        let ready = format!("{pick} @%p0 {write} bar.sync 0;");
        assert_faults(&format!("{ready} @%p0 {read} @%p1 {write}"), 64, "write after a read");
        assert_faults(&format!("{ready} {read} @%p1 {write}"), 64, "write after a read");
    }
}

#[test]
fn all_threads_must_reach_the_same_barrier() {
    for split in [5, 32] {
        let pick = format!("setp.lt.u32 %p0, %r0, {split};");
        for rest in [
            "@%p0 ret; bar.sync 0;",
            "@!%p0 exit; bar.sync 0;",
            "@%p0 bar.sync 0; @!%p0 bar.sync 0;",
        ] {
            assert_faults(&format!("{pick} {rest}"), 64, "divergent barrier");
        }
    }
}

#[test]
fn a_shuffle_needs_exactly_the_lanes_of_its_mask() {
    let shuffle = |mask| format!("shfl.sync.bfly.b32 %r1, %r0, 1, 31, {mask};");
    assert_faults(
        &format!("setp.eq.u32 %p0, %r0, 9; @%p0 ret; {}", shuffle(-1)),
        32,
        "mask arrive",
    );
    assert_faults(&shuffle(-1), 48, "mask arrive");
    assert_faults(&shuffle(3), 4, "run by a lane outside");
    assert_faults(&shuffle(7), 3, "reads a lane outside");
}

#[test]
fn a_uniform_branch_must_be_uniform() {
    assert_faults("setp.eq.u32 %p0, %r0, 9; @%p0 bra.uni end; end:", 32, "not uniform");
}

#[test]
fn integer_division_by_zero_faults() {
    assert_faults("div.u32 %r1, 1, %r0;", 2, "division by zero");
    assert_faults("rem.s32 %r1, 1, %r0;", 2, "division by zero");
}
