//! How one op is computed on one backend.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{Call, Driver, Error, Result, Tensor, TensorType};

/// An implementation of one op on one backend. A kernel describes launches, and the driver runs them.
pub trait Kernel: Send + Sync {
    /// A name that is unique within the backend. Built-in kernels start with their op's name, so yours should not.
    fn name(&self) -> &str;

    /// The name of the backend that runs the kernel.
    fn backend(&self) -> &str;

    /// The name of the op that the kernel computes.
    fn op(&self) -> &str;

    /// Among kernels that accept a node, the highest priority wins, then the first name. The default, 10, is above
    /// every built-in kernel's.
    fn priority(&self) -> i32 {
        10
    }

    /// What the kernel promises about its results.
    fn grade(&self) -> Grade {
        Grade::Exact
    }

    /// Whether the kernel is one of isobit's own, on which a quick conformance run spends less.
    #[doc(hidden)]
    fn is_built_in(&self) -> bool {
        false
    }

    /// Describes the launch for a concrete node.
    ///
    /// An [`Error::unsupported`] with the reason declines the node, and the runtime offers it to the
    /// next kernel or decomposes it. Any other error stops the compilation.
    fn lower(&self, site: &Site<'_>) -> Result<Lowering>;
}

impl dyn Kernel + '_ {
    /// `backend/name`: what plans and reports show, and what pins a kernel.
    pub fn id(&self) -> String {
        format!("{}/{}", self.backend(), self.name())
    }
}

impl fmt::Debug for dyn Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id())
    }
}

/// What a kernel promises about its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grade {
    /// The reference's bits.
    Exact,
    /// Within the bound that the op derives from this precision. Runs only when the user allows it.
    Bounded(Precision),
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exact => "exact",
            Self::Bounded(_) => "bounded",
        })
    }
}

/// A binary floating-point format that a bounded kernel rounds to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FloatFormat {
    /// 24 significant bits.
    F32,
    /// 11 significant bits, with the range of f32.
    TF32,
    /// 11 significant bits, up to 65504.
    F16,
    /// 8 significant bits, with the range of f32.
    BF16,
}

impl FloatFormat {
    /// The significant bits after the binary point.
    #[doc(hidden)]
    pub const fn fraction_bits(self) -> i64 {
        match self {
            Self::F32 => 23,
            Self::TF32 | Self::F16 => 10,
            Self::BF16 => 7,
        }
    }

    /// The binary exponent of the largest finite value.
    #[doc(hidden)]
    pub const fn max_exponent(self) -> i64 {
        match self {
            Self::F32 | Self::TF32 | Self::BF16 => 127,
            Self::F16 => 15,
        }
    }
}

/// The arithmetic that a bounded kernel declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Precision {
    /// The format that inputs are rounded to.
    pub input: FloatFormat,
    /// The format that every intermediate result is rounded to.
    pub accumulator: FloatFormat,
    /// The format that outputs are rounded to.
    pub output: FloatFormat,
    /// Whether the kernel may flush subnormal numbers to zero.
    pub flushes: bool,
}

impl Precision {
    /// Arithmetic in these formats that keeps subnormals.
    pub const fn new(input: FloatFormat, accumulator: FloatFormat, output: FloatFormat) -> Self {
        Self { input, accumulator, output, flushes: false }
    }

    /// The same format throughout.
    pub const fn uniform(format: FloatFormat) -> Self {
        Self::new(format, format, format)
    }

    /// Declares that subnormals may become zero.
    #[must_use]
    pub const fn flushing(self) -> Self {
        Self { flushes: true, ..self }
    }
}

/// Reads one format, or three as `INPUT,ACCUMULATOR,OUTPUT`, and then any `,flush`.
impl std::str::FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = || {
            Error::invalid(
                "give one of f32, tf32, f16 and bf16, or three as INPUT,ACCUMULATOR,OUTPUT, \
                 and then `,flush` if subnormals may become zero",
            )
        };
        let format = |word| match word {
            "f32" => Ok(FloatFormat::F32),
            "tf32" => Ok(FloatFormat::TF32),
            "f16" => Ok(FloatFormat::F16),
            "bf16" => Ok(FloatFormat::BF16),
            _ => Err(wrong()),
        };
        let lowercase = text.to_lowercase();
        let mut words: Vec<&str> = lowercase.split(',').map(str::trim).collect();
        let flushes = words.pop_if(|word| *word == "flush").is_some();
        let precision = match words[..] {
            [all] => Self::uniform(format(all)?),
            [input, accumulator, output] => {
                Self::new(format(input)?, format(accumulator)?, format(output)?)
            }
            _ => return Err(wrong()),
        };
        Ok(Self { flushes, ..precision })
    }
}

