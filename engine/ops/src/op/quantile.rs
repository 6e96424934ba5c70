//! The histogram of `|x|`, and quantiles read from it.

use super::formula::Formula;
use super::prelude::*;
use super::statistics::as_matrix;
use crate::HISTOGRAM_BINS;

/// Counts are integers, so they are exact and have no order.
fn histogram(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    ensure!(call.inputs()[1].rank() == 0, "the limit must have no axes");
    let (x, limit) = (g.flatten(inputs[0])?, inputs[1]);
    let place = expression!(g, mul(abs(div(x, limit)), [HISTOGRAM_BINS as f32]));
    let place = g.cast(place, I32)?;
    let bins = expression!(g, minimum(place, [HISTOGRAM_BINS as i32 - 1]));
    let (empty, ones) = (g.full(&[HISTOGRAM_BINS], 0)?, g.full(&[call.inputs()[0].len()], 1)?);
    Ok(vec![g.scatter_add(empty, bins, ones)?])
}

/// The upper edge of the bin that holds the value of rank `⌈q·n⌉`, among all the inputs together.
fn quantile(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let (q, count) =
        (call.attr::<f32>("q")?, call.inputs().iter().map(TensorType::len).sum::<usize>());
    ensure!((0.0..=1.0).contains(&q), "`q` must be from 0 to 1, not {q}");
    ensure!((1..=TensorType::MAX_ELEMENTS).contains(&count), "it cannot count {count} values");
    // In millionths, since the f32 nearest to 0.99 is above it, and would pass over the 99th of 100.
    let millionths = (f64::from(q) * 1e6 + 0.5) as u64;
    let rank = (millionths * count as u64).div_ceil(1_000_000).max(1) as i32;

    let filled = inputs.iter().zip(call.inputs()).filter(|(_, ty)| !ty.is_empty());
    let filled: Vec<Value> = filled.map(|(&x, _)| x).collect();
    let mut limit = g.scalar(0.0);
    for &x in &filled {
        let rows = as_matrix(g, x)?;
        limit = expression!(g, maximum(limit, max(max(abs(rows)))));
    }
    let mut counts = g.scalar(0);
    for x in filled {
        counts = expression!(g, add(counts, histogram(x, limit)));
    }
    let short = expression!(g, less(cumsum(counts), [rank]));
    let short = g.cast(short, F32)?;
    Ok(vec![expression!(g, mul(limit, div(add(sum(short), 1.0), [HISTOGRAM_BINS as f32])))])
}

register_op! {
    const { Formula::new("histogram", 2..=2, histogram).discrete() },
    const {
        Formula::new("quantile", 1..=usize::MAX, quantile)
            .with(const { &[AttrSpec::new("q", AttrKind::Float).or("0.99")] })
            .discrete()
    },
}
