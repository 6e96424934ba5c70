//! The ops that only move elements.

use isobit_core::{Call, Result};
use isobit_ops::shape::{self, SliceRange};

use super::{HostInputKind, LoweredValue, Lowerer};
use crate::mil::{Arg, Var};

impl Lowerer {
    pub(super) fn slice(
        &mut self,
        x: &Var,
        axis: usize,
        start: usize,
        len: usize,
        step: usize,
    ) -> Var {
        let at_axis =
            |others: &[usize], own| [&others[..axis], &[own], &others[axis + 1..]].concat();
        let rank = x.shape.len();
        let step = if len > 1 { step } else { 1 };
        let begin = at_axis(&vec![0; rank], start);
        let end = at_axis(&x.shape, start + (len - 1) * step + 1);
        let stride = at_axis(&vec![1; rank], step);
        let none = Arg::Bools(&vec![false; rank]);
        let args = [
            ("x", Arg::Var(x)),
            ("begin", Arg::Ints(&begin)),
            ("end", Arg::Ints(&end)),
            ("stride", Arg::Ints(&stride)),
            ("begin_mask", none),
            ("end_mask", none),
            ("squeeze_mask", none),
        ];
        self.mil.op("slice_by_index", &args, &at_axis(&x.shape, len))
    }

    pub(super) fn concat(&mut self, parts: &[Var], axis: usize) -> Var {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        self.mil.op(
            "concat",
            &[
                ("values", Arg::Vars(parts)),
                ("axis", Arg::Int(axis)),
                ("interleave", Arg::Bool(false)),
            ],
            &shape,
        )
    }
}

/// A copy, or a cast: everything is fp16 already.
pub(super) fn identity(_: &mut Lowerer, _: &Call, inputs: &[LoweredValue]) -> Result<LoweredValue> {
    Ok(inputs[0].clone())
}

pub(super) fn transpose(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let x = lowerer.row_major(&inputs[0])?;
    Ok(LoweredValue::row_major(lowerer.transpose(&x, &shape::permutation(call)?)))
}

pub(super) fn slice(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let x = lowerer.row_major(&inputs[0])?;
    let range = SliceRange::of(call)?;
    Ok(LoweredValue::row_major(lowerer.slice(&x, range.axis, range.start, range.len, range.step)))
}

pub(super) fn concat(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let parts = inputs.iter().map(|input| lowerer.row_major(input)).collect::<Result<Vec<_>>>()?;
    Ok(LoweredValue::row_major(lowerer.concat(&parts, shape::axis_of(call)?)))
}

pub(super) fn gather(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let (_, rows, width) = shape::around(&inputs[0].shape, 0);
    let count = call.inputs()[1].len();
    let table = lowerer.shaped(&inputs[0], &[rows, width])?;
    let ids = lowerer.host_input(&inputs[1], HostInputKind::Rows(rows), &[count])?;
    let args = [
        ("x", Arg::Var(&table)),
        ("indices", Arg::Var(&ids)),
        ("axis", Arg::Int(0)),
        ("batch_dims", Arg::Int(0)),
        ("validate_indices", Arg::Bool(false)),
    ];
    let found = LoweredValue::row_major(lowerer.mil.op("gather", &args, &[count, width]));
    Ok(lowerer.view(&found, call.outputs()[0].shape()))
}

pub(super) fn why_write_unsupported(call: &Call) -> Option<&'static str> {
    (call.inputs()[1].shape()[shape::axis_of(call).ok()?] != 1)
        .then_some("it writes one position at a time")
}

/// Writes through a one-hot mask, since a slice at a run-time position would send the KV cache to the CPU.
pub(super) fn write(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let target = lowerer.row_major(&inputs[0])?;
    let part = lowerer.row_major(&inputs[1])?;
    let axis = shape::axis_of(call)?;
    let along: Vec<usize> = target
        .shape
        .iter()
        .enumerate()
        .map(|(own, &size)| if own == axis { size } else { 1 })
        .collect();
    let slot = lowerer.host_input(&inputs[2], HostInputKind::OneHot, &along)?;
    if lowerer.assumes_finite {
        let others = lowerer.complement(&slot);
        let kept = lowerer.binary("mul", &target, &others)?;
        let new = lowerer.binary("mul", &part, &slot)?;
        return lowerer.binary("add", &kept, &new).map(LoweredValue::row_major);
    }
    Ok(LoweredValue::row_major(lowerer.select(
        &slot,
        Arg::Var(&part),
        Arg::Var(&target),
        &target.shape,
    )))
}
