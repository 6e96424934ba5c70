//! The state of the shader that this host thread is recording.
//!
//! Besides appending statements, the recorder folds constants and runs an interval analysis on unsigned values. The
//! intervals only bound loops' trip counts, and so a thread's work. They depend on the parameters' values, so they never change the shader.

use std::cell::RefCell;

use super::U32;
use crate::float::{FloatMode, FloatState};
use crate::ir::{
    ArrayId, ArrayUsage, Opcode, RegisterType, RoutineDefinition, Scalar, Shader, Statement,
};
use crate::{Dispatch, LaunchBuffer, Target};

/// An inclusive interval that an unsigned value stays within, in this dispatch.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) min: u32,
    pub(super) max: u32,
}

impl Bounds {
    pub(super) const ANY: Self = Self::up_to(u32::MAX);

    pub(super) const fn up_to(max: u32) -> Self {
        Self { min: 0, max }
    }

    const fn exact_region(value: u32) -> Self {
        Self { min: value, max: value }
    }
}

/// The statements so far of a shader, a branch or a loop body.
#[derive(Default)]
struct OpenBlock {
    statements: Vec<Statement>,
    work: Work,
}

/// Upper bounds on what a thread does in one execution of a block.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub(super) iterations: u64,
    pub(super) instructions: u64,
}

/// About what the longest soft-float routines take.
const ROUTINE_INSTRUCTIONS: u64 = 150;

/// A lookup table, which is placed after the last parameter when the recording ends.
struct PendingTable {
    /// The parameter that will hold the index of the table's first word.
    start_param: usize,
    words: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct Recorder {
    pub(super) target: Target,
    pub(super) shader: Shader,
    pub(crate) float: FloatState,
    /// What each of the shader's buffers is bound to, in order of first use.
    buffers: Vec<LaunchBuffer>,
    params: Vec<u32>,
    tables: Vec<PendingTable>,
    /// The parameter that holds the start of each array in the scratch memory, by the array's number.
    scratch_starts: Vec<(usize, Scalar)>,
    register_bounds: Vec<Bounds>,
    /// The innermost block, which new statements join.
    block: OpenBlock,
    enclosing_blocks: Vec<OpenBlock>,
}

thread_local!(static RECORDER: RefCell<Recorder> = RefCell::default());

/// Borrows the current recorder. `action` must not record through the language, which would borrow it again.
pub(crate) fn with_recorder<T>(action: impl FnOnce(&mut Recorder) -> T) -> T {
    RECORDER.with_borrow_mut(action)
}

/// Runs `body` with `recorder` as the current one, and gives the recorder back with its shader's statements in place.
fn record<T>(recorder: Recorder, body: impl FnOnce() -> T) -> (Recorder, T) {
    let outer = RECORDER.replace(recorder);
    let result = body();
    let mut recorder = RECORDER.replace(outer);
    recorder.shader.body.statements = std::mem::take(&mut recorder.block.statements);
    (recorder, result)
}

/// Records `body` as the code that each thread of a dispatch runs.
pub(crate) fn record_dispatch(
    target: Target,
    name: &str,
    workgroups: u32,
    workgroup_size: u32,
    body: impl FnOnce(),
) -> Dispatch {
    let shader = Shader { name: name.into(), workgroup_size, ..Shader::default() };
    let float = FloatState::new(FloatMode::initial(target.arithmetic));
    // The first parameter is the number of the first workgroup.
    let recorder = Recorder { target, shader, float, params: vec![0], ..Recorder::default() };
    let (recorder, ()) = record(recorder, body);

    let Recorder { mut shader, buffers, mut params, tables, block, .. } = recorder;
    shader.params = params.len() as u32;
    shader.has_tables = !tables.is_empty();
    for table in tables {
        params[table.start_param] = params.len() as u32;
        params.extend(table.words);
    }
    let Work { iterations, instructions } = block.work;
    Dispatch { shader, params, workgroups, buffers, instructions, max_iterations: iterations }
}

/// Records `body` as a function of `arguments` words.
pub(crate) fn record_routine(
    arguments: u32,
    body: impl FnOnce(&[U32]) -> U32,
) -> RoutineDefinition {
    let args: Vec<_> = (0..arguments).map(|i| U32(Scalar::Param(i))).collect();
    let (recorder, result) = record(Recorder::default(), || body(&args));
    RoutineDefinition { arguments, body: recorder.shader.body, result: result.0 }
}

impl Recorder {
    pub(super) fn push(&mut self, statement: Statement) {
        let is_call = matches!(statement, Statement::Let { op: Opcode::Call(_), .. });
        let instructions = if is_call { ROUTINE_INSTRUCTIONS } else { 1 };
        self.add_work(Work { iterations: 0, instructions }, 1);
        self.block.statements.push(statement);
    }

    pub(super) fn begin_block(&mut self) {
        self.enclosing_blocks.push(std::mem::take(&mut self.block));
    }

    /// Ends the innermost block, and gives its statements and their work.
    pub(super) fn end_block(&mut self) -> (Vec<Statement>, Work) {
        let outer = self.enclosing_blocks.pop().expect("a block is open");
        let block = std::mem::replace(&mut self.block, outer);
        (block.statements, block.work)
    }

    pub(super) fn add_work(&mut self, work: Work, executions: u64) {
        let add = |total: u64, each: u64| total.saturating_add(each.saturating_mul(executions));
        let total = &mut self.block.work;
        total.iterations = add(total.iterations, work.iterations);
        total.instructions = add(total.instructions, work.instructions);
    }

