//! The decoded form of a kernel.
//!
//! Every value lives in a *row*: 32 bits for each lane of a warp. A 64-bit register is two rows,
//! a 16-bit one is zero-extended, a predicate is all ones or all zeros, and an immediate is a row
//! that nothing writes. So the interpreter has one kind of operand.

use crate::error::{Result, error, require};

pub(crate) struct Kernel {
    pub(crate) name: String,
    pub(crate) parameters: Space,
    pub(crate) shared: Space,
    pub(crate) required_block: Option<[u32; 3]>,
    pub(crate) max_threads: Option<u64>,
    /// Ends with an unguarded [`Op::Exit`].
    pub(crate) code: Vec<Instruction>,
    /// The values of the first rows.
    pub(crate) constants: Vec<u32>,
    pub(crate) rows: usize,
    pub(crate) has_barrier: bool,
    pub(crate) has_non_coherent_load: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    pub(crate) op: Op,
    pub(crate) guard: Option<Guard>,
    /// The rows written and then the rows read, with low halves before high halves.
    pub(crate) rows: [u32; 6],
    pub(crate) writes: u8,
    pub(crate) reads: u8,
    /// A branch's target, an address's offset or a parameter's word.
    pub(crate) immediate: i32,
    pub(crate) line: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Guard {
    pub(crate) row: u32,
    pub(crate) negated: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Op {
    Arithmetic(Arithmetic),
    Divide {
        signed: bool,
        remainder: bool,
    },
    ThreadIndex(u8),
    BlockSize(u8),
    BlockIndex(u8),
    GridSize(u8),
    LaneIndex,
    /// A word of the parameters whose place is known before the launch.
    Parameter,
    /// Reads the two rows of an address, and writes a row for each word.
    Load(Source),
    /// Reads the two rows of an address, and then a row for each word.
    StoreGlobal,
    StoreShared,
    /// Writes the value and whether its lane was in range; reads PTX's `a`, `b`, `c` and mask.
    Shuffle(Shuffle),
    /// One result of an `mma`. Reads a register of A and one of B for each 16 of k, and then C.
    MatrixProduct {
        is_odd_column: bool,
    },
    Barrier,
    Branch {
        uniform: bool,
    },
    Exit,
}

/// The operations that cannot fault.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Move,
    Select,
    PackHalves,
    Add,
    Add64,
    Subtract,
    MultiplyAdd,
    MultiplyHigh {
        signed: bool,
    },
    MultiplyAddWide {
        signed: bool,
    },
    Min {
        signed: bool,
    },
    Max {
        signed: bool,
    },
    Abs,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight {
        signed: bool,
    },
    LeadingZeros,
    Permute,
    DotBytes,
    /// True for the given set of [`outcome`]s.
    Compare {
        signed: bool,
        outcomes: u8,
    },
    FloatCompare {
        outcomes: u8,
    },
    FloatAdd,
    FloatSubtract,
    FloatMultiply,
    FloatDivide,
    FloatSqrt,
    FloatFma,
    /// No PTX decodes to this. It is a [defect](crate::defects).
    UnfusedFma,
    FloatNegate,
    FloatAbs,
    IntegerToFloat {
        signed: bool,
    },
    FloatToSigned,
    HalfToFloat,
    FloatToHalf,
}

/// How two numbers may compare, as the bits of a set.
pub(crate) mod outcome {
    pub(crate) const LESS: u8 = 1;
    pub(crate) const EQUAL: u8 = 2;
    pub(crate) const GREATER: u8 = 4;
    pub(crate) const UNORDERED: u8 = 8;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Global,
    NonCoherent,
    Shared,
    Parameters,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

/// The variables of the shared or the parameter state space.
///
/// Their addresses are far apart, so that running off the end of one does not reach the next.
pub(crate) struct Space {
    name: &'static str,
    base: u32,
    pub(crate) variables: Vec<Variable>,
    /// The size on a real device, which the limits apply to.
    pub(crate) bytes: u64,
    /// The size here, where every variable starts a word.
    pub(crate) words: usize,
}

pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) bytes: u32,
    pub(crate) first_word: usize,
    alignment: u32,
}

impl Space {
    pub(crate) const MAX_SHARED_BYTES: u64 = 48 << 10;
    pub(crate) const MAX_PARAMETER_BYTES: u64 = 4 << 10;
    const SPACING: u64 = 1 << 18;

    pub(crate) fn shared() -> Self {
        Self { name: "shared", base: 0x0100_0000, variables: Vec::new(), bytes: 0, words: 0 }
    }

    pub(crate) fn parameters() -> Self {
        Self { name: "parameter", base: 0x4000_0000, ..Self::shared() }
    }

    pub(crate) fn declare(&mut self, name: &str, bytes: u32, alignment: u32) {
        let first_word = self.words;
        self.variables.push(Variable { name: name.to_owned(), bytes, first_word, alignment });
        self.bytes = self.bytes.next_multiple_of(alignment.into()) + u64::from(bytes);
        self.words += bytes.div_ceil(4) as usize;
    }

    pub(crate) fn address_of(&self, name: &str) -> Option<u32> {
        let index = self.variables.iter().position(|variable| variable.name == name)?;
        Some(self.base + index as u32 * Self::SPACING as u32)
    }

    /// The variable that an address is in or has run off the end of, and the offset from its start.
    #[inline(always)]
    pub(crate) fn variable_at(&self, address: u64) -> (Option<&Variable>, u32) {
        let distance = address.wrapping_sub(self.base.into());
        (self.variables.get((distance / Self::SPACING) as usize), (distance % Self::SPACING) as u32)
    }

    /// The index of the first word of an access, whose size is a power of two.
    #[inline(always)]
    pub(crate) fn locate(&self, address: u64, bytes: u32) -> Result<usize> {
        let (variable, offset) = self.variable_at(address);
        match variable {
            Some(variable)
                if offset + bytes <= variable.bytes
                    && (offset | variable.alignment) & (bytes - 1) == 0 =>
            {
                Ok(variable.first_word.wrapping_add(offset as usize / 4))
            }
            variable => self.refuse(variable, address, offset, bytes),
        }
    }

    #[cold]
    fn refuse(
        &self,
        nearest: Option<&Variable>,
        address: u64,
        offset: u32,
        bytes: u32,
    ) -> Result<usize> {
        let access = format!("{} access of {bytes} bytes at address {address:#x}", self.name);
        let Some(Variable { name, bytes: size, alignment, .. }) = nearest else {
            return Err(error!(IllegalAddress, "out-of-bounds {access}"));
        };
        let place = format!("offset {offset} of `{name}` ({size} bytes, aligned to {alignment})");
        require!(offset + bytes <= *size, IllegalAddress, "out-of-bounds {access}, {place}");
        Err(error!(MisalignedAddress, "misaligned {access}, {place}"))
    }
}
