//! Samples of attention. Each has one head, and enough queries and keys to use every sum of every thread.

use isobit_core::{Attrs, Call, Result, Tensor};
use isobit_ops::shape::AttentionShape;
use isobit_ops::{DOT_CHUNK, SUM_BLOCK};

use super::draw::Draw;
use super::{Sample, witness_scores};
use crate::check::witnesses::SCORE_GAPS;

/// In each four queries of a warp, a different one sees the most keys, and each sees some that not all do.
const VISIBLE: [i32; 16] = [128, 40, 70, 99, 99, 128, 40, 70, 70, 99, 128, 40, 40, 70, 99, 128];

pub(super) fn plain(draw: &mut Draw, call: &Call) -> Result<Vec<Sample>> {
    let shape = AttentionShape::of(call)?;
    // Rows that are not whole vectors have shaders of their own.
    let [size, value_size] =
        [shape.size, shape.value_size].map(|size| if size.is_multiple_of(4) { 12 } else { 11 });

    // Each of these queries sees two keys, whose scores are 0 and a witness.
    let mut q = vec![0.0; SCORE_GAPS.len() * size];
    for (query, score) in q.chunks_mut(size).zip(witness_scores()) {
        query[0] = score;
    }
    let mut k = vec![0.0; DOT_CHUNK * size];
    k[size] = 1.0;
    let inputs = [
        Tensor::new([1, SCORE_GAPS.len(), size], &q)?,
        Tensor::new([1, DOT_CHUNK, size], &k)?,
        draw.floats(&[1, DOT_CHUNK, value_size])?,
        Tensor::new([SCORE_GAPS.len()], &[2; SCORE_GAPS.len()])?,
    ];
    let mut samples = vec![Sample::new(inputs).with(Attrs::new().with("scale", 1.0))];

    // The longer sample has several chunks, and runs the second level of the sum of the weights.
    let long = SUM_BLOCK + DOT_CHUNK;
    for (keys, visible) in [(DOT_CHUNK, &VISIBLE[..]), (long, &[long as i32, 300])] {
        // Keys that are nearly equal give scores that are large and close, so the last bit of every score counts.
        let k: Vec<f32> = (0..keys * size).map(|_| 3.0 + draw.float() / 64.0).collect();
        let inputs = [
            draw.floats(&[1, visible.len(), size])?,
            Tensor::new([1, keys, size], &k)?,
            draw.floats(&[1, keys, value_size])?,
            Tensor::new([visible.len()], visible)?,
        ];
        samples.push(Sample::new(inputs).with(Attrs::new().with("scale", 0.9)));
    }
    Ok(samples)
}

/// The same samples, with a row for each query and one table.
pub(super) fn paged(draw: &mut Draw, call: &Call) -> Result<Vec<Sample>> {
    let in_pages = |sample: Sample| {
        let [q, k, v, visible] = [0, 1, 2, 3].map(|input| &sample.inputs[input]);
        let pages = k.shape()[1] / DOT_CHUNK;
        let pool =
            |x: &Tensor| Tensor::new([1, pages, DOT_CHUNK, x.ty().row_len()], x.values::<f32>()?);
        let rows = Tensor::new([q.shape()[1], 1, q.shape()[2]], q.values::<f32>()?)?;
        let table = Tensor::new([1, pages], &Vec::from_iter(0..pages as i32))?;
        Ok(Sample { inputs: vec![rows, pool(k)?, pool(v)?, visible.clone(), table], ..sample })
    };
    plain(draw, call)?.into_iter().map(in_pages).collect()
}
