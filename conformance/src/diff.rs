//! Where two devices first part ways on a graph.

use isobit_core::{Graph, Result, Tensor};
use isobit_runtime::{CompileOptions, Device};

use crate::oracle::Mismatch;

/// The first node whose outputs differ. Its inputs were the same on both devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The node's index in the graph.
    pub node: usize,
    /// Its label, such as its layer.
    pub label: String,
    /// Its op, types and attributes.
    pub call: String,
    /// The first element that differs.
    pub detail: String,
}

/// Runs one step on `device`, compiled with `options`, and on the exact kernels of `against`.
pub fn first_divergence(
    graph: &Graph,
    inputs: &[(impl AsRef<str>, Tensor)],
    device: &Device,
    options: &CompileOptions,
    against: &Device,
) -> Result<Option<Divergence>> {
    let run = |device: &Device, options: CompileOptions| {
        let mut instance = device.compile_with(graph, &options.trace_nodes(true))?.instance()?;
        inputs.iter().try_for_each(|(name, tensor)| instance.set(name.as_ref(), tensor))?;
        instance.step().map(|()| instance).map_err(|error| error.about(device))
    };
    let (ours, theirs) = (run(device, options.clone())?, run(against, CompileOptions::new())?);
    for (index, node) in graph.nodes().iter().enumerate() {
        if let Some(mismatch) =
            Mismatch::first(&ours.node_outputs(index)?, &theirs.node_outputs(index)?)
        {
            let (label, call, detail) =
                (node.label().into(), node.call().to_string(), mismatch.to_string());
            return Ok(Some(Divergence { node: index, label, call, detail }));
        }
    }
    Ok(None)
}
