//! What a step computed, and where its time and energy went.

use std::fmt;
use std::time::Duration;

use isobit_core::{Hash, Result};
use isobit_energy::Energy;

use crate::profile::Log;
use crate::{Detail, Instance, OpTime, Profile};

/// The hashes, times and joules of one step. No hash depends on the device or the compiler's choices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trace {
    /// The hash of the graph, constants included.
    pub graph: Hash,
    /// Each output's name and hash.
    pub outputs: Vec<(String, Hash)>,
    /// Every node, if the program was compiled with [`trace_nodes`](crate::CompileOptions::trace_nodes).
    pub nodes: Vec<NodeTrace>,
    /// The time of the step, without hashing.
    pub wall: Duration,
    /// Its energy. A step that is too short for the meter is estimated.
    pub energy: Energy,
    /// The time and the joules by op kind, longest first. A decomposed op keeps its own name.
    pub ops: Vec<OpTime>,
    /// The bounded kernels that ran. With any, the hashes are not the reference's.
    pub bounded_kernels: Vec<String>,
}

/// What one node of the graph computed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeTrace {
    /// The op with its types and attributes.
    pub call: String,
    /// The node's label, such as its layer.
    pub label: String,
    /// The hash of each output.
    pub hashes: Vec<Hash>,
}

impl Instance {
    /// Runs the program once, timing each launch and hashing the results.
    pub fn step_traced(&mut self) -> Result<Trace> {
        let program = self.program.clone();
        let (graph, plan) = (&program.0.graph, program.plan());
        let meter = program.0.device.meter()?;
        program.costs()?;
        let (window, mut log) = (meter.start(), Log::new(Detail::Ops));
        self.run_recorded(Some(&mut log))?;
        let wall = log.activity.busy;
        let Profile { energy, ops, .. } =
            Profile::new(window.energy(log.activity), log, &meter, String::new());

        let names = graph.outputs().iter().map(|(name, _)| name.clone());
        let outputs = names.zip(self.outputs()?.iter().map(|tensor| tensor.hash())).collect();
        let mut nodes = Vec::new();
        for (index, node) in graph.nodes().iter().enumerate().take(program.0.node_results.len()) {
            let hashes = self.node_outputs(index)?.iter().map(|tensor| tensor.hash()).collect();
            nodes.push(NodeTrace {
                call: node.call().to_string(),
                label: node.label().into(),
                hashes,
            });
        }
        Ok(Trace {
            graph: program.graph_hash()?,
            outputs,
            nodes,
            wall,
            energy,
            ops,
            bounded_kernels: plan.bounded_kernels(),
        })
    }

    /// What node number `node` computed in the last step, in a program that
    /// [traces nodes](crate::CompileOptions::trace_nodes).
    pub fn node_outputs(&self, node: usize) -> Result<Vec<isobit_core::Tensor>> {
        let compiled = &self.program.0;
        let first = compiled.node_results.get(node).copied();
        let first = first
            .ok_or_else(|| isobit_core::Error::invalid(format!("node {node} is not traced")))?;
        let types = compiled.graph.nodes()[node].call().outputs();
        types.iter().enumerate().map(|(i, ty)| self.result(first + i, ty)).collect()
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "graph   {}", self.graph)?;
        self.outputs.iter().try_for_each(|(name, hash)| writeln!(f, "output  {hash}  {name}"))?;
        if !self.bounded_kernels.is_empty() {
            writeln!(f, "not exact: ran the bounded kernels {}", self.bounded_kernels.join(", "))?;
        }
        writeln!(f, "wall    {:.1?}", self.wall)?;
        self.ops.iter().try_for_each(|op| writeln!(f, "  {op}"))?;
        writeln!(f, "energy  {}", self.energy)
    }
}
