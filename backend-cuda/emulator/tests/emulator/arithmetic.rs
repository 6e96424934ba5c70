use crate::gpu::{per_thread, run};

const NAN: u32 = 0x7fff_ffff;
const EDGES: [u32; 16] = [
    0,
    1,
    3,
    31,
    32,
    33,
    0xffff,
    0x0100_0001,
    0x3f80_0000,
    0x7f80_0000,
    0x7fff_ffff,
    0x8000_0000,
    0xc020_0000,
    0xffff_fff9,
    0xffff_fffe,
    0xffff_ffff,
];

/// Checks code that makes `%r1` from `%r2` and `%r3`, on every pair of edge cases.
#[track_caller]
fn check(code: &str, expected: impl Fn(u32, u32) -> u32) {
    let words: Vec<u32> = EDGES.iter().flat_map(|&a| EDGES.map(|b| [a, b])).flatten().collect();
    let body = format!(
        "mad.wide.u32 %rd1, %r0, 8, %rd0; ld.global.v2.b32 {{%r2, %r3}}, [%rd1];
        {code} st.global.b32 [%rd1], %r1;"
    );
    for (result, pair) in run(&body, 256, &words).unwrap().chunks(2).zip(words.chunks(2)) {
        assert_eq!(result[0], expected(pair[0], pair[1]), "{code} on {pair:x?}");
    }
}

#[track_caller]
fn check_binary(opcode: &str, expected: impl Fn(u32, u32) -> u32) {
    check(&format!("{opcode} %r1, %r2, %r3;"), expected);
}

#[track_caller]
fn check_float(code: &str, expected: impl Fn(f32, f32) -> f32) {
    check(code, |a, b| {
        let result = expected(f32::from_bits(a), f32::from_bits(b));
        if result.is_nan() { NAN } else { result.to_bits() }
    });
}

#[track_caller]
fn value(code: &str) -> u32 {
    per_thread(code, 1).unwrap()[0]
}

fn signed(bits: u32) -> i64 {
    (bits as i32).into()
}

#[test]
fn integer_arithmetic_wraps() {
    check_binary("add.s32", u32::wrapping_add);
    check_binary("sub.u32", u32::wrapping_sub);
    check_binary("mul.lo.s32", u32::wrapping_mul);
    check_binary("mul.hi.u32", |a, b| ((u64::from(a) * u64::from(b)) >> 32) as u32);
    check_binary("mul.hi.s32", |a, b| ((signed(a) * signed(b)) >> 32) as u32);
    check_binary("min.u32", u32::min);
    check_binary("max.u32", u32::max);
    check_binary("min.s32", |a, b| signed(a).min(signed(b)) as u32);
    check_binary("max.s32", |a, b| signed(a).max(signed(b)) as u32);
    check("mad.lo.s32 %r1, %r2, %r3, -5;", |a, b| a.wrapping_mul(b).wrapping_sub(5));
    check("neg.s32 %r1, %r2;", |a, _| a.wrapping_neg());
    check("abs.s32 %r1, %r2;", |a, _| signed(a).unsigned_abs() as u32);
}

#[test]
fn division_truncates_and_ignores_lanes_that_are_guarded_off() {
    let guarded =
        |opcode| format!("mov.b32 %r1, 9; setp.eq.b32 %p0, %r3, 0; @!%p0 {opcode} %r1, %r2, %r3;");
    check(&guarded("div.u32"), |a, b| a.checked_div(b).unwrap_or(9));
    check(&guarded("rem.u32"), |a, b| a.checked_rem(b).unwrap_or(9));
    check(&guarded("div.s32"), |a, b| signed(a).checked_div(signed(b)).unwrap_or(9) as u32);
    check(&guarded("rem.s32"), |a, b| signed(a).checked_rem(signed(b)).unwrap_or(9) as u32);
}

#[test]
fn wide_results_carry_into_the_high_half() {
    let high = |code| format!("{code} st.global.u64 [%rd1], %rd2; ld.global.u32 %r1, [%rd1+4];");
    check(&high("mul.wide.s32 %rd2, %r2, %r3;"), |a, b| ((signed(a) * signed(b)) >> 32) as u32);
    check(&high("mad.wide.u32 %rd2, %r2, %r3, 0x1fffffffe;"), |a, b| {
        ((u64::from(a) * u64::from(b) + 0x1_ffff_fffe) >> 32) as u32
    });
    check(&high("cvt.u64.u32 %rd2, %r2; add.s64 %rd2, %rd2, -2;"), |a, _| {
        ((i64::from(a) - 2) >> 32) as u32
    });
}

#[test]
fn shifts_clamp_and_bit_operations_are_plain() {
    check_binary("shl.b32", |a, b| (u64::from(a) << b.min(32)) as u32);
    check_binary("shr.u32", |a, b| (u64::from(a) >> b.min(32)) as u32);
    check_binary("shr.s32", |a, b| (signed(a) >> b.min(32)) as u32);
    check_binary("and.b32", |a, b| a & b);
    check_binary("or.b32", |a, b| a | b);
    check_binary("xor.b32", |a, b| a ^ b);
    check("not.b32 %r1, %r2;", |a, _| !a);
    check("clz.b32 %r1, %r2;", |a, _| a.leading_zeros());
}

