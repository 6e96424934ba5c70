//! Properties of the memory plans of seeded random graphs. Neither oracle uses the planner's liveness analysis.

use std::collections::HashMap;

use isobit_core::{DType, Graph, Result, Source, Tensor, TensorType, Value};
use isobit_ops::Ops;
use isobit_ops::host::Random;

use crate::testing::{FakeKernel, device_with, plan, reference};
use crate::{Device, Plan};

/// The lengths of vectors: some that share buffers, one whose buffer is released at once, and the empty one.
const LENS: [usize; 6] = [0, 4, 6, 8, 24, 8200];
const NODES: usize = 30;

/// Builds a graph of f32 vectors, with in-place ops, views, computed indices and state.
struct GraphGenerator {
    random: Random,
    graph: Graph,
    vectors: Vec<Value>,
}

impl GraphGenerator {
    fn generate(seed: u64) -> Result<Graph> {
        let mut generator =
            Self { random: Random::new(seed, 0), graph: Graph::new(), vectors: Vec::new() };
        let states = generator.add_leaves()?;
        for _ in 0..NODES {
            let vector = generator.add_node()?;
            generator.vectors.push(vector);
        }
        for state in states {
            if generator.random.below(4) > 0 {
                let next = generator.pick_like(state)?;
                generator.graph.assign(state, next)?;
            }
        }
        for number in 0..4 {
            let output = generator.pick();
            generator.graph.output(&number.to_string(), output)?;
        }
        Ok(generator.graph)
    }

    /// Adds an input, a constant and two states for each of two lengths, and gives the states.
    fn add_leaves(&mut self) -> Result<Vec<Value>> {
        let mut states = Vec::new();
        for number in 0..2 {
            let len = LENS[self.random.below(LENS.len())];
            let input = self.graph.input(&format!("x{number}"), DType::F32, [len])?;
            let tensor = random_tensor(&mut self.random, self.graph.ty(input)?)?;
            let constant = self.graph.constant(tensor);
            let a = self.graph.state(&format!("a{number}"), DType::F32, [len])?;
            let b = self.graph.state(&format!("b{number}"), DType::F32, [len])?;
            self.vectors.extend([input, constant, a, b]);
            states.extend([a, b]);
        }
        Ok(states)
    }

    fn add_node(&mut self) -> Result<Value> {
        let x = self.pick();
        let len = self.graph.ty(x)?.len();
        match self.random.below(7) {
            0 => self.graph.neg(x),
            1 | 2 => {
                let other = self.pick_like(x)?;
                self.graph.add(x, other)
            }
            3 => {
                let matrix = self.graph.reshape(x, &[len / 2, 2])?;
                let transposed = self.graph.transpose(matrix, &[1, 0])?;
                self.graph.flatten(transposed)
            }
            4 => {
                let total = self.graph.sum(x, 0)?;
                self.graph.broadcast_to(total, &[LENS[self.random.below(LENS.len())]])
            }
            _ => self.add_write(x, len),
        }
    }

    /// Writes the first half of some vector into `target`, at a position that is constant or computed.
    fn add_write(&mut self, target: Value, len: usize) -> Result<Value> {
        let source = self.pick_like(target)?;
        let part = self.graph.slice(source, 0, 0, len as i64 / 2)?;
        let mut position = self.graph.scalar(self.random.below(len / 2 + 1) as i32);
        if self.random.below(2) == 0 {
            position = self.graph.maximum(position, position)?;
        }
        self.graph.write(target, part, position, 0)
    }

    /// Half of all picks are among the newest vectors, which makes long dependence chains.
    fn pick(&mut self) -> Value {
        let newest = if self.random.below(2) == 0 { 3 } else { self.vectors.len() };
        self.vectors[self.vectors.len() - 1 - self.random.below(newest)]
    }

    fn pick_like(&mut self, value: Value) -> Result<Value> {
        loop {
            let candidate = self.pick();
            if self.graph.ty(candidate)? == self.graph.ty(value)? {
                return Ok(candidate);
            }
        }
    }
}

fn random_tensor(random: &mut Random, ty: &TensorType) -> Result<Tensor> {
    let values: Vec<f32> = (0..ty.len()).map(|_| random.uniform()).collect();
    Tensor::new(ty.shape(), &values)
}

fn scratch_kernel() -> FakeKernel {
    FakeKernel::new("scratch-sum", "sum", 1).adjusted(|lowering| Ok(lowering.with_scratch(24)))
}

/// A piece of memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Location {
    ArenaBuffer(usize),
    /// The memory of an input, a constant or a state.
    Dedicated(Value),
}

fn location(plan: &Plan, value: Value) -> Location {
    let owner = plan.memory.owner(value);
    if plan.schedule.is_computed(owner) {
        Location::ArenaBuffer(plan.memory.buffer(owner))
    } else {
        Location::Dedicated(owner)
    }
}

