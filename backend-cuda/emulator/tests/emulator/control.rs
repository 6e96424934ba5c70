use crate::gpu::{Gpu, HEADER, per_thread};

#[track_caller]
fn check(body: &str, threads: u32, expected: impl Fn(u32) -> u32) {
    assert_eq!(per_thread(body, threads).unwrap(), (0..threads).map(expected).collect::<Vec<_>>());
}

#[test]
fn lanes_loop_different_numbers_of_times() {
    // `%r5` is last named early in the loop, yet must survive the temporaries that follow.
    let body = r#"mov.u32 %r1, 0; mov.u32 %r2, 0; mov.u32 %r5, 3;
        $top: .pragma "nounroll";
        setp.ge.u32 %p0, %r2, %r0; @%p0 bra $done;
        add.u32 %r6, %r5, %r2; add.u32 %r7, %r6, 100; sub.u32 %r8, %r7, 100;
        add.u32 %r1, %r1, %r8; add.u32 %r2, %r2, 1; bra $top;
        $done:"#;
    check(body, 70, |thread| (0..thread).map(|step| step + 3).sum());
}

#[test]
fn a_value_written_in_one_trip_of_a_loop_lasts_into_the_next() {
    let body = "mov.u32 %r1, 0; mov.u32 %r2, 0;
        top: add.u32 %r6, %r2, 50; add.u32 %r7, %r6, 50; add.u32 %r8, %r6, %r7;
        setp.ne.u32 %p0, %r8, 150; @%p0 bra skip; mov.u32 %r5, %r0;
        skip: add.u32 %r1, %r1, %r5;
        add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 3; @%p1 bra.uni top;";
    check(body, 32, |thread| 3 * thread);
}

#[test]
fn a_barrier_orders_shared_memory_between_warps() {
    let body =
        "mov.u32 %r2, tile; mad.lo.u32 %r3, %r0, 4, %r2; st.shared.u32 [%r3], %r0; bar.sync 0;
        mad.lo.s32 %r4, %r0, -4, %r2; ld.shared.u32 %r1, [%r4+252];
        ld.shared.v4.u32 {%r5, %r6, %r7, %r8}, [tile+16]; add.u32 %r1, %r1, %r8;
        barrier.sync 0; st.shared.u32 [%r3], 0;";
    check(body, 64, |thread| 63 - thread + 7);
}

#[test]
fn lanes_of_one_access_may_reach_different_shared_variables() {
    let body = ".shared .align 4 .b8 other[4]; mov.u32 %r2, tile; mov.u32 %r3, other;
        setp.eq.u32 %p0, %r0, 0; selp.u32 %r4, %r2, %r3, %p0; st.shared.u32 [%r4], %r0; bar.sync 0;
        selp.u32 %r4, %r3, %r2, %p0; ld.shared.u32 %r1, [%r4];";
    check(body, 2, |thread| 1 - thread);
}

#[test]
fn shuffles_pick_the_documented_lane() {
    check("shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;", 64, |thread| thread ^ 5);
    check(
        "shfl.sync.down.b32 %r1, %r0, 4, 31, -1;",
        32,
        |lane| if lane < 28 { lane + 4 } else { lane },
    );
    check("shfl.sync.up.b32 %r1, %r0, 2, 0x1800, -1;", 32, |lane| {
        if lane % 8 < 2 { lane } else { lane - 2 }
    });
    check("shfl.sync.idx.b32 %r1, %r0, 3, 0x181f, 0xffffffff;", 32, |lane| lane / 8 * 8 + 3);
    check("shfl.sync.down.b32 %r2|%p0, %r0, 4, 31, -1; selp.u32 %r1, 1, 0, %p0;", 32, |lane| {
        (lane < 28).into()
    });
}

#[test]
fn a_shuffle_waits_for_lanes_on_a_path_laid_out_after_it() {
    let body = "mov.u32 %r2, %laneid; setp.lt.u32 %p0, %r2, 16; @%p0 bra detour;
        back: shfl.sync.bfly.b32 %r1, %r2, 16, 31, -1; bra end;
        detour: add.u32 %r2, %r2, 100; bra back;
        end:";
    check(body, 32, |lane| if lane < 16 { lane + 16 } else { lane + 84 });
}

#[test]
fn every_thread_of_a_three_dimensional_grid_has_its_own_index() {
    let mut body = "mov.u32 %r1, 0;".to_owned();
    for (index, size) in [("ctaid", "nctaid"), ("tid", "ntid")] {
        for axis in ["z", "y", "x"] {
            body += &format!(
                "mov.u32 %r2, %{size}.{axis}; mov.u32 %r3, %{index}.{axis}; mad.lo.u32 %r1, %r1, %r2, %r3;"
            );
        }
    }
    body += "mad.wide.u32 %rd1, %r1, 4, %rd0; st.global.u32 [%rd1], %r1;";
    let (gpu, threads) = (Gpu::new(), 24 * 45);
    let mut buffer = gpu.upload(&vec![0; threads]);
    let (_, function) = gpu.load(&crate::gpu::kernel(&body)).unwrap();
    gpu.launch_with(function, [2, 3, 4], [5, 3, 3], &mut [(&raw mut buffer).cast()]).unwrap();
    assert_eq!(gpu.download(buffer, threads).unwrap(), (0..threads as u32).collect::<Vec<_>>());
}

#[test]
fn an_array_parameter_is_read_through_a_register() {
    let text = format!(
        "{HEADER}.visible .entry k(.param .u32 bias, .param .u64 out, .param .align 4 .b8 table[16])
        .maxntid 32, 1, 1 .minnctapersm 2 {{
        .reg .u32 %r<4>; .reg .u64 %a, %b;
        mov.u32 %r0, %tid.x; mov.u64 %a, table; mad.wide.u32 %a, %r0, 4, %a;
        ld.param.u32 %r1, [%a+4]; ld.param.u32 %r2, [bias]; add.u32 %r3, %r1, %r2;
        ld.param.u64 %b, [out]; mad.wide.u32 %b, %r0, 4, %b; st.global.u32 [%b], %r3; ret; }}"
    );
    let gpu = Gpu::new();
    let (mut bias, mut out, mut table) = (100_u32, gpu.upload(&[0; 3]), [1_u32, 2, 3, 4]);
    let mut arguments = [(&raw mut bias).cast(), (&raw mut out).cast(), (&raw mut table).cast()];
    gpu.launch_with(gpu.load(&text).unwrap().1, [1; 3], [3, 1, 1], &mut arguments).unwrap();
    assert_eq!(gpu.download(out, 3).unwrap(), [102, 103, 104]);
}