    pub(super) fn new_register(&mut self, ty: RegisterType, bounds: Bounds) -> u32 {
        let register = self.register_bounds.len() as u32;
        self.shader.body.registers.push(ty);
        self.register_bounds.push(bounds);
        register
    }

    pub(super) fn add_param(&mut self, value: usize) -> Scalar {
        let param = Scalar::Param(self.params.len() as u32);
        // Every size of a non-empty tensor fits in 32 bits. A size of an empty tensor may not, but is never used.
        self.params.push(value as u32);
        param
    }

    /// The parameter that holds where an array starts in the scratch memory.
    pub(super) fn scratch_start(&mut self, array: usize, first_word: usize) -> Scalar {
        if let Some(&(_, start)) = self.scratch_starts.iter().find(|(known, _)| *known == array) {
            return start;
        }
        let start = self.add_param(first_word);
        self.scratch_starts.push((array, start));
        start
    }

    /// Adds a lookup table, and gives the parameter that holds the index of its first word.
    pub(super) fn add_table(&mut self, values: &[usize]) -> Scalar {
        let words = values.iter().map(|&value| value as u32).collect();
        self.tables.push(PendingTable { start_param: self.params.len(), words });
        self.add_param(0)
    }

    /// The shader's array for a buffer of the launch. The first use of a buffer adds its binding.
    pub(super) fn bind(&mut self, buffer: LaunchBuffer) -> ArrayId {
        if let Some(index) = self.buffers.iter().position(|&bound| bound == buffer) {
            return ArrayId::Buffer(index);
        }
        self.buffers.push(buffer);
        self.shader.buffers.push(ArrayUsage::default());
        ArrayId::Buffer(self.buffers.len() - 1)
    }

    pub(super) fn bounds(&self, value: Scalar) -> Bounds {
        match value {
            Scalar::Word(word) => Bounds::exact_region(word),
            Scalar::Param(i) => match self.params.get(i as usize) {
                Some(&value) => Bounds::exact_region(value),
                // A routine's argument has no known value.
                None => Bounds::ANY,
            },
            Scalar::Register(register) => self.register_bounds[register as usize],
            Scalar::ThreadId => Bounds::up_to(self.shader.workgroup_size - 1),
            Scalar::Bool(_) | Scalar::WorkgroupId => Bounds::ANY,
        }
    }

    /// Appends an instruction and gives its result, or gives the result alone if the instruction folds away.
    pub(super) fn emit(&mut self, ty: RegisterType, op: Opcode, args: &[Scalar]) -> Scalar {
        if let Some(result) = apply_identity(op, args).or_else(|| fold_constants(ty, op, args)) {
            return result;
        }
        let to = self.new_register(ty, self.result_bounds(op, args));
        self.push(Statement::Let { to, op, args: args.into() });
        Scalar::Register(to)
    }

    fn result_bounds(&self, op: Opcode, args: &[Scalar]) -> Bounds {
        if let (Opcode::Select, &[_, yes, no]) = (op, args) {
            return Bounds::up_to(self.bounds(yes).max.max(self.bounds(no).max));
        }
        let &[a, b] = args else { return Bounds::ANY };
        let a = self.bounds(a);
        let b = self.bounds(b);
        Bounds::up_to(match op {
            Opcode::Add => a.max.saturating_add(b.max),
            Opcode::Sub if a.min >= b.max => a.max - b.min,
            Opcode::Mul => a.max.saturating_mul(b.max),
            Opcode::Min | Opcode::And => a.max.min(b.max),
            Opcode::Max => a.max.max(b.max),
            Opcode::ShiftRight => a.max >> b.min.min(31),
            _ => u32::MAX,
        })
    }
}

/// The result of an instruction that an algebraic identity makes trivial, such as `x + 0`.
fn apply_identity(op: Opcode, args: &[Scalar]) -> Option<Scalar> {
    use Opcode::{Add, LogicalAnd, LogicalOr, Mul, Or, Select, ShiftLeft, ShiftRight, Sub};
    use Scalar::{Bool, Word};
    match (op, args) {
        (Select, &[Bool(true), x, _] | &[Bool(false), _, x]) => Some(x),
        (Add | Or, &[Word(0), x]) => Some(x),
        (Mul, &[x, Word(1)]) => Some(x),
        (Add | Sub | Or | ShiftLeft | ShiftRight, &[x, Word(0)]) => Some(x),
        (LogicalAnd, &[Bool(known), x] | &[x, Bool(known)]) => {
            Some(if known { x } else { Bool(false) })
        }
        (LogicalOr, &[Bool(known), x] | &[x, Bool(known)]) => {
            Some(if known { Bool(true) } else { x })
        }
        _ => None,
    }
}

/// The result of an integer instruction whose operands are all immediates.
fn fold_constants(ty: RegisterType, op: Opcode, args: &[Scalar]) -> Option<Scalar> {
    let immediate = |arg: Scalar| match arg {
        Scalar::Word(word) => Some(word),
        Scalar::Bool(truth) => Some(u32::from(truth)),
        _ => None,
    };
    let result = match *args {
        [a] => op.constant_fold(immediate(a)?, 0)?,
        [a, b] => op.constant_fold(immediate(a)?, immediate(b)?)?,
        _ => return None,
    };
    Some(match ty {
        RegisterType::Word => Scalar::Word(result),
        RegisterType::Bool => Scalar::Bool(result == 1),
    })
}
