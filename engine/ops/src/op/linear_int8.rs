//! A linear layer on GGUF blocks whose input is first quantised to 8 bits, by rule 10 (int8 activations).
//!
//! A group's sum of products is an integer below 2^24, so an f32 `matmul` of the quants computes it exactly. The
//! decomposition has one such matmul for each position of a group in a chunk, batched over the chunks. It reads the
//! weight as constants that the host unpacks: quants as bf16, which holds them exactly, and scales and offsets as f32.

use isobit_core::{Backward, BlockFormat, Constant, Source, Storage};

use super::prelude::*;
use crate::{INT8_BLOCK, INT8_CHUNK};

/// Adding and then subtracting this rounds a small f32 to the nearest integer, with ties to even.
const ROUNDER: f32 = 12_582_912.0;
/// The most chunk sums that the decomposition holds at once, unless one row has more.
const MAX_HELD_ELEMENTS: usize = 1 << 24;

/// Kernels see an `x` of two axes.
struct LinearInt8;

fn block_format(weight: &TensorType) -> Result<BlockFormat> {
    match (weight.dtype().storage(), weight.rank()) {
        (Storage::Block(format), 2) => Ok(format),
        _ => Err(Error::invalid("the weight must be a matrix of a block type, such as q4_k")),
    }
}

impl Op for LinearInt8 {
    signature!("linear_int8", Composite, 2..=2);

    fn reads_narrow(&self, input: usize, _: &TensorType, _: &Attrs) -> bool {
        input == 1
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let x = &call.inputs()[0];
        let weight = &call.inputs()[1];
        block_format(weight)?;
        ensure!(x.dtype() == F32, "takes floats");
        let Some((&k, batch)) = x.shape().split_last() else {
            return Err(Error::invalid("`x` has no axes"));
        };
        ensure!(k == weight.row_len(), "inner sizes differ, {k} and {}", weight.row_len());
        one_output(F32, [batch, &weight.shape()[..1]].concat())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let x = &call.inputs()[0];
        if x.rank() == 2 {
            return Ok(None);
        }
        let rows = x.shape()[..x.rank() - 1].iter().product();
        let matrix = g.reshape(inputs[0], &[rows, x.row_len()])?;
        let product = g.linear_int8(matrix, inputs[1])?;
        Ok(Some(vec![g.reshape(product, call.outputs()[0].shape())?]))
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let output = &call.outputs()[0];
        if output.is_empty() || call.inputs()[0].is_empty() {
            return Ok(vec![g.full(output.shape(), 0.0)?]);
        }
        let Source::Constant(weight) = g.source(inputs[1])?.clone() else {
            return Err(Error::invalid("the weight is not a constant"));
        };
        let weight = Weight::new(weight)?;
        let groups = weight.unpack(g)?;

        let rows = output.shape()[0];
        let tile_rows = (MAX_HELD_ELEMENTS / (weight.chunks * weight.n.max(INT8_CHUNK))).max(1);
        let mut tiles = Vec::new();
        for start in (0..rows).step_by(tile_rows) {
            let x = g.slice(inputs[0], 0, start as i64, rows.min(start + tile_rows) as i64)?;
            tiles.push(multiply(g, x, &weight, &groups)?);
        }
        Ok(vec![if let [tile] = tiles[..] { tile } else { g.concat(&tiles, 0)? }])
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Err(Error::unsupported("it rounds its input, so it has no gradient; use `linear`"))
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let products = call.outputs()[0].len() as f64 * call.inputs()[0].row_len() as f64;
        Ok(Cost::of_one_pass(call).with_products(products))
    }
}

/// The weight `[n, k]`, with `k` padded by zeros to whole chunks. Padding changes no total.
#[derive(Clone)]
struct Weight {
    blocks: Constant,
    format: BlockFormat,
    n: usize,
    k: usize,
    chunks: usize,
    group_len: usize,
}

/// The groups of the weight that have one position in their chunks.
struct Groups {
    /// `[chunks, n, group_len]`.
    quants: Value,
    /// `[chunks, 1, n]`.
    scales: Value,
    /// `[chunks, 1, n]`.
    offsets: Option<Value>,
}

impl Weight {
    fn new(blocks: Constant) -> Result<Self> {
        let format = block_format(blocks.ty())?;
        let n = blocks.ty().shape()[0];
        let k = blocks.ty().row_len();
        let chunks = k.div_ceil(INT8_CHUNK);
        Ok(Self { blocks, format, n, k, chunks, group_len: format.coding().group_len })
    }

