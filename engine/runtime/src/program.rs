//! A compiled graph: its plan, with its constants uploaded to the device.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use isobit_core::{Artifact, Graph, Hash, Result, Source, Tensor, ensure};

use crate::compiler;
use crate::constant_cache::ConstantOperand;
use crate::cost_model::CostModel;
use crate::region::Region;
use crate::{CompileOptions, Device, Guards, Instance, Plan, State};

/// A compiled graph. It is immutable, and cheap to clone and share between threads.
#[derive(Clone)]
pub struct Program(Arc<CompiledGraph>);

struct CompiledGraph {
    device: Device,
    graph: Graph,
    plan: Plan,
    constants: Vec<LaunchConstants>,
    traced_node_offsets: Vec<usize>,
    guards: Option<Guards>,
    /// Hashing loads every constant, so it waits until it is asked for.
    graph_hash: OnceLock<Hash>,
    cost_model: OnceLock<Result<CostModel>>,
}

/// For each input of a launch, its memory if it is a constant.
///
/// Constants are kept by launch and not by value, since two kernels may want one constant in different layouts.
pub(crate) type LaunchConstants = Vec<Option<Region>>;

impl Program {
    pub(crate) fn compile(
        device: &Device,
        graph: &Graph,
        options: &CompileOptions,
    ) -> Result<Self> {
        let plan = compiler::compile(device, graph, options)?;
        let constants = upload_constants(device, &plan, options.guards)?;
        Ok(Self(Arc::new(CompiledGraph {
            device: device.clone(),
            graph: graph.clone(),
            plan,
            constants,
            traced_node_offsets: traced_node_offsets(graph, options),
            guards: options.guards,
            graph_hash: OnceLock::new(),
            cost_model: OnceLock::new(),
        })))
    }

    /// Which kernel each node got, and the memory that the launches share.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The hash of the graph that was compiled.
    pub fn graph_hash(&self) -> Result<Hash> {
        if let Some(hash) = self.0.graph_hash.get() {
            return Ok(*hash);
        }
        let hash = self.0.graph.hash()?;
        Ok(*self.0.graph_hash.get_or_init(|| hash))
    }

    /// Makes an instance with state of its own.
    pub fn instance(&self) -> Result<Instance> {
        self.bind(&State::new(self.device()))
    }

    /// Makes an instance that shares `state`, by name, with every other instance bound to it.
    pub fn bind(&self, state: &State) -> Result<Instance> {
        Instance::new(self, state)
    }

    /// The code that a step would run, for a device from [`Device::open_for_export`].
    pub fn export(&self) -> Result<Vec<Artifact>> {
        self.instance()?.export()
    }

    /// Runs one step on a new instance, and gives the outputs in the order that they were declared.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let mut instance = self.instance()?;
        let mut given = HashSet::new();
        for (name, tensor) in inputs {
            ensure!(given.insert(name), "input `{name}` is given twice");
            instance.set(name, tensor)?;
        }
        instance.step()?;
        instance.outputs()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// The graph as the user built it, without the nodes that the compiler added.
    pub(crate) fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// The constants of each launch of the plan.
    pub(crate) fn constants(&self) -> &[LaunchConstants] {
        &self.0.constants
    }

    /// For each traced node, the index of its first output among the schedule's results. Either all nodes are traced,
    /// or none.
    pub(crate) fn traced_node_offsets(&self) -> &[usize] {
        &self.0.traced_node_offsets
    }

    /// What surrounds each buffer, if the program is audited.
    pub(crate) fn guards(&self) -> Option<Guards> {
        self.0.guards
    }

    /// The cost model, which the first call builds.
    pub(crate) fn cost_model(&self) -> Result<&CostModel> {
        let model = self.0.cost_model.get_or_init(|| CostModel::new(self.plan()));
        model.as_ref().map_err(Clone::clone)
    }
}

fn upload_constants(
    device: &Device,
    plan: &Plan,
    guards: Option<Guards>,
) -> Result<Vec<LaunchConstants>> {
    let mut constants = Vec::new();
    let mut places = Vec::new();
    let mut operands = Vec::new();
    for (index, launch) in plan.launches().iter().enumerate() {
        constants.push(vec![None; launch.inputs.len()]);
        for (i, input) in launch.typed_inputs().enumerate() {
            if let Source::Constant(constant) = plan.schedule.graph.source(input.value)? {
                places.push((index, i));
                operands.push(ConstantOperand {
                    constant,
                    ty: input.ty,
                    layout: launch.lowering.layout(i),
                });
            }
        }
    }

    // An audited step writes to the guard bytes, so an audited program shares its constants with no other.
    let driver = device.driver();
    let regions = match guards {
        Some(guards) => operands
            .iter()
            .map(|operand| operand.upload_guarded(driver, guards))
            .collect::<Result<_>>()?,
        None => device.constants().get_or_upload(driver, &operands)?,
    };
    for ((launch, input), region) in places.into_iter().zip(regions) {
        constants[launch][input] = Some(region);
    }
    Ok(constants)
}

/// The schedule's results are the graph's outputs, then the outputs of each traced node.
fn traced_node_offsets(graph: &Graph, options: &CompileOptions) -> Vec<usize> {
    let mut offsets = Vec::new();
    if options.trace_nodes {
        let mut offset = graph.outputs().len();
        for node in graph.nodes() {
            offsets.push(offset);
            offset += node.outputs().len();
        }
    }
    offsets
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program({} launches on {})", self.plan().launches().len(), self.device())
    }
}
