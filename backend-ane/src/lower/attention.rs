//! Attention, as `[KV heads, queries, their query heads, keys]`.
//!
//! A hidden key's score and value are replaced, so whatever its memory holds does no harm. Where that is known to be finite,
//! lowering its score is enough.

use isobit_core::{Call, Result};
use isobit_ops::shape::AttentionShape;

use super::{Feed, Lowerer, Operand};
use crate::mil::Arg;

/// Far below any score, and still finite after the maximum is taken off.
const HIDDEN_SCORE: f32 = -40000.0;

pub(super) fn objection(call: &Call) -> Option<&'static str> {
    let (s, values) = (AttentionShape::of(call).ok()?, call.inputs()[2].len());
    (s.queries > 1 && s.queries.saturating_mul(values) > 1 << 26)
        .then_some("each query masks its own copy of the values, and there are too many")
}

pub(super) fn lower(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let s = AttentionShape::of(call)?;
    let (outer, group) = (s.batches * s.kv_heads, s.heads / s.kv_heads);
    let (masks, repeats) = if s.batches == 1 { (1, 1) } else { (outer, s.kv_heads) };
    let seen = l.feed(&inputs[3], Feed::Seen { repeats }, &[masks, s.queries, 1, s.keys])?;

    let q = l.shaped(&inputs[0], &[outer, group, s.queries, s.size])?;
    let q = l.transpose(&q, &[0, 2, 1, 3]);
    // Scaling first keeps the products in range.
    let q = l.mil.op("mul", &[("x", Arg::Var(&q)), ("y", Arg::Number(s.scale))], &q.shape);
    let k = l.shaped(&inputs[1], &[outer, 1, s.keys, s.size])?;
    let scores = l.matmul(&q, &k, [false, true], &[outer, s.queries, group, s.keys]);
    let v = l.shaped(&inputs[2], &[outer, 1, s.keys, s.value_size])?;
    let (scores, v) = if l.is_finite {
        let hidden = l.others(&seen);
        let lowered = l.mil.op(
            "mul",
            &[("x", Arg::Var(&hidden)), ("y", Arg::Number(HIDDEN_SCORE))],
            &hidden.shape,
        );
        (l.binary("add", &scores, &lowered)?, v)
    } else {
        // A selection takes its shape from its values, and not from its condition.
        let (each, by_key) =
            ([outer, s.queries, s.keys, s.value_size], l.transpose(&seen, &[0, 1, 3, 2]));
        let v = if s.queries == 1 {
            v
        } else {
            l.mil.op(
                "tile",
                &[("x", Arg::Var(&v)), ("reps", Arg::Ints(&[1, s.queries, 1, 1]))],
                &each,
            )
        };
        (
            l.select(&seen, Arg::Var(&scores), Arg::Number(HIDDEN_SCORE), &scores.shape),
            l.select(&by_key, Arg::Var(&v), Arg::Number(0.0), &each),
        )
    };
    let weights = l.softmax(&scores);
    let mixed = l.matmul(&weights, &v, [false, false], &[outer, s.queries, group, s.value_size]);
    let by_head = Operand::plain(l.transpose(&mixed, &[0, 2, 1, 3]));
    Ok(l.view(&by_head, call.outputs()[0].shape()))
}
