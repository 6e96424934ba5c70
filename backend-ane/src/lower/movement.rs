//! The ops that only move elements.

use isobit_core::{Call, Result};
use isobit_ops::shape::{self, SliceRange};

use super::{Feed, Lowerer, Operand};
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
        let (rank, step) = (x.shape.len(), if len > 1 { step } else { 1 });
        let (begin, end, stride) = (
            at_axis(&vec![0; rank], start),
            at_axis(&x.shape, start + (len - 1) * step + 1),
            at_axis(&vec![1; rank], step),
        );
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
pub(super) fn keep(_: &mut Lowerer, _: &Call, inputs: &[Operand]) -> Result<Operand> {
    Ok(inputs[0].clone())
}

pub(super) fn transpose(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let x = l.plain(&inputs[0])?;
    Ok(Operand::plain(l.transpose(&x, &shape::permutation(call)?)))
}

pub(super) fn slice(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let (x, range) = (l.plain(&inputs[0])?, SliceRange::of(call)?);
    Ok(Operand::plain(l.slice(&x, range.axis, range.start, range.len, range.step)))
}

pub(super) fn concat(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let parts = inputs.iter().map(|input| l.plain(input)).collect::<Result<Vec<_>>>()?;
    Ok(Operand::plain(l.concat(&parts, shape::axis_of(call)?)))
}

pub(super) fn gather(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let ((_, rows, width), count) = (shape::around(&inputs[0].shape, 0), call.inputs()[1].len());
    let (table, ids) =
        (l.shaped(&inputs[0], &[rows, width])?, l.feed(&inputs[1], Feed::Rows(rows), &[count])?);
    let args = [
        ("x", Arg::Var(&table)),
        ("indices", Arg::Var(&ids)),
        ("axis", Arg::Int(0)),
        ("batch_dims", Arg::Int(0)),
        ("validate_indices", Arg::Bool(false)),
    ];
    let found = Operand::plain(l.mil.op("gather", &args, &[count, width]));
    Ok(l.view(&found, call.outputs()[0].shape()))
}

pub(super) fn write_objection(call: &Call) -> Option<&'static str> {
    (call.inputs()[1].shape()[shape::axis_of(call).ok()?] != 1)
        .then_some("it writes one position at a time")
}

/// By a one-hot mask, since a slice that moves would send the cache to the CPU.
pub(super) fn write(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let (target, part, axis) = (l.plain(&inputs[0])?, l.plain(&inputs[1])?, shape::axis_of(call)?);
    let along: Vec<usize> = target
        .shape
        .iter()
        .enumerate()
        .map(|(own, &size)| if own == axis { size } else { 1 })
        .collect();
    let slot = l.feed(&inputs[2], Feed::OneHot, &along)?;
    if l.is_finite {
        let others = l.others(&slot);
        let (kept, new) = (l.binary("mul", &target, &others)?, l.binary("mul", &part, &slot)?);
        return l.binary("add", &kept, &new).map(Operand::plain);
    }
    Ok(Operand::plain(l.select(&slot, Arg::Var(&part), Arg::Var(&target), &target.shape)))
}