#[test]
fn comparisons_respect_sign_and_nan() {
    let test = |name| format!("setp.{name} %p0, %r2, %r3; selp.b32 %r1, 1, 0, %p0;");
    let float = f32::from_bits;
    check(&test("lt.s32"), |a, b| (signed(a) < signed(b)).into());
    check(&test("ge.u32"), |a, b| (a >= b).into());
    check(&test("le.f32"), |a, b| (float(a) <= float(b)).into());
    check(&test("neu.f32"), |a, b| (float(a) != float(b)).into());
    check(&test("ne.f32"), |a, b| {
        float(a).partial_cmp(&float(b)).is_some_and(|order| order.is_ne()).into()
    });
    check(&test("gtu.f32"), |a, b| {
        float(a).partial_cmp(&float(b)).is_none_or(|order| order.is_gt()).into()
    });
    check(&test("nan.f32"), |a, b| (float(a).is_nan() || float(b).is_nan()).into());
    let logic =
        "mov.pred %p0, 1; not.pred %p1, %p0; xor.pred %p2, %p0, %p1; selp.u32 %r1, 4, 5, %p2;";
    assert_eq!(value(logic), 4);
}

#[test]
fn floats_keep_subnormals_and_give_one_nan() {
    check_float("add.rn.f32 %r1, %r2, %r3;", |a, b| a + b);
    check_float("sub.rn.f32 %r1, %r2, %r3;", |a, b| a - b);
    check_float("mul.rn.f32 %r1, %r2, %r3;", |a, b| a * b);
    check_float("div.rn.f32 %r1, %r2, %r3;", |a, b| a / b);
    check_float("sqrt.rn.f32 %r1, %r2;", |a, _| a.sqrt());
    check_float("neg.f32 %r1, %r2;", |a, _| -a);
    check_float("abs.f32 %r1, %r2;", |a, _| a.abs());
}

#[test]
fn fma_rounds_once() {
    assert_eq!(value("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002;"), 0x2880_0000);
}

#[test]
fn conversions_round_and_saturate() {
    check("cvt.rn.f32.u32 %r1, %r2;", |a, _| (a as f32).to_bits());
    check("cvt.rn.f32.s32 %r1, %r2;", |a, _| (signed(a) as f32).to_bits());
    for (bits, whole) in
        [("C0200000", -2), ("7F800000", i32::MAX), ("FF800000", i32::MIN), ("7FC00000", 0)]
    {
        assert_eq!(value(&format!("cvt.rzi.s32.f32 %r1, 0f{bits};")), whole as u32);
    }
    for (bits, half) in
        [("3F801000", 0x3c00), ("3F803000", 0x3c02), ("477FF000", 0x7c00), ("FFC00001", 0x7fff)]
    {
        assert_eq!(value(&format!("cvt.rn.f16.f32 %h0, 0f{bits}; cvt.u32.u16 %r1, %h0;")), half);
    }
    let unpack = "mov.b32 %r2, 0xfe010001; mov.b32 {%h0, %h1}, %r2;";
    assert_eq!(value(&format!("{unpack} cvt.f32.f16 %r1, %h0;")), 0x3380_0000);
    assert_eq!(value(&format!("{unpack} cvt.f32.f16 %r1, %h1;")), NAN);
    check("cvt.u16.u32 %h0, %r2; cvt.u16.u32 %h1, %r3; mov.b32 %r1, {%h0, %h1};", |a, b| {
        a & 0xffff | b << 16
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_callers_float_mode_is_ignored_and_restored() {
    fn swap_mode(new: u32) -> u32 {
        let mut old = 0;
        // SAFETY: both pointers are to live `u32`s, and the test does no float arithmetic itself.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &new)
        };
        old
    }
    const FLUSH_AND_TRUNCATE: u32 = 0xffc0;
    let usual = swap_mode(FLUSH_AND_TRUNCATE);
    let results = [
        value("add.rn.f32 %r1, 0f00000001, 0f00000001;"),
        value("div.rn.f32 %r1, 0f3F800000, 0f40400000;"),
    ];
    assert_eq!(swap_mode(usual), FLUSH_AND_TRUNCATE);
    assert_eq!(results, [2, 0x3eaa_aaab]);
}

#[test]
fn bytes_are_multiplied_as_signed_and_permuted_by_nibbles() {
    check("dp4a.s32.s32 %r1, %r2, %r3, -7;", |a, b| {
        let [a, b] = [a, b].map(|word| word.to_le_bytes().map(|byte| i32::from(byte as i8)));
        ((0..4).map(|i| a[i] * b[i]).sum::<i32>() - 7) as u32
    });
    assert_eq!(value("prmt.b32 %r1, 0x33221100, 0x77665544, 0xffff4073;"), 0x4400_7733);
    assert_eq!(value("prmt.b32 %r1, 0x00807f00, 0, 0x12a9;"), 0x7f80_ff00);
}
