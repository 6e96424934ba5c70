//! Linear layers that share their input, and the transpose of one. Sizes are `m`, `k` in units of the longest block, and `n`.

use isobit_core::DType::{self, BF16, F16, F32, Q4_0, Q4K, Q6K, Q8_0};
use isobit_core::Result;

use crate::{Cases, Draw, Example};

const GATED: &str = "silu(0);mul(2,1)";

pub(super) fn cases() -> Vec<Cases> {
    let mut cases = vec![
        side_by_side("bf16", &[BF16; 3], false)
            .model_shapes([[1, 160, 70], [19, 160, 40]])
            .edges([[2, 0, 3], [0, 8, 3], [3, 8, 1], [32, 8, 9], [33, 8, 9], [129, 8, 9]])
            .limits([[17, 4240, 9]])
            .extended([[1, 4240, 300], [5, 131, 2100]])
            .up_to([40, 300, 90]),
        side_by_side("floats", &[F32, F16], false).extended([[1, 131, 83], [7, 131, 83]]),
        side_by_side("blocks", &[Q4K, Q6K], false).extended([[1, 3, 70], [7, 3, 70]]),
        side_by_side("int8", &[Q4K, Q8_0], true).model_shapes([[1, 3, 70]]).extended([[7, 3, 70]]),
        chained("residual", &[BF16], false, "add(1,0)", 1)
            .model_shapes([[1, 160, 70], [19, 160, 40]])
            .edges([[2, 0, 3], [0, 8, 3], [33, 8, 9], [129, 8, 9]])
            .limits([[17, 4240, 9]])
            .up_to([40, 300, 90]),
        chained("gated", &[BF16; 2], false, GATED, 0)
            .model_shapes([[1, 160, 70], [19, 160, 40]])
            .limits([[17, 4240, 9]])
            .up_to([40, 300, 90]),
        chained("operands", &[F32; 2], false, "add(0,2);relu(4);fma(5,1,3)", 2)
            .extended([[1, 131, 83], [7, 131, 83]]),
        chained("blocks", &[Q4_0; 2], false, GATED, 0).extended([[1, 9, 70], [7, 9, 70]]),
        chained("int8", &[Q4_0; 2], true, "add(0,2);mul(3,1)", 1)
            .model_shapes([[3, 9, 70]])
            .extended([[1, 9, 70], [17, 150, 9]]),
    ];
    cases.extend([
        transposed("bf16", BF16, false)
            .model_shapes([[19, 160, 70]])
            .edges([[2, 0, 3], [0, 8, 3], [3, 8, 0], [3, 65, 1], [7, 17, 129]])
            .extended([[13, 131, 1400]])
            .up_to([40, 150, 200]),
        transposed("f16", F16, false).extended([[7, 131, 83]]),
        transposed("input-major", F32, true).edges([[7, 81, 129]]).extended([[7, 131, 700]]),
        transposed("q4_0", Q4_0, false).edges([[3, 11, 70]]).extended([[7, 19, 700]]),
        transposed("q4_k", Q4K, false).edges([[3, 2, 70]]).up_to([9, 2, 80]),
        transposed("q6_k", Q6K, false).up_to([9, 2, 80]),
    ]);
    cases
}

fn transposed(name: &str, dtype: DType, transpose_b: bool) -> Cases {
    Cases::new("linear_transpose", name, move |[m, units, n], draw| {
        let k = units * dtype.block_len();
        let shape = if transpose_b { [k, n] } else { [n, k] };
        let example = Example::new([draw.floats(&[m, n])?, draw.tensor(dtype, &shape)?]);
        Ok(example.constant(1).with("transpose_b", transpose_b).batched(&[(0, 0)], 0))
    })
}

/// `x` and the weights, each with `width(number)` rows.
fn operands(
    dtypes: &[DType],
    [m, units]: [usize; 2],
    width: impl Fn(usize) -> usize,
    draw: &mut Draw,
) -> Result<Example> {
    let k = units * dtypes.iter().map(|dtype| dtype.block_len()).max().unwrap_or(1);
    let mut example = Example::new([draw.floats(&[m, k])?]);
    for (number, &dtype) in dtypes.iter().enumerate() {
        example.inputs.push(draw.tensor(dtype, &[width(number), k])?);
        example = example.constant(1 + number);
    }
    Ok(example)
}

fn side_by_side(name: &str, dtypes: &'static [DType], int8: bool) -> Cases {
    Cases::new("linears", name, move |[m, units, n], draw| {
        let example = operands(dtypes, [m, units], |number| n.div_ceil(1 + number), draw)?;
        Ok(example.with("int8", int8).batched(&[(0, 0)], 0))
    })
}

/// The program's first operand has the output's shape, and a second is a bias.
fn chained(
    name: &str,
    dtypes: &'static [DType],
    int8: bool,
    program: &'static str,
    others: usize,
) -> Cases {
    Cases::new("linear_chain", name, move |[m, units, n], draw| {
        let mut example = operands(dtypes, [m, units], |_| n, draw)?;
        for other in 0..others {
            example.inputs.push(draw.floats(&[m, n][other..])?);
        }
        Ok(example.with("program", program).with("weights", dtypes.len()).with("int8", int8))
    })
}
