//! Element types, and the type of a whole tensor.

use std::fmt;
use std::str::FromStr;

use crate::{BlockFormat, Error, Result, ensure};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 binary32, the type of all float arithmetic.
    F32,
    /// IEEE 754 binary16, for storage.
    F16,
    /// bfloat16, for storage.
    BF16,
    /// A 32-bit integer that wraps.
    I32,
    /// One byte, 0 or 1.
    Bool,
    /// GGUF's blocks of 32 elements of 8 bits with a scale.
    Q8_0,
    /// GGUF's blocks of 32 elements of 4 bits with a scale.
    Q4_0,
    /// GGUF's blocks of 32 elements of 4 bits with a scale and an offset.
    Q4_1,
    /// GGUF's blocks of 32 elements of 5 bits with a scale.
    Q5_0,
    /// GGUF's blocks of 256 elements of 4 bits, with a scale and an offset for each 32.
    Q4K,
    /// GGUF's blocks of 256 elements of 5 bits, with a scale and an offset for each 32.
    Q5K,
    /// GGUF's blocks of 256 elements of 6 bits, with a scale for each 16.
    Q6K,
    /// GGUF's blocks of 32 elements of 5 bits with a scale and an offset.
    Q5_1,
    /// GGUF's blocks of 256 elements of 2 bits, with a scale and an offset for each 16.
    Q2K,
    /// GGUF's blocks of 256 elements of 3 bits, with a scale for each 16.
    Q3K,
    /// GGUF's blocks of 32 elements of 4 bits that index a table, with a scale.
    IQ4NL,
    /// GGUF's blocks of 256 elements of 4 bits that index a table, with a scale for each 32.
    IQ4XS,
}

impl DType {
    /// Every type but the [blocks](Self::BLOCKS).
    pub const PLAIN: &[DType] = &[Self::F32, Self::F16, Self::BF16, Self::I32, Self::Bool];

    /// The storage types that pack runs of the last axis into blocks. In a graph, only a constant can have one.
    pub const BLOCKS: &[DType] = &[
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::IQ4NL,
        Self::IQ4XS,
    ];

    /// The name used in messages, attributes and hashes.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::Bool => "bool",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4_1 => "q4_1",
            Self::Q5_0 => "q5_0",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
            Self::Q5_1 => "q5_1",
            Self::Q2K => "q2_k",
            Self::Q3K => "q3_k",
            Self::IQ4NL => "iq4_nl",
            Self::IQ4XS => "iq4_xs",
        }
    }

    /// Bytes per element, or per block.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Bool => 1,
            Self::Q8_0 => 34,
            Self::Q4_0 | Self::IQ4NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Q5_1 => 24,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::IQ4XS => 136,
        }
    }

    /// This type as an enum that the sibling crates can match without a wildcard arm.
    #[doc(hidden)]
    pub const fn storage(self) -> Storage {
        match self {
            Self::F32 => Storage::F32,
            Self::F16 => Storage::F16,
            Self::BF16 => Storage::BF16,
            Self::I32 => Storage::I32,
            Self::Bool => Storage::Bool,
            Self::Q8_0 => Storage::Block(BlockFormat::Q8_0),
            Self::Q4_0 => Storage::Block(BlockFormat::Q4_0),
            Self::Q4_1 => Storage::Block(BlockFormat::Q4_1),
            Self::Q5_0 => Storage::Block(BlockFormat::Q5_0),
            Self::Q4K => Storage::Block(BlockFormat::Q4K),
            Self::Q5K => Storage::Block(BlockFormat::Q5K),
            Self::Q6K => Storage::Block(BlockFormat::Q6K),
            Self::Q5_1 => Storage::Block(BlockFormat::Q5_1),
            Self::Q2K => Storage::Block(BlockFormat::Q2K),
            Self::Q3K => Storage::Block(BlockFormat::Q3K),
            Self::IQ4NL => Storage::Block(BlockFormat::IQ4NL),
            Self::IQ4XS => Storage::Block(BlockFormat::IQ4XS),
        }
    }

    /// The elements in a block, or 1 for a type that has none.
    pub const fn block_len(self) -> usize {
        match self.storage() {
            Storage::Block(format) => format.block_len(),
            Storage::F32 | Storage::F16 | Storage::BF16 | Storage::I32 | Storage::Bool => 1,
        }
    }

    /// Whether this is one of [`Self::BLOCKS`].
    pub const fn is_block(self) -> bool {
        matches!(self.storage(), Storage::Block(_))
    }

    /// Whether this is a storage type, which widens to f32 before any arithmetic.
    pub fn is_narrow(self) -> bool {
        match self.storage() {
            Storage::F16 | Storage::BF16 | Storage::Block(_) => true,
            Storage::F32 | Storage::I32 | Storage::Bool => false,
        }
    }

    /// The type that ops compute in: f32 for a storage type, otherwise this type.
    pub fn widened(self) -> DType {
        if self.is_narrow() { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = Self::PLAIN.iter().chain(Self::BLOCKS).copied();
        all.find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::invalid(format!(
                "unknown type `{name}`; use f32, f16, bf16, i32, bool or a block type such as q4_k"
            ))
        })
    }
}

/// How a [`DType`] stores its elements.
///
/// `DType` is `#[non_exhaustive]` for users' sake, which forces a wildcard arm on every other crate. This enum is
/// exhaustive and `isobit` does not export it, so a new type is a compile error wherever it needs handling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented on `DType`")]
pub enum Storage {
    F32,
    F16,
    BF16,
    I32,
    Bool,
    Block(BlockFormat),
}

/// An element type and a row-major shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    dtype: DType,
    shape: Vec<usize>,
}

impl TensorType {
    /// The most elements in a tensor. Every element has an i32 index.
    pub const MAX_ELEMENTS: usize = i32::MAX as usize;

    /// Refuses a shape whose nonzero sizes multiply to more than [`Self::MAX_ELEMENTS`].
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let elements = shape.iter().fold(1usize, |n, &size| n.saturating_mul(size.max(1)));
        ensure!(
            elements <= Self::MAX_ELEMENTS && elements.checked_mul(dtype.size()).is_some(),
            "shape {shape:?} is too large: a tensor holds at most {} elements",
            Self::MAX_ELEMENTS
        );
        let row = shape.last().copied().unwrap_or(1);
        let block = dtype.block_len();
        ensure!(
            row.is_multiple_of(block),
            "{dtype} has blocks of {block}, which rows of {row} do not fill"
        );
        Ok(Self { dtype, shape })
    }

    pub(crate) fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The size of the last axis, or 1 for a scalar.
    pub fn row_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The number of bytes that the elements take.
    pub fn byte_len(&self) -> usize {
        self.len() / self.dtype.block_len() * self.dtype.size()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