/// A node as it is offered to a kernel. At least one of its outputs has elements, but an input may have none.
pub struct Site<'a> {
    call: &'a Call,
    constants: &'a [bool],
    driver: &'a dyn Driver,
    /// The same driver, where the node is offered by the compiler.
    shared_driver: Option<&'a Arc<dyn Driver>>,
}

impl<'a> Site<'a> {
    #[doc(hidden)]
    pub fn new(call: &'a Call, constants: &'a [bool], driver: &'a dyn Driver) -> Self {
        Self { call, constants, driver, shared_driver: None }
    }

    #[doc(hidden)]
    pub fn shared(call: &'a Call, constants: &'a [bool], driver: &'a Arc<dyn Driver>) -> Self {
        Self { call, constants, driver: &**driver, shared_driver: Some(driver) }
    }

    /// The open device, for running a check of this call there.
    #[doc(hidden)]
    pub fn shared_driver(&self) -> Option<&'a Arc<dyn Driver>> {
        self.shared_driver
    }

    /// The op, its attributes and its types.
    pub fn call(&self) -> &'a Call {
        self.call
    }

    /// Whether an input is a constant, which a kernel may ask to have packed.
    pub fn is_constant(&self, input: usize) -> bool {
        self.constants.get(input) == Some(&true)
    }

    /// The open device, as the backend's own type.
    pub fn driver<D: Driver>(&self) -> Result<&'a D> {
        let driver: &dyn Any = self.driver;
        driver.downcast_ref().ok_or_else(|| Error::invalid("the kernel belongs to another backend"))
    }
}

/// An arrangement of a constant's bytes that suits a kernel.
pub trait Layout: Send + Sync {
    /// Layouts with equal keys pack alike, so their kernels share one copy on the device.
    ///
    /// The key need not include the tensor's type.
    fn key(&self) -> String;

    /// The size of the packed form.
    fn byte_len(&self, ty: &TensorType) -> usize;

    /// Writes the packed form into zeroed bytes that are aligned to 4.
    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()>;

    /// A number of rows such that a matrix can be packed in pieces of any multiple of it: the pieces' packed forms, end
    /// to end, are the whole's.
    #[doc(hidden)]
    fn rows_per_piece(&self) -> Option<usize> {
        None
    }
}

/// A kernel's description of the work for one node.
#[derive(Clone)]
pub struct Lowering {
    payload: Arc<dyn Any + Send + Sync>,
    scratch: usize,
    layouts: Vec<(usize, Arc<dyn Layout>)>,
}

impl Lowering {
    /// `payload` is whatever the backend's driver expects: a function, PTX, WGSL.
    pub fn new(payload: impl Any + Send + Sync) -> Self {
        Self { payload: Arc::new(payload), scratch: 0, layouts: Vec::new() }
    }

    /// Asks for device memory that lasts for the launch and starts with unknown contents.
    #[must_use]
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch: bytes, ..self }
    }

    /// Asks for a constant input to be bound in packed form.
    #[must_use]
    pub fn with_layout(mut self, input: usize, layout: impl Layout + 'static) -> Self {
        self.layouts.push((input, Arc::new(layout)));
        self
    }

    /// The payload, as the type that the driver expects.
    pub fn payload<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        self.payload.clone().downcast().map_err(|_| {
            Error::invalid(format!("the kernel did not lower to {}", std::any::type_name::<T>()))
        })
    }

    /// The bytes of scratch memory asked for.
    pub fn scratch(&self) -> usize {
        self.scratch
    }

    /// The layout asked for an input.
    pub fn layout(&self, input: usize) -> Option<&dyn Layout> {
        let (_, layout) = self.layouts.iter().find(|(packed, _)| *packed == input)?;
        Some(layout.as_ref())
    }
}
