//! The gradients of a training step, which do not depend on how sequences are grouped into batches.
//!
//! A parameter's gradient is a sum over all the tokens of a batch, and one long sum would round differently for each
//! grouping. So each sequence's gradient is computed as if the sequence were alone, and those are added in ascending
//! order. Only parameters need that treatment: no op mixes the activations of different sequences, so their gradients
//! are computed for the whole batch at once.

use std::collections::HashMap;
use std::ops::Range;

use isobit_core::{Attrs, Graph, Node, Result, Source, Value, ensure};

use super::{BackwardPass, Frugal, zeros_like};
use crate::Ops;

/// The gradients of `losses`, an f32 `[sequences]`, for each parameter. One that no node reads has `None`.
///
/// With `totals`, each is that parameter's total plus every sequence's gradient. Without, it has each sequence's own,
/// along a new first axis. The nodes in each range of `recomputed` are computed again for the backward pass.
///
/// A node that reads a parameter must have the sequences along the first axis of its other inputs and of its outputs.
pub fn sequence_gradients(
    g: &mut Graph,
    losses: Value,
    parameters: &[Value],
    totals: Option<&[Value]>,
    recomputed: &[Range<usize>],
) -> Result<Vec<Option<Value>>> {
    let sequences = g.ty(losses)?.len();
    let nodes = 0..g.nodes().len();
    let parameter_numbers: HashMap<Value, usize> = parameters.iter().copied().zip(0..).collect();

    // The nodes that read each parameter, in descending order.
    let mut consumers = vec![Vec::new(); parameters.len()];
    for index in nodes.clone().rev() {
        for input in g.nodes()[index].inputs() {
            if let Some(&number) = parameter_numbers.get(input) {
                consumers[number].push(index);
                consumers[number].dedup();
            }
        }
    }

    // This pass gives gradients to the activations, but not to the parameters.
    let mut pass = BackwardPass::new(g, nodes.clone(), parameters);
    pass.requires_gradient.retain(|value| !parameter_numbers.contains_key(value));
    pass.gradients.insert(losses, g.full(&[sequences], 1.0)?);
    pass.frugal = Some(Frugal::default());
    let mut blocks = recomputed.iter().rev().peekable();
    let mut gradients = vec![None; parameters.len()];
    for index in nodes.rev() {
        if let Some(block) = blocks.next_if(|block| block.end == index + 1) {
            pass.frugal.get_or_insert_default().recompute(g, block.clone())?;
        }
        let node = g.nodes()[index].clone();
        // At a parameter's earliest consumer, the outputs of all its consumers have their final gradients.
        let inputs = node.inputs().iter();
        let mut ready: Vec<usize> =
            inputs.filter_map(|input| parameter_numbers.get(input).copied()).collect();
        ready.retain(|&number| consumers[number].last() == Some(&index));
        ready.dedup();
        for number in ready {
            g.set_label(&format!("{} gradient", node.label()));
            let mut uses = Vec::new();
            for &consumer in &consumers[number] {
                let node = g.nodes()[consumer].clone();
                if pass.reaches(&node) {
                    let inputs = pass.source_of_values(g, consumer).inputs().into();
                    uses.push(Use { node, inputs });
                }
            }
            let batch =
                SequenceBatch { pass: &pass, sequences, parameter_numbers: &parameter_numbers };
            gradients[number] = Some(match totals {
                Some(totals) => batch.accumulate(g, parameters[number], &uses, totals[number])?,
                None => batch.stack(g, parameters[number], &uses)?,
            });
        }
        pass.backpropagate(g, index, 0)?;
    }
    Ok(gradients)
}

/// A node that reads a parameter.
struct Use {
    node: Node,
    /// The node's inputs, or their recomputations.
    inputs: Vec<Value>,
}

/// A batch of sequences, part of the way through its backward pass.
struct SequenceBatch<'a> {
    /// The gradients of the activations.
    pass: &'a BackwardPass,
    sequences: usize,
    parameter_numbers: &'a HashMap<Value, usize>,
}

