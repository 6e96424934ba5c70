//! Kernels that only training needs: adding rows to a table, AdamW in one pass, and the histogram.

use isobit_core::{Call, DType, Result, register_kernel};
use isobit_ops::functions::Machine;
use isobit_ops::{AdamWSettings, HISTOGRAM_BINS, shape};

use super::split;
use crate::Work;
use crate::simd::Simd;
use crate::work::Word;

/// A task has some rows of the table and walks all the indices, so each row gets its sources in order.
fn scatter_add<S: Simd, T: Word>(
    simd: S,
    call: &Call,
    add: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Work {
    let (_, rows, width) = shape::around(call.inputs()[0].shape(), 0);
    // Walking the indices again must cost less than the additions that it shares out.
    let tasks = (width / 64).clamp(1, 16).min(rows);
    Work::new(tasks, move |task| {
        let own = rows * task.index() / tasks..rows * (task.index() + 1) / tasks;
        // SAFETY: the tasks' rows are disjoint.
        let table = unsafe { task.output::<T>(0, own.start * width..own.end * width) };
        let sources = task.input::<i32>(1).iter().zip(task.input::<T>(2).chunks_exact(width));
        simd.vectorize(
            #[inline(always)]
            || {
                for (&id, source) in sources {
                    let row = if id < 0 { id + rows as i32 } else { id } as usize;
                    if own.contains(&row) {
                        let target = &mut table[(row - own.start) * width..][..width];
                        target.iter_mut().zip(source).for_each(|(sum, &x)| *sum = add(*sum, x));
                    }
                }
            },
        );
    })
}

fn adamw<S: Simd>(simd: S, call: &Call) -> Result<Work> {
    let settings = AdamWSettings::of(call)?;
    Ok(split(call.outputs()[0].len(), 1, 1, move |task, range, w: &mut [f32]| {
        if task.input::<u8>(5)[0] == 0 {
            return;
        }
        // SAFETY: the moments of the elements that `split` gave this task.
        let [m, v] = [1, 2].map(|output| unsafe { task.output::<f32>(output, range.clone()) });
        let (gradient, factors) =
            (&task.input::<f32>(3)[range], task.input::<f32>(4).as_chunks().0[0]);
        simd.vectorize(
            #[inline(always)]
            || update::<S>(w, m, v, gradient, factors, settings),
        );
    }))
}

#[inline(always)]
fn update<S: Simd>(
    w: &mut [f32],
    m: &mut [f32],
    v: &mut [f32],
    gradient: &[f32],
    [scale, keep, rate, root]: [f32; 4],
    AdamWSettings { beta1, beta2, eps, .. }: AdamWSettings,
) {
    for (((w, m), v), gradient) in w.iter_mut().zip(m).zip(v).zip(gradient) {
        let d = gradient * scale;
        *m = S::MACHINE.fma(d - *m, 1.0 - beta1, *m);
        *v = S::MACHINE.fma(d * (1.0 - beta2), d, *v * beta2);
        *w = *w * keep - *m / (v.sqrt() / root + eps) * rate;
    }
}

fn histogram<S: Simd>(simd: S) -> Work {
    const BLOCK: usize = 1024;
    /// Neighbours count in separate tables, so that equal values do not wait for each other.
    const TABLES: usize = 4;
    Work::new(1, move |task| {
        let (limit, last) = (task.input::<f32>(1)[0], (HISTOGRAM_BINS - 1) as f32);
        let (mut counts, mut bins) = ([[0; HISTOGRAM_BINS]; TABLES], [0u32; BLOCK]);
        for block in task.input::<f32>(0).chunks(BLOCK) {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (bin, x) in bins.iter_mut().zip(block) {
                        let place = (x / limit).abs() * HISTOGRAM_BINS as f32;
                        let place = if place > last {
                            last
                        } else if place > 0.0 {
                            place
                        } else {
                            0.0
                        };
                        // SAFETY: it is from 0 to 255. A checked conversion would not vectorise.
                        *bin = unsafe { place.to_int_unchecked::<i32>() } as u32;
                    }
                },
            );
            for (i, &bin) in bins[..block.len()].iter().enumerate() {
                counts[i % TABLES][bin as usize % HISTOGRAM_BINS] += 1;
            }
        }
        // SAFETY: there is one task.
        let out = unsafe { task.output::<i32>(0, 0..HISTOGRAM_BINS) };
        for (bin, out) in out.iter_mut().enumerate() {
            *out = counts.iter().map(|table| table[bin]).sum();
        }
    })
}

register_kernel! {
    kernel!("scatter_add", |s, call| match call.inputs()[0].dtype() {
        DType::I32 => scatter_add(s, call, i32::wrapping_add),
        _ => scatter_add(s, call, |a: f32, b| a + b),
    }),
    kernel!("adamw", |s, call| adamw(s, call)?),
    kernel!("histogram", |s, _call| histogram(s)),
}
