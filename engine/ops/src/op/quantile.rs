//! The histogram of `|x|`, and quantiles read from it.

use super::formula::Formula;
use super::prelude::*;
use super::statistics::as_matrix;
use crate::HISTOGRAM_BINS;

/// The most values of a quantile. A million times this fits a u64.
const MAX_COUNT: u64 = 1 << 44;

/// The counts of `|x|` in equal bins from 0 to a limit. Counts are integers, so they are exact in any order.
fn histogram(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    ensure!(call.inputs()[1].rank() == 0, "the limit must have no axes");
    let x = g.flatten(inputs[0])?;
    let limit = inputs[1];
    let bins = expression!(g, mul(abs(div(x, limit)), [HISTOGRAM_BINS as f32]));
    let bins = g.cast(bins, I32)?;
    let bins = expression!(g, minimum(bins, [HISTOGRAM_BINS as i32 - 1]));
    let zeros = g.full(&[HISTOGRAM_BINS], 0)?;
    let ones = g.full(&[call.inputs()[0].len()], 1)?;
    Ok(vec![g.scatter_add(zeros, bins, ones)?])
}

/// The upper edge of the bin that holds the value of rank `⌈q·n⌉`, among all the inputs together.
fn quantile(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let q: f32 = call.attr("q")?;
    let count: usize = call.inputs().iter().map(TensorType::len).sum();
    ensure!((0.0..=1.0).contains(&q), "`q` must be from 0 to 1, not {q}");
    ensure!((1..=MAX_COUNT).contains(&(count as u64)), "it cannot count {count} values");
    // `q` is rounded to millionths, since the f32 nearest to 0.99 is above it, and would pass over the 99th of 100.
    let millionths = (f64::from(q) * 1e6 + 0.5) as u64;
    let rank = (millionths * count as u64).div_ceil(1_000_000).max(1);

    let mut nonempty = Vec::new();
    for (&x, ty) in inputs.iter().zip(call.inputs()) {
        if !ty.is_empty() {
            nonempty.push(x);
        }
    }
    let mut limit = g.scalar(0.0);
    for &x in &nonempty {
        let rows = as_matrix(g, x)?;
        limit = expression!(g, maximum(limit, max(max(abs(rows)))));
    }
    let below_rank = if count <= TensorType::MAX_ELEMENTS {
        let mut counts = g.scalar(0);
        for x in nonempty {
            counts = expression!(g, add(counts, histogram(x, limit)));
        }
        expression!(g, less(cumsum(counts), [rank as i32]))
    } else {
        bins_below_wide_rank(g, &nonempty, limit, rank)?
    };
    let below_rank = g.cast(below_rank, F32)?;
    let bins_covered = expression!(g, add(sum(below_rank), 1.0));
    Ok(vec![expression!(g, mul(limit, div(bins_covered, [HISTOGRAM_BINS as f32])))])
}

/// Whether each bin's running count is below `rank`, where counts pass an i32. Each is held as `high · 2^16 + low`.
fn bins_below_wide_rank(g: &mut Graph, inputs: &[Value], limit: Value, rank: u64) -> Result<Value> {
    let mut high = g.scalar(0);
    let mut low = g.scalar(0);
    for &x in inputs {
        // One tensor's count is below 2^31, so this sum fits 32 unsigned bits.
        let sum = expression!(g, add(low, cumsum(histogram(x, limit))));
        high = expression!(g, add(high, shift_right_logical(sum, 16)));
        low = expression!(g, bitwise_and(sum, 0xffff));
    }
    let rank_high = (rank >> 16) as i32;
    let rank_low = (rank & 0xffff) as i32;
    Ok(expression!(
        g,
        select(equal(high, [rank_high]), less(low, [rank_low]), less(high, [rank_high]))
    ))
}

const QUANTILE_ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("q", AttrKind::Float).or("0.99")];

register_op! {
    const { Formula::new("histogram", 2..=2, histogram).discrete() },
    const {
        Formula::new("quantile", 1..=usize::MAX, quantile)
            .with_attributes(QUANTILE_ATTRIBUTES)
            .discrete()
    },
}
