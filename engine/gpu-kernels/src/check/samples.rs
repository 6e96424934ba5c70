//! For each kernel that rounds floats, small calls that lower to the same shaders as a user's call.
//!
//! Sizes are parameters, so a shader depends only on the op, the element types and a few choices that its kernel makes.
//! A sample keeps those, and is just large enough to run every float instruction many times. Its values have full
//! significands, so that a product which is rounded before its sum changes the result. Their exponents are moderate, so
//! that guarded arithmetic stays on its native path.

use isobit_core::{Attrs, Call, DType, Result, Storage, Tensor, TensorType};
use isobit_ops::host::Random;
use isobit_ops::shape::AttentionShape;
use isobit_ops::{DOT_CHUNK, SUM_BLOCK, SUM_LANES};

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
        "attention" => attention(draw, call)?,
        "gather" => {
            let table = draw.tensor(call.inputs()[0].dtype(), &[8, 256])?;
            vec![Sample::new([table, draw.ids(16, 8)?])]
        }
        "histogram" => vec![Sample::new([draw.floats(&[ELEMENTS])?, Tensor::scalar(3.3)])],
        "layer_norm" | "log_softmax" | "rms_norm" | "softmax" => rowwise(draw, call)?,
        "matmul" => matmul(draw, call, dispatch, target)?,
        "paged_attention" => {
            attention(draw, call)?.into_iter().map(in_pages).collect::<Result<_>>()?
        }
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

/// One warp's worth of keys has a shader of its own. Past one tile of keys, other instructions compute the scores.
fn attention(draw: &mut Draw, call: &Call) -> Result<Vec<Sample>> {
    let has_vector_loads = AttentionShape::of(call)?.size.is_multiple_of(4);
    let head_dim = if has_vector_loads { 12 } else { 11 };
    let mut samples = Vec::new();
    for keys in [SUM_LANES, SUM_BLOCK + 8] {
        // Each of these queries sees two keys, whose scores are 0 and a witness.
        let mut q = vec![0.0; SCORE_GAPS.len() * head_dim];
        for (query, score) in q.chunks_mut(head_dim).zip(witness_scores()) {
            query[0] = score;
        }
        let mut k = vec![0.0; keys * head_dim];
        k[head_dim] = 1.0;
        let inputs = [
            Tensor::new([1, SCORE_GAPS.len(), head_dim], &q)?,
            Tensor::new([1, keys, head_dim], &k)?,
            draw.floats(&[1, keys, 12])?,
            Tensor::new([SCORE_GAPS.len()], &[2; SCORE_GAPS.len()])?,
        ];
        samples.push(Sample::new(inputs).with(Attrs::new().with("scale", 1.0)));

        // Keys that are nearly equal give scores that are large and close, so the last bit of every score counts.
        let k: Vec<f32> = (0..keys * head_dim).map(|_| 3.0 + draw.float() / 64.0).collect();
        let visible = [keys as i32, 3, 17];
        let inputs = [
            draw.floats(&[2, visible.len(), head_dim])?,
            Tensor::new([1, keys, head_dim], &k)?,
            draw.floats(&[1, keys, 12])?,
            Tensor::new([visible.len()], &visible)?,
        ];
        samples.push(Sample::new(inputs).with(Attrs::new().with("scale", 0.9)));
    }
    Ok(samples)
}

/// A sample of `attention` with one KV head, as a call of `paged_attention`. Its queries become rows in another order, which
/// changes nothing where they are random or there is one head.
fn in_pages(sample: Sample) -> Result<Sample> {
    const PAGE_LEN: usize = 8;
    let [q, k, v, visible] = [0, 1, 2, 3].map(|input| &sample.inputs[input]);
    let pages = k.shape()[1] / PAGE_LEN;
    let pool = |x: &Tensor| Tensor::new([1, pages, PAGE_LEN, x.ty().row_len()], x.values::<f32>()?);
    let rows = Tensor::new([q.shape()[1], q.shape()[0], q.shape()[2]], q.values::<f32>()?)?;
    let table = Tensor::new([1, pages], &Vec::from_iter(0..pages as i32))?;
    Ok(Sample { inputs: vec![rows, pool(k)?, pool(v)?, visible.clone(), table], ..sample })
}

