//! Kernels with one fault each.

#![allow(
    clippy::disallowed_methods,
    reason = "the faults use the platform's functions, as real ones do"
)]

use isobit_conformance::Suite;
use isobit_core::float::soft_fma;
use isobit_core::{Call, FloatFormat, Grade, Precision};
use isobit_ops::shape::{AttentionShape, MatmulShape};

use crate::shadow::{BOUNDED, Compute, Launch, Shadow, chunked, flush, outcome, suite, to_f16};

fn first(mut values: Vec<f32>, keep: impl Fn(usize) -> usize) -> Vec<f32> {
    values.truncate(keep(values.len()));
    values
}

fn one_chain(pairs: &[(f32, f32)]) -> f32 {
    pairs.iter().fold(0.0, |c, &(a, b)| soft_fma(a, b, c))
}

/// Faults that no declared precision excuses: a name, the op, and the kernel.
const WRONG: &[(&str, &str, Compute)] = &[
    ("skipped tail", "mul", |l| first(l.right(), |n| n / 8 * 8)),
    ("stop at a launch limit", "add", |l| first(l.right(), |n| n.min(65_535 * 256))),
    ("stop at 65535 rows", "sum", |l| first(l.right(), |n| n.min(65_535))),
    ("wrong broadcast", "sub", |l| {
        let (a, b) = (l.floats(0), l.floats(1));
        (0..l.call.outputs()[0].len()).map(|i| a[i % a.len()] - b[i % b.len()]).collect()
    }),
    ("unwritten output", "matmul", |l| if l.floats(0).is_empty() { Vec::new() } else { l.right() }),
    ("write past the end", "neg", |l| {
        // SAFETY: only the suite runs this kernel, and it puts a guard band there.
        unsafe { l.task.output_ptr::<f32>(0, l.floats(0).len()).add(l.floats(0).len()).write(0.0) };
        l.right()
    }),
    ("write before the start", "neg", |l| {
        // SAFETY: as above.
        unsafe { l.task.output_ptr::<f32>(0, l.floats(0).len()).sub(1).write(0.0) };
        l.right()
    }),
    ("changed input", "abs", |l| {
        let address = l.task.input::<f32>(0).as_ptr().addr();
        // SAFETY: the memory is writable, and the slice that gave its address is not used again.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<f32>(address)
                .write_volatile(l.floats(0)[0].abs())
        };
        l.right()
    }),
    ("reads its own output", "sqrt", |l| {
        // SAFETY: there is only one task.
        let stale = unsafe { l.task.output::<f32>(0, 0..l.floats(0).len()) };
        l.right().iter().zip(stale).map(|(y, stale)| y + 0.0 * *stale).collect()
    }),
    ("overflow in tanh", "tanh", |l| {
        l.floats(0)
            .iter()
            .zip(l.right())
            .map(
                |(&x, y)| {
                    if x > 20.0 { ((2.0 * x).exp() - 1.0) / ((2.0 * x).exp() + 1.0) } else { y }
                },
            )
            .collect()
    }),
    ("softmax without its maximum", "softmax", |l| {
        l.right()
            .iter()
            .enumerate()
            .map(|(i, &y)| if l.floats(0)[i].exp().is_infinite() { f32::NAN } else { y })
            .collect()
    }),
    ("NaN on a masked row", "attention", |l| {
        let (s, visible) =
            (AttentionShape::of(l.call).unwrap(), l.inputs[3].values::<i32>().unwrap());
        l.right()
            .iter()
            .enumerate()
            .map(|(i, &y)| if visible[s.sources(i / s.value_size).0] == 0 { f32::NAN } else { y })
            .collect()
    }),
    ("hidden values multiplied by zero", "attention", |l| {
        let (s, v) = (AttentionShape::of(l.call).unwrap(), l.floats(2));
        let last = |i: usize| {
            v.get(
                (s.sources(i / s.value_size).1 + s.keys.max(1) - 1) * s.value_size
                    + i % s.value_size,
            )
        };
        l.right()
            .iter()
            .enumerate()
            .map(|(i, &y)| if last(i).is_some_and(|v| v.is_nan()) { f32::NAN } else { y })
            .collect()
    }),
    ("causal mask that ignores the cache", "attention", |l| {
        let queries = AttentionShape::of(l.call).unwrap().queries;
        l.change::<i32>(3, |i, visible| visible[i].min((i % queries + 1) as i32)).right()
    }),
    ("ignores the scale", "attention", |l| {
        let s = AttentionShape::of(l.call).unwrap();
        l.change::<f32>(0, |i, q| q[i] * (1.0 / (s.size as f32).sqrt() / s.scale)).right()
    }),
    ("rotated KV heads", "attention", |l| {
        let s = AttentionShape::of(l.call).unwrap();
        let next = |width: usize| {
            let (head, batch) = (s.keys * width, s.kv_heads * s.keys * width);
            move |i: usize, old: &[f32]| old[i / batch * batch + (i + head) % batch]
        };
        l.change(1, next(s.size)).change(2, next(s.value_size)).right()
    }),
    ("TF32 inputs", "matmul", |l| {
        let truncate = |i: usize, old: &[f32]| f32::from_bits(old[i].to_bits() & !0x1fff);
        l.change(0, truncate).change(1, truncate).right()
    }),
    ("f16 accumulator", "matmul", |l| {
        l.matmul(|pairs| chunked(pairs, |a, b, c| to_f16(soft_fma(a, b, c))))
    }),
    ("one-pass variance", "layer_norm", |l| {
        let (weight, bias, eps) = (l.floats(1), l.floats(2), l.call.attr::<f32>("eps").unwrap());
        let normalise = |row: &[f32]| {
            let mean = row.iter().sum::<f32>() / row.len() as f32;
            let variance = row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32 - mean * mean;
            (0..row.len())
                .map(|i| (row[i] - mean) / (variance + eps).sqrt() * weight[i] + bias[i])
                .collect::<Vec<_>>()
        };
        l.rows().flat_map(normalise).collect()
    }),
    ("NaN dropped by max", "max", |l| {
        l.change::<f32>(0, |i, old| if old[i].is_nan() { f32::NEG_INFINITY } else { old[i] })
            .right()
    }),
    ("max that starts from zero", "max", |l| {
        l.right().iter().map(|&y| if y < 0.0 { 0.0 } else { y }).collect()
    }),
    ("later index on ties", "argmax", |l| {
        let last =
            |row: &[f32]| (0..row.len()).max_by_key(|&i| isobit_core::float::rank(row[i])).unwrap();
        l.rows().map(|row| f32::from_bits(last(row) as u32)).collect()
    }),
    ("flushed subnormals", "mul", |l| l.right().into_iter().map(flush).collect()),
    ("wrong past three axes", "neg", |l| {
        if l.inputs[0].shape().len() > 3 { l.map(|x| x) } else { l.right() }
    }),
    ("wrong when both operands are one", "div", |l| {
        let aliased = std::ptr::eq(l.task.input::<f32>(0), l.task.input::<f32>(1));
        if aliased { l.map(|x| x) } else { l.right() }
    }),
    ("wrong on a constant", "abs", |l| if l.first_is_constant { l.map(|x| x) } else { l.right() }),
    ("keeps its first input", "neg", |l| {
        l.inputs = l.memory.get_or_init(|| l.inputs.clone()).clone();
        l.right()
    }),
    ("all NaN", "silu", |l| l.map(|_| f32::NAN)),
    ("panic", "relu", |l| {
        if l.floats(0).len() == 77 { std::panic::resume_unwind(Box::new(())) } else { l.right() }
    }),
];