/// Runs a plan symbolically, tracking which value each location holds. If two values that are live at once shared a
/// location, the first would be gone when it is read.
fn assert_no_live_value_is_overwritten(plan: &Plan, seed: u64) -> Result<()> {
    let graph = &plan.schedule.graph;
    let leaves = graph.values().filter(|&value| !plan.schedule.is_computed(value));
    let mut contents: HashMap<Location, Value> =
        leaves.map(|value| (Location::Dedicated(value), value)).collect();
    let is_intact = |contents: &HashMap<Location, Value>, value| -> Result<bool> {
        // No launch writes an empty value.
        Ok(graph.ty(value)?.is_empty() || contents.get(&location(plan, value)) == Some(&value))
    };

    for (index, launch) in plan.launches().iter().enumerate() {
        let context = || format!("seed {seed}, launch {index}\n{plan}");
        let in_place = launch.call.op().in_place();
        for i in 0..in_place {
            let same = location(plan, launch.inputs[i]) == location(plan, launch.outputs[i]);
            assert!(same, "an in-place output is not in its operand's memory: {}", context());
        }

        // A kernel may write its scratch memory and its other outputs before it has read its inputs.
        if let Some(buffer) = plan.memory.scratch_buffer(index) {
            contents.remove(&Location::ArenaBuffer(buffer));
            let is_scratch = |value| location(plan, value) == Location::ArenaBuffer(buffer);
            assert!(!launch.operands().any(is_scratch), "scratch is an operand: {}", context());
        }
        for &output in &launch.outputs[in_place..] {
            contents.insert(location(plan, output), output);
        }
        for &input in &launch.inputs {
            assert!(is_intact(&contents, input)?, "an input was overwritten: {}", context());
        }
        for &output in &launch.outputs[..in_place] {
            contents.insert(location(plan, output), output);
        }

        for value in launch.operands() {
            if let Location::ArenaBuffer(buffer) = location(plan, value) {
                let fits = graph.ty(value)?.byte_len() <= plan.memory.buffer_sizes()[buffer];
                assert!(fits, "buffer {buffer} is too small: {}", context());
            }
        }
    }
    for value in plan.schedule.read_by_host() {
        assert!(is_intact(&contents, value)?, "a result was overwritten: seed {seed}\n{plan}");
    }
    Ok(())
}

#[test]
fn no_two_values_that_are_live_at_once_share_a_buffer() -> Result<()> {
    let unfused = device_with(&[scratch_kernel()]);
    let fused = device_with(&[scratch_kernel(), FakeKernel::new("chain", "chain", 0)]);
    let mut values = 0;
    let mut buffers = 0;
    for seed in 0..300 {
        let graph = GraphGenerator::generate(seed)?;
        for device in [&unfused, &fused] {
            let plan = plan(device, &graph)?;
            assert_no_live_value_is_overwritten(&plan, seed)?;
            values += plan.memory.buffers.by_owner.len();
            buffers += plan.memory.buffer_sizes().len();
        }
    }
    // A planner that never reused a buffer would have the property too.
    assert!(buffers < values * 2 / 3, "{values} values took {buffers} buffers");
    Ok(())
}

/// The pure semantics of a graph: each node is run on its own, and every value is kept.
fn interpret(
    device: &Device,
    graph: &Graph,
    leaves: &HashMap<String, Tensor>,
) -> Result<HashMap<Value, Tensor>> {
    let mut tensors = HashMap::new();
    for value in graph.values() {
        match graph.source(value)? {
            Source::Input(name) | Source::State(name) => {
                tensors.insert(value, leaves[name].clone())
            }
            Source::Constant(constant) => tensors.insert(value, constant.load()?),
            _ => None,
        };
    }
    for node in graph.nodes() {
        let inputs: Vec<Tensor> =
            node.inputs().iter().map(|input| tensors[input].clone()).collect();
        let outputs = device.eval(node.call().op().name(), &inputs, node.call().attrs())?;
        tensors.extend(node.outputs().iter().copied().zip(outputs));
    }
    Ok(tensors)
}

#[test]
fn outputs_and_state_have_the_pure_semantics_of_the_graph() -> Result<()> {
    let device = reference();
    for seed in 0..100 {
        let graph = GraphGenerator::generate(seed)?;
        let program = device.compile(&graph)?;
        let mut instance = program.instance()?;

        let mut random = Random::new(seed, 1);
        let mut leaves = HashMap::new();
        for value in graph.values() {
            let source = graph.source(value)?;
            if let Source::Input(name) | Source::State(name) = source {
                let tensor = random_tensor(&mut random, graph.ty(value)?)?;
                match source {
                    Source::Input(_) => instance.set(name, &tensor)?,
                    _ => instance.state().set(name, &tensor)?,
                }
                leaves.insert(name.clone(), tensor);
            }
        }

        // The second step shows whether the first changed an input or a constant.
        for step in 0..2 {
            let context = || format!("seed {seed}, step {step}\n{}", program.plan());
            let expected = interpret(&device, &graph, &leaves)?;
            instance.step()?;
            for (name, value) in graph.outputs() {
                assert!(instance.get(name)? == expected[value], "output {name}: {}", context());
            }
            for (state, next) in graph.assignments() {
                if let Source::State(name) = graph.source(*state)? {
                    leaves.insert(name.clone(), expected[next].clone());
                }
            }
            for name in instance.state().names() {
                assert!(instance.state().get(&name)? == leaves[&name], "{name}: {}", context());
            }
        }
    }
    Ok(())
}
