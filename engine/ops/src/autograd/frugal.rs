//! How a training step's backward pass saves memory. None of this changes a bit.
//!
//! Frozen weights are read as the forward pass packed them, attention's gradient is tiled, and blocks of the forward pass
//! can be recomputed, which is also known as gradient checkpointing.

use std::collections::HashMap;
use std::ops::Range;

use isobit_core::{Attrs, Backward, Graph, Result, Source, Value, ensure};

use crate::Ops;
use crate::op::attention_gradient::tiled_gradient;

#[derive(Default)]
pub(super) struct Frugal {
    /// For each node of the block that is being differentiated, the number of its recomputation.
    recomputations: HashMap<usize, usize>,
}

impl Frugal {
    pub(super) fn recomputation(&self, node: usize) -> Option<usize> {
        self.recomputations.get(&node).copied()
    }

    /// Adds a block's nodes again. Its gradients then read those, so the forward pass keeps only the block's inputs.
    pub(super) fn recompute(&mut self, g: &mut Graph, block: Range<usize>) -> Result<()> {
        self.recomputations.clear();
        let mut values: HashMap<Value, Value> = HashMap::new();
        for index in block {
            let node = g.nodes()[index].clone();
            let current = |input| values.get(input).copied().unwrap_or(*input);
            let inputs: Vec<Value> = node.inputs().iter().map(current).collect();
            g.set_label(&format!("{} recomputed", node.label()));
            let number = g.nodes().len();
            let outputs = g.apply(node.call().op(), &inputs, node.call().attrs())?;
            ensure!(g.nodes().len() == number + 1, "{} cannot be recomputed", node.call());
            self.recomputations.insert(index, number);
            values.extend(node.outputs().iter().copied().zip(outputs));
        }
        Ok(())
    }
}

/// The op's own gradient, or nodes that give its bits in less memory.
pub(super) fn gradient(g: &mut Graph, backward: &mut Backward) -> Result<()> {
    let op = backward.call().op();
    match op.name() {
        "attention" => tiled_gradient(g, backward),
        "matmul" if is_frozen_linear(g, backward)? => {
            let is_transposed: bool = backward.call().attr("transpose_b")?;
            let operands = [backward.upstream()[0], backward.inputs()[1]];
            let attrs = Attrs::new().with("transpose_b", !is_transposed);
            backward.give(0, g.op("linear_transpose", &operands, &attrs)?);
            Ok(())
        }
        _ => op.gradient(g, backward),
    }
}

fn is_frozen_linear(g: &Graph, backward: &Backward) -> Result<bool> {
    let call = backward.call();
    Ok(matches!(g.source(backward.inputs()[1])?, Source::Constant(_))
        && call.inputs().iter().all(|ty| ty.rank() == 2)
        && !call.attr::<bool>("transpose_a")?)
}
