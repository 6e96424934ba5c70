//! Rows alone and in chunks, against the whole batch.
//!
//! A case may declare its batch axis, and others are guessed. Either is used only if the op itself gives the part the
//! bits that it has in the whole.

use std::ops::Range;

use isobit_core::{Attrs, Result, Tensor};

use super::Runner;
use crate::Example;
use crate::checks::{Trial, Verdict, expect_bits};
use crate::example::Batch;

const CHUNK_ROWS: usize = 7;

/// Some rows of an example.
pub(super) struct Part {
    example: Example,
    /// The axis of the outputs that the rows lie along, and its size in the whole.
    axis: usize,
    all_rows: usize,
    rows: Range<usize>,
}

impl Runner<'_> {
    /// Only ordinary data shows that a guess is wrong.
    pub(super) fn parts(
        &self,
        trial: &Trial<'_>,
        exact: &[Tensor],
        is_ordinary: bool,
    ) -> Result<Vec<Part>> {
        let whole = &trial.example;
        let is_as_declared = self.check.interface.fixed.iter().next().is_none();
        let mut batches =
            Vec::from_iter(whole.batch.clone().filter(|_| is_ordinary || is_as_declared));
        for guess in guesses(whole, &exact[0]).into_iter().filter(|_| is_ordinary) {
            if !batches.contains(&guess) {
                batches.push(guess);
            }
        }

        let mut parts = Vec::new();
        for batch in batches {
            let Some(&all_rows) = exact[0].shape().get(batch.output).filter(|&&rows| rows > 1)
            else {
                continue;
            };
            for rows in ranges(all_rows) {
                let Ok(Some(part)) = self
                    .cut_inputs(whole, &batch, &rows)
                    .map_err(Into::into)
                    .and_then(|part| self.fitted(part))
                else {
                    continue;
                };
                let expected = self.cut_all(exact, batch.output, &rows);
                if expected
                    .is_ok_and(|expected| self.exact(&part).is_ok_and(|found| found == expected))
                {
                    parts.push(Part { example: part.example, axis: batch.output, all_rows, rows });
                }
            }
        }
        Ok(parts)
    }

    fn cut_inputs(&self, whole: &Example, batch: &Batch, rows: &Range<usize>) -> Result<Example> {
        let mut part = whole.clone();
        for &(input, axis) in &batch.inputs {
            part.inputs[input] = self.cut(&whole.inputs[input], axis, rows)?;
        }
        Ok(part)
    }

    fn cut_all(&self, tensors: &[Tensor], axis: usize, rows: &Range<usize>) -> Result<Vec<Tensor>> {
        tensors.iter().map(|tensor| self.cut(tensor, axis, rows)).collect()
    }

    fn cut(&self, tensor: &Tensor, axis: usize, rows: &Range<usize>) -> Result<Tensor> {
        let attrs = Attrs::new().with("axis", axis).with("start", rows.start).with("end", rows.end);
        let sliced = self.reference.eval("slice", std::slice::from_ref(tensor), &attrs)?;
        sliced[0].to_dtype(tensor.dtype())
    }
}

/// The last row and the first alone, and three uneven runs that cover every row.
fn ranges(rows: usize) -> Vec<Range<usize>> {
    let start = rows / 3;
    let end = rows.min(start + CHUNK_ROWS);
    let mut ranges = Vec::new();
    for range in [rows - 1..rows, 0..1, 0..start, start..end, end..rows] {
        if (1..rows).contains(&range.len()) && !ranges.contains(&range) {
            ranges.push(range);
        }
    }
    ranges
}

/// The first axis of the first input, that of every input of the same length, and the rows of a matrix.
fn guesses(example: &Example, output: &Tensor) -> Vec<Batch> {
    let Some((first, _)) = example.inputs.split_first() else { return Vec::new() };
    let length = first.shape().first();
    let inputs = example.inputs.iter().enumerate();
    let alike = inputs.filter(|(_, input)| input.shape().first() == length);
    let mut guesses = vec![
        Batch { inputs: vec![(0, 0)], output: 0 },
        Batch { inputs: alike.map(|(number, _)| (number, 0)).collect(), output: 0 },
    ];
    if let (rank @ 2.., output_rank @ 2..) = (first.ty().rank(), output.ty().rank()) {
        let is_transposed = example.attrs.get("transpose_a") == Ok(true);
        let axis = rank - 2 + usize::from(is_transposed);
        let mut inputs = vec![(0, axis)];
        // Attention has a count of keys for each query.
        if let [_, _, _, counts] = &example.inputs[..] {
            inputs.extend(counts.ty().rank().checked_sub(1).map(|axis| (3, axis)));
        }
        guesses.push(Batch { inputs, output: output_rank - 2 });
    }
    guesses
}

impl Part {
    pub(super) fn check(&self, runner: &Runner<'_>, whole: &[Tensor]) -> Verdict {
        let Self { example, axis, all_rows, rows } = self;
        let expected = runner.cut_all(whole, *axis, rows)?;
        let got = runner.outputs(example, &expected)?;
        let (check, which) = match rows.len() {
            1 => ("batch", format!("row {}", rows.start)),
            _ => ("chunking", format!("rows {} to {}", rows.start, rows.end - 1)),
        };
        expect_bits(check, &got, &expected).map_err(|miss| {
            miss.during(format_args!("{which} of axis {axis} alone, against a batch of {all_rows}"))
        })
    }
}
