//! Kernels that only training needs: `scatter_add`, a fused AdamW update, and the histogram.

use isobit_core::{Call, Result, register_kernel};
use isobit_ops::functions::Machine;
use isobit_ops::{AdamWSettings, HISTOGRAM_BINS, shape};

use super::NumberType;
use super::gather::resolve_index;
use super::partition::parallel_for;
use crate::Work;
use crate::simd::Simd;
use crate::work::Word;

/// Each task owns a range of the table's rows and scans all the indices. So no atomics are needed, and each row gets
/// its updates in the order of rule 7 (order and ties).
fn scatter_add<S: Simd, T: Word>(
    simd: S,
    call: &Call,
    add: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Work {
    // Every task repeats the scan, so a further task only pays if rows are long enough for the additions to dominate.
    const COLUMNS_PER_TASK: usize = 64;
    const MAX_TASKS: usize = 16;

    let (_, rows, row_len) = shape::around(call.inputs()[0].shape(), 0);
    let tasks = (row_len / COLUMNS_PER_TASK).clamp(1, MAX_TASKS).min(rows);
    Work::new(tasks, move |task| {
        let own_rows = rows * task.index() / tasks..rows * (task.index() + 1) / tasks;
        // SAFETY: the tasks' rows are disjoint.
        let table =
            unsafe { task.output::<T>(0, own_rows.start * row_len..own_rows.end * row_len) };
        let updates = task.input::<i32>(1).iter().zip(task.input::<T>(2).chunks_exact(row_len));
        simd.vectorize(
            #[inline(always)]
            || {
                for (&index, update) in updates {
                    let row = resolve_index(index, rows);
                    if own_rows.contains(&row) {
                        let target = &mut table[(row - own_rows.start) * row_len..][..row_len];
                        for (sum, &x) in target.iter_mut().zip(update) {
                            *sum = add(*sum, x);
                        }
                    }
                }
            },
        );
    })
}

/// Updates the weights and both moments in place, in one pass. Inputs 3 to 5 are the gradient, the step's four
/// factors, and whether to apply the step.
fn adamw<S: Simd>(simd: S, call: &Call) -> Result<Work> {
    let settings = AdamWSettings::of(call)?;
    Ok(parallel_for(call.outputs()[0].len(), 1, 1, move |task, range, weights: &mut [f32]| {
        let should_apply = task.input::<u8>(5)[0] != 0;
        if !should_apply {
            return;
        }
        // SAFETY: these are the moments of this task's weights, and the tasks' ranges are disjoint.
        let [m, v] = [1, 2].map(|output| unsafe { task.output::<f32>(output, range.clone()) });
        let gradients = &task.input::<f32>(3)[range];
        let factors = task.input::<f32>(4).as_chunks().0[0];
        simd.vectorize(
            #[inline(always)]
            || adamw_update::<S>(weights, m, v, gradients, factors, settings),
        );
    }))
}

/// The `adamw` program of rule 9 (training). `m` and `v` are the first and second moments.
#[inline(always)]
fn adamw_update<S: Simd>(
    weights: &mut [f32],
    m: &mut [f32],
    v: &mut [f32],
    gradients: &[f32],
    [gradient_scale, decay_factor, step_size, sqrt_bias_correction]: [f32; 4],
    AdamWSettings { beta1, beta2, eps, .. }: AdamWSettings,
) {
    for (((weight, m), v), gradient) in weights.iter_mut().zip(m).zip(v).zip(gradients) {
        let g = gradient * gradient_scale;
        *m = S::MACHINE.fma(g - *m, 1.0 - beta1, *m);
        *v = S::MACHINE.fma(g * (1.0 - beta2), g, *v * beta2);
        *weight = *weight * decay_factor - *m / (v.sqrt() / sqrt_bias_correction + eps) * step_size;
    }
}

/// One task alternates between a vectorised pass that finds a block's bins and a scalar pass that counts them.
fn histogram<S: Simd>(simd: S) -> Work {
    const BLOCK: usize = 1024;
    /// Neighbouring elements count in different tables, so that a run of equal values is not one dependency chain.
    const TABLES: usize = 4;
    Work::new(1, move |task| {
        let limit = task.input::<f32>(1)[0];
        let mut counts = [[0; HISTOGRAM_BINS]; TABLES];
        let mut bins = [0u32; BLOCK];
        for block in task.input::<f32>(0).chunks(BLOCK) {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (bin, &x) in bins.iter_mut().zip(block) {
                        *bin = histogram_bin(x, limit);
                    }
                },
            );
            for (i, &bin) in bins[..block.len()].iter().enumerate() {
                // The second remainder only spares a bounds check.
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

#[inline(always)]
fn histogram_bin(x: f32, limit: f32) -> u32 {
    const LAST_BIN: f32 = (HISTOGRAM_BINS - 1) as f32;
    let position = (x / limit).abs() * HISTOGRAM_BINS as f32;
    // NaN fails the first comparison, and so counts in bin 0.
    let position = if position > 0.0 { position } else { 0.0 };
    let clamped = if position > LAST_BIN { LAST_BIN } else { position };
    // SAFETY: `clamped` is from 0 to `LAST_BIN`. The saturating `as` cast would not vectorise.
    unsafe { clamped.to_int_unchecked::<i32>() as u32 }
}

register_kernel! {
    kernel!("scatter_add", |simd, call| match NumberType::of(call.inputs()[0].dtype())? {
        NumberType::F32 => scatter_add(simd, call, |a: f32, b| a + b),
        NumberType::I32 => scatter_add(simd, call, i32::wrapping_add),
    }),
    kernel!("adamw", |simd, call| adamw(simd, call)?),
    kernel!("histogram", |simd, _call| histogram(simd)),
}
