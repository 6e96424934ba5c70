//! The graph builder.
//!
//! A graph is a list of values and a list of nodes, both in order of creation. Adding a node checks its arity and
//! attributes, widens the narrow inputs that the op does not read as stored, infers the output types, and lets the op
//! rewrite itself into canonical form. All of that runs in a transaction, so a failure leaves nothing behind.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::op::type_list;
use crate::{
    Attrs, Call, Constant, DType, Element, Error, Hash, Hasher, Op, Registry, Result, Tensor,
    TensorType, ensure, float,
};

const ASSIGNMENT: &str = "assignment to state";

/// A tensor in a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    index: usize,
    /// Unique in the process, so that a value from another graph is noticed.
    stamp: u64,
}

impl Value {
    /// The value's number, in order of creation.
    pub fn index(self) -> usize {
        self.index
    }
}

/// Where a value comes from, which is also its lifetime.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Source {
    /// An input, which the caller sets by this name.
    Input(String),
    /// A constant, which is packed once and stays on the device.
    Constant(Constant),
    /// State, which stays on the device between steps, under this name.
    State(String),
    /// An output of the node with this index.
    Node(usize),
}

/// One application of an op.
#[derive(Clone, Debug)]
pub struct Node {
    call: Call,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    label: Arc<str>,
}

impl Node {
    /// The op, its attributes and its types.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// The values that the node reads.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The values that the node computes.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The label that was current when the node was added. See [`Graph::set_label`].
    pub fn label(&self) -> &str {
        &self.label
    }
}

/// What the graph knows of a [`Value`].
#[derive(Clone, Debug)]
struct Definition {
    stamp: u64,
    ty: TensorType,
    source: Source,
}

/// The lengths of a graph's lists when a transaction began.
struct Savepoint {
    values: usize,
    nodes: usize,
    outputs: usize,
    assignments: usize,
}

