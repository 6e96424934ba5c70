//! Reverse-mode automatic differentiation, by rule 9 (gradients). Gradients are more nodes, so backends never see this
//! pass.
//!
//! A forward walk marks the values that require a gradient. A backward walk then visits the nodes from last to first,
//! asks each op for the gradients of its inputs, and accumulates them. A composite op with no formula of its own is
//! decomposed, and its parts are differentiated by a nested pass. Float addition is not associative, so the contract
//! fixes the order of accumulation: by descending node, and then by ascending input.

mod frugal;
mod sequences;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use isobit_core::{
    Attrs, Backward, DType, Error, Graph, Node, OpKind, Result, TensorType, Value, ensure,
};
pub use sequences::sequence_gradients;

use self::frugal::Frugal;
use crate::op::formula::decompose_to_differentiate;
use crate::{Ops, shape};

/// Decompositions nested deeper than this are taken to be circular.
const MAX_DEPTH: usize = 32;

/// See [`Ops::gradients`].
pub(crate) fn gradients(g: &mut Graph, loss: Value, of: &[Value]) -> Result<Vec<Value>> {
    g.transaction(|g| add_gradients(g, loss, of)).map_err(|error| error.about("gradients"))
}

fn add_gradients(g: &mut Graph, loss: Value, of: &[Value]) -> Result<Vec<Value>> {
    let loss_ty = g.ty(loss)?.clone();
    let is_one_float = loss_ty.dtype() == DType::F32 && loss_ty.len() == 1;
    ensure!(is_one_float, "the loss is {loss_ty}, not one f32; take its sum or its mean");
    for &value in of {
        let ty = g.ty(value)?;
        ensure!(is_float(ty), "a value of {ty} has none");
    }
    let nodes = 0..g.nodes().len();
    let mut pass = BackwardPass::new(g, nodes.clone(), of);
    pass.gradients.insert(loss, g.full(loss_ty.shape(), 1.0)?);
    for index in nodes.rev() {
        pass.backpropagate(g, index, 0)?;
    }
    of.iter().map(|&value| pass.gradient_or_zeros(g, value)).collect()
}

/// One walk from a loss back to the values that it is differentiated by.
struct BackwardPass {
    /// The values that the loss is differentiated by, and the floats that depend on them.
    requires_gradient: HashSet<Value>,
    /// Each value's gradient, accumulated from the consumers visited so far.
    gradients: HashMap<Value, Value>,
    /// Present in a training step, whose nodes may differ from a user's graph's so as to take less memory.
    frugal: Option<Frugal>,
}

impl BackwardPass {
    /// Marks the outputs of `nodes` that depend on `leaves`.
    fn new(g: &Graph, nodes: Range<usize>, leaves: &[Value]) -> Self {
        let mut requires_gradient: HashSet<Value> = leaves.iter().copied().collect();
        for node in &g.nodes()[nodes] {
            if !node.inputs().iter().any(|input| requires_gradient.contains(input)) {
                continue;
            }
            for (&output, ty) in node.outputs().iter().zip(node.call().outputs()) {
                if is_float(ty) {
                    requires_gradient.insert(output);
                }
            }
        }
        Self { requires_gradient, gradients: HashMap::new(), frugal: None }
    }

    /// The node whose values the gradient of node number `index` reads: its recomputation, or else itself.
    fn source_of_values(&self, g: &Graph, index: usize) -> Node {
        let recomputed = self.frugal.as_ref().and_then(|frugal| frugal.recomputation(index));
        g.nodes()[recomputed.unwrap_or(index)].clone()
    }

    /// Whether the loss depends on a node. All the node's consumers must have been visited.
    fn reaches(&self, node: &Node) -> bool {
        node.outputs().iter().any(|output| self.gradients.contains_key(output))
    }

    fn gradient_or_zeros(&self, g: &mut Graph, value: Value) -> Result<Value> {
        match self.gradients.get(&value) {
            Some(&gradient) => Ok(gradient),
            None => zeros_like(g, value),
        }
    }

    fn accumulate(&mut self, g: &mut Graph, value: Value, gradient: Value) -> Result<()> {
        let sum = match self.gradients.get(&value) {
            Some(&earlier) => g.add(earlier, gradient)?,
            None => gradient,
        };
        self.gradients.insert(value, sum);
        Ok(())
    }

