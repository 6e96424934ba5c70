//! Small inputs that other runtimes have got wrong, with answers worked out without the reference.
//!
//! Each runs as given and again repeated along a new first axis, since small inputs miss fast paths.

use isobit_core::{Attrs, DType, Error, Graph, Reason, Result, Tensor};
use isobit_ops::Ops;
use isobit_ops::host::RopeTable;
use isobit_runtime::Device;

use super::{Miss, Verdict, expect_bits};
use crate::oracle::{Mismatch, numbers};

const COPIES: [usize; 4] = [2, 8, 33, 700];

struct Known {
    name: &'static str,
    op: &'static str,
    attrs: Attrs,
    inputs: Vec<Tensor>,
    /// The inputs that are repeated.
    repeated: &'static [usize],
    /// The op's last output.
    answer: Tensor,
    /// Half a unit in the last digit, for an answer given in decimals. With 0, the bits must match.
    rounded_by: f64,
}

fn f(shape: &[usize], values: &[f32]) -> Result<Tensor> {
    Tensor::new(shape, values)
}

fn v(values: &[f32]) -> Result<Tensor> {
    Tensor::new([values.len()], values)
}

fn i(shape: &[usize], values: &[i32]) -> Result<Tensor> {
    Tensor::new(shape, values)
}

fn answers() -> Result<Vec<Known>> {
    let known = |name, op, inputs: &[Tensor], answer| Known {
        name,
        op,
        attrs: Attrs::new(),
        inputs: inputs.to_vec(),
        repeated: &[0],
        answer,
        rounded_by: 0.0,
    };
    let (nan, all) = (f32::NAN, Attrs::new());
    let column = |values: &[f32]| f(&[1, values.len(), 1], values);
    let attention = |name, inputs: &[Tensor], answer| Known {
        repeated: &[0, 1, 2],
        ..known(name, "attention", inputs, answer)
    };
    let (cos, sin) = RopeTable::new(2, 1e4)?.cos_sin(258)?;
    let at_257 = |table: Tensor| v(&table.values::<f32>()?[257..]);
    let nearly_one = 1.0 + 1.0 / 4096.0;
    Ok(vec![
        known(
            "an empty inner axis",
            "matmul",
            &[f(&[2, 0], &[])?, f(&[0, 3], &[])?],
            f(&[2, 3], &[0.0; 6])?,
        ),
        known("overflow inside tanh", "tanh", &[v(&[45.0, -45.0, 89.0])?], v(&[1.0, -1.0, 1.0])?),
        Known {
            attrs: all.clone().with("approximate", "tanh"),
            ..known("overflow inside GELU", "gelu", &[v(&[11.0, -11.0])?], v(&[11.0, -0.0])?)
        },
        Known {
            rounded_by: 5e-41,
            ..known("overflow inside sigmoid", "sigmoid", &[v(&[-100.0, 100.0])?], v(&[0.0, 1.0])?)
        },
        attention(
            "no visible key",
            &[column(&[1.0; 2])?, column(&[1.0; 2])?, column(&[2.0, 4.0])?, i(&[2], &[2, 0])?],
            column(&[3.0, 0.0])?,
        ),
        attention(
            "NaN in a visible key",
            &[column(&[1.0; 3])?, column(&[1.0, nan])?, column(&[2.0, 4.0])?, i(&[3], &[2, 1, 0])?],
            column(&[nan, 2.0, 0.0])?,
        ),
        attention(
            "NaN in a hidden value",
            &[column(&[1.0; 2])?, column(&[1.0; 2])?, column(&[2.0, nan])?, i(&[2], &[1, 2])?],
            column(&[2.0, nan])?,
        ),
        Known {
            attrs: all.clone().with("causal", true),
            ..attention(
                "a causal mask with a cache",
                &[column(&[1.0; 2])?, column(&[1.0; 3])?, column(&[3.0, 6.0, 9.0])?],
                column(&[4.5, 6.0])?,
            )
        },
        attention(
            "grouped heads",
            &[f(&[4, 1, 1], &[1.0; 4])?, f(&[2, 1, 1], &[1.0; 2])?, f(&[2, 1, 1], &[10.0, 20.0])?],
            f(&[4, 1, 1], &[10.0, 10.0, 20.0, 20.0])?,
        ),
        known(
            "a narrow accumulator in a norm",
            "rms_norm",
            &[v(&[300.0, -300.0])?.to_dtype(DType::F16)?, v(&[1.0; 2])?],
            v(&[1.0, -1.0])?,
        ),
        known(
            "narrow inputs to a product",
            "matmul",
            &[v(&[nearly_one; 2])?, f(&[2, 2], &[1.0, 0.0, 0.0, 1.0])?.to_dtype(DType::F16)?],
            v(&[nearly_one; 2])?,
        ),
        Known {
            rounded_by: 5e-6,
            ..known(
                "cancellation in a variance",
                "layer_norm",
                &[v(&[10_000.0, 10_001.0])?, v(&[1.0; 2])?, v(&[0.0; 2])?],
                v(&[-0.99998, 0.99998])?,
            )
        },
        known("NaN in max", "max", &[v(&[1.0, nan, 2.0])?], Tensor::scalar(nan)),
        known("NaN in argmax", "argmax", &[v(&[1.0, nan, 2.0])?], Tensor::scalar(1)),
        known("a maximum below zero", "max", &[v(&[-3.0, -2.0])?], Tensor::scalar(-2.0)),
        known(
            "signed zeros in max",
            "max",
            &[f(&[2, 2], &[-0.0, 0.0, 0.0, -0.0])?],
            v(&[0.0, 0.0])?,
        ),
        known(
            "signed zeros in min",
            "min",
            &[f(&[2, 2], &[-0.0, 0.0, 0.0, -0.0])?],
            v(&[-0.0, -0.0])?,
        ),
        Known {
            attrs: all.clone().with("k", 2),
            ..known("ties", "top_k", &[v(&[5.0, 7.0, 7.0, 7.0])?], i(&[2], &[1, 2])?)
        },
        Known {
            rounded_by: 5e-7,
            ..known(
                "RoPE at position 257",
                "rope",
                &[v(&[1.0, 0.0])?, at_257(cos)?, at_257(sin)?],
                v(&[0.819306, -0.573357])?,
            )
        },
        Known {
            repeated: &[1],
            ..known(
                "negative indices",
                "gather",
                &[v(&[10.0, 20.0, 30.0])?, i(&[2], &[-1, -3])?],
                v(&[30.0, 10.0])?,
            )
        },
        known(
            "the order of a dot product",
            "matmul",
            &[v(&[1e8, 1.0, -1e8, 1.0])?, v(&[1.0; 4])?],
            Tensor::scalar(1.0),
        ),
        known("the order of a sum", "sum", &[v(&[1e8, 1.0, -1e8, 1.0])?], Tensor::scalar(2.0)),
        known(
            "a subnormal result of fma",
            "fma",
            &[0x9700_0800, 0x1cff_f001, 0x0001_0002]
                .map(|bits| Tensor::scalar(f32::from_bits(bits))),
            Tensor::scalar(f32::from_bits(0x0001_0001)),
        ),
        known(
            "a product that rounds up to normal",
            "mul",
            &[v(&[f32::MIN_POSITIVE])?, v(&[1.0f32.next_down()])?],
            v(&[f32::MIN_POSITIVE])?,
        ),
        Known {
            attrs: all.with("dtype", DType::I32),
            ..known(
                "floats to integers",
                "cast",
                &[v(&[nan, 3e9, -3e9, -1.9])?],
                i(&[4], &[0, i32::MAX, i32::MIN, -1])?,
            )
        },
    ])
}

