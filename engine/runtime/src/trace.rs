//! What a step computed, and where its time and energy went.

use std::fmt;
use std::time::Duration;

use isobit_core::{Error, Hash, Result, Tensor};
use isobit_energy::Energy;

use crate::step_log::StepLog;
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
    /// The energy of the step. It is estimated if the step is too short for the meter.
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
        let meter = self.program.device().meter()?;
        // The cost model is built on first use, which must not count towards the step's energy.
        self.program.cost_model()?;

        let window = meter.start();
        let mut log = StepLog::new(Detail::Ops);
        self.step_and_record(Some(&mut log))?;
        let wall = log.activity.busy;
        let energy = window.energy(log.activity);
        // Only a timeline shows the device's name, and a trace has none.
        let Profile { energy, ops, .. } = Profile::new(energy, log, &meter, String::new());

        let outputs = self.hash_outputs()?;
        let nodes = self.hash_traced_nodes()?;
        let graph = self.program.graph_hash()?;
        let bounded_kernels = self.program.plan().bounded_kernels();
        Ok(Trace { graph, outputs, nodes, wall, energy, ops, bounded_kernels })
    }

    /// What node number `node` computed in the last step, in a program that
    /// [traces nodes](crate::CompileOptions::trace_nodes).
    pub fn node_outputs(&self, node: usize) -> Result<Vec<Tensor>> {
        let Some(&offset) = self.program.traced_node_offsets().get(node) else {
            return Err(Error::invalid(format!("node {node} is not traced")));
        };
        let types = self.program.graph().nodes()[node].call().outputs();
        types.iter().enumerate().map(|(i, ty)| self.read_result(offset + i, ty)).collect()
    }

    fn hash_outputs(&self) -> Result<Vec<(String, Hash)>> {
        let names = self.program.graph().outputs().iter().map(|(name, _)| name.clone());
        Ok(names.zip(self.outputs()?.iter().map(Tensor::hash)).collect())
    }

    fn hash_traced_nodes(&self) -> Result<Vec<NodeTrace>> {
        let traced = self.program.traced_node_offsets().len();
        let mut traces = Vec::new();
        for (index, node) in self.program.graph().nodes()[..traced].iter().enumerate() {
            traces.push(NodeTrace {
                call: node.call().to_string(),
                label: node.label().into(),
                hashes: self.node_outputs(index)?.iter().map(Tensor::hash).collect(),
            });
        }
        Ok(traces)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "graph   {}", self.graph)?;
        for (name, hash) in &self.outputs {
            writeln!(f, "output  {hash}  {name}")?;
        }
        if !self.bounded_kernels.is_empty() {
            writeln!(f, "not exact: ran the bounded kernels {}", self.bounded_kernels.join(", "))?;
        }
        writeln!(f, "wall    {:.1?}", self.wall)?;
        for op in &self.ops {
            writeln!(f, "  {op}")?;
        }
        writeln!(f, "energy  {}", self.energy)
    }
}