    /// Accumulates the gradients that node number `index` gives its inputs. `depth` counts enclosing decompositions.
    fn backpropagate(&mut self, g: &mut Graph, index: usize, depth: usize) -> Result<()> {
        let node = g.nodes()[index].clone();
        let wanted: Vec<bool> =
            node.inputs().iter().map(|input| self.requires_gradient.contains(input)).collect();
        if !self.reaches(&node) || !wanted.contains(&true) {
            return Ok(());
        }
        if depth == 0 {
            g.set_label(format!("{} gradient", node.label()).trim_start());
        }
        let mut upstream = Vec::new();
        for &output in node.outputs() {
            upstream.push(self.gradient_or_zeros(g, output)?);
        }

        let op = node.call().op();
        let about_op = |error: Error| error.about(op.name());
        let source = self.source_of_values(g, index);
        let mut backward = Backward::new(source.clone(), upstream, wanted);
        match self.frugal {
            Some(_) => frugal::gradient(g, &mut backward).map_err(about_op)?,
            None => op.gradient(g, &mut backward).map_err(about_op)?,
        }
        let mut given = match backward.into_given() {
            Some(given) => given,
            None => self.differentiate_decomposition(g, &node, &source, depth).map_err(about_op)?,
        };

        given.sort_by_key(|&(input, _)| input);
        for (input, gradient) in given {
            let shape = node.call().inputs()[input].shape();
            let gradient = unbroadcast(g, gradient, shape).map_err(about_op)?;
            self.accumulate(g, node.inputs()[input], gradient)?;
        }
        Ok(())
    }

    /// Adds a composite node's decomposition and differentiates that. Gives input numbers with their gradients.
    /// The decomposition reads the inputs of `source`.
    fn differentiate_decomposition(
        &self,
        g: &mut Graph,
        node: &Node,
        source: &Node,
        depth: usize,
    ) -> Result<Vec<(usize, Value)>> {
        if node.call().op().kind() != OpKind::Composite {
            let message = "it has no gradient; use `stop_gradient` on its inputs";
            return Err(Error::unsupported(message));
        }
        ensure!(depth < MAX_DEPTH, "its decomposition never ends");

        // A reshape gives each input a value of its own, so that a value given twice gets two separate gradients.
        let mut inputs = Vec::new();
        let mut leaves = Vec::new();
        for (number, input) in node.inputs().iter().enumerate() {
            let view = g.reshape(source.inputs()[number], node.call().inputs()[number].shape())?;
            inputs.push(view);
            if self.requires_gradient.contains(input) {
                leaves.push(view);
            }
        }

        let first_node = g.nodes().len();
        let outputs = decompose_to_differentiate(g, node.call(), &inputs)?;
        let nodes = first_node..g.nodes().len();
        let mut nested = Self::new(g, nodes.clone(), &leaves);
        for (output, decomposed_output) in node.outputs().iter().zip(outputs) {
            if let Some(&upstream) = self.gradients.get(output) {
                nested.accumulate(g, decomposed_output, upstream)?;
            }
        }
        for index in nodes.rev() {
            nested.backpropagate(g, index, depth + 1)?;
        }

        let mut given = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            if nested.requires_gradient.contains(input)
                && let Some(&gradient) = nested.gradients.get(input)
            {
                given.push((number, gradient));
            }
        }
        Ok(given)
    }
}

fn is_float(ty: &TensorType) -> bool {
    ty.dtype().widened() == DType::F32
}

/// f32 zeros in the shape of `value`.
fn zeros_like(g: &mut Graph, value: Value) -> Result<Value> {
    let shape = g.ty(value)?.shape().to_vec();
    g.full(&shape, 0.0)
}

/// Sums a gradient over the axes along which an input of `shape` was broadcast.
fn unbroadcast(g: &mut Graph, gradient: Value, shape: &[usize]) -> Result<Value> {
    let ty = g.ty(gradient)?.clone();
    let fits = ty.dtype() == DType::F32 && shape::expect_broadcast(shape, ty.shape()).is_ok();
    ensure!(fits, "it gives a gradient of {ty} for an input of shape {shape:?}");
    if ty.shape() == shape {
        return Ok(gradient);
    }
    let added_axes = ty.rank() - shape.len();
    let is_broadcast =
        |&axis: &usize| axis < added_axes || shape[axis - added_axes] != ty.shape()[axis];
    let axes: Vec<usize> = (0..ty.rank()).filter(is_broadcast).collect();
    let sum = g.op("sum", &[gradient], &Attrs::new().with("axis", &axes[..]))?;
    g.reshape(sum, shape)
}
