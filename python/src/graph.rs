//! Graphs and their programs.

use std::collections::BTreeMap;

use isobit::extend::Registry;
use isobit::internal::onnx_arrays::borrowed;
use isobit::{Attrs, DType, Instance, Ops, Value};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{dtype_name, to_arrays, to_inputs, to_tensor};
use crate::calls::{detached, exception};
use crate::device::Device;
use crate::forks::OnDevice;

#[pyclass(module = "isobit._native")]
#[derive(Default)]
pub(crate) struct Graph(pub(crate) isobit::Graph);

/// A value of a graph, with its type.
#[pyclass(frozen, from_py_object, module = "isobit._native")]
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) value: Value,
    #[pyo3(get)]
    shape: Vec<usize>,
    #[pyo3(get)]
    dtype: &'static str,
}

/// Attributes as text, which each op parses as the kind that it takes.
pub(crate) fn to_attrs(texts: &BTreeMap<String, String>) -> Attrs {
    texts.iter().fold(Attrs::new(), |attrs, (name, text)| attrs.with(name, text.as_str()))
}

fn values(nodes: &[Node]) -> Vec<Value> {
    nodes.iter().map(|node| node.value).collect()
}

impl Graph {
    pub(crate) fn node(&self, value: Value) -> PyResult<Node> {
        let ty = self.0.ty(value).map_err(exception)?;
        Ok(Node { value, shape: ty.shape().into(), dtype: dtype_name(ty.dtype()) })
    }

    fn nodes(&self, values: isobit::Result<Vec<Value>>) -> PyResult<Vec<Node>> {
        values.map_err(exception)?.into_iter().map(|value| self.node(value)).collect()
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn input(&mut self, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Node> {
        let value = dtype.parse().and_then(|dtype: DType| self.0.input(name, dtype, shape));
        self.node(value.map_err(exception)?)
    }

    fn constant(&mut self, array: &Bound<'_, PyAny>) -> PyResult<Node> {
        let value = self.0.constant(to_tensor(array, false)?);
        self.node(value)
    }

    fn apply(
        &mut self,
        op: &str,
        inputs: Vec<Node>,
        attrs: BTreeMap<String, String>,
    ) -> PyResult<Vec<Node>> {
        let outputs = self.0.apply_named(op, &values(&inputs), &to_attrs(&attrs));
        self.nodes(outputs)
    }

    fn gradients(&mut self, loss: Node, of: Vec<Node>) -> PyResult<Vec<Node>> {
        let gradients = self.0.gradients(loss.value, &values(&of));
        self.nodes(gradients)
    }

    /// With `keeps_memory`, the program keeps its working memory between runs.
    fn compile(
        &self,
        py: Python<'_>,
        outputs: Vec<Node>,
        device: &Device,
        keeps_memory: bool,
    ) -> PyResult<Program> {
        let mut graph = self.0.clone();
        detached(py, || {
            let mut inputs = BTreeMap::new();
            for value in graph.values() {
                if let isobit::extend::Source::Input(name) = graph.source(value)? {
                    inputs.insert(name.clone(), graph.ty(value)?.dtype().widened() == DType::F32);
                }
            }
            for (number, output) in outputs.iter().enumerate() {
                graph.output(&number.to_string(), output.value)?;
            }
            let program = device.device.get()?.compile_with(&graph, &device.compile)?;
            Ok(Program {
                program: device.device.with((program, Mutex::default())),
                inputs,
                keeps_memory,
            })
        })
    }
}

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Program {
    /// With an instance that no thread is using.
    program: OnDevice<(isobit::Program, Mutex<Option<Instance>>)>,
    /// Whether each input holds floats.
    inputs: BTreeMap<String, bool>,
    keeps_memory: bool,
}

#[pymethods]
impl Program {
    fn run<'py>(&self, feed: &Bound<'py, PyDict>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let inputs = to_inputs(feed, |name| self.inputs.get(name) == Some(&true))?;
        let outputs = detached(feed.py(), || {
            let (program, idle) = self.program.get()?;
            // An instance that has run still holds any input that is left out, so a new one finds that fault.
            if !self.keeps_memory || inputs.len() != self.inputs.len() {
                return program.run(&borrowed(&inputs));
            }
            let instance = idle.lock().take();
            let mut instance = instance.map_or_else(|| program.instance(), Ok)?;
            for (name, tensor) in &inputs {
                instance.set(name, tensor)?;
            }
            instance.step()?;
            let outputs = instance.outputs();
            *idle.lock() = Some(instance);
            outputs
        })?;
        to_arrays(feed.py(), &outputs)
    }
}

/// Each op's attributes, as `name` or `name=default`.
#[pyfunction]
pub(crate) fn list_ops() -> PyResult<BTreeMap<String, Vec<String>>> {
    let ops = Registry::linked().map_err(exception)?.ops();
    Ok(ops
        .map(|op| (op.name().into(), op.attributes().iter().map(ToString::to_string).collect()))
        .collect())
}
