//! Recurrent layers, unrolled over the sequence. The inputs' part of every step is one matrix product.

use super::prelude::*;
use super::{Mapping, op};
use crate::quote;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("RNN", 7, 6, "activations clip direction hidden_size layout", "Unrolled. A gate's input is `(matmul(x, W) + Wb) + (matmul(h, R) + Rb)`. The activations are `Sigmoid`, `Tanh` and `Relu`", Many(|g, n| layer(g, n, Cell::Plain))),
    op("GRU", 7, 6, "activations clip direction hidden_size layout linear_before_reset", "As `RNN`, and then `(1 - z) * h + z * previous`", Many(|g, n| layer(g, n, Cell::Gru))),
    op("LSTM", 7, 8, "activations clip direction hidden_size input_forget layout", "As `RNN`, and then `f * previous + i * c`", Many(|g, n| layer(g, n, Cell::Lstm))),
];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

impl Cell {
    fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &["tanh"],
            Self::Gru => &["sigmoid", "tanh"],
            Self::Lstm => &["sigmoid", "tanh", "tanh"],
        }
    }

    /// The inputs that hold the first states: the hidden one, and an LSTM's cell.
    fn state_inputs(self) -> &'static [usize] {
        if self == Self::Lstm { &[5, 6] } else { &[5] }
    }
}

/// The parameters of one direction.
struct Direction<'a> {
    node: &'a Node<'a>,
    cell: Cell,
    hidden: usize,
    activations: Vec<&'static str>,
    recurrence: Value,
    recurrence_bias: Value,
    peepholes: Option<Value>,
}

/// One direction's part of an input whose first axis is the directions.
fn part(
    g: &mut Builder<'_>,
    input: &Operand,
    direction: usize,
    directions: usize,
    shape: &[usize],
) -> Result<Value> {
    let expected = [&[directions], shape].concat();
    ensure!(input.shape == expected, "an input has the shape {:?}, not {expected:?}", input.shape);
    let all = g.value(input)?;
    let own = g.slice(all, 0, direction as i64, direction as i64 + 1)?;
    g.reshape(own, shape)
}

fn activations(n: &Node<'_>, cell: Cell, direction: usize) -> Result<Vec<&'static str>> {
    let defaults = cell.default_activations();
    let Some(names) = n.texts("activations")? else { return Ok(defaults.into()) };
    let own = names
        .chunks_exact(defaults.len())
        .nth(direction)
        .ok_or_else(|| Error::invalid("it has too few `activations`"))?;
    let find = |name: &String| {
        let known =
            ["sigmoid", "tanh", "relu"].into_iter().find(|known| known.eq_ignore_ascii_case(name));
        known.ok_or_else(|| {
            Error::unsupported(format!("the activation {} is not supported", quote(name)))
        })
    };
    own.iter().map(find).collect()
}

impl Direction<'_> {
    /// Gates `range` of a tensor whose `axis` has all the gates.
    fn gates(
        &self,
        g: &mut Builder<'_>,
        x: Value,
        axis: i64,
        range: std::ops::Range<usize>,
    ) -> Result<Value> {
        g.slice(x, axis, (range.start * self.hidden) as i64, (range.end * self.hidden) as i64)
    }

    fn recur(&self, g: &mut Builder<'_>, h: Value, range: std::ops::Range<usize>) -> Result<Value> {
        let weight = self.gates(g, self.recurrence, 0, range.clone())?;
        let bias = self.gates(g, self.recurrence_bias, 0, range)?;
        let product = g.linear(h, weight)?;
        g.add(product, bias)
    }

    fn activate(&self, g: &mut Builder<'_>, number: usize, mut x: Value) -> Result<Value> {
        if let Some(limit) = self.node.optional_float("clip")? {
            ensure!(limit > 0.0, "`clip` cannot be {limit}");
            x = expression!(g, minimum(maximum(x, [-limit]), [limit]));
        }
        g.op(self.activations[number], &[x], &Attrs::new())
    }

    /// The next states, from the input's part of the gates and the states so far.
    fn step(&self, g: &mut Builder<'_>, from_input: Value, states: &[Value]) -> Result<Vec<Value>> {
        if self.cell == Cell::Gru {
            return Ok(vec![self.gru_step(g, from_input, states[0])?]);
        }
        let from_state = self.recur(g, states[0], 0..self.cell.gates())?;
        let gates = g.add(from_input, from_state)?;
        if self.cell == Cell::Lstm {
            self.lstm_step(g, gates, states[1])
        } else {
            Ok(vec![self.activate(g, 0, gates)?])
        }
    }

    fn gru_step(&self, g: &mut Builder<'_>, from_input: Value, previous: Value) -> Result<Value> {
        let gate_input = self.gates(g, from_input, 1, 0..2)?;
        let gate_state = self.recur(g, previous, 0..2)?;
        let gates = g.add(gate_input, gate_state)?;
        let gates = self.activate(g, 0, gates)?;
        let update = self.gates(g, gates, 1, 0..1)?;
        let reset = self.gates(g, gates, 1, 1..2)?;
        let from_state = if self.node.flag("linear_before_reset", false)? {
            let linear = self.recur(g, previous, 2..3)?;
            g.mul(reset, linear)?
        } else {
            let kept = g.mul(reset, previous)?;
            self.recur(g, kept, 2..3)?
        };
        let candidate = self.gates(g, from_input, 1, 2..3)?;
        let candidate = g.add(candidate, from_state)?;
        let candidate = self.activate(g, 1, candidate)?;
        Ok(expression!(g, add(mul(sub(1.0, update), candidate), mul(update, previous))))
    }

    /// The gates are in the order input, output, forget, cell.
    fn lstm_step(&self, g: &mut Builder<'_>, gates: Value, previous: Value) -> Result<Vec<Value>> {
        let gate = |g: &mut Builder<'_>, number: usize, cell: Value| {
            let mut x = self.gates(g, gates, 1, number..number + 1)?;
            if let Some(peepholes) = self.peepholes {
                let peephole = self.gates(g, peepholes, 0, number..number + 1)?;
                x = expression!(g, add(x, mul(peephole, cell)));
            }
            self.activate(g, 0, x)
        };
        let input = gate(g, 0, previous)?;
        let forget = if self.node.flag("input_forget", false)? {
            expression!(g, sub(1.0, input))
        } else {
            gate(g, 2, previous)?
        };
        let candidate = self.gates(g, gates, 1, 3..4)?;
        let candidate = self.activate(g, 1, candidate)?;
        let cell = expression!(g, add(mul(forget, previous), mul(input, candidate)));
        let output = gate(g, 1, cell)?;
        let squashed = g.op(self.activations[2], &[cell], &Attrs::new())?;
        Ok(vec![g.mul(output, squashed)?, cell])
    }
}

