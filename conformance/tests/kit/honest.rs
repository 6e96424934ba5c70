//! Kernels that round differently and say so. The bounds must not reject them.

#![allow(
    clippy::disallowed_methods,
    reason = "these stand for kernels that use the platform's functions"
)]

use isobit_core::{FloatFormat, Grade, Precision};
use isobit_ops::shape::{AttentionShape, MatmulShape};

use isobit_runtime::Device;

use crate::shadow::{BOUNDED, Compute, Launch, Shadow, flush, outcome, suite, to_f16};

fn outside_matmul(l: &mut Launch<'_>) -> Vec<f32> {
    let (s, a, b) = (MatmulShape::of(l.call).unwrap(), l.floats(0), l.floats(1));
    let ([rsa, csa], [rsb, csb]) =
        (s.a_strides.map(|x| x as isize), s.b_strides.map(|x| x as isize));
    let mut c = vec![0.0; s.batches * s.m * s.n];
    for (batch, c) in c.chunks_mut(s.m * s.n).enumerate() {
        let (a, b) = (a[s.offsets(batch).0..].as_ptr(), b[s.offsets(batch).1..].as_ptr());
        // SAFETY: the sizes and strides are those of the three slices.
        unsafe {
            matrixmultiply::sgemm(
                s.m,
                s.k,
                s.n,
                1.0,
                a,
                rsa,
                csa,
                b,
                rsb,
                csb,
                0.0,
                c.as_mut_ptr(),
                s.n as isize,
                1,
            )
        };
    }
    c
}

#[test]
fn a_matmul_from_an_outside_crate_passes_as_bounded_and_fails_as_exact() {
    let kernels = [("bounded", BOUNDED), ("exact", Grade::Exact)]
        .map(|(name, grade)| Shadow::new(name, "matmul", grade, outside_matmul).sparing());
    let report = suite(&kernels).run().unwrap();
    let (bounded, exact) = (outcome(&report, "bounded"), outcome(&report, "exact"));
    assert!(bounded.failure().is_none() && bounded.cases > 2000, "{report}");
    assert!(bounded.errors.as_ref().unwrap().worst_ulps() > 0.0);
    assert_eq!(exact.failure().unwrap().check, "bits", "{report}");
}

/// Attention in one pass with a running maximum, as GPU kernels do it.
fn online_attention(l: &mut Launch<'_>) -> Vec<f32> {
    let (s, [q, k, v]) =
        (AttentionShape::of(l.call).unwrap(), [0, 1, 2].map(|input| l.floats(input)));
    let mut out = vec![0.0; l.call.outputs()[0].len()];
    for (row, out) in out.chunks_mut(s.value_size).enumerate() {
        let (entry, first) = s.sources(row);
        let (visible, mut max, mut total) =
            (l.inputs[3].values::<i32>().unwrap()[entry] as usize, f32::MIN, 0.0);
        for key in first..first + visible {
            let score = (0..s.size).map(|d| q[row * s.size + d] * k[key * s.size + d]).sum::<f32>()
                * s.scale;
            let new_max = max.max(score);
            let (keep, weight) = ((max - new_max).exp(), (score - new_max).exp());
            out.iter_mut()
                .zip(&v[key * s.value_size..])
                .for_each(|(out, v)| *out = *out * keep + weight * v);
            (max, total) = (new_max, total * keep + weight);
        }
        out.iter_mut().filter(|_| visible > 0).for_each(|out| *out /= total);
    }
    out
}

#[test]
#[ignore = "it takes half a minute; .ci/full kit runs it"]
fn other_formulas_and_narrower_formats_pass_when_declared() {
    let flushing = Grade::Bounded(Precision::uniform(FloatFormat::F32).flushing());
    let half = Grade::Bounded(Precision::uniform(FloatFormat::F16));
    let kernels: [(&str, Grade, Compute); 12] = [
        ("exp", BOUNDED, |l| l.map(|x| (x * std::f32::consts::LOG2_E).exp2())),
        ("div", BOUNDED, |l| {
            l.change::<f32>(1, |i, b| 1.0 / b[i]);
            Device::open("reference").unwrap().eval("mul", &l.inputs, &Default::default()).unwrap()
                [0]
            .values()
            .unwrap()
            .to_vec()
        }),
        ("sin", BOUNDED, |l| l.map(f32::sin)),
        ("log", half, |l| l.map(|x| to_f16(to_f16(x).ln()))),
        ("sigmoid", flushing, |l| l.map(|x| 1.0 / (1.0 + (-x).exp()))),
        ("mul", flushing, |l| {
            l.change(0, |i, x| flush(x[i]))
                .change(1, |i, x| flush(x[i]))
                .right()
                .into_iter()
                .map(flush)
                .collect()
        }),
        ("argmax", half, |l| l.change(0, |i, x| to_f16(x[i])).right()),
        ("sum", half, |l| {
            l.rows()
                .map(|row| row.iter().rev().fold(0.0, |sum, &x| to_f16(sum + to_f16(x))))
                .collect()
        }),
        ("matmul", half, |l| {
            l.matmul(|pairs| {
                pairs.iter().fold(0.0, |c, &(a, b)| to_f16(c + to_f16(to_f16(a) * to_f16(b))))
            })
        }),
        ("attention", BOUNDED, online_attention),
        ("softmax", half, |l| {
            let softmax = |row: &[f32]| {
                let max = row.iter().fold(f32::NEG_INFINITY, |max, &x| max.max(to_f16(x)));
                let powers: Vec<f32> =
                    row.iter().map(|&x| to_f16(to_f16(to_f16(x) - max).exp())).collect();
                let total = powers.iter().fold(0.0, |sum, power| to_f16(sum + power));
                powers.into_iter().map(move |power| to_f16(power / total))
            };
            l.rows().flat_map(softmax).collect()
        }),
        ("rms_norm", BOUNDED, |l| {
            let (eps, weight) = (l.call.attr::<f32>("eps").unwrap(), l.floats(1));
            let normalise = |row: &[f32]| {
                let scale = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32 + eps)
                    .sqrt()
                    .recip();
                row.iter().zip(weight).map(|(x, weight)| x * scale * weight).collect::<Vec<_>>()
            };
            l.rows().flat_map(normalise).collect()
        }),
    ];
    let report = suite(&kernels.map(|(op, grade, compute)| {
        Shadow::new(&format!("honest {op}"), op, grade, compute).sparing()
    }))
    .run()
    .unwrap();
    assert_eq!(report.passed(), kernels.len(), "{report}");
}
