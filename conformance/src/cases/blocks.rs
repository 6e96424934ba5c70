//! Matmul, `linear_int8` and gather on GGUF blocks.

use isobit_core::{BlockFormat, DType, Result, Storage, Tensor, TensorType};

use crate::{Cases, Draw, Example};

const TIMED: [DType; 2] = [DType::Q8_0, DType::Q4K];

pub(super) fn cases() -> Vec<Cases> {
    let mut cases = Vec::new();
    for &dtype in DType::BLOCKS {
        cases.extend([matmul(dtype), gather(dtype), linear_int8(dtype)]);
        if let Storage::Block(format) = dtype.storage() {
            cases.push(saturating(format));
        }
    }
    cases.extend([int8_ties(), int8_ranks()]);
    cases
}

/// Sizes are the rows, the blocks along the inner axis, the columns, and whether `a` is transposed in batches.
fn matmul(dtype: DType) -> Cases {
    let long = 768 / dtype.block_len() + 1;
    Cases::new("matmul", dtype.name(), move |[m, blocks, n, transposed], draw| {
        let k = blocks * dtype.block_len();
        let a = if transposed == 1 { draw.floats(&[2, k, m])? } else { draw.floats(&[m, k])? };
        let example =
            Example::new([a, draw.tensor(dtype, &[n, k])?]).constant(1).with("transpose_b", true);
        Ok(if transposed == 1 {
            example.with("transpose_a", true)
        } else {
            example.batched(&[(0, 0)], 0)
        })
    })
    .sizes([[2, 2, 5, 0], [13, 1, 17, 0]])
    .edges([[3, 0, 4, 0], [14, 2, 13, 1], [1, long, 31, 0], [1, 1, 33, 0], [6, 3, 65, 0]])
    .model_shapes([[1, long, 130, 0], [13, long, 70, 0]])
    .extended([[1, long, 8257, 0], [521, long, 17, 0], [70, long, 260, 0], [2, 11 * long, 70, 0]])
    .timed(
        [1, 64]
            .map(|rows| [rows, 1024 / dtype.block_len(), 1024, 0])
            .into_iter()
            .filter(|_| TIMED.contains(&dtype)),
    )
    .thorough([[200, long, 1100, 0], [1, 4096 / dtype.block_len(), 4096, 0]])
}

fn int8_example(x: Tensor, weight: Tensor) -> Example {
    Example::new([x, weight]).constant(1)
}

/// Sizes are the rows, the blocks along the inner axis, and the columns.
fn linear_int8(dtype: DType) -> Cases {
    let long = 512 / dtype.block_len() + 1;
    let timed = [1, 64].map(|rows| [rows, 1024 / dtype.block_len(), 1024]);
    Cases::new("linear_int8", dtype.name(), move |[m, blocks, n], draw| {
        let k = blocks * dtype.block_len();
        let example = int8_example(draw.floats(&[m, k])?, draw.tensor(dtype, &[n, k])?);
        Ok(example.batched(&[(0, 0)], 0))
    })
    .sizes([[7, 2, 5]])
    .edges([[3, 0, 4], [1, long, 65]])
    .model_shapes([[13, long, 70]])
    // Tensor cores take tiles of 64 × 64, and store aligned rows as vectors.
    .limits([[131, long, 68 + dtype.size() % 4]])
    .extended([[1, long, 8257], [261, long, 17], [2, 11 * long, 70]])
    .timed(timed.into_iter().filter(|_| TIMED.contains(&dtype)))
    .thorough([[200, long, 1100], [1, 4096 / dtype.block_len(), 4096]])
}

/// Blocks whose scales are 1 and whose other bytes are one value in each row, so that all of a row's codes are alike.
fn uniform_codes(format: BlockFormat, shape: [usize; 2]) -> Result<Tensor> {
    const FILLS: [u8; 4] = [0xff, 0x00, 0x80, 0x7f];
    const F16_ONE: [u8; 2] = 0x3c00u16.to_le_bytes();
    let blocks_per_row = shape[1] / format.block_len();
    Tensor::filled_by(TensorType::new(format.dtype(), shape)?, |bytes| {
        for (index, block) in bytes.chunks_mut(format.block_bytes()).enumerate() {
            block.fill(FILLS[index / blocks_per_row % FILLS.len()]);
            block[format.multiplier_bytes()].fill(0x15);
            for &at in format.scale_offsets() {
                block[at..][..2].copy_from_slice(&F16_ONE);
            }
        }
        Ok(())
    })
}

/// Quants of ±127 against the largest and least codes, which overflow a sum that is kept in too few bits.
fn saturating(format: BlockFormat) -> Cases {
    let name = format!("{}_saturating", format.dtype().name());
    Cases::new("linear_int8", &name, move |[m, blocks, n], _| {
        let k = blocks * format.block_len();
        // The sign changes with the row, and in later rows with each element or each pair.
        let is_negative = |i: usize| [0, 1, i % 2, i / 2 % 2][i / k % 4] == 1;
        let x: Vec<f32> = (0..m * k).map(|i| if is_negative(i) { -1.0 } else { 1.0 }).collect();
        Ok(int8_example(Tensor::new([m, k], &x)?, uniform_codes(format, [n, k])?))
    })
    .edges([[7, 1, 4]])
}

/// Each block's step is a power of two, and its other values lie halfway between two quants.
fn int8_ties() -> Cases {
    Cases::new("linear_int8", "ties", |[m, blocks, n], draw: &mut Draw| {
        let k = blocks * 32;
        let mut x = Vec::new();
        for _ in 0..m * blocks {
            let step = [1.0, 0.25, 64.0][draw.below(3)];
            x.push(127.0 * step);
            x.extend((1..32).map(|_| (draw.below(254) as f32 - 126.5) * step));
        }
        Ok(int8_example(Tensor::new([m, k], &x)?, draw.tensor(DType::Q8_0, &[n, k])?))
    })
    .edges([[5, 3, 4]])
}

fn int8_ranks() -> Cases {
    Cases::new("linear_int8", "ranks", |[rank], draw| {
        let shape = [super::any_shape(rank.saturating_sub(1), draw)?, vec![64]].concat();
        Ok(int8_example(draw.floats(&shape)?, draw.tensor(DType::Q4_0, &[3, 64])?))
    })
    .edges([[1], [3], [4]])
}

/// Sizes are the table's rows, the blocks in each, and the number of indices.
fn gather(dtype: DType) -> Cases {
    Cases::new("gather", dtype.name(), move |[rows, blocks, ids], draw| {
        let table = draw.tensor(dtype, &[rows, blocks * dtype.block_len()])?;
        Ok(Example::new([table, draw.indices(&[ids], -(rows as i32)..=rows as i32 - 1)?])
            .constant(0))
    })
    .sizes([[5, 2, 9]])
    .edges([[1, 1, 1], [17, 1, 20], [70, 3, 40]])
    .extended([[4100, 3, 521]])
    .timed((dtype == TIMED[0]).then_some([1024, 32, 128]))
}