impl SequenceBatch<'_> {
    /// Gives `total` plus each sequence's gradient of a parameter. The parameter's `uses` are in descending order.
    fn accumulate(
        &self,
        g: &mut Graph,
        parameter: Value,
        uses: &[Use],
        mut total: Value,
    ) -> Result<Value> {
        if let Some([left, right]) = self.linear_operands(g, parameter, uses)? {
            return g.op("add_products", &[total, left, right], &Attrs::new());
        }
        for sequence in 0..self.sequences {
            let gradient = self.sequence_gradient(g, parameter, uses, sequence)?;
            total = g.add(total, gradient)?;
        }
        Ok(total)
    }

    /// Each sequence's gradient of a parameter, along a new first axis.
    fn stack(&self, g: &mut Graph, parameter: Value, uses: &[Use]) -> Result<Value> {
        if let Some(operands) = self.linear_operands(g, parameter, uses)? {
            return g.op("matmul", &operands, &Attrs::new().with("transpose_a", true));
        }
        let shape = [&[1], g.ty(parameter)?.shape()].concat();
        let mut gradients = Vec::new();
        for sequence in 0..self.sequences {
            let gradient = self.sequence_gradient(g, parameter, uses, sequence)?;
            gradients.push(g.reshape(gradient, &shape)?);
        }
        if let [only] = gradients[..] { Ok(only) } else { g.concat(&gradients, 0) }
    }

    /// If `parameter` is only the weight of one linear layer, `a` and `b` such that `a[s]ᵀ·b[s]` is the gradient of
    /// sequence s.
    fn linear_operands(
        &self,
        g: &mut Graph,
        parameter: Value,
        uses: &[Use],
    ) -> Result<Option<[Value; 2]>> {
        let [Use { node, inputs }] = uses else { return Ok(None) };
        let call = node.call();
        let is_linear = call.op().name() == "matmul"
            && !call.attr::<bool>("transpose_a")?
            && call.inputs().iter().all(|ty| ty.rank() == 2)
            && node.inputs()[1] == parameter
            && !self.is_parameter(node.inputs()[0]);
        if !is_linear {
            return Ok(None);
        }
        let x = inputs[0];
        let rows = self.rows_per_sequence(g, x)?;
        let dy = self.pass.gradient_or_zeros(g, node.outputs()[0])?;
        let x = g.reshape(x, &[self.sequences, rows, call.inputs()[0].row_len()])?;
        let dy = g.reshape(dy, &[self.sequences, rows, call.outputs()[0].row_len()])?;
        Ok(Some(if call.attr("transpose_b")? { [dy, x] } else { [x, dy] }))
    }

    /// One sequence's gradient of a parameter.
    ///
    /// Each use is built again on that sequence's rows, and differentiated. The rebuilt node itself runs only if the
    /// gradient's formula reads its output.
    fn sequence_gradient(
        &self,
        g: &mut Graph,
        parameter: Value,
        uses: &[Use],
        sequence: usize,
    ) -> Result<Value> {
        let mut sum = None;
        for Use { node, inputs: batch_inputs } in uses {
            let mut inputs = Vec::new();
            for &input in batch_inputs {
                inputs.push(self.sequence_rows(g, input, sequence)?);
            }
            let first_node = g.nodes().len();
            let outputs = g.apply(node.call().op(), &inputs, node.call().attrs())?;
            let nodes = first_node..g.nodes().len();

            let mut pass = BackwardPass::new(g, nodes.clone(), &[parameter]);
            if let Some(sum) = sum {
                pass.gradients.insert(parameter, sum);
            }
            for (&batch_output, output) in node.outputs().iter().zip(outputs) {
                let dy = self.pass.gradient_or_zeros(g, batch_output)?;
                pass.gradients.insert(output, self.sequence_rows(g, dy, sequence)?);
            }
            // A depth above 0 keeps the current label.
            for index in nodes.rev() {
                pass.backpropagate(g, index, 1)?;
            }
            sum = pass.gradients.get(&parameter).copied();
        }
        match sum {
            Some(sum) => Ok(sum),
            None => zeros_like(g, parameter),
        }
    }

    /// One sequence's rows of a value. Parameters and constants are the same for every sequence.
    fn sequence_rows(&self, g: &mut Graph, value: Value, sequence: usize) -> Result<Value> {
        if self.is_parameter(value) || matches!(g.source(value)?, Source::Constant(_)) {
            return Ok(value);
        }
        let rows = self.rows_per_sequence(g, value)? as i64;
        let start = sequence as i64 * rows;
        g.slice(value, 0, start, start + rows)
    }

    fn rows_per_sequence(&self, g: &Graph, value: Value) -> Result<usize> {
        let ty = g.ty(value)?;
        let splits = ty.shape().first().is_some_and(|rows| rows.is_multiple_of(self.sequences));
        ensure!(splits, "{ty} does not split into {} sequences", self.sequences);
        Ok(ty.shape()[0] / self.sequences)
    }

    fn is_parameter(&self, value: Value) -> bool {
        self.parameter_numbers.contains_key(&value)
    }
}
