//! Lets a matmul read its operands as they lie: a transpose of the last two axes becomes a flag, and a 16-bit `b` is not
//! widened first. Rule 3 (dot product) does not depend on either, so no bit changes.
//!
//! The launches that made the operands stay, for [dead-code elimination](super::dead_code) to remove if they are unused.

use std::collections::HashMap;

use isobit_core::{Attrs, DType, Result, TensorType, Value};
use isobit_ops::shape::{self, IndexMap};

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

const TRANSPOSE_FLAGS: [&str; 2] = ["transpose_a", "transpose_b"];

pub(super) fn absorb(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    let mut producers: HashMap<Value, usize> = HashMap::new();
    for index in 0..schedule.launches.len() {
        if schedule.launches[index].op_name() == "matmul" {
            for operand in 0..2 {
                while let Some(&producer) = producers.get(&schedule.launches[index].inputs[operand])
                    && let Some(matmul) = bypass(selector, schedule, index, operand, producer)?
                {
                    schedule.launches[index] = matmul;
                }
            }
        }
        producers.extend(schedule.launches[index].outputs.iter().map(|&output| (output, index)));
    }
    Ok(())
}

/// The matmul at `index`, reading the input of `producer` in place of its output, if it can.
fn bypass(
    selector: &KernelSelector<'_>,
    schedule: &Schedule,
    index: usize,
    operand: usize,
    producer: usize,
) -> Result<Option<PlannedLaunch>> {
    let matmul = &schedule.launches[index];
    let producer = &schedule.launches[producer];
    let Some((ty, attrs)) = bypassed_operand(matmul, operand, producer)? else { return Ok(None) };
    let mut inputs: Vec<TypedValue<'_>> = matmul.typed_inputs().collect();
    inputs[operand] = TypedValue { value: producer.inputs[0], ty: &ty };
    let replacement = selector.replacement(&schedule.graph, matmul, "matmul", &inputs, &attrs)?;
    Ok(replacement.filter(|new| {
        selector.may_replace(matmul, new.kernel) && selector.may_replace(producer, new.kernel)
    }))
}

/// The type that the operand has before `producer`, and the matmul's attributes for reading that.
fn bypassed_operand(
    matmul: &PlannedLaunch,
    operand: usize,
    producer: &PlannedLaunch,
) -> Result<Option<(TensorType, Attrs)>> {
    let read = &matmul.call.inputs()[operand];
    let attrs = matmul.call.attrs().clone();
    match producer.op_name() {
        "cast" if operand == 1 && read.dtype() == DType::F32 => {
            let stored = producer.call.inputs()[0].dtype();
            let ty = TensorType::new(stored, read.shape())?;
            Ok(stored.is_narrow().then_some((ty, attrs)))
        }
        "transpose" => {
            let mut swap: Vec<usize> = (0..read.rank()).collect();
            swap.swap(read.rank() - 2, read.rank() - 1);
            let swapped: Vec<usize> = swap.iter().map(|&axis| read.shape()[axis]).collect();
            // There may be reshapes on either side, so the two are compared by where they move each element.
            let actual =
                index_map(producer.call.inputs()[0].shape(), &shape::permutation(&producer.call)?);
            if actual.axes() != index_map(&swapped, &swap).axes() {
                return Ok(None);
            }
            let flag = TRANSPOSE_FLAGS[operand];
            let is_transposed: bool = attrs.get(flag)?;
            Ok(Some((TensorType::new(read.dtype(), swapped)?, attrs.with(flag, !is_transposed))))
        }
        _ => Ok(None),
    }
}

fn index_map(shape: &[usize], permutation: &[usize]) -> IndexMap {
    let strides = shape::strides(shape);
    IndexMap::new(permutation.iter().map(|&axis| (shape[axis], strides[axis])))
}

#[cfg(test)]
mod tests;
