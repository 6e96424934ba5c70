use crate::gpu::{Gpu, HEADER, assert_fails, kernel};

#[track_caller]
fn assert_refused(body: &str, expected: &str) {
    let outcome = Gpu::new().load(&kernel(body));
    assert_fails(outcome.clone(), "INVALID_PTX: line 10;");
    assert_fails(outcome, expected);
}

#[test]
fn unknown_instructions_modifiers_and_directives_are_refused() {
    assert_refused("frob.b32 %r1, %r0;", "`frob.b32`: unknown instruction");
    assert_refused("add.sat.s32 %r1, %r0, 1;", "unknown instruction or modifier");
    assert_refused("and.u32 %r1, %r0, 1;", "unknown instruction or modifier");
    assert_refused("setp.lt.b32 %p0, %r0, 1;", "unknown instruction or modifier");
    assert_refused(".local .b32 spill;", "unknown directive");
    assert_refused("add.u32 %r1, %r0;", "expected 3 operands");
    assert_refused("bra nowhere;", "undefined label");
    assert_refused("// \u{d7}", "not ASCII");
}

#[test]
fn float_arithmetic_must_round_to_nearest_and_keep_subnormals() {
    for opcode in ["add", "mul.rz", "div.approx", "div.full", "sub.rn.ftz", "sqrt.approx", "fma"] {
        assert_refused(&format!("{opcode}.f32 %f0, %r0, %r0;"), "must have `.rn`");
    }
}

#[test]
fn registers_must_be_declared_typed_and_written() {
    assert_refused("mov.u32 %r20, 1;", "undeclared register `%r20`");
    assert_refused("add.u32 %r1, %rd0, 1;", "does not fit");
    assert_refused("add.u32 %f1, %r0, 1;", "does not fit");
    assert_refused("mov.f32 %f1, 1;", "does not fit");
    assert_refused("ld.global.u32 %r1, [%r0];", "does not fit");
    assert_refused("add.u32 %r1, %r2, 1;", "`%r2` is read but never written");
    assert_refused("@%p0 ret;", "`%p0` is read but never written");
}

#[test]
fn shared_memory_and_parameters_have_limits() {
    assert_refused(".shared .align 4 .b8 more[48897];", "shared memory");
    let gpu = Gpu::new();
    gpu.load(&kernel(".shared .align 4 .b8 more[48896];")).unwrap();
    let with =
        |bytes| format!("{HEADER}.visible .entry k(.param .align 4 .b8 p[{bytes}]) {{ ret; }}");
    gpu.load(&with(4096)).unwrap();
    assert_fails(gpu.load(&with(4097)), "bytes of parameters");
}

#[test]
fn the_header_must_suit_the_driver_and_the_device() {
    let gpu = Gpu::new();
    let with = |old, new| gpu.load(&kernel("").replace(old, new));
    with("7.0", "6.3").unwrap();
    with("7.0", "8.4").unwrap();
    assert_fails(with("7.0", "8.5"), "UNSUPPORTED_PTX_VERSION");
    assert_fails(with("7.0", "6.2"), "INVALID_PTX");
    assert_fails(with("sm_75", "sm_80"), "newer than the device");
    assert_fails(with("size 64", "size 32"), "line 3");
}

#[test]
fn a_module_cut_short_anywhere_fails_without_a_panic() {
    let (gpu, text) = (Gpu::new(), kernel("@!%p0 st.global.v2.u32 [%rd0+-8], {%r0, 0x1};"));
    for end in HEADER.len() + 1..text.len() {
        assert_fails(gpu.load(&text[..end]), "INVALID_PTX");
    }
}