    fn unpack(&self, g: &mut Graph) -> Result<Vec<Groups>> {
        let quant = |format: BlockFormat, bytes: &[u8], index| format.quant(bytes, index).into();
        let scale =
            |format: BlockFormat, bytes: &[u8], index| format.scale_and_offset(bytes, index).0;
        let offset = |format: BlockFormat, bytes: &[u8], index| {
            format.scale_and_offset(bytes, index).1.unwrap_or_default()
        };
        let quants_type = TensorType::new(DType::BF16, [self.chunks, self.n, self.group_len])?;
        let scales_type = TensorType::new(F32, [self.chunks, 1, self.n])?;

        let mut groups = Vec::new();
        for start in (0..self.k.min(INT8_CHUNK)).step_by(self.group_len) {
            let has_offset = self.format.coding().has_offset;
            groups.push(Groups {
                quants: g.constant(self.field("quants", start, &quants_type, quant)),
                scales: g.constant(self.field("scales", start, &scales_type, scale)),
                offsets: has_offset
                    .then(|| g.constant(self.field("offsets", start, &scales_type, offset))),
            });
        }
        Ok(groups)
    }

    /// A constant of what `read` gives for the elements from `start` on, in each chunk of each row.
    fn field(
        &self,
        name: &str,
        start: usize,
        ty: &TensorType,
        read: impl Fn(BlockFormat, &[u8], usize) -> f32 + Send + Sync + 'static,
    ) -> Constant {
        let &Self { format, n, k, chunks, .. } = self;
        let len = ty.len() / (chunks * n);
        let result = ty.clone();
        self.blocks.derived(format!("{name} from {start}"), ty.clone(), move |blocks| {
            let mut values = vec![0.0; result.len()];
            for (first, values) in (start..k).step_by(INT8_CHUNK).zip(values.chunks_mut(n * len)) {
                for (row, values) in values.chunks_mut(len).enumerate() {
                    for (index, value) in (row * k + first..).zip(values) {
                        *value = read(format, blocks.bytes(), index);
                    }
                }
            }
            Tensor::new(result.shape(), &values)?.to_dtype(result.dtype())
        })
    }
}

/// The quants of `x`, and its steps, for blocks along its last axis.
fn quantise(g: &mut Graph, x: Value) -> Result<(Value, Value)> {
    let magnitudes = g.abs(x)?;
    let largest =
        g.op("max", &[magnitudes], &Attrs::new().with("axis", -1).with("keepdims", true))?;
    let steps = expression!(g, div(largest, 127.0));
    let v = g.div(x, steps)?;
    let clamped = expression!(g, select(equal(v, v), minimum(maximum(v, [-127.0f32]), 127.0), 0.0));
    let quants = expression!(g, sub(add(clamped, [ROUNDER]), [ROUNDER]));
    Ok((quants, steps))
}

/// From `[rows, chunks, positions, len]` to a `[chunks, rows, len]` for each of the first `count` positions.
fn by_position(g: &mut Graph, x: Value, shape: [usize; 4], count: usize) -> Result<Vec<Value>> {
    let [rows, chunks, _, len] = shape;
    let x = g.reshape(x, &shape)?;
    let x = g.transpose(x, &[2, 1, 0, 3])?;
    let mut parts = Vec::new();
    for position in 0..count as i64 {
        let part = g.slice(x, 0, position, position + 1)?;
        parts.push(g.reshape(part, &[chunks, rows, len])?);
    }
    Ok(parts)
}

fn multiply(g: &mut Graph, mut x: Value, weight: &Weight, groups: &[Groups]) -> Result<Value> {
    let &Weight { n, k, chunks, group_len, .. } = weight;
    let rows = g.ty(x)?.shape()[0];
    if !k.is_multiple_of(INT8_CHUNK) {
        let padding = g.full(&[rows, chunks * INT8_CHUNK - k], 0.0)?;
        x = g.concat(&[x, padding], 1)?;
    }
    let blocks = INT8_CHUNK / INT8_BLOCK;
    let groups_per_block = INT8_BLOCK / group_len;
    let x = g.reshape(x, &[rows, chunks, blocks, INT8_BLOCK])?;
    let (quants, steps) = quantise(g, x)?;
    let quants =
        by_position(g, quants, [rows, chunks, INT8_CHUNK / group_len, group_len], groups.len())?;
    let steps = by_position(g, steps, [rows, chunks, blocks, 1], groups.len() / groups_per_block)?;

    let mut chunk_sums = g.scalar(0.0f32);
    for (position, group) in groups.iter().enumerate() {
        let integers = g.op(
            "matmul",
            &[quants[position], group.quants],
            &Attrs::new().with("transpose_b", true),
        )?;
        let mut products = g.mul(integers, group.scales)?;
        if let Some(offsets) = group.offsets {
            let sums = g.op(
                "sum",
                &[quants[position]],
                &Attrs::new().with("axis", -1).with("keepdims", true),
            )?;
            products = g.fma(sums, offsets, products)?;
        }
        chunk_sums = g.fma(products, steps[position / groups_per_block], chunk_sums)?;
    }

    // Scattering every chunk to the only row of a table adds them in ascending order.
    let totals = g.full(&[1, rows, n], 0.0)?;
    let ids = g.full(&[chunks], 0)?;
    let totals = g.scatter_add(totals, ids, chunk_sums)?;
    g.reshape(totals, &[rows, n])
}

register_op!(LinearInt8);
