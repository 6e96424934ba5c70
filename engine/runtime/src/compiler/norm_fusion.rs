//! Finds `layer_norm` written out as its decomposition, as exports before ONNX's opset 17 have it, and launches it as
//! one op. Only the very same operations in the same order match, so no bit changes.
//!
//! The launches that it bypasses stay, for [dead-code elimination](super::dead_code) to remove if they are unused.

use std::collections::HashMap;

use isobit_core::{Attrs, DType, Result, Source, TensorType, Value};

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

pub(super) fn fuse(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    let producers = schedule
        .launches
        .iter()
        .enumerate()
        .map(|(index, launch)| (launch.outputs[0], index))
        .collect();
    for index in 0..schedule.launches.len() {
        let last = &schedule.launches[index];
        let ty = &last.call.outputs()[0];
        if last.op_name() != "add" || ty.dtype() != DType::F32 {
            continue;
        }
        let mut matcher = Matcher { schedule, producers: &producers, ty, visited: vec![last] };
        let Some(norm) = matcher.layer_norm(last) else { continue };
        let row = TensorType::new(DType::F32, [ty.row_len()])?;
        let inputs = [
            TypedValue { value: norm.x, ty },
            TypedValue { value: norm.weight, ty: &row },
            TypedValue { value: norm.bias, ty: &row },
        ];
        let attrs = Attrs::new().with("eps", norm.eps);
        if let Some(fused) =
            selector.replacement(&schedule.graph, last, "layer_norm", &inputs, &attrs)?
            && matcher.visited.iter().all(|launch| selector.may_replace(launch, fused.kernel))
        {
            schedule.launches[index] = fused;
        }
    }
    Ok(())
}

struct LayerNorm {
    x: Value,
    weight: Value,
    bias: Value,
    eps: f32,
}

/// Walks back from the last launch of a norm, whose result has the type `ty`.
struct Matcher<'a> {
    schedule: &'a Schedule,
    producers: &'a HashMap<Value, usize>,
    ty: &'a TensorType,
    visited: Vec<&'a PlannedLaunch>,
}

impl<'a> Matcher<'a> {
    fn layer_norm(&mut self, last: &'a PlannedLaunch) -> Option<LayerNorm> {
        let (scaled, bias) = self.with_parameter(last)?;
        let scaled = self.producer(scaled, "mul")?;
        let (normalised, weight) = self.with_parameter(scaled)?;
        let (centred, deviation) = self.with_statistic(normalised, "div")?;
        let shifted = self.producer(deviation, "sqrt")?.inputs[0];
        let shifted = self.producer(shifted, "add")?;
        let eps = self.scalar(shifted.inputs[1]).filter(|&eps| eps >= 0.0)?;
        let squares = self.mean_of(shifted.inputs[0])?;
        let squares = self.producer(squares, "mul")?;
        let (x, mean) = self.with_statistic(centred, "sub")?;
        let is_square = squares.inputs == [centred, centred]
            && squares.call.outputs()[0].len() == self.ty.len();
        (is_square && self.mean_of(mean)? == x).then_some(LayerNorm { x, weight, bias, eps })
    }

    fn producer(&mut self, value: Value, op: &str) -> Option<&'a PlannedLaunch> {
        let launch = &self.schedule.launches[*self.producers.get(&value)?];
        self.visited.push(launch);
        (launch.op_name() == op).then_some(launch)
    }

    /// The operands of a commutative launch on the whole tensor and on a parameter with one value for each column.
    fn with_parameter(&self, launch: &PlannedLaunch) -> Option<(Value, Value)> {
        let types = launch.call.inputs();
        let is_row = |ty: &TensorType| ty.len() == self.ty.row_len() && ty.row_len() == ty.len();
        let whole = (0..2).find(|&whole| types[whole] == *self.ty && is_row(&types[1 - whole]))?;
        Some((launch.inputs[whole], launch.inputs[1 - whole]))
    }

    /// The operands of the launch of `op` that made `value` from the whole tensor and from one value for each row.
    fn with_statistic(&mut self, value: Value, op: &str) -> Option<(Value, Value)> {
        let launch = self.producer(value, op)?;
        let types = launch.call.inputs();
        let column = isobit_ops::shape::resized(self.ty.shape(), self.ty.rank().checked_sub(1)?, 1);
        (types[0] == *self.ty && types[1].shape() == column)
            .then(|| (launch.inputs[0], launch.inputs[1]))
    }

    /// The tensor whose rows `mean` is `sum(row) / n` of.
    fn mean_of(&mut self, mean: Value) -> Option<Value> {
        let quotient = self.producer(mean, "div")?;
        let sum = self.producer(quotient.inputs[0], "sum")?;
        let rows = &sum.call.inputs()[0];
        let is_of_rows = rows.row_len() == self.ty.row_len() && rows.len() == self.ty.len();
        (is_of_rows && self.scalar(quotient.inputs[1])? == rows.row_len() as f32)
            .then_some(sum.inputs[0])
    }

    fn scalar(&self, value: Value) -> Option<f32> {
        match self.schedule.graph.source(value).ok()? {
            Source::Constant(constant) if constant.ty().len() == 1 => {
                Some(constant.load().ok()?.values().ok()?[0])
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
