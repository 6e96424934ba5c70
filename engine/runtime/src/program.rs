//! A plan with its constants on the device.

use std::sync::{Arc, OnceLock};

use isobit_core::{Artifact, Graph, Hash, Result, Source, Tensor};

use crate::audit::GUARD_BAND;
use crate::costs::Costs;
use crate::region::Region;
use crate::{CompileOptions, Device, Instance, Plan, State};

/// A compiled graph. It is immutable, and cheap to clone and share between threads.
#[derive(Clone)]
pub struct Program(pub(crate) Arc<Compiled>);

pub(crate) struct Compiled {
    pub(crate) device: Device,
    /// As the user built it.
    pub(crate) graph: Graph,
    pub(crate) plan: Plan,
    /// For each step and each of its inputs, the constant if it is one.
    pub(crate) constants: Vec<Vec<Option<Region>>>,
    /// For each traced node, where its outputs start among the plan's results.
    pub(crate) node_results: Vec<usize>,
    pub(crate) band: usize,
    hash: OnceLock<Hash>,
    costs: OnceLock<Result<Costs>>,
}

impl Program {
    pub(crate) fn compile(
        device: &Device,
        graph: &Graph,
        options: &CompileOptions,
    ) -> Result<Self> {
        let plan = Plan::new(device, graph, options)?;
        let band = if options.audited { GUARD_BAND } else { 0 };
        let mut constants = Vec::new();
        for step in &plan.steps {
            let upload = |(i, &input)| match plan.graph.source(input)? {
                Source::Constant(constant) => {
                    let ty: &isobit_core::TensorType = &step.call.inputs()[i];
                    device.constant(constant, ty, step.lowering.layout(i), band).map(Some)
                }
                _ => Ok(None),
            };
            constants.push(step.inputs.iter().enumerate().map(upload).collect::<Result<_>>()?);
        }
        let traced = if options.trace_nodes { graph.nodes() } else { &[] };
        let start = |next: &mut usize, node: &isobit_core::Node| {
            Some(std::mem::replace(next, *next + node.outputs().len()))
        };
        let node_results = traced.iter().scan(graph.outputs().len(), start).collect();
        let (device, graph) = (device.clone(), graph.clone());
        Ok(Self(Arc::new(Compiled {
            device,
            graph,
            plan,
            constants,
            node_results,
            band,
            hash: OnceLock::new(),
            costs: OnceLock::new(),
        })))
    }

    /// Which kernel each node got, and the memory that they share.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The hash of the graph that was compiled.
    pub fn graph_hash(&self) -> Result<Hash> {
        if let Some(hash) = self.0.hash.get() {
            return Ok(*hash);
        }
        let hash = self.0.graph.hash()?;
        Ok(*self.0.hash.get_or_init(|| hash))
    }

    pub(crate) fn costs(&self) -> Result<&Costs> {
        self.0.costs.get_or_init(|| Costs::new(self.plan())).as_ref().map_err(Clone::clone)
    }

    /// An instance with state of its own.
    pub fn instance(&self) -> Result<Instance> {
        self.bind(&State::new(&self.0.device))
    }

    /// An instance that shares `state`, by name, with every other instance bound to it.
    pub fn bind(&self, state: &State) -> Result<Instance> {
        self.bind_renamed(state, str::to_string)
    }

    /// [`Self::bind`], where `rename` gives the name in `state` for each name in the graph.
    #[doc(hidden)]
    pub fn bind_renamed(&self, state: &State, rename: impl Fn(&str) -> String) -> Result<Instance> {
        Instance::new(self, state, &rename)
    }

    /// The code that a step would run, for a device from [`Device::open_for_export`].
    pub fn export(&self) -> Result<Vec<Artifact>> {
        self.instance()?.executable.export()
    }

    /// Runs one step on a new instance, and gives the outputs in the order that they were declared.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let mut instance = self.instance()?;
        let mut given = std::collections::HashSet::new();
        for (name, tensor) in inputs {
            isobit_core::ensure!(given.insert(name), "input `{name}` is given twice");
            instance.set(name, tensor)?;
        }
        instance.step()?;
        instance.outputs()
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Program({} launches on {})", self.0.plan.steps.len(), self.0.device)
    }
}