/// Short rows show the rounding of each term of a sum, and long ones run the sum's second level.
fn rowwise(draw: &mut Draw, call: &Call) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for [rows, row_len] in [[64, 7], [1, 2 * SUM_BLOCK + 40]] {
        let mut inputs = vec![draw.floats(&[rows, row_len])?];
        // The norms have a weight, and may have a bias.
        for _ in 1..call.inputs().len() {
            inputs.push(draw.floats(&[row_len])?);
        }
        samples.push(Sample::new(inputs));
    }
    if call.inputs().len() == 1 {
        let rows: Vec<f32> = witness_scores().flat_map(|score| [0.0, score]).collect();
        samples.push(Sample::new([Tensor::new([SCORE_GAPS.len(), 2], &rows)?]));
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

fn matmul(
    draw: &mut Draw,
    call: &Call,
    dispatch: &Dispatch,
    target: Target,
) -> Result<Vec<Sample>> {
    // The layouts below are read in place, and their transposes are first packed into the scratch memory.
    let reads_a_in_place = dispatch.buffers.contains(&LaunchBuffer::Input(0));
    let reads_b_in_place = dispatch.buffers.contains(&LaunchBuffer::Input(1));
    let attrs =
        Attrs::new().with("transpose_a", !reads_a_in_place).with("transpose_b", reads_b_in_place);
    let dtype = call.inputs()[1].dtype();
    let k = (DOT_CHUNK + 16).next_multiple_of(dtype.block_len());
    // A sample of the tiled kernel is one whole tile, which uses every accumulator of every thread.
    let sizes: &[[usize; 2]] = match dispatch.shader.name.as_str() {
        "matmul_split" => &[[4, 32]],
        _ if target.large_tiles => &[[64, 64], [128, 128]],
        _ => &[[64, 64]],
    };

    let mut samples = Vec::new();
    for &[m, n] in sizes {
        let a = draw.floats(&if reads_a_in_place { [m, k] } else { [k, m] })?;
        let b = draw.tensor(dtype, &if reads_b_in_place { [n, k] } else { [k, n] })?;
        samples.push(Sample::new([a, b]).with(attrs.clone()));
    }
    Ok(samples)
}

/// A source of random tensors.
struct Draw(Random);

impl Draw {
    /// A float of either sign, with a magnitude from 1/16 to 16.
    fn float(&mut self) -> f32 {
        const FRACTION_MASK: u32 = (1 << 23) - 1;
        let word = self.0.word();
        let exponent = 123 + ((word >> 23) & 7);
        f32::from_bits((word & (SIGN_BIT | FRACTION_MASK)) | (exponent << 23))
    }

    fn floats(&mut self, shape: &[usize]) -> Result<Tensor> {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| self.float()).collect();
        Tensor::new(shape, &values)
    }

    fn ids(&mut self, len: usize, rows: usize) -> Result<Tensor> {
        let ids: Vec<i32> = (0..len).map(|_| self.0.below(rows) as i32).collect();
        Tensor::new([len], &ids)
    }

    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let len: usize = shape.iter().product();
        match dtype.storage() {
            Storage::F32 | Storage::F16 | Storage::BF16 => self.floats(shape)?.to_dtype(dtype),
            Storage::I32 => {
                // The shift gives small and large magnitudes alike.
                let integer = |_| self.0.word() as i32 >> self.0.below(32);
                Tensor::new(shape, &(0..len).map(integer).collect::<Vec<_>>())
            }
            Storage::Bool => {
                let truths: Vec<bool> = (0..len).map(|_| self.0.below(2) == 1).collect();
                Tensor::new(shape, &truths)
            }
            Storage::Block(format) => Tensor::filled_by(TensorType::new(dtype, shape)?, |bytes| {
                for block in bytes.chunks_mut(format.block_bytes()) {
                    block.fill_with(|| self.0.word() as u8);
                    // Each f16 scale keeps its sign and fraction, and gets a magnitude from 1/64 to 1/32.
                    for &offset in format.scale_offsets() {
                        block[offset + 1] = (block[offset + 1] & 0x83) | 0x24;
                    }
                }
                Ok(())
            }),
        }
    }
}
