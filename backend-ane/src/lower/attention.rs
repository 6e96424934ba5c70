//! Attention, with scores laid out as `[KV heads, queries, query heads of a KV head, keys]`.
//!
//! A masked key's score and value are both replaced with `select`, so whatever the cache holds there does no harm.
//! Where all values are known to be finite, an additive mask on the scores is enough.

use isobit_core::{Call, Result};
use isobit_ops::shape::AttentionShape;

use super::{HostInputKind, LoweredValue, Lowerer};
use crate::mil::Arg;

/// Far below any score, and still finite after the maximum is taken off.
const MASKED_SCORE: f32 = -40000.0;

pub(super) fn why_unsupported(call: &Call) -> Option<&'static str> {
    let s = AttentionShape::of(call).ok()?;
    let values = call.inputs()[2].len();
    (s.queries > 1 && s.queries.saturating_mul(values) > 1 << 26)
        .then_some("each query masks its own copy of the values, and there are too many")
}

pub(super) fn lower(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let s = AttentionShape::of(call)?;
    let outer = s.batches * s.kv_heads;
    let group = s.heads / s.kv_heads;
    let (masks, repeats) = if s.batches == 1 { (1, 1) } else { (outer, s.kv_heads) };
    let visible = lowerer.host_input(
        &inputs[3],
        HostInputKind::AttentionMask { repeats },
        &[masks, s.queries, 1, s.keys],
    )?;

    let q = lowerer.shaped(&inputs[0], &[outer, group, s.queries, s.size])?;
    let q = lowerer.transpose(&q, &[0, 2, 1, 3]);
    // Scaling first keeps the products in range.
    let q = lowerer.mil.op("mul", &[("x", Arg::Var(&q)), ("y", Arg::Number(s.scale))], &q.shape);
    let k = lowerer.shaped(&inputs[1], &[outer, 1, s.keys, s.size])?;
    let scores = lowerer.matmul(&q, &k, [false, true], &[outer, s.queries, group, s.keys]);
    let v = lowerer.shaped(&inputs[2], &[outer, 1, s.keys, s.value_size])?;
    let (scores, v) = if lowerer.assumes_finite {
        let masked = lowerer.complement(&visible);
        let bias = lowerer.mil.op(
            "mul",
            &[("x", Arg::Var(&masked)), ("y", Arg::Number(MASKED_SCORE))],
            &masked.shape,
        );
        (lowerer.binary("add", &scores, &bias)?, v)
    } else {
        // A selection takes its shape from its values, and not from its condition.
        let tiled_shape = [outer, s.queries, s.keys, s.value_size];
        let by_key = lowerer.transpose(&visible, &[0, 1, 3, 2]);
        let v = if s.queries == 1 {
            v
        } else {
            lowerer.mil.op(
                "tile",
                &[("x", Arg::Var(&v)), ("reps", Arg::Ints(&[1, s.queries, 1, 1]))],
                &tiled_shape,
            )
        };
        (
            lowerer.select(&visible, Arg::Var(&scores), Arg::Number(MASKED_SCORE), &scores.shape),
            lowerer.select(&by_key, Arg::Var(&v), Arg::Number(0.0), &tiled_shape),
        )
    };
    let weights = lowerer.softmax(&scores);
    let output =
        lowerer.matmul(&weights, &v, [false, false], &[outer, s.queries, group, s.value_size]);
    let by_head = LoweredValue::row_major(lowerer.transpose(&output, &[0, 2, 1, 3]));
    Ok(lowerer.view(&by_head, call.outputs()[0].shape()))
}
