//! Races in global memory.

use crate::gpu::{Gpu, Outcome, assert_fails};

/// `%p0` holds in the first block, and `%rd2` is the word of the next thread of 32.
fn run(body: &str, blocks: u32) -> Outcome {
    let gpu = Gpu::new();
    let start = "mov.u32 %r2, %ctaid.x; setp.eq.u32 %p0, %r2, 0;
        add.u32 %r2, %r0, 1; and.b32 %r2, %r2, 31; mad.wide.u32 %rd2, %r2, 4, %rd0;";
    gpu.run_on(&format!("{start} {body}"), blocks, 32, gpu.upload(&[0; 32]))
}

const LOAD: &str = "ld.global.u32 %r1, [%rd1];";
const STORE: &str = "st.global.u32 [%rd1], %r0;";

#[test]
fn blocks_race_whatever_their_order_and_their_barriers() {
    for (first, second, kind) in [
        (STORE, STORE, "write after a write"),
        (STORE, LOAD, "read after a write"),
        (LOAD, STORE, "write after a read"),
    ] {
        let body = format!("@%p0 {first} bar.sync 0; @!%p0 {second}");
        assert_fails(run(&body, 2), &format!("race: {kind} by another block"));
    }
    // The block's own read does not hide the other's.
    assert_fails(run(&format!("{LOAD} bar.sync 0; @!%p0 {STORE}"), 2), "by another block");
    run(LOAD, 2).unwrap();
}

#[test]
fn threads_of_a_block_race_unless_a_barrier_lies_between() {
    let load_next = "ld.global.u32 %r1, [%rd2];";
    for [first, second] in [[STORE, load_next], [load_next, STORE]] {
        assert_fails(run(&format!("{first} {second}"), 1), "another thread, with no barrier");
        run(&format!("{first} bar.sync 0; {second}"), 1).unwrap();
    }
    assert_fails(run("st.global.u32 [%rd0], 1;", 1), "write after a write");
    assert_fails(run(&format!("ld.global.u32 %r1, [%rd0]; {STORE}"), 1), "write after a read");
    run(&format!("{LOAD} {STORE} {STORE} {LOAD}"), 1).unwrap();
}
