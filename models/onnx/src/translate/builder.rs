//! The graph that is being built, with the conversions between its values and ONNX's.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

use isobit_core::{Constant, DType, Error, Graph, Result, Source, Tensor, Value, ensure};
use isobit_ops::{Ops, expression};
use isobit_runtime::Device;

use super::evaluator::Evaluator;
use super::operand::{Data, narrow};
use super::{OnnxValue, Operand, Translation};
use crate::ElementType;
use crate::mapping::expect_table;

/// The most nodes in a translated graph.
const MAX_NODES: usize = 1 << 20;
/// The most elements in a list that decides a shape, such as the sizes of a `Split`.
pub(crate) const MAX_LIST_LEN: usize = 1 << 16;

/// It derefs to the graph, so it has the methods of [`Ops`].
pub(crate) struct Builder<'a> {
    graph: Graph,
    evaluator: Evaluator<'a>,
    /// The value of each constant that is in the graph, by its id.
    constants: HashMap<u64, Value>,
    label: String,
    /// Each flag that an int64 result has overflowed, with its node's label.
    overflows: Vec<(Value, String)>,
    /// What [`Self::new_table_bytes`] has counted: the graph's first values, and the constants up to an id.
    counted_values: usize,
    counted_id: u64,
    evaluated_bytes: usize,
}

impl Deref for Builder<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Builder<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}

impl<'a> Builder<'a> {
    pub(super) fn new(inputs: &'a [(String, Tensor)], device: Option<&'a Device>) -> Self {
        Self {
            graph: Graph::new(),
            evaluator: Evaluator::new(inputs, device),
            constants: HashMap::new(),
            label: String::new(),
            overflows: Vec::new(),
            counted_values: 0,
            counted_id: Constant::from(Tensor::scalar(0)).id(),
            evaluated_bytes: 0,
        }
    }

    pub(super) fn start_node(&mut self, label: &str) {
        self.graph.set_label(label);
        self.label = format!("node {label}");
    }

    /// An error if the graph has grown past its limit. A mapping that unrolls a loop asks in each round.
    pub(crate) fn expect_room(&self) -> Result<()> {
        ensure!(
            self.graph.nodes().len() <= MAX_NODES,
            "the model needs more than {MAX_NODES} ops, which is the limit"
        );
        Ok(())
    }

    /// The bytes of the tables that the host has computed since the last call. The file's own constants are older.
    pub(super) fn new_table_bytes(&mut self, outputs: &[OnnxValue]) -> Result<usize> {
        let mut tables = HashMap::new();
        for value in self.graph.values().rev().take(self.graph.values().len() - self.counted_values)
        {
            if let Source::Constant(constant) = self.graph.source(value)? {
                tables.insert(constant.id(), constant.ty().byte_len());
            }
        }
        for output in outputs {
            if let OnnxValue::Tensor(Operand { data: Data::Constant(constant), .. }) = output {
                tables.insert(constant.id(), constant.ty().byte_len());
            }
        }
        tables.retain(|&id, _| id > self.counted_id);
        self.counted_values = self.graph.values().len();
        self.counted_id = tables.keys().copied().fold(self.counted_id, u64::max);
        Ok(tables.values().sum::<usize>() + std::mem::take(&mut self.evaluated_bytes))
    }

    /// [`Ops::arange`], within the limit on tables.
    pub(crate) fn arange(&mut self, len: usize) -> Result<Value> {
        self.graph.arange(expect_table(len as f64)?)
    }

    pub(super) fn finish(mut self) -> Result<Translation> {
        let (flags, overflow_labels): (Vec<_>, Vec<_>) = self.overflows.into_iter().unzip();
        if !flags.is_empty() {
            let flags = self.graph.concat(&flags, 0)?;
            self.graph.output("overflows", flags)?;
        }
        Ok(Translation {
            graph: self.graph,
            bound_inputs: self.evaluator.into_bound_inputs(),
            overflow_labels,
        })
    }

    /// The value of the graph that holds an operand.
    pub(crate) fn value(&mut self, operand: &Operand) -> Result<Value> {
        let value = match &operand.data {
            Data::Integers(values) if operand.element == ElementType::Bool => {
                let bools: Vec<bool> = values.iter().map(|&value| value != 0).collect();
                self.graph.constant(Tensor::new(&operand.shape[..], &bools)?)
            }
            Data::Integers(values) => {
                self.graph.constant(narrow(&operand.shape, values.iter().copied())?)
            }
            Data::Constant(constant) => *self
                .constants
                .entry(constant.id())
                .or_insert_with(|| self.graph.constant(constant)),
            &Data::Computed(value) => value,
        };
        self.view(value, &operand.shape)
    }

    /// A reshape, which adds no node if the shape stays.
    pub(crate) fn view(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        if self.graph.ty(value)?.shape() == shape {
            Ok(value)
        } else {
            self.graph.reshape(value, shape)
        }
    }

    pub(crate) fn shape(&self, value: Value) -> Result<Vec<usize>> {
        Ok(self.graph.ty(value)?.shape().into())
    }

    /// The operand for a value whose elements are already within `element`, as after any op that only moves them.
    pub(crate) fn moved(&self, element: ElementType, value: Value) -> Result<Operand> {
        let ty = self.graph.ty(value)?;
        ensure!(ty.dtype().widened() == element.dtype().widened(), "it does not take {element}");
        Ok(Operand { element, shape: ty.shape().into(), data: Data::Computed(value) })
    }

