//! Matmul and gather on GGUF blocks.

use isobit_core::DType;

use crate::{Cases, Example};

const TIMED: [DType; 2] = [DType::Q8_0, DType::Q4K];

pub(super) fn cases() -> Vec<Cases> {
    DType::BLOCKS.iter().flat_map(|&dtype| [matmul(dtype), gather(dtype)]).collect()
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
