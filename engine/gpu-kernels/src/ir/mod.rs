//! The IR that printers read: scalar instructions on virtual registers, with structured control flow.
//!
//! As in PTX, a register holds an untyped 32-bit word or a predicate, and each opcode says how it reads its words. So a
//! float that is only moved or selected never passes through a float instruction, which might flush a subnormal.
//! Kernels do not build the IR directly: they record it with the typed values of `lang`.

mod routine;

pub use routine::{Routine, RoutineDefinition};

/// The most words that a shader's parameters and lookup tables may take together.
pub const MAX_PARAMS: usize = 192;

/// A compute shader. Sizes are parameters of the dispatch, so one compiled shader serves every shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shader {
    /// A name for labels and files. The variants of a kernel have the same name.
    pub name: String,
    /// The threads in a workgroup. Workgroups and the grid are both one-dimensional.
    pub workgroup_size: u32,
    /// The number of parameters that [`Scalar::Param`] can name.
    pub params: u32,
    /// Whether lookup tables follow the parameters, for [`Opcode::LoadParam`] to read.
    pub has_tables: bool,
    /// The buffers in global memory, indexed by [`ArrayId::Buffer`].
    pub buffers: Vec<ArrayUsage>,
    /// The arrays in shared memory, indexed by [`ArrayId::Shared`].
    pub shared: Vec<ArrayUsage>,
    /// The code that each thread runs.
    pub body: Body,
}

impl Shader {
    /// The words of parameters and tables that the shader may read.
    pub fn param_words(&self) -> usize {
        if self.has_tables { MAX_PARAMS } else { self.params as usize }
    }
}

/// The code of a shader or of a [`Routine`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Body {
    /// The type of each register, indexed by [`Scalar::Register`].
    pub registers: Vec<RegisterType>,
    /// The outermost statements, in order.
    pub statements: Vec<Statement>,
}

impl Body {
    /// Calls `visit` on every statement, however deeply nested.
    pub fn walk(&self, visit: &mut impl FnMut(&Statement)) {
        fn walk(statements: &[Statement], visit: &mut impl FnMut(&Statement)) {
            for statement in statements {
                visit(statement);
                if let Statement::If { body, .. } | Statement::For { body, .. } = statement {
                    walk(body, visit);
                }
            }
        }
        walk(&self.statements, visit);
    }
}

/// How a shader uses an array of words, which decides how a printer declares the array.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ArrayUsage {
    /// The length of a shared array. A buffer's length is not known, and is given as 0.
    pub words: u32,
    /// Whether the shader stores to the array.
    pub written: bool,
    /// Whether any of those stores is of a single word.
    pub has_word_stores: bool,
    /// Whether the shader loads or stores a 128-bit vector.
    pub has_vectors: bool,
}

/// The array of words that a load or a store accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ArrayId {
    /// A buffer in global memory, aligned to 16 bytes.
    Buffer(usize),
    /// An array in the workgroup's shared memory, which starts uninitialised.
    Shared(usize),
}

/// What a register holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RegisterType {
    /// 32 bits: an f32, an i32 or a u32.
    Word,
    /// A predicate.
    Bool,
}

/// A value that an instruction can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    /// An immediate word.
    Word(u32),
    /// An immediate predicate.
    Bool(bool),
    /// A register.
    Register(u32),
    /// A parameter of the dispatch, or an argument of a [`Routine`].
    Param(u32),
    /// The thread's index in its workgroup.
    ThreadId,
    /// The workgroup's index among those that the device was given at once.
    WorkgroupId,
}

/// An instruction or a block of them. A register is in scope until the end of the block that defines it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Statement {
    /// Defines an immutable register.
    Let { to: u32, op: Opcode, args: Vec<Scalar> },
    /// Defines a mutable register.
    Declare { to: u32, value: Scalar },
    /// Assigns to a mutable register.
    Assign { to: u32, value: Scalar },
    /// Loads one word, or a vector of four, at `index + offset`. Both count words or vectors accordingly, and their sum
    /// does not wrap.
    Load { to: Vec<u32>, from: ArrayId, index: Scalar, offset: u32 },
    /// Stores one word, or a vector of four. The index counts words or vectors accordingly.
    Store { to: ArrayId, index: Scalar, values: Vec<Scalar> },
    /// A warp's 16 × 8 product of signed bytes, plus `addend`, in the fragments of PTX's `mma.m16n8k16` or `m16n8k32`.
    /// Used only with [`Target::int8_mma`](crate::Target::int8_mma).
    MatrixProduct { to: [u32; 4], a: Vec<Scalar>, b: Vec<Scalar>, addend: Scalar },
    /// Runs `body` in the threads where `condition` holds.
    If { condition: Scalar, body: Vec<Statement> },
    /// `for (counter = start; counter < end; counter += step)`, the only kind of loop.
    For { counter: u32, start: Scalar, end: Scalar, step: Scalar, body: Vec<Statement> },
    /// Waits for every thread of the workgroup, and makes their stores to shared memory visible.
    Barrier,
}

