//! Rule 9: reverse-mode gradients, as nodes added to the graph. Backends never see this pass.

mod sequences;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use isobit_core::{
    Attrs, Backward, DType, Error, Graph, Node, OpKind, Result, TensorType, Value, ensure,
};
pub use sequences::add_sequence_gradients;

use crate::{Ops, shape};

pub(crate) fn gradients(g: &mut Graph, loss: Value, of: &[Value]) -> Result<Vec<Value>> {
    let build = |g: &mut Graph| {
        let ty = g.ty(loss)?.clone();
        let is_one_float = ty.dtype() == DType::F32 && ty.len() == 1;
        ensure!(is_one_float, "the loss is {ty}, not one f32; take its sum or its mean");
        for &value in of {
            ensure!(is_float(g.ty(value)?), "a value of {} has none", g.ty(value)?);
        }
        let (nodes, seed) = (0..g.nodes().len(), g.full(ty.shape(), 1.0)?);
        let mut sweep = Sweep::new(g, nodes.clone(), of);
        sweep.sums.insert(loss, seed);
        nodes.rev().try_for_each(|node| sweep.pass_back(g, node, 0))?;
        of.iter().map(|&value| sweep.total(g, value)).collect()
    };
    g.transaction(build).map_err(|error| error.about("gradients"))
}

/// Decompositions nested deeper than this are taken to be circular.
const MAX_DEPTH: usize = 32;

/// One walk from a loss back to some values.
struct Sweep {
    /// The floats that depend on those values.
    varying: HashSet<Value>,
    /// Each value's gradient from the consumers passed so far.
    sums: HashMap<Value, Value>,
}

impl Sweep {
    fn new(g: &Graph, nodes: Range<usize>, from: &[Value]) -> Self {
        let mut varying: HashSet<Value> = from.iter().copied().collect();
        for node in &g.nodes()[nodes] {
            if node.inputs().iter().any(|input| varying.contains(input)) {
                let outputs = node.outputs().iter().zip(node.call().outputs());
                varying.extend(outputs.filter(|(_, ty)| is_float(ty)).map(|(&value, _)| value));
            }
        }
        Self { varying, sums: HashMap::new() }
    }

    /// Whether the loss depends on a node.
    fn reaches(&self, node: &Node) -> bool {
        node.outputs().iter().any(|output| self.sums.contains_key(output))
    }

    fn total(&self, g: &mut Graph, value: Value) -> Result<Value> {
        let shape = g.ty(value)?.shape().to_vec();
        self.sums.get(&value).map_or_else(|| g.full(&shape, 0.0), |&sum| Ok(sum))
    }

    fn add(&mut self, g: &mut Graph, value: Value, gradient: Value) -> Result<()> {
        let sum = self.sums.get(&value).map_or(Ok(gradient), |&sum| g.add(sum, gradient))?;
        self.sums.insert(value, sum);
        Ok(())
    }

    /// Adds what node number `index` gives to its inputs' gradients.
    fn pass_back(&mut self, g: &mut Graph, index: usize, depth: usize) -> Result<()> {
        let node = g.nodes()[index].clone();
        let wanted: Vec<_> =
            node.inputs().iter().map(|input| self.varying.contains(input)).collect();
        if !self.reaches(&node) || !wanted.contains(&true) {
            return Ok(());
        }
        if depth == 0 {
            g.set_label(format!("{} gradient", node.label()).trim_start());
        }
        let upstream = node.outputs().iter().map(|&output| self.total(g, output));
        let mut backward = Backward::new(node.clone(), upstream.collect::<Result<_>>()?, wanted);
        let op = node.call().op();
        let about = |error: Error| error.about(op.name());
        op.gradient(g, &mut backward).map_err(about)?;
        let mut given = match backward.into_given() {
            Some(given) => given,
            None => self.through_decomposition(g, &node, depth).map_err(about)?,
        };
        given.sort_by_key(|&(input, _)| input);
        for (input, gradient) in given {
            let gradient =
                sum_to(g, gradient, node.call().inputs()[input].shape()).map_err(about)?;
            self.add(g, node.inputs()[input], gradient)?;
        }
        Ok(())
    }

    fn through_decomposition(
        &self,
        g: &mut Graph,
        node: &Node,
        depth: usize,
    ) -> Result<Vec<(usize, Value)>> {
        if node.call().op().kind() != OpKind::Composite {
            return Err(Error::unsupported(
                "it has no gradient; use `stop_gradient` on its inputs",
            ));
        }
        ensure!(depth < MAX_DEPTH, "its decomposition never ends");
        // Each input gets a value of its own, even where two are the same.
        let own = node.inputs().iter().zip(node.call().inputs());
        let own =
            own.map(|(&input, ty)| g.reshape(input, ty.shape())).collect::<Result<Vec<_>>>()?;
        let wanted: Vec<_> =
            (0..own.len()).filter(|&i| self.varying.contains(&node.inputs()[i])).collect();

        let first = g.nodes().len();
        let outputs = g.decompose(node.call(), &own)?;
        let parts = first..g.nodes().len();
        let mut inner =
            Self::new(g, parts.clone(), &wanted.iter().map(|&i| own[i]).collect::<Vec<_>>());
        for (output, part) in node.outputs().iter().zip(outputs) {
            self.sums.get(output).map(|&upstream| inner.add(g, part, upstream)).transpose()?;
        }
        parts.rev().try_for_each(|part| inner.pass_back(g, part, depth + 1))?;
        Ok(wanted.into_iter().filter_map(|i| Some((i, *inner.sums.get(&own[i])?))).collect())
    }
}

fn is_float(ty: &TensorType) -> bool {
    ty.dtype().widened() == DType::F32
}

/// Sums over the axes along which `shape` was broadcast.
fn sum_to(g: &mut Graph, gradient: Value, shape: &[usize]) -> Result<Value> {
    let ty = g.ty(gradient)?.clone();
    let fits = ty.dtype() == DType::F32 && shape::expect_broadcast(shape, ty.shape()).is_ok();
    ensure!(fits, "it gives a gradient of {ty} for an input of shape {shape:?}");
    if ty.shape() == shape {
        return Ok(gradient);
    }
    let added = ty.rank() - shape.len();
    let is_repeated = |&axis: &usize| axis < added || shape[axis - added] != ty.shape()[axis];
    let axes: Vec<usize> = (0..ty.rank()).filter(is_repeated).collect();
    let sum = g.op("sum", &[gradient], &Attrs::new().with("axis", &axes[..]))?;
    g.reshape(sum, shape)
}