/// An input with its sequence or its directions first.
fn time_major(g: &mut Builder<'_>, n: &Node<'_>, input: &Operand) -> Result<Operand> {
    ensure!(input.rank() == 3, "its input and its states must have 3 axes");
    if n.flag("layout", false)? {
        super::movement::permute(g, input, &[1, 0, 2])
    } else {
        Ok(input.clone())
    }
}

/// Runs one direction. Gives every hidden state as `[steps, 1, batch, hidden]`, and each last state as `[1, batch, hidden]`.
fn run(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    cell: Cell,
    number: usize,
    directions: usize,
    is_reversed: bool,
) -> Result<Vec<Value>> {
    let input = time_major(g, n, n.input(0)?)?;
    let [steps, batch, size] = [0, 1, 2].map(|axis| input.shape[axis]);
    let hidden = n.input(2)?.shape.last().copied().unwrap_or(0);
    ensure!(
        n.int("hidden_size", hidden as i64)? == hidden as i64,
        "`hidden_size` is not that of the weights"
    );
    let width = cell.gates() * hidden;
    let biases = match n.optional(3) {
        Some(biases) => part(g, biases, number, directions, &[2 * width])?,
        None => g.full(&[2 * width], 0.0)?,
    };
    let direction = Direction {
        node: n,
        cell,
        hidden,
        activations: activations(n, cell, number)?,
        recurrence: part(g, n.input(2)?, number, directions, &[width, hidden])?,
        recurrence_bias: g.slice(biases, 0, width as i64, i64::MAX)?,
        peepholes: n
            .optional(7)
            .map(|peepholes| part(g, peepholes, number, directions, &[3 * hidden]))
            .transpose()?,
    };
    let x = g.value(&input)?;
    let weight = part(g, n.input(1)?, number, directions, &[width, size])?;
    let products = g.linear(x, weight)?;
    let input_bias = g.slice(biases, 0, 0, width as i64)?;
    let from_inputs = g.add(products, input_bias)?;

    let mut states = Vec::new();
    for &input in cell.state_inputs() {
        states.push(match n.optional(input) {
            Some(first) => {
                let first = time_major(g, n, first)?;
                part(g, &first, number, directions, &[batch, hidden])?
            }
            None => g.full(&[batch, hidden], 0.0)?,
        });
    }
    let lengths = n
        .optional(4)
        .map(|lengths| super::checked_lengths(g, &lengths.reshape([batch, 1])?, steps))
        .transpose()?;
    let mut outputs = vec![g.full(&[0, hidden], 0.0)?];
    for count in 0..steps {
        let step = if is_reversed { steps - 1 - count } else { count };
        let from_input = g.slice(from_inputs, 0, step as i64, step as i64 + 1)?;
        let from_input = g.reshape(from_input, &[batch, width])?;
        let mut next = direction.step(g, from_input, &states)?;
        let mut output = next[0];
        if let Some(lengths) = lengths {
            let is_within = expression!(g, less([step as i32], lengths));
            output = expression!(g, select(is_within, output, 0.0));
            for (next, &previous) in next.iter_mut().zip(&states) {
                *next = g.select(is_within, *next, previous)?;
            }
        }
        outputs.push(output);
        states = next;
        g.expect_room()?;
    }
    if is_reversed {
        outputs.reverse();
    }
    let all = g.concat(&outputs, 0)?;
    let mut results = vec![g.reshape(all, &[steps, 1, batch, hidden])?];
    for state in states {
        results.push(g.reshape(state, &[1, batch, hidden])?);
    }
    Ok(results)
}

fn layer(g: &mut Builder<'_>, n: &Node<'_>, cell: Cell) -> Result<Vec<Operand>> {
    let element = n.float_input(0)?.element;
    let reversals: &[bool] =
        match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => &[false],
            "reverse" => &[true],
            _ => &[false, true],
        };
    let mut runs = Vec::new();
    for (number, &is_reversed) in reversals.iter().enumerate() {
        runs.push(run(g, n, cell, number, reversals.len(), is_reversed)?);
    }
    let mut outputs = Vec::new();
    for output in 0..runs[0].len() {
        let parts: Vec<Value> = runs.iter().map(|results| results[output]).collect();
        let mut joined = g.concat(&parts, -3)?;
        if n.flag("layout", false)? {
            joined = g.transpose(joined, if output == 0 { &[2, 0, 1, 3] } else { &[1, 0, 2] })?;
        }
        outputs.push(g.computed(element, joined)?);
    }
    Ok(outputs)
}
