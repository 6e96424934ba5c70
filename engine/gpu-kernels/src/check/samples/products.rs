//! Samples of `matmul` and of the linear layers. Each uses every accumulator of every thread.

use isobit_core::{Attrs, BlockFormat, Call, DType, OpKind, Result, Storage, Tensor, TensorType};
use isobit_ops::{DOT_CHUNK, INT8_CHUNK, linears as op};

use super::Sample;
use super::draw::Draw;
use crate::check::witnesses::ARGUMENTS;
use crate::{Dispatch, LaunchBuffer, Target};

/// The rows and columns that reach each form of the GEMV. That for one row is unrolled, and runs each `fma` only about
/// once for each column.
const GEMV_SIZES: [[usize; 2]; 2] = [[1, 1024], [16, 64]];
/// A little over one chunk of rule 3 (dot product).
const SHORTEST_K: usize = DOT_CHUNK + 16;

pub(super) fn matmul(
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
    let sizes: &[[usize; 2]] = match dispatch.shader.name.as_str() {
        "matmul_gemv" => &GEMV_SIZES,
        "matmul_split" => &[[40, 8]],
        _ if target.large_tiles => &[[64, 64], [128, 128]],
        _ => &[[64, 64]],
    };

    let mut samples = Vec::new();
    for &[m, n] in sizes {
        // One row is its own transpose, and is packed only if it needs padding.
        let k = (SHORTEST_K + usize::from(m == 1 && !reads_a_in_place))
            .next_multiple_of(dtype.block_len());
        let a = draw.activations(if reads_a_in_place { [m, k] } else { [k, m] })?;
        let b = draw.tensor(dtype, &if reads_b_in_place { [n, k] } else { [k, n] })?;
        samples.push(Sample::new([a, b]).with(attrs.clone()));
    }
    Ok(samples)
}

/// `linear_int8`, `linears`, or the products of `linear_chain` with random operands for its program.
pub(super) fn linears(draw: &mut Draw, call: &Call, dispatch: &Dispatch) -> Result<Vec<Sample>> {
    let is_alone = call.op().name() == "linear_int8";
    let weights = if is_alone { 1 } else { op::weights(call)? };
    let is_int8 = is_alone || call.attr("int8")?;
    let k = inner_size(call, weights, if is_int8 { 2 * INT8_CHUNK } else { SHORTEST_K });
    let [m, n] = match call.inputs()[0].shape()[0] {
        1 => GEMV_SIZES[0],
        _ if dispatch.shader.name == "linear_int8_tiled" => [64, 64],
        _ => GEMV_SIZES[1],
    };
    let mut inputs = vec![draw.activations([m, k])?];
    for (input, ty) in call.inputs().iter().enumerate().skip(1) {
        inputs.push(draw.tensor(ty.dtype(), &if input <= weights { [n, k] } else { [m, n] })?);
    }
    Ok(vec![Sample::new(inputs).with(call.attrs().clone())])
}

/// A K of at least `least` for the call's weights, with which `x` needs padding just if the call's does.
fn inner_size(call: &Call, weights: usize, least: usize) -> usize {
    let needs_padding = !call.inputs()[0].row_len().is_multiple_of(8);
    least.next_multiple_of(longest_block(call, weights).max(8)) + usize::from(needs_padding)
}

fn longest_block(call: &Call, weights: usize) -> usize {
    call.inputs()[1..=weights].iter().map(|ty| ty.dtype().block_len()).max().unwrap_or(1)
}

pub(super) fn linear_chain(
    draw: &mut Draw,
    call: &Call,
    dispatch: &Dispatch,
) -> Result<Vec<Sample>> {
    /// A sample's size grows with the square of its witnesses.
    const WITNESSES_PER_SAMPLE: usize = 15;
    let mut samples = linears(draw, call, dispatch)?;
    let links = op::links(call)?;
    if links.nodes().iter().all(|link| link.call().op().kind() == OpKind::Primitive) {
        return Ok(samples);
    }
    let has_operands = call.inputs().len() > 1 + op::weights(call)?;
    for witnesses in ARGUMENTS.chunks(WITNESSES_PER_SAMPLE) {
        samples.push(with_witnesses(draw, call, witnesses, 0.0)?);
        if has_operands {
            samples.push(with_witnesses(draw, call, witnesses, 1.0)?);
        }
    }
    Ok(samples)
}

/// A sample in which each product in turn is the witnesses, while the other is 1 and the float operands are `neutral`.
///
/// `x` holds those values a block apart, and each row of a weight picks one of them.
fn with_witnesses(draw: &mut Draw, call: &Call, witnesses: &[u32], neutral: f32) -> Result<Sample> {
    let weights = op::weights(call)?;
    let stride = longest_block(call, weights);
    let k = inner_size(call, weights, (witnesses.len() + 1) * stride);
    let mut row = vec![0.0; k];
    for (place, value) in
        witnesses.iter().map(|&bits| f32::from_bits(bits)).chain([1.0]).enumerate()
    {
        row[place * stride] = value;
    }
    let m = call.inputs()[0].shape()[0].min(2);
    let n = weights * witnesses.len();

    let mut inputs = vec![Tensor::new([m, k], &row.repeat(m))?];
    for (weight, ty) in call.inputs()[1..=weights].iter().enumerate() {
        let pick = |column: usize| {
            let has_turn = column / witnesses.len() == weight;
            stride * if has_turn { column % witnesses.len() } else { witnesses.len() }
        };
        inputs.push(picking(draw, ty.dtype(), k, &Vec::from_iter((0..n).map(pick)))?);
    }
    for ty in &call.inputs()[1 + weights..] {
        inputs.push(match ty.dtype().widened() {
            DType::F32 => Tensor::scalar(neutral).to_dtype(ty.dtype())?,
            _ => draw.tensor(ty.dtype(), &[n])?,
        });
    }
    Ok(Sample::new(inputs).with(call.attrs().clone()))
}

/// A weight whose rows are 1 at their `picks`, and 0 at the start of every other block.
fn picking(draw: &mut Draw, dtype: DType, k: usize, picks: &[usize]) -> Result<Tensor> {
    let places = picks.iter().enumerate().map(|(row, pick)| row * k + pick);
    let Storage::Block(format) = dtype.storage() else {
        let mut values = vec![0.0; picks.len() * k];
        places.for_each(|place| values[place] = 1.0);
        return Tensor::new([picks.len(), k], &values)?.to_dtype(dtype);
    };
    let block = block_from_one(draw, format);
    let mut bytes = vec![0; picks.len() * k / format.block_len() * block.len()];
    for place in places {
        bytes[place / format.block_len() * block.len()..][..block.len()].copy_from_slice(&block);
    }
    Tensor::from_bytes(TensorType::new(dtype, [picks.len(), k])?, &bytes)
}

/// A block whose first element is 1. Random codes are drawn until a power of two as the scale makes it so.
fn block_from_one(draw: &mut Draw, format: BlockFormat) -> Vec<u8> {
    let mut block = vec![0; format.block_bytes()];
    loop {
        block.fill_with(|| draw.0.word() as u8);
        for &offset in format.scale_offsets() {
            block[offset..][..2].fill(0);
        }
        // The upper byte of an f16 holds its exponent.
        for exponent in 1..=15 {
            block[format.scale_offsets()[0] + 1] = exponent << 2;
            if format.element_of_tensor(&block, 0) == 1.0 {
                return block;
            }
        }
    }
}