/// Faults that only change rounding, which a bounded kernel may do.
const ROUNDING: &[(&str, &str, Compute)] = &[
    ("unfused multiply-add", "matmul", |l| l.matmul(|pairs| chunked(pairs, |a, b, c| a * b + c))),
    ("order that changes with batch", "matmul", |l| {
        if MatmulShape::of(l.call).unwrap().m == 1 { l.matmul(one_chain) } else { l.right() }
    }),
    ("order that changes with threads", "sum", |l| {
        if l.threads == 3 {
            l.rows().map(|row| row.iter().fold(0.0, |sum, x| sum + x)).collect()
        } else {
            l.right()
        }
    }),
    ("one element off by 1 ULP", "exp", |l| {
        let mut y = l.right();
        y.iter_mut().skip(1000).take(1).filter(|y| y.is_normal()).for_each(|y| *y = y.next_down());
        y
    }),
    ("the wrong zero", "relu", |l| l.map(|x| if x < 0.0 { 0.0 } else { x })),
];

/// Faults that only rare data or a rare form of call shows.
const RARE: &[(&str, &str, Compute)] = &[
    ("16-bit steps", "argmax", |l| {
        let index = |bits: &f32| f32::from_bits(bits.to_bits() % (1 << 17));
        l.right().iter().map(index).collect()
    }),
    ("a maximum that starts at -1e30", "max", |l| {
        l.right().iter().map(|&y| if y.is_finite() { y.max(-1e30) } else { y }).collect()
    }),
    ("a cut one score early", "attention", |l| {
        l.change::<f32>(1, |i, old| if old[i] == -32.0 { -33.0 } else { old[i] }).right()
    }),
    ("a shortcut for 8 saturated lanes", "silu", |l| {
        let mut y = l.right();
        for (x, y) in l.floats(0).chunks_exact(8).zip(y.chunks_exact_mut(8)) {
            if x.iter().all(|&x| x > 16.0) {
                y.copy_from_slice(x);
            }
        }
        y
    }),
    ("adding a scalar zero copies", "add", |l| {
        if l.inputs[1].shape().is_empty() && l.floats(1) == [0.0] {
            l.map(|x| x)
        } else {
            l.right()
        }
    }),
    ("another order past 8192 columns", "matmul", |l| {
        let s = MatmulShape::of(l.call).unwrap();
        if s.n > 8192 && s.k > 128 && s.m < 4 { l.matmul(one_chain) } else { l.right() }
    }),
    ("another order past 512 rows", "matmul", |l| {
        let s = MatmulShape::of(l.call).unwrap();
        if s.m > 512 && s.k > 128 { l.matmul(one_chain) } else { l.right() }
    }),
    ("a second task that forgets its offset", "abs", |l| {
        let y = l.right();
        (0..y.len()).map(|i| y[i % (1 << 20)]).collect()
    }),
];

