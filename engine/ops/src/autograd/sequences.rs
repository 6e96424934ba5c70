//! The gradients of a training step: each sequence's as if it were alone, added in ascending order.

use std::collections::HashMap;

use isobit_core::{Attrs, Graph, Node, Result, Source, Value, ensure};

use super::Sweep;
use crate::Ops;

/// Adds the gradients of `losses`, an f32 `[sequences]`, to each parameter's entry in `totals`.
///
/// Activations pass back for all sequences at once, since no op mixes them. Only nodes from `first` on are
/// followed. One that reads a parameter has the sequences along the first axis of its other inputs and of its
/// outputs.
pub fn add_sequence_gradients(
    g: &mut Graph,
    first: usize,
    losses: Value,
    parameters: &[Value],
    totals: &mut [Option<Value>],
) -> Result<()> {
    let (sequences, nodes) = (g.ty(losses)?.len(), first..g.nodes().len());
    let numbers: HashMap<Value, usize> = parameters.iter().copied().zip(0..).collect();
    let mut consumers = vec![Vec::new(); parameters.len()];
    for index in nodes.clone().rev() {
        for input in g.nodes()[index].inputs() {
            if let Some(&number) = numbers.get(input) {
                consumers[number].push(index);
                consumers[number].dedup();
            }
        }
    }

    let mut sweep = Sweep::new(g, nodes.clone(), parameters);
    sweep.varying.retain(|value| !numbers.contains_key(value));
    sweep.sums.insert(losses, g.full(&[sequences], 1.0)?);
    for index in nodes.rev() {
        let node = g.nodes()[index].clone();
        let mut finished: Vec<usize> =
            node.inputs().iter().filter_map(|input| numbers.get(input).copied()).collect();
        finished.retain(|&number| consumers[number].last() == Some(&index));
        finished.dedup();
        for number in finished {
            g.set_label(&format!("{} gradient", node.label()));
            let uses = consumers[number].iter().map(|&index| g.nodes()[index].clone());
            let uses: Vec<Node> = uses.filter(|node| sweep.reaches(node)).collect();
            let batch = Batch { sweep: &sweep, sequences, numbers: &numbers };
            totals[number] = Some(batch.add(g, parameters[number], &uses, totals[number])?);
        }
        sweep.pass_back(g, index, 0)?;
    }
    Ok(())
}

struct Batch<'a> {
    sweep: &'a Sweep,
    sequences: usize,
    numbers: &'a HashMap<Value, usize>,
}

impl Batch<'_> {
    /// `total` plus each sequence's gradient of a parameter, whose `uses` are in descending order.
    fn add(
        &self,
        g: &mut Graph,
        parameter: Value,
        uses: &[Node],
        total: Option<Value>,
    ) -> Result<Value> {
        let shape = g.ty(parameter)?.shape().to_vec();
        if let [node] = uses
            && let Some([left, right]) = self.as_products(g, parameter, node)?
        {
            let total = total.map_or_else(|| g.full(&shape, 0.0), Ok)?;
            return g.op("add_products", &[total, left, right], &Attrs::new());
        }
        let mut total = total.unwrap_or_else(|| g.scalar(0.0));
        for sequence in 0..self.sequences {
            let gradient = self.alone(g, parameter, uses, sequence)?;
            total = g.add(total, gradient)?;
        }
        Ok(total)
    }

    /// For the weight of a linear layer, the operands that give all sequences' gradients in one op.
    fn as_products(
        &self,
        g: &mut Graph,
        parameter: Value,
        node: &Node,
    ) -> Result<Option<[Value; 2]>> {
        let call = node.call();
        let is_linear = call.op().name() == "matmul"
            && !call.attr::<bool>("transpose_a")?
            && call.inputs().iter().all(|ty| ty.rank() == 2)
            && node.inputs()[1] == parameter
            && !self.numbers.contains_key(&node.inputs()[0]);
        if !is_linear {
            return Ok(None);
        }
        let rows = self.rows(g, node.inputs()[0])?;
        let (x, upstream) = (node.inputs()[0], self.sweep.total(g, node.outputs()[0])?);
        let x = g.reshape(x, &[self.sequences, rows, call.inputs()[0].row_len()])?;
        let upstream = g.reshape(upstream, &[self.sequences, rows, call.outputs()[0].row_len()])?;
        Ok(Some(if call.attr("transpose_b")? { [upstream, x] } else { [x, upstream] }))
    }

    /// One sequence's gradient. Each use is built again on that sequence's rows, and only its formula runs.
    fn alone(
        &self,
        g: &mut Graph,
        parameter: Value,
        uses: &[Node],
        sequence: usize,
    ) -> Result<Value> {
        let own_rows = |g: &mut Graph, value: Value| {
            if self.numbers.contains_key(&value) || matches!(g.source(value)?, Source::Constant(_))
            {
                return Ok(value);
            }
            let rows = self.rows(g, value)? as i64;
            g.slice(value, 0, sequence as i64 * rows, (sequence as i64 + 1) * rows)
        };
        let mut sum = None;
        for node in uses {
            let inputs = node.inputs().iter().map(|&input| own_rows(g, input));
            let (inputs, first) = (inputs.collect::<Result<Vec<_>>>()?, g.nodes().len());
            let outputs = g.apply(node.call().op(), &inputs, node.call().attrs())?;
            let parts = first..g.nodes().len();
            let mut sweep = Sweep::new(g, parts.clone(), &[parameter]);
            sweep.sums.extend(sum.map(|sum| (parameter, sum)));
            for (&whole, part) in node.outputs().iter().zip(outputs) {
                let upstream = self.sweep.total(g, whole)?;
                sweep.sums.insert(part, own_rows(g, upstream)?);
            }
            parts.rev().try_for_each(|part| sweep.pass_back(g, part, 1))?;
            sum = sweep.sums.get(&parameter).copied();
        }
        let shape = g.ty(parameter)?.shape().to_vec();
        sum.map_or_else(|| g.full(&shape, 0.0), Ok)
    }

    /// The rows of a value that each sequence has.
    fn rows(&self, g: &Graph, value: Value) -> Result<usize> {
        let ty = g.ty(value)?;
        let rows = ty.shape().first().filter(|rows| rows.is_multiple_of(self.sequences));
        ensure!(rows.is_some(), "{ty} does not split into {} sequences", self.sequences);
        Ok(ty.shape()[0] / self.sequences)
    }
}
