//! The AdamW update of rule 9 (training), fused into one dispatch that changes the weights and both moments in place.

use isobit_core::Result;
use isobit_ops::AdamWSettings;

use super::per_element::for_each_index;
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{U32, if_then};

pub(super) fn adamw(job: &mut JobBuilder<'_>) -> Result<()> {
    let settings = AdamWSettings::of(job.call)?;
    let [weights, first_moments, second_moments] = [0, 1, 2].map(|index| job.output(index));
    // `factors` holds the scalars that change at each step, and `apply` is false for a step that is skipped.
    let [gradients, factors, apply] = [3, 4, 5].map(|index| job.input(index));
    for_each_index(job, "adamw", weights.len, |i| {
        if_then(apply.load_element(U32::ZERO).eq(1), || {
            let [gradient_scale, decay_factor, step_size, sqrt_bias_correction2] =
                [0, 1, 2, 3].map(|index| factors.load_f32(index.into()));
            let one_minus_beta1 = F32::param(1.0 - settings.beta1);
            let one_minus_beta2 = F32::param(1.0 - settings.beta2);
            let beta2 = F32::param(settings.beta2);
            let eps = F32::param(settings.eps);

            let weight = weights.load_f32(i);
            let m = first_moments.load_f32(i);
            let v = second_moments.load_f32(i);
            let gradient = gradients.load_f32(i) * gradient_scale;

            let m = exact_region(|| (gradient - m).fma(one_minus_beta1, m));
            let v = exact_region(|| (gradient * one_minus_beta2).fma(gradient, v * beta2));
            let update = m / (v.sqrt() / sqrt_bias_correction2 + eps);
            weights.store(i, exact_region(|| weight * decay_factor - update * step_size));
            first_moments.store(i, m);
            second_moments.store(i, v);
        });
    })
}