#[test]
fn every_rare_fault_fails_in_a_quick_run() {
    let outside = |shadow| Shadow { is_outside: true, ..shadow };
    assert_each_fails_by_name(&Vec::from_iter(plant(RARE, Grade::Exact).into_iter().map(outside)));
}

fn plant(faults: &[(&str, &'static str, Compute)], grade: Grade) -> Vec<Shadow> {
    faults.iter().map(|&(name, op, compute)| Shadow::new(name, op, grade, compute)).collect()
}

fn assert_each_fails_by_name(kernels: &[Shadow]) {
    let report = suite(kernels).run().unwrap();
    let text = report.to_string();
    for kernel in kernels {
        let failure = outcome(&report, &kernel.name)
            .failure()
            .unwrap_or_else(|| panic!("`{}` passed", kernel.name));
        assert!(
            failure.case.starts_with(kernel.op)
                && text.contains(&format!("FAILED {} on cpu", kernel.name)),
            "{text}"
        );
    }
    assert_eq!((report.passed(), report.failed()), (0, kernels.len()));
}

#[test]
fn every_fault_fails_as_exact() {
    assert_each_fails_by_name(
        &[plant(WRONG, Grade::Exact), plant(ROUNDING, Grade::Exact)].concat(),
    );
}

#[test]
#[ignore = "it takes a minute; .ci/full kit runs it"]
fn every_fault_beyond_rounding_fails_as_bounded() {
    assert_each_fails_by_name(&plant(WRONG, BOUNDED));
}

#[test]
fn a_change_of_rounding_passes_as_bounded() {
    let report = suite(&Vec::from_iter(plant(ROUNDING, BOUNDED).into_iter().map(Shadow::sparing)))
        .run()
        .unwrap();
    assert_eq!(report.passed(), ROUNDING.len(), "{report}");
}

/// Only SmolLM2's shapes, where the textbook bound of a narrow format allows anything.
fn is_model_shape(call: &Call) -> bool {
    match call.op().name() {
        "matmul" => MatmulShape::of(call)
            .is_ok_and(|s| (s.k, s.n) == (576, 192) || (s.k, s.n) == (1536, 576)),
        "attention" => AttentionShape::of(call)
            .is_ok_and(|s| (s.heads, s.size, s.keys, s.value_size) == (9, 64, 300, 64)),
        _ => call.inputs()[0].shape() == [2, 49_152],
    }
}

/// Leaves out terms 128 to 255 of each sum.
fn drop_a_chunk(l: &mut Launch<'_>) -> Vec<f32> {
    let (input, step, len) = match l.call.op().name() {
        "attention" => (2, 64, 300),
        "matmul" => MatmulShape::of(l.call).map(|s| (0, s.a_strides[1], s.k)).unwrap(),
        _ => (0, 1, 49_152),
    };
    let nothing = if l.call.op().name() == "softmax" { f32::NEG_INFINITY } else { 0.0 };
    l.change::<f32>(input, |i, old| if i / step % len / 128 == 1 { nothing } else { old[i] })
        .right()
}

#[test]
#[ignore = "it takes a minute; .ci/full kit runs it"]
fn gross_faults_fail_at_model_shapes_in_every_declared_precision() {
    let faults: [(&str, Compute); 3] = [
        ("all zeros", |l| vec![0.0; l.call.outputs()[0].len()]),
        ("a dropped chunk", drop_a_chunk),
        ("a wrong sign", |l| l.right().iter().map(|y| -y).collect()),
    ];
    let formats = [FloatFormat::F32, FloatFormat::TF32, FloatFormat::F16, FloatFormat::BF16];
    let mut kernels = Vec::new();
    for choice in 0..128 {
        let precision =
            Precision::new(formats[choice & 3], formats[choice >> 2 & 3], formats[choice >> 4 & 3]);
        let grade = Grade::Bounded(if choice < 64 { precision } else { precision.flushing() });
        for (op, (fault, compute)) in ["matmul", "sum", "softmax", "attention"]
            .into_iter()
            .flat_map(|op| faults.map(|fault| (op, fault)))
        {
            kernels.push(Shadow {
                takes: is_model_shape,
                ..Shadow::new(&format!("{op}, {fault}, {grade:?}"), op, grade, compute)
            });
        }
    }
    // One case of each op, which a quick run includes.
    let cases = [
        "matmul/bf16-tb-constant/1x576x192/sparse",
        "sum/spread/2x49152/ordinary",
        "softmax/spread/2x49152/ordinary",
        "attention/spread/1x3x3x1x300x64x64/ordinary",
    ];
    let report = cases.into_iter().fold(suite(&kernels), Suite::case).run().unwrap();
    for kernel in &kernels {
        assert_eq!(
            outcome(&report, &kernel.name).failure().map(|failure| &*failure.check),
            Some("bound"),
            "{}",
            kernel.name
        );
    }
}
