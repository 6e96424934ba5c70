//! The shader that this thread is recording.

use std::cell::RefCell;

use super::U32;
use crate::float::Mode;
use crate::ir::{Code, Kind, Memory, Op, Shader, Statement, Value};
use crate::{Operand, Pass, Target};

/// What is known of an unsigned value in this launch.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) least: u32,
    pub(crate) most: u32,
}

impl Span {
    pub(crate) const ANY: Self = Self::up_to(u32::MAX);

    pub(crate) const fn up_to(most: u32) -> Self {
        Self { least: 0, most }
    }
}

#[derive(Default)]
struct Block {
    body: Vec<Statement>,
    /// The most loop iterations in one pass through it.
    iterations: u64,
}

#[derive(Default)]
pub(crate) struct Recorder {
    pub(crate) target: Target,
    pub(crate) mode: Mode,
    pub(crate) watched_operations: usize,
    /// A parameter that holds the sign bit, once one is needed.
    pub(crate) hidden_sign: Option<U32>,
    pub(crate) shader: Shader,
    operands: Vec<Operand>,
    params: Vec<u32>,
    /// Each table's words, and the parameter that will say where they start.
    tables: Vec<(usize, Vec<u32>)>,
    spans: Vec<Span>,
    block: Block,
    enclosing: Vec<Block>,
}

thread_local!(static RECORDER: RefCell<Recorder> = RefCell::default());

pub(crate) fn with<T>(action: impl FnOnce(&mut Recorder) -> T) -> T {
    RECORDER.with_borrow_mut(action)
}

fn run<T>(recorder: Recorder, body: impl FnOnce() -> T) -> (Recorder, T) {
    let outer = RECORDER.replace(recorder);
    let result = body();
    let mut recorder = RECORDER.replace(outer);
    recorder.shader.code.body = std::mem::take(&mut recorder.block.body);
    (recorder, result)
}

/// Records what each thread of a launch does.
pub(crate) fn record(
    target: Target,
    name: &str,
    (groups, threads): (u32, u32),
    body: impl FnOnce(),
) -> Pass {
    let shader = Shader { name: name.into(), threads, ..Shader::default() };
    let mode = Mode::outermost(target.arithmetic);
    let (recorder, ()) = run(Recorder { target, mode, shader, ..Recorder::default() }, body);
    let Recorder { mut shader, operands, mut params, tables, block, .. } = recorder;
    (shader.params, shader.has_tables) = (params.len() as u32, !tables.is_empty());
    for (start, words) in tables {
        params[start] = params.len() as u32;
        params.extend(words);
    }
    Pass { shader, params, groups, operands, iterations: block.iterations }
}

/// Records a function of words.
pub(crate) fn function(arguments: u32, body: impl FnOnce(&[U32]) -> U32) -> (Code, Value) {
    let arguments: Vec<_> = (0..arguments).map(|i| U32(Value::Param(i))).collect();
    let (recorder, result) = run(Recorder::default(), || body(&arguments));
    (recorder.shader.code, result.0)
}

impl Recorder {
    pub(crate) fn push(&mut self, statement: Statement) {
        self.block.body.push(statement);
    }

    pub(crate) fn open(&mut self) {
        self.enclosing.push(std::mem::take(&mut self.block));
    }

    /// Ends a block that runs at most `passes` times.
    pub(crate) fn close(&mut self, passes: u64) -> Vec<Statement> {
        let outer = self.enclosing.pop().expect("a block is open");
        let block = std::mem::replace(&mut self.block, outer);
        self.count_iterations(block.iterations.saturating_mul(passes));
        block.body
    }

    pub(crate) fn count_iterations(&mut self, more: u64) {
        self.block.iterations = self.block.iterations.saturating_add(more);
    }

    pub(crate) fn register(&mut self, kind: Kind, span: Span) -> u32 {
        self.shader.code.registers.push(kind);
        self.spans.push(span);
        self.spans.len() as u32 - 1
    }

    /// Every size of a tensor that has elements fits. An empty one's may not, and is never used.
    pub(crate) fn param(&mut self, value: usize) -> Value {
        self.params.push(value as u32);
        Value::Param(self.params.len() as u32 - 1)
    }

    pub(crate) fn table(&mut self, values: &[usize]) -> Value {
        self.tables.push((self.params.len(), values.iter().map(|&value| value as u32).collect()));
        self.param(0)
    }

    /// The number of the buffer that holds an operand.
    pub(crate) fn buffer(&mut self, operand: Operand) -> usize {
        self.operands.iter().position(|&known| known == operand).unwrap_or_else(|| {
            self.operands.push(operand);
            self.shader.buffers.push(Memory::default());
            self.operands.len() - 1
        })
    }

    pub(crate) fn span(&self, value: Value) -> Span {
        let exactly = |value| Span { least: value, most: value };
        match value {
            Value::Word(word) => exactly(word),
            Value::Param(i) => self.params.get(i as usize).copied().map_or(Span::ANY, exactly),
            Value::Register(register) => self.spans[register as usize],
            Value::Thread => Span::up_to(self.shader.threads - 1),
            Value::Bool(_) | Value::Group => Span::ANY,
        }
    }

    /// Records an operation, unless its result is known.
    pub(crate) fn apply(&mut self, kind: Kind, op: Op, args: &[Value]) -> Value {
        if let Some(known) = simplify(kind, op, args) {
            return known;
        }
        let (a, b) = (self.span(args[0]), self.span(args[args.len() - 1]));
        let most = match op {
            Op::Add => a.most.saturating_add(b.most),
            Op::Sub if a.least >= b.most => a.most - b.least,
            Op::Mul => a.most.saturating_mul(b.most),
            Op::Div => a.most / b.least.max(1),
            Op::Min | Op::And => a.most.min(b.most),
            Op::Max => a.most.max(b.most),
            Op::ShiftRight => a.most >> b.least.min(31),
            _ => u32::MAX,
        };
        let to = self.register(kind, Span::up_to(most));
        self.push(Statement::Let { to, op, args: args.into() });
        Value::Register(to)
    }
}

fn simplify(kind: Kind, op: Op, args: &[Value]) -> Option<Value> {
    use Op::{Add, Both, Either, Mul, Or, Select, ShiftLeft, ShiftRight, Sub};
    use Value::{Bool, Word};
    match (op, args) {
        (Select, &[Bool(condition), a, b]) => return Some(if condition { a } else { b }),
        (Add | Or, &[Word(0), x]) | (Mul, &[x, Word(1)]) => return Some(x),
        (Add | Sub | Or | ShiftLeft | ShiftRight, &[x, Word(0)]) => return Some(x),
        (Both | Either, &[Bool(known), x] | &[x, Bool(known)]) => {
            return Some(if known == (op == Both) { x } else { Bool(known) });
        }
        _ => {}
    }
    let mut words = [0; 3];
    for (word, arg) in words.iter_mut().zip(args) {
        *word = match *arg {
            Word(word) => word,
            Bool(truth) => truth.into(),
            _ => return None,
        };
    }
    op.fold(&words).map(|word| if kind == Kind::Bool { Bool(word == 1) } else { Word(word) })
}