fn repeat(tensor: &Tensor, copies: Option<usize>) -> Result<Tensor> {
    let shape: Vec<usize> = copies.into_iter().chain(tensor.shape().iter().copied()).collect();
    Tensor::from_bytes(
        isobit_core::TensorType::new(tensor.dtype(), shape)?,
        &tensor.bytes().repeat(copies.unwrap_or(1)),
    )
}

pub(crate) fn check(device: &Device) -> Verdict<usize> {
    let answers = answers()?;
    for (known, copies) in answers.iter().flat_map(|known| {
        COPIES.map(Some).into_iter().chain([None]).map(move |copies| (known, copies))
    }) {
        let input = |(i, tensor)| repeat(tensor, copies.filter(|_| known.repeated.contains(&i)));
        let inputs = known.inputs.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
        let (outputs, expected) =
            (device.eval(known.op, &inputs, &known.attrs)?, repeat(&known.answer, copies)?);
        let got = &outputs[outputs.len() - 1];
        if got.ty() != expected.ty() {
            return Err(Miss::Failed(
                known.name,
                format!("the output is {}, not {}", got.ty(), expected.ty()),
            ));
        } else if known.rounded_by == 0.0 {
            expect_bits(known.name, std::slice::from_ref(got), &[expected])?;
        } else if let Some(index) = numbers(got)
            .iter()
            .zip(numbers(&expected))
            .position(|(a, b)| a.is_nan() || (a - b).abs() > known.rounded_by)
        {
            return Err(Miss::Failed(
                known.name,
                Mismatch { output: 0, index, got, expected: &expected }.to_string(),
            ));
        }
    }
    check_aliasing(device)?;
    check_indices(device)?;
    Ok(answers.len() + 2)
}

fn check_aliasing(device: &Device) -> Verdict {
    for n in [2, 130] {
        let matrix = |element: &dyn Fn(usize, usize) -> usize| {
            f(&[n, n], &(0..n * n).map(|i| element(i / n, i % n) as f32).collect::<Vec<_>>())
        };
        let (input, expected) = (
            matrix(&|row, column| row * n + column + 1)?,
            matrix(&|row, column| (row + column) * (n + 1) + 2)?,
        );
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [n, n])?;
        let transposed = g.transpose(x, &[1, 0])?;
        let sum = g.add(x, transposed)?;
        g.output("sum", sum).and_then(|()| g.output("x", x))?;
        expect_bits(
            "x plus its transpose",
            &device.compile(&g)?.run(&[("x", &input)])?,
            &[expected, input],
        )?;
    }
    Ok(())
}

fn names_index(error: &Error, expected: i32) -> bool {
    matches!(error.reason(), Some(Reason::IndexOutOfRange { index, .. }) if *index == i64::from(expected))
}

/// An index out of range is an error, whether it is given or computed on the device.
fn check_indices(device: &Device) -> Verdict {
    for (index, computed) in [(-4, false), (3, false), (-4, true), (3, true), (i32::MAX, true)] {
        let mut g = Graph::new();
        let (table, given) =
            (g.constant(v(&[10.0, 20.0, 30.0])?), g.input("ids", DType::I32, [2])?);
        let ids = if computed { g.bitwise_or(given, given)? } else { given };
        let rows = g.gather(table, ids)?;
        g.output("rows", rows)?;
        match device.compile(&g)?.run(&[("ids", &i(&[2], &[0, index])?)]) {
            Err(error) if names_index(&error, index) => {}
            other => {
                return Err(Miss::Failed(
                    "an index out of range",
                    format!("index {index} gave {other:?}"),
                ));
            }
        }
    }
    Ok(())
}
