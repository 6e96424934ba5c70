//! Adding an adapter into a model's weights.

use isobit_core::{Attrs, DType, Graph, Result, Tensor};
use isobit_ops::{Ops, expression};

use super::matrix_names;
use crate::Model;

/// `weight + B·A × scale`, if the tensor with this name is adapted, and otherwise `weight`.
pub(crate) fn merged(model: &Model, name: &str, weight: Tensor) -> Result<Tensor> {
    let network = model.network();
    let (Some(adapter), Some(layer)) = (&network.adapter, name.strip_suffix(".weight")) else {
        return Ok(weight);
    };
    let Some(low_rank) = adapter.layers.get(layer) else { return Ok(weight) };
    let [a, b] = matrix_names(layer).map(|name| adapter.parameters.to_f32(&name));
    let inputs = [("weight", &weight), ("a", &a?), ("b", &b?)];

    let mut graph = Graph::new();
    let g = &mut graph;
    let [w, a, b] = inputs.map(|(name, tensor)| g.input(name, DType::F32, tensor.shape()));
    let w = w?;
    let product = if network.config.architecture.has_conv1d {
        let transposes = Attrs::new().with("transpose_a", true).with("transpose_b", true);
        g.op("matmul", &[a?, b?], &transposes)?
    } else {
        g.matmul(b?, a?)?
    };
    let sum = expression!(g, add(w, mul(product, [low_rank.scale])));
    g.output("merged", sum)?;
    Ok(model.compile(g)?.run(&inputs)?.swap_remove(0))
}
