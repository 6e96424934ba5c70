//! The IR that printers read.
//!
//! As in PTX, a register is a 32-bit word or a truth value, and each operation says how it reads its
//! words. So a float that is only moved or selected never meets a float instruction, which might flush
//! it. Kernels are written with the typed values of `lang`.

mod routine;

pub use routine::{Function, Routine};

/// The most words that a shader's parameters and tables may take.
pub const MAX_PARAMS: usize = 128;

/// A kernel. It holds no sizes, which are parameters, so one compiled shader serves every shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shader {
    /// A name for labels and files. Variants of a kernel share it.
    pub name: String,
    /// The threads in a group. Groups and their threads are numbered along one axis.
    pub threads: u32,
    /// The parameters that [`Value::Param`] names.
    pub params: u32,
    /// Whether [`Op::Table`] reads further words, up to [`MAX_PARAMS`].
    pub has_tables: bool,
    /// The buffers, in the order of [`Place::Buffer`].
    pub buffers: Vec<Memory>,
    /// The arrays that a group shares, in the order of [`Place::Shared`].
    pub shared: Vec<Memory>,
    /// What each thread runs.
    pub code: Code,
}

/// Statements and their registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Code {
    /// What each register holds.
    pub registers: Vec<Kind>,
    /// The statements, in order.
    pub body: Vec<Statement>,
}

/// How a shader uses an array of words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Memory {
    /// The length of a shared array. A buffer's is not known.
    pub words: u32,
    /// Whether it is stored to.
    pub written: bool,
    /// Whether any load takes four words at once.
    pub has_quads: bool,
}

/// An array of words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// In device memory. It starts at a multiple of 16 bytes.
    Buffer(usize),
    /// In a group's memory. It starts with unknown contents.
    Shared(usize),
}

/// What a register holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// 32 bits: an f32, an i32 or a u32.
    Word,
    /// A truth value.
    Bool,
}

/// An operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// A constant word.
    Word(u32),
    /// A constant truth value.
    Bool(bool),
    /// A register.
    Register(u32),
    /// A parameter of the launch.
    Param(u32),
    /// The thread's number in its group.
    Thread,
    /// The group's number.
    Group,
}

/// One step. A register is visible to the end of the block that defines it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Statement {
    /// Defines a register that never changes.
    Let { to: u32, op: Op, args: Vec<Value> },
    /// Defines a register that may be assigned to.
    Declare { to: u32, value: Value },
    /// Changes such a register.
    Assign { to: u32, value: Value },
    /// Loads one word or four. The index counts in units of that many.
    Load { to: Vec<u32>, from: Place, index: Value },
    /// Stores a word.
    Store { to: Place, index: Value, value: Value },
    /// Runs a block where the condition holds.
    If { condition: Value, body: Vec<Statement> },
    /// Runs a block with `counter` at `start`, `start + step` and so on, while it is below `end`.
    For { counter: u32, start: Value, end: Value, step: Value, body: Vec<Statement> },
    /// Waits for the whole group, and makes its shared stores visible.
    Barrier,
}

/// An operation. Integers are unsigned unless the name says otherwise, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// A register's present value.
    Copy,
    Add,
    Sub,
    Mul,
    /// The upper half of the 64-bit product.
    MulHigh,
    /// The divisor is never 0.
    Div,
    Min,
    Max,
    And,
    Or,
    Xor,
    /// Shift counts are below 32.
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    LeadingZeros,
    Equal,
    Less,
    LessSigned,
    Both,
    Either,
    Not,
    /// Of a condition and two words, the first word if it holds.
    Select,
    /// The parameter with this computed number.
    Table,
    /// The device's own float instruction. If it is `fenced`, the printer must hide the operands'
    /// origin from the driver's compiler, so that nothing is folded, contracted or reassociated.
    Float {
        op: FloatOp,
        fenced: bool,
    },
    /// The f32 for the f16 in the low half of a word. Only under [`Arithmetic::Ieee`].
    ///
    /// [`Arithmetic::Ieee`]: crate::Arithmetic::Ieee
    WidenHalf,
    /// A word from the thread whose number differs by this XOR, below 32. Only on a target with shuffles.
    Shuffle,
    /// A call. Never under [`Arithmetic::Ieee`](crate::Arithmetic::Ieee), which inlines them.
    Call(Routine),
}

/// An operation of rule 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum FloatOp {
    Add,
    Mul,
    Fma,
    Div,
    Sqrt,
}

impl Op {
    /// The result for constant operands, if it is known. Truth values are 0 and 1.
    pub(crate) fn fold(self, args: &[u32]) -> Option<u32> {
        let (a, b) = (args[0], args.get(1).copied().unwrap_or(0));
        Some(match self {
            Op::Copy => a,
            Op::Add => a.wrapping_add(b),
            Op::Sub => a.wrapping_sub(b),
            Op::Mul => a.wrapping_mul(b),
            Op::MulHigh => ((u64::from(a) * u64::from(b)) >> 32) as u32,
            Op::Div => a.checked_div(b)?,
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::And | Op::Both => a & b,
            Op::Or | Op::Either => a | b,
            Op::Xor => a ^ b,
            Op::ShiftLeft => a << b,
            Op::ShiftRight => a >> b,
            Op::ShiftRightSigned => (a as i32 >> b) as u32,
            Op::LeadingZeros => a.leading_zeros(),
            Op::Equal => (a == b).into(),
            Op::Less => (a < b).into(),
            Op::LessSigned => ((a as i32) < b as i32).into(),
            Op::Not => a ^ 1,
            _ => return None,
        })
    }
}

impl Shader {
    /// The words of parameters that it may read.
    pub fn param_words(&self) -> usize {
        if self.has_tables { MAX_PARAMS } else { self.params as usize }
    }
}

impl Code {
    /// Calls `visit` on every statement, however deeply nested.
    pub fn walk(&self, visit: &mut impl FnMut(&Statement)) {
        fn walk(body: &[Statement], visit: &mut impl FnMut(&Statement)) {
            for statement in body {
                visit(statement);
                if let Statement::If { body, .. } | Statement::For { body, .. } = statement {
                    walk(body, visit);
                }
            }
        }
        walk(&self.body, visit);
    }
}
