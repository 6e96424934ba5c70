//! The elementwise ends of `matmul_chain` and `conv_chain`, and the cases of the first.

use isobit_core::DType::{self, BF16, Bool, F16, F32};
use isobit_core::Result;

use crate::{Cases, Draw, Example};

/// The shape of an operand.
#[derive(Clone, Copy)]
enum Extent {
    Bias,
    Whole,
    Scalar,
    /// The output's, without its last axis.
    Column,
    /// The output's last axis.
    Row,
}

const PROGRAMS: &[(&str, &[(Extent, DType)])] = {
    use Extent::*;
    &[
        ("add(0,1)", &[(Bias, F32)]),
        ("relu(0)", &[]),
        ("add(1,0);add(3,2);relu(4)", &[(Bias, F32), (Whole, F32)]),
        ("add(0,1);gelu(2)", &[(Bias, F32)]),
        ("mul(0,1);add(3,2)", &[(Scalar, F32), (Row, F32)]),
        ("add(0,1);relu(3);add(4,2)", &[(Column, F32), (Whole, F32)]),
        ("add(0,1);add(4,2);add(5,3)", &[(Row, F32), (Column, F32), (Scalar, F32)]),
        ("add(0,1);select(2,3,0)", &[(Bias, BF16), (Whole, Bool)]),
        ("add(0,0);sub(1,2)", &[(Row, F16)]),
    ]
};

/// How many endings [`add`] has.
pub(super) const EPILOGUES: usize = PROGRAMS.len();

/// Gives a product of this `shape` one of the endings, and that ending's operands.
pub(super) fn add(
    mut example: Example,
    shape: &[usize],
    bias: &[usize],
    ending: usize,
    draw: &mut Draw,
) -> Result<Example> {
    let (program, operands) = PROGRAMS[ending % EPILOGUES];
    let (outer, row) = shape.split_at(shape.len() - 1);
    for &(extent, dtype) in operands {
        let shape = match extent {
            Extent::Bias => bias.to_vec(),
            Extent::Whole => shape.to_vec(),
            Extent::Scalar => Vec::new(),
            Extent::Column => [outer, &[1]].concat(),
            Extent::Row => row.to_vec(),
        };
        example.inputs.push(draw.tensor(dtype, &shape)?);
    }
    Ok(example.with("program", program))
}

pub(super) fn cases() -> Vec<Cases> {
    vec![weights(F32), weights(BF16), batched()]
}

fn weights(dtype: DType) -> Cases {
    let cases = Cases::new("matmul_chain", dtype.name(), move |[m, k, n, ending], draw| {
        let inputs = [draw.floats(&[m, k])?, draw.tensor(dtype, &[n, k])?];
        let example = Example::new(inputs).with("transpose_b", true).constant(1);
        add(example, &[m, n], &[n], ending, draw)
    })
    .model_shapes([[1, 131, 83, 2], [27, 131, 19, 3]]);
    if dtype != F32 {
        return cases;
    }
    cases
        .sizes([[14, 9, 19, 2]])
        .model_shapes((0..EPILOGUES).flat_map(|ending| [[3, 5, 70, ending], [38, 5, 70, ending]]))
        .edges([[2, 0, 3, 2], [20, 0, 40, 3], [0, 4, 3, 0], [33, 4, 1, 5], [1, 1, 1, 6]])
        .limits([[13, 700, 66, 2], [2, 3, 2100, 3], [260, 9, 530, 3]])
        .extended((1..=130).map(|size| [1 + size % 40, 5, size, size]))
        .timed([[128, 384, 1536, 3]])
        .up_to([40, 200, 90, EPILOGUES])
}

/// The bits of `form` transpose the operands.
fn batched() -> Cases {
    Cases::new("matmul_chain", "batched", |[m, k, n, form, ending], draw| {
        let transpose_a = form & 1 == 1;
        let transpose_b = form & 2 == 2;
        let a = draw.floats(&if transpose_a { [2, 3, k, m] } else { [2, 3, m, k] })?;
        let b = draw.floats(&if transpose_b { [3, n, k] } else { [3, k, n] })?;
        let example =
            Example::new([a, b]).with("transpose_a", transpose_a).with("transpose_b", transpose_b);
        add(example, &[2, 3, m, n], &[2, 1, 1, n], ending, draw)
    })
    .sizes([[3, 7, 5, 2, 4]])
    .model_shapes((0..EPILOGUES).map(|ending| [2 + ending % 2 * 13, 9, 18, ending / 2, ending]))
}