    /// The operand for a result that was computed in 32 bits. A narrower integer wraps, and a float stays f32.
    pub(crate) fn computed(&mut self, element: ElementType, value: Value) -> Result<Operand> {
        let g = &mut self.graph;
        let spare_bits = 32 - 8 * element.size() as i32;
        let value = match element {
            ElementType::U8 | ElementType::U16 => {
                expression!(g, bitwise_and(value, [*element.range().end()]))
            }
            ElementType::I8 | ElementType::I16 => {
                expression!(g, shift_right(shift_left(value, [spare_bits]), [spare_bits]))
            }
            _ => value,
        };
        self.moved(element, value)
    }

    /// The operand for arithmetic that `build` does on floats or on integers alike.
    ///
    /// An int64 is computed in 32 bits, so the same is also computed in f32. A result that wrapped is far from that.
    pub(crate) fn arithmetic(
        &mut self,
        element: ElementType,
        inputs: &[Value],
        build: impl Fn(&mut Self, &[Value]) -> Result<Value>,
    ) -> Result<Operand> {
        let result = build(self, inputs)?;
        if element == ElementType::I64 {
            let floats = inputs
                .iter()
                .map(|&input| self.graph.cast(input, DType::F32))
                .collect::<Result<Vec<_>>>()?;
            let estimate = build(self, &floats)?;
            self.expect_near(result, estimate)?;
        }
        self.computed(element, result)
    }

    /// Makes a run fail if an integer `result` is further than 2^30 from a float `estimate` of its true value.
    pub(crate) fn expect_near(&mut self, result: Value, estimate: Value) -> Result<()> {
        let g = &mut self.graph;
        let result = g.cast(result, DType::F32)?;
        let is_far = expression!(g, less(1_073_741_824.0, abs(sub(result, estimate))));
        self.report_overflow(is_far)
    }

    /// Makes a run fail if any of these bools is true.
    pub(crate) fn report_overflow(&mut self, has_overflowed: Value) -> Result<()> {
        let g = &mut self.graph;
        let len = g.ty(has_overflowed)?.len();
        let flags = expression!(g, select(has_overflowed, 1, 0));
        let flags = g.reshape(flags, &[1, len])?;
        self.overflows.push((g.sum(flags, 1)?, self.label.clone()));
        Ok(())
    }

    /// The elements of an operand that decides a shape. Any input that it depends on is bound by value.
    pub(crate) fn evaluate(&mut self, operand: &Operand) -> Result<Tensor> {
        self.evaluated_bytes += expect_table(operand.len() as f64)? * size_of::<f32>();
        let value = match &operand.data {
            Data::Constant(constant) => return constant.load(),
            &Data::Computed(value) => value,
            Data::Integers(_) => self.value(operand)?,
        };
        self.evaluator.evaluate(&self.graph, value)
    }

    fn expect_list(operand: &Operand) -> Result<()> {
        ensure!(
            operand.len() <= MAX_LIST_LEN,
            "a list has more than {MAX_LIST_LEN} elements, which is the limit"
        );
        Ok(())
    }

    /// [`Self::evaluate`] for a list of integers or bools.
    pub(crate) fn integers(&mut self, operand: &Operand) -> Result<Vec<i64>> {
        if let Some(values) = operand.on_host() {
            return Ok(values.into());
        }
        Self::expect_list(operand)?;
        ensure!(!operand.element.is_float(), "it needs integers, not {}", operand.element);
        let tensor = self.evaluate(operand)?;
        if operand.element == ElementType::Bool {
            return Ok(tensor.values::<bool>()?.iter().map(|&value| value.into()).collect());
        }
        Ok(tensor.values::<i32>()?.iter().map(|&value| value.into()).collect())
    }

    /// [`Self::evaluate`] for a list of any numbers.
    pub(crate) fn numbers(&mut self, operand: &Operand) -> Result<Vec<f64>> {
        if !operand.element.is_float() {
            return Ok(self.integers(operand)?.into_iter().map(|value| value as f64).collect());
        }
        Self::expect_list(operand)?;
        let tensor = self.evaluate(operand)?.to_dtype(DType::F32)?;
        Ok(tensor.values::<f32>()?.iter().map(|&value| value.into()).collect())
    }

    pub(crate) fn integer(&mut self, operand: &Operand) -> Result<i64> {
        only(self.integers(operand)?)
    }

    pub(crate) fn number(&mut self, operand: &Operand) -> Result<f64> {
        only(self.numbers(operand)?)
    }

    /// A scalar of the same type as a value: f32, i32 or bool.
    pub(crate) fn scalar_like(&mut self, like: Value, number: i32) -> Result<Value> {
        Ok(match self.graph.ty(like)?.dtype() {
            DType::I32 => self.graph.scalar(number),
            DType::Bool => self.graph.scalar(number != 0),
            _ => self.graph.scalar(number as f32),
        })
    }
}

fn only<T: Copy>(values: Vec<T>) -> Result<T> {
    match values[..] {
        [value] => Ok(value),
        _ => Err(Error::invalid(format!("it needs one element, not {}", values.len()))),
    }
}