/// A computation with static shapes. A call that fails leaves the graph as it was.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    values: Vec<Definition>,
    nodes: Vec<Node>,
    outputs: Vec<(String, Value)>,
    /// Each assigned state, and its next value.
    assignments: Vec<(Value, Value)>,
    /// The names in use, each with its role: input, state, output or [`ASSIGNMENT`].
    names: HashSet<(&'static str, String)>,
    states: HashMap<String, Value>,
    /// See [`Graph::adopt_state`].
    state_owner: Option<usize>,
    label: Arc<str>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// A tensor that the caller sets before a step.
    pub fn input(
        &mut self,
        name: &str,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
    ) -> Result<Value> {
        let ty = TensorType::new(dtype, shape)?;
        refuse_blocks(&ty)?;
        self.claim("input", name)?;
        Ok(self.define(ty, Source::Input(name.into())))
    }

    /// A tensor that never changes, such as a weight.
    pub fn constant(&mut self, constant: impl Into<Constant>) -> Value {
        let constant = constant.into();
        self.define(constant.ty().clone(), Source::Constant(constant))
    }

    /// A constant with no axes.
    pub fn scalar<T: Element>(&mut self, value: T) -> Value {
        self.constant(Tensor::scalar(value))
    }

    /// A tensor that stays on the device between steps. It starts as zeros.
    ///
    /// The value returned is what the state holds when a step begins. See [`Graph::assign`].
    pub fn state(
        &mut self,
        name: &str,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
    ) -> Result<Value> {
        let ty = TensorType::new(dtype, shape)?;
        refuse_blocks(&ty)?;
        self.claim("state", name)?;
        let value = self.define(ty, Source::State(name.into()));
        self.states.insert(name.into(), value);
        Ok(value)
    }

    /// The state with this name, if the graph has declared it.
    pub fn find_state(&self, name: &str) -> Option<Value> {
        self.states.get(name).copied()
    }

    /// Records `id` as the owner of the graph's state, such as a model's live weights. Gives false if the state already
    /// has another owner.
    #[doc(hidden)]
    pub fn adopt_state(&mut self, id: usize) -> bool {
        *self.state_owner.get_or_insert(id) == id
    }

    /// Makes `state` hold `next` when a step ends.
    pub fn assign(&mut self, state: Value, next: Value) -> Result<()> {
        let Source::State(name) = self.source(state)?.clone() else {
            return Err(Error::invalid("assign: the target is not a state"));
        };
        let held = self.ty(state)?;
        let given = self.ty(next)?;
        ensure!(held == given, "assign: state `{name}` is {held}, not {given}");
        self.claim(ASSIGNMENT, &name)?;
        self.assignments.push((state, next));
        Ok(())
    }

    /// Makes a value readable after a step.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        refuse_blocks(self.ty(value)?)?;
        self.claim("output", name)?;
        self.outputs.push((name.into(), value));
        Ok(())
    }

    /// Labels the nodes added from now on, for plans and traces. Labels are not hashed.
    pub fn set_label(&mut self, label: &str) {
        self.label = label.into();
    }

    /// Adds a node for a registered op, by name.
    pub fn apply_named(&mut self, op: &str, inputs: &[Value], attrs: &Attrs) -> Result<Vec<Value>> {
        self.apply(Registry::linked()?.op(op)?, inputs, attrs)
    }

    /// Adds a node, and gives its outputs.
    pub fn apply(
        &mut self,
        op: &'static dyn Op,
        inputs: &[Value],
        attrs: &Attrs,
    ) -> Result<Vec<Value>> {
        self.transaction(|graph| graph.try_apply(op, inputs, attrs))
            .map_err(|error| error.about(op.name()))
    }

    /// Runs `build` in the standard floating-point mode. If `build` fails, all that it added is rolled back.
    /// The label is restored either way.
    #[doc(hidden)]
    pub fn transaction<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let savepoint = Savepoint {
            values: self.values.len(),
            nodes: self.nodes.len(),
            outputs: self.outputs.len(),
            assignments: self.assignments.len(),
        };
        let label = self.label.clone();
        let result = float::with_standard_mode(|| build(self));
        self.label = label;
        if result.is_err() {
            self.roll_back(savepoint);
        }
        result
    }

    fn roll_back(&mut self, savepoint: Savepoint) {
        for (state, _) in self.assignments.split_off(savepoint.assignments) {
            if let Source::State(name) = &self.values[state.index].source {
                self.names.remove(&(ASSIGNMENT, name.clone()));
            }
        }
        for (name, _) in self.outputs.split_off(savepoint.outputs) {
            self.names.remove(&("output", name));
        }
        for value in self.values.split_off(savepoint.values) {
            match value.source {
                Source::Input(name) => {
                    self.names.remove(&("input", name));
                }
                Source::State(name) => {
                    self.states.remove(&name);
                    self.names.remove(&("state", name));
                }
                Source::Constant(_) | Source::Node(_) => {}
            }
        }
        self.nodes.truncate(savepoint.nodes);
    }

    fn try_apply(
        &mut self,
        op: &'static dyn Op,
        inputs: &[Value],
        attrs: &Attrs,
    ) -> Result<Vec<Value>> {
        let arity = op.arity();
        let count = inputs.len();
        ensure!(arity.contains(&count), "takes {}, not {count}", describe_arity(arity));
        let attrs = attrs.resolve(op.attributes())?;

        let given = self.types(inputs)?;
        let mut inputs = inputs.to_vec();
        for (i, input) in inputs.iter_mut().enumerate() {
            if given[i].dtype().is_narrow() && !op.reads_narrow(i, &given[i], &attrs) {
                *input = self.widened(*input)?;
            }
        }

        let mut call = Call { op, attrs, inputs: self.types(&inputs)?, outputs: Vec::new() };
        call.outputs = op
            .infer(&call)
            .map_err(|error| error.with_remedy(format!("the inputs are {}", type_list(&given))))?;
        for ty in &call.outputs {
            refuse_blocks(ty)?;
        }
        if let Some(outputs) = op.rewrite(self, &call, &inputs)? {
            return self.expect_types(&call, outputs);
        }

        let source = Source::Node(self.nodes.len());
        let outputs: Vec<_> =
            call.outputs.iter().map(|ty| self.define(ty.clone(), source.clone())).collect();
        self.nodes.push(Node { call, inputs, outputs: outputs.clone(), label: self.label.clone() });
        Ok(outputs)
    }

    /// The f32 form of a narrow value. No kernel casts blocks, so the host dequantises those when they are loaded.
    fn widened(&mut self, value: Value) -> Result<Value> {
        if let Source::Constant(constant) = self.source(value)?
            && constant.ty().dtype().is_block()
        {
            let blocks = constant.clone();
            let ty = TensorType::new(DType::F32, blocks.ty().shape())?;
            let dequantised = Constant::lazy(ty, move || blocks.load()?.to_dtype(DType::F32));
            return Ok(self.constant(dequantised));
        }
        let attrs = Attrs::new().with("dtype", DType::F32);
        Ok(self.apply_named("cast", &[value], &attrs)?[0])
    }

    /// Appends the decomposition of `call`, and gives the values that stand for its outputs.
    #[doc(hidden)]
    pub fn decompose(&mut self, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let outputs = call.op.decompose(self, call, inputs)?;
        self.expect_types(call, outputs).map_err(|error| error.about(call.op.name()))
    }

    /// Checks that the values of a rewrite or a decomposition have the types that the op's shape rule promised.
    fn expect_types(&self, call: &Call, values: Vec<Value>) -> Result<Vec<Value>> {
        let built = self.types(&values)?;
        ensure!(
            call.outputs == built,
            "its shape rule gives {} but it builds {}",
            type_list(&call.outputs),
            type_list(&built)
        );
        Ok(values)
    }

    /// The element type and shape of a value.
    pub fn ty(&self, value: Value) -> Result<&TensorType> {
        Ok(&self.definition(value)?.ty)
    }

    /// Where a value comes from.
    pub fn source(&self, value: Value) -> Result<&Source> {
        Ok(&self.definition(value)?.source)
    }

    /// Every value, in order of creation.
    pub fn values(&self) -> impl ExactSizeIterator<Item = Value> + DoubleEndedIterator {
        self.values.iter().enumerate().map(|(index, value)| Value { index, stamp: value.stamp })
    }

    /// Every node, in order of creation, which is also an order in which they can run.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Each output's name and value.
    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    /// Each assigned state and its next value.
    pub fn assignments(&self) -> &[(Value, Value)] {
        &self.assignments
    }

    /// The hash of the graph as built, constants included. The compiler has no part in it.
    pub fn hash(&self) -> Result<Hash> {
        fn indices(values: &[Value]) -> impl ExactSizeIterator<Item = u64> {
            values.iter().map(|value| value.index as u64)
        }
        let mut hasher = Hasher::default();
        hasher.number(crate::CONTRACT_VERSION.into()).number(self.values.len() as u64);
        for value in &self.values {
            hasher.tensor_type(&value.ty);
            match &value.source {
                Source::Input(name) => hasher.text("input").text(name),
                Source::State(name) => hasher.text("state").text(name),
                Source::Constant(constant) => {
                    hasher.text("constant").bytes(constant.hash()?.as_bytes())
                }
                Source::Node(_) => hasher.text("node"),
            };
        }
        hasher.number(self.nodes.len() as u64);
        for node in &self.nodes {
            hasher.text(node.call.op.name());
            node.call.attrs.write_to(&mut hasher);
            hasher.list(indices(&node.inputs)).list(indices(&node.outputs));
        }
        hasher.number(self.outputs.len() as u64);
        for (name, value) in &self.outputs {
            hasher.text(name).number(value.index as u64);
        }
        hasher.number(self.assignments.len() as u64);
        for (state, next) in &self.assignments {
            hasher.number(state.index as u64).number(next.index as u64);
        }
        Ok(hasher.finish())
    }

    fn types(&self, values: &[Value]) -> Result<Vec<TensorType>> {
        values.iter().map(|&value| self.ty(value).cloned()).collect()
    }

    fn definition(&self, value: Value) -> Result<&Definition> {
        let own = self.values.get(value.index).filter(|own| own.stamp == value.stamp);
        own.ok_or_else(|| Error::invalid("the value belongs to another graph"))
    }

    fn define(&mut self, ty: TensorType, source: Source) -> Value {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let stamp = NEXT.fetch_add(1, Ordering::Relaxed);
        self.values.push(Definition { stamp, ty, source });
        Value { index: self.values.len() - 1, stamp }
    }

    /// Reserves a name, which must be new in its role.
    fn claim(&mut self, role: &'static str, name: &str) -> Result<()> {
        let is_new = self.names.insert((role, name.into()));
        ensure!(is_new, "the graph already has the {role} `{name}`");
        Ok(())
    }
}

fn refuse_blocks(ty: &TensorType) -> Result<()> {
    ensure!(!ty.dtype().is_block(), "only a constant can be {}", ty.dtype());
    Ok(())
}

fn describe_arity(arity: RangeInclusive<usize>) -> String {
    let (least, most) = arity.into_inner();
    match (least, most) {
        (1, 1) => "1 input".into(),
        (_, usize::MAX) => format!("{least} or more inputs"),
        _ if least == most => format!("{least} inputs"),
        _ => format!("{least} to {most} inputs"),
    }
}