/// An operation on registers. Integers wrap, and are unsigned unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Opcode {
    /// The current value of a mutable register.
    Copy,
    Add,
    Sub,
    Mul,
    /// The upper half of the 64-bit product.
    MulHigh,
    /// The divisor is never 0. Only soft float divides, since indices use a multiplication.
    Div,
    Min,
    Max,
    And,
    Or,
    Xor,
    /// The count of every shift is below 32.
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    LeadingZeros,
    Equal,
    Less,
    LessSigned,
    LogicalAnd,
    LogicalOr,
    Not,
    /// `args[0] ? args[1] : args[2]`.
    Select,
    /// The word of the dispatch's parameters at a computed index. Lookup tables are read this way.
    LoadParam,
    /// A native float instruction. If it is `fenced`, the printer must hide where the operands came from, so that the
    /// driver's compiler cannot fold, contract or reassociate the instruction.
    Float {
        op: FloatOp,
        fenced: bool,
    },
    /// A native conversion. Used only with [`Arithmetic::Ieee`](crate::Arithmetic::Ieee).
    Convert(Conversion),
    /// A native IEEE 754 comparison. Used only with [`Arithmetic::Ieee`](crate::Arithmetic::Ieee).
    FloatCompare(Comparison),
    /// The dot product of the signed bytes of `args[0]` and `args[1]`, plus `args[2]`.
    DotBytes,
    /// Byte i of the result is the byte of `args[0]`, and then `args[1]`, that nibble i of `args[2]` numbers. Those
    /// nibbles are below 8. Used only with [`Target::byte_permute`](crate::Target::byte_permute).
    Permute,
    /// A butterfly warp shuffle: `args[0]` as lane `lane ^ args[1]` has it. Used only with [`Target::warp_shuffles`].
    ///
    /// [`Target::warp_shuffles`]: crate::Target::warp_shuffles
    ShuffleXor,
    /// A call of a soft-float routine. [`Arithmetic::Ieee`](crate::Arithmetic::Ieee) has none.
    Call(Routine),
}

/// A float operation of rule 1 (arithmetic).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum FloatOp {
    Add,
    Mul,
    Fma,
    Div,
    Sqrt,
}

/// A cast of rule 2 (storage types and casts). An f16 is in the low half of a word, and a NaN may have any bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Conversion {
    F16ToF32,
    F32ToF16,
    I32ToF32,
    F32ToI32,
}

/// A comparison of floats, which is false if either is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Comparison {
    Equal,
    Less,
    LessEqual,
}

impl Opcode {
    /// The result for constant operands, if the host can compute it. Predicates are 0 and 1, and a unary operation
    /// ignores `b`.
    pub(crate) fn constant_fold(self, a: u32, b: u32) -> Option<u32> {
        Some(match self {
            Self::Copy => a,
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::MulHigh => ((u64::from(a) * u64::from(b)) >> 32) as u32,
            Self::Div => a.checked_div(b)?,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::And | Self::LogicalAnd => a & b,
            Self::Or | Self::LogicalOr => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => a << b,
            Self::ShiftRight => a >> b,
            Self::ShiftRightSigned => (a as i32 >> b) as u32,
            Self::LeadingZeros => a.leading_zeros(),
            Self::Equal => (a == b).into(),
            Self::Less => (a < b).into(),
            Self::LessSigned => ((a as i32) < b as i32).into(),
            Self::Not => a ^ 1,
            Self::Select
            | Self::LoadParam
            | Self::Float { .. }
            | Self::Convert(_)
            | Self::FloatCompare(_)
            | Self::DotBytes
            | Self::Permute
            | Self::ShuffleXor
            | Self::Call(_) => return None,
        })
    }
}
