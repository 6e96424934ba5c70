//! The [`Machine`] that builds a function's decomposition, by adding a node to a graph for each operation.

use std::cell::RefCell;

use isobit_core::{Attrs, DType, Error, Graph, Result, Value};

use super::{Function, Machine};
use crate::Ops;

/// Adds the program of `F` to a graph.
pub(crate) fn build<F: Function>(graph: &mut Graph, x: Value) -> Result<Value> {
    record(graph, |machine| F::eval(machine, x))
}

/// Adds the program of `x^y`, for a positive finite `x` and a finite `y`.
pub(crate) fn build_power(graph: &mut Graph, x: Value, y: Value) -> Result<Value> {
    record(graph, |machine| super::pow::power(machine, x, y))
}

fn record(graph: &mut Graph, program: impl FnOnce(&GraphMachine<'_>) -> Value) -> Result<Value> {
    let machine = GraphMachine { graph: RefCell::new(graph), error: RefCell::new(None) };
    let y = program(&machine);
    match machine.error.into_inner() {
        Some(error) => Err(error),
        None => Ok(y),
    }
}

struct GraphMachine<'a> {
    graph: RefCell<&'a mut Graph>,
    /// The first failure. Programs have no way to stop early, so they go on with a stand-in value.
    error: RefCell<Option<Error>>,
}

impl GraphMachine<'_> {
    fn node(&self, op: &str, inputs: &[Value], attrs: &Attrs) -> Value {
        self.graph.borrow_mut().op(op, inputs, attrs).unwrap_or_else(|error| {
            self.error.borrow_mut().get_or_insert(error);
            inputs[0]
        })
    }
}

/// Methods that each add one node of the named op.
macro_rules! nodes {
    ($($method:ident($($input:ident),+) => $op:literal;)*) => {$(
        fn $method(&self, $($input: Value),+) -> Value {
            self.node($op, &[$($input),+], &Attrs::new())
        }
    )*};
}

impl Machine for GraphMachine<'_> {
    type Float = Value;
    type Int = Value;
    type Bool = Value;

    fn call<F: Function>(&self, x: Value) -> Value {
        match F::OP {
            Some(op) => self.node(op, &[x], &Attrs::new()),
            None => F::eval(self, x),
        }
    }

    fn float(&self, value: f32) -> Value {
        self.graph.borrow_mut().scalar(value)
    }

    fn int(&self, value: i32) -> Value {
        self.graph.borrow_mut().scalar(value)
    }

    fn to_float(&self, x: Value) -> Value {
        self.node("cast", &[x], &Attrs::new().with("dtype", DType::F32))
    }

    nodes! {
        add(a, b) => "add";
        sub(a, b) => "sub";
        mul(a, b) => "mul";
        div(a, b) => "div";
        fma(a, b, c) => "fma";
        neg(x) => "neg";
        abs(x) => "abs";
        less(a, b) => "less";
        less_equal(a, b) => "less_equal";
        select(condition, a, b) => "select";
        add_int(a, b) => "add";
        sub_int(a, b) => "sub";
        mul_int(a, b) => "mul";
        mul_high(a, b) => "mul_high";
        and(a, b) => "bitwise_and";
        or(a, b) => "bitwise_or";
        xor(a, b) => "bitwise_xor";
        shift_left(x, count) => "shift_left";
        shift_right(x, count) => "shift_right";
        shift_right_logical(x, count) => "shift_right_logical";
        less_int(a, b) => "less";
        select_int(condition, a, b) => "select";
        bits(x) => "bitcast";
        with_bits(bits) => "bitcast";
    }
}
