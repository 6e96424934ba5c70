//! For each kernel that rounds floats, small calls that lower to the same shaders as a user's call.
//!
//! Sizes are parameters, so a shader depends only on the op, the element types and a few choices that its kernel makes.
//! A sample keeps those, and is just large enough to run every float instruction many times. Its values have full
//! significands, so that a product which is rounded before its sum changes the result. Their exponents are moderate, so
//! that guarded arithmetic stays on its native path.

mod attention;
mod draw;
mod products;

use isobit_core::{Attrs, Call, DType, Result, Tensor};
use isobit_ops::SUM_BLOCK;
use isobit_ops::host::Random;

use self::draw::Draw;
use super::witnesses::{ARGUMENTS, SCORE_GAPS};
use crate::float::SIGN_BIT;
use crate::{Dispatch, LaunchBuffer, Target};

/// The elements of an elementwise sample.
const ELEMENTS: usize = 2048;

/// The inputs and attributes of a call.
pub(super) struct Sample {
    pub(super) inputs: Vec<Tensor>,
    pub(super) attrs: Attrs,
}

impl Sample {
    fn new(inputs: impl Into<Vec<Tensor>>) -> Self {
        Self { inputs: inputs.into(), attrs: Attrs::new() }
    }

    fn with(self, attrs: Attrs) -> Self {
        Self { attrs, ..self }
    }
}

/// Samples of the op of `call`, of which at least one lowers to the shader of `dispatch`.
pub(super) fn samples(call: &Call, dispatch: &Dispatch, target: Target) -> Result<Vec<Sample>> {
    let draw = &mut Draw(Random::new(2, 0));
    Ok(match call.op().name() {
        "adamw" => vec![adamw(draw)?],
        "attention" => attention::plain(draw, call)?,
        "gather" => {
            let table = draw.tensor(call.inputs()[0].dtype(), &[8, 256])?;
            vec![Sample::new([table, draw.ids(16, 8)?])]
        }
        "histogram" => vec![Sample::new([draw.floats(&[ELEMENTS])?, Tensor::scalar(3.3)])],
        "layer_norm" | "log_softmax" | "rms_norm" | "softmax" => rowwise(draw, call)?,
        "linear_chain" => products::linear_chain(draw, call, dispatch)?,
        "linear_int8" | "linears" => products::linears(draw, call, dispatch)?,
        "matmul" => products::matmul(draw, call, dispatch, target)?,
        "paged_attention" => attention::paged(draw, call)?,
        "paged_rope_write" => vec![paged_rope_write(draw)?],
        "rope" => {
            let x = draw.floats(&[16, 64])?;
            vec![Sample::new([x, draw.floats(&[16, 32])?, draw.floats(&[16, 32])?])]
        }
        "scatter_add" => {
            let table = draw.floats(&[8, 16])?;
            vec![Sample::new([table, draw.ids(32, 8)?, draw.floats(&[32, 16])?])]
        }
        "sum" => vec![sum(draw, dispatch)?],
        op if op == "chain" || call.op().is_elementwise() => vec![elementwise(draw, call)?],
        _ => Vec::new(),
    })
}

fn elementwise(draw: &mut Draw, call: &Call) -> Result<Sample> {
    let mut inputs = Vec::new();
    for (input, ty) in call.inputs().iter().enumerate() {
        let random = draw.tensor(ty.dtype(), &[ELEMENTS])?;
        if ty.dtype() != DType::F32 {
            inputs.push(random);
            continue;
        }
        // Each input in turn has the witnesses, while the others are 0 and then 1. So a chain's additions and
        // multiplications pass a witness on to its function unchanged.
        let mut values = Vec::new();
        for turn in 0..call.inputs().len() {
            for neutral in [0.0, 1.0] {
                let value = |&bits| if turn == input { f32::from_bits(bits) } else { neutral };
                values.extend(ARGUMENTS.iter().map(value));
            }
        }
        values.extend(random.values::<f32>()?.iter().skip(values.len()));
        inputs.push(Tensor::new([ELEMENTS], &values)?);
    }
    Ok(Sample::new(inputs).with(call.attrs().clone()))
}

fn adamw(draw: &mut Draw) -> Result<Sample> {
    let shape = [ELEMENTS / 2];
    let second_moments: Vec<f32> = (0..shape[0]).map(|_| draw.float().abs() / 64.0).collect();
    Ok(Sample::new([
        draw.floats(&shape)?,
        draw.floats(&shape)?,
        Tensor::new(shape, &second_moments)?,
        draw.floats(&shape)?,
        Tensor::new([4], &[0.7, 0.999, 0.3, 0.6])?,
        Tensor::scalar(true),
    ]))
}

fn paged_rope_write(draw: &mut Draw) -> Result<Sample> {
    let [pool, rows, table]: [&[usize]; 3] = [&[2, 1, 8, 32], &[8, 2, 32], &[8, 16]];
    let floats = [pool, pool, rows, rows, rows, table, table].map(|shape| draw.floats(shape));
    let inputs = floats.into_iter().chain([draw.ids(8, 8)]);
    Ok(Sample::new(inputs.collect::<Result<Vec<_>>>()?))
}

/// Short rows show the rounding of each term of a sum, and longer ones run the sum's second level. The longest have
/// shaders of their own.
fn rowwise(draw: &mut Draw, call: &Call) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    const LONG_ROW: usize = 4 * SUM_BLOCK + 40;
    for [rows, row_len] in [[64, 7], [1, 2 * SUM_BLOCK + 40], [1, LONG_ROW]] {
        let mut inputs = vec![draw.floats(&[rows, row_len])?];
        // The norms have a weight, and may have a bias.
        for _ in 1..call.inputs().len() {
            inputs.push(draw.floats(&[row_len])?);
        }
        samples.push(Sample::new(inputs));
    }
    if call.inputs().len() == 1 {
        for row_len in [2, LONG_ROW] {
            // The exponential of any other value is 0.
            let mut rows = vec![-200.0; SCORE_GAPS.len() * row_len];
            for (row, score) in rows.chunks_mut(row_len).zip(witness_scores()) {
                row[..2].copy_from_slice(&[0.0, score]);
            }
            samples.push(Sample::new([Tensor::new([SCORE_GAPS.len(), row_len], &rows)?]));
        }
    }
    Ok(samples)
}

/// Scores that are witnesses in a softmax beside a score of 0.
fn witness_scores() -> impl Iterator<Item = f32> {
    SCORE_GAPS.iter().map(|&bits| f32::from_bits(bits | SIGN_BIT))
}

/// Each pass of a long sum has a shader of its own, by whether it reads and writes the scratch memory.
fn sum(draw: &mut Draw, dispatch: &Dispatch) -> Result<Sample> {
    let shape = match dispatch.buffers[..] {
        [LaunchBuffer::Input(_), LaunchBuffer::Output(_)] => [32, 100],
        [LaunchBuffer::Scratch] => [1, SUM_BLOCK * SUM_BLOCK + 1],
        _ => [4, 3 * SUM_BLOCK + 40],
    };
    Ok(Sample::new([draw.floats(&shape)?]))
}
