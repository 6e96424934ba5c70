//! The part of a large product that is furthest from the exact result.
//!
//! An interval costs some hundred times what its multiply-adds do. So at a user's sizes, every element is compared
//! with the exact result, and intervals are computed for the rows and columns that differ most: half by
//! their absolute difference, and half by their relative one, which finds small values that are wrong beside large
//! ones.

use isobit_core::{Call, Result, Tensor, TensorType};

use crate::Example;

/// How many of each are taken by each measure.
const ROWS: usize = 4;
const COLUMNS: usize = 16;
const QUERIES: usize = 1;

/// A smaller call whose outputs are some of a larger one's.
pub(crate) struct Excerpt {
    pub(crate) example: Example,
    /// For each element of its output, the index in the larger output.
    pub(crate) elements: Vec<usize>,
}

/// An axis along which outputs are independent. Axes are counted back from the end, so the last is 1.
struct Independent {
    output_axis: usize,
    /// Each input that has the axis, and which of its axes that is.
    inputs: Vec<(usize, usize)>,
    kept: usize,
}

impl Excerpt {
    /// `None` for an op whose intervals cost no more than a pass over its elements.
    pub(crate) fn of_worst(
        call: &Call,
        whole: &Example,
        got: &Tensor,
        exact: &Tensor,
    ) -> Result<Option<Self>> {
        let axes = match call.op().name() {
            "matmul" => {
                let rows = if call.attr("transpose_a")? { 1 } else { 2 };
                let columns = if call.attr("transpose_b")? { 2 } else { 1 };
                vec![
                    Independent { output_axis: 2, inputs: vec![(0, rows)], kept: ROWS },
                    Independent { output_axis: 1, inputs: vec![(1, columns)], kept: COLUMNS },
                ]
            }
            "linear_int8" => vec![
                Independent { output_axis: 2, inputs: vec![(0, 2)], kept: ROWS },
                Independent { output_axis: 1, inputs: vec![(1, 2)], kept: COLUMNS },
            ],
            "add_products" => vec![
                Independent { output_axis: 2, inputs: vec![(0, 2), (1, 1)], kept: ROWS },
                Independent { output_axis: 1, inputs: vec![(0, 1), (2, 1)], kept: COLUMNS },
            ],
            "attention" => {
                vec![Independent { output_axis: 2, inputs: vec![(0, 2), (3, 1)], kept: QUERIES }]
            }
            "paged_attention" => {
                let mut inputs = vec![(0, 3), (3, 1)];
                match call.inputs()[4].shape()[0] {
                    1 => {}
                    tables if tables == got.shape()[0] => inputs.push((4, 2)),
                    _ => return Ok(None),
                }
                vec![Independent { output_axis: 3, inputs, kept: QUERIES }]
            }
            "conv" if call.attr::<usize>("groups")? == 1 => {
                let rank = got.shape().len();
                vec![
                    Independent { output_axis: rank, inputs: vec![(0, rank)], kept: 1 },
                    Independent { output_axis: rank - 1, inputs: vec![(1, rank)], kept: 1 },
                ]
            }
            _ => return Ok(None),
        };

        let mut example = whole.clone();
        let numbers: Vec<i32> = (0..got.ty().len() as i32).collect();
        let mut elements = Tensor::new(got.shape(), &numbers)?;
        for Independent { output_axis, inputs, kept } in axes {
            let mut places = worst_places(got, exact, output_axis, kept, |_| 1.0)?;
            places.extend(worst_places(got, exact, output_axis, kept, f32::abs)?);
            places.sort();
            places.dedup();
            elements = take(&elements, output_axis, &places)?;
            for (input, axis) in inputs {
                example.inputs[input] = take(&example.inputs[input], axis, &places)?;
            }
        }
        let elements = elements.values::<i32>()?.iter().map(|&index| index as usize).collect();
        Ok(Some(Self { example, elements }))
    }
}

/// The `count` places along an axis that hold the largest differences, each over `scale` of the exact value.
fn worst_places(
    got: &Tensor,
    exact: &Tensor,
    axis_from_end: usize,
    count: usize,
    scale: fn(f32) -> f32,
) -> Result<Vec<usize>> {
    let axis = got.shape().len() - axis_from_end;
    let inner: usize = got.shape()[axis + 1..].iter().product();
    let mut worst = vec![0.0f32; got.shape()[axis]];
    let runs = got.values::<f32>()?.chunks(inner).zip(exact.values::<f32>()?.chunks(inner));
    for (place, (got, exact)) in (0..worst.len()).cycle().zip(runs) {
        for (got, exact) in
            got.iter().zip(exact).filter(|(got, exact)| got.to_bits() != exact.to_bits())
        {
            let difference = (got - exact).abs() / scale(*exact);
            worst[place] =
                worst[place].max(if difference.is_nan() { f32::INFINITY } else { difference });
        }
    }
    let mut places: Vec<usize> = (0..worst.len()).collect();
    places.sort_by(|&a, &b| worst[b].total_cmp(&worst[a]));
    places.truncate(count);
    Ok(places)
}

/// The slices at these places along an axis, in the tensor's own type.
fn take(tensor: &Tensor, axis_from_end: usize, places: &[usize]) -> Result<Tensor> {
    let mut shape = tensor.shape().to_vec();
    let axis = shape.len() - axis_from_end;
    let len = std::mem::replace(&mut shape[axis], places.len());
    let outer: usize = shape[..axis].iter().product();
    let slice_bytes = tensor.bytes().len() / (outer * len).max(1);
    let mut bytes = Vec::new();
    for run in 0..outer {
        for place in places {
            bytes.extend(&tensor.bytes()[(run * len + place) * slice_bytes..][..slice_bytes]);
        }
    }
    Tensor::from_bytes(TensorType::new(tensor.dtype(), shape)?, &bytes)
}
