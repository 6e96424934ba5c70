//! What an op means, apart from any device.

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;

use crate::{AttrSpec, Attrs, Backward, Cost, Error, FromAttr, Graph, Result, TensorType, Value};

/// How an op gets its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpKind {
    /// Defined by the contract. A complete backend has a kernel for it.
    Primitive,
    /// Defined by [`Op::decompose`]. A kernel for it is an optimisation.
    Composite,
    /// Replaced by other ops as the graph is built, so no kernel ever sees it.
    Alias,
    /// Gives its input's bytes another shape, so it needs no kernel.
    View,
}

/// The meaning of an operation. An op has no state: a node's settings are its attributes.
pub trait Op: Any + Send + Sync {
    /// The name that graphs, kernels and the command line use. Put a `-` in yours, as in `my-round`: no built-in op
    /// will ever have one.
    fn name(&self) -> &str;

    /// How the op gets its meaning. Only the contract has primitives, so an op of your own is composite.
    fn kind(&self) -> OpKind {
        OpKind::Composite
    }

    /// How many inputs the op takes.
    fn arity(&self) -> RangeInclusive<usize>;

    /// The attributes that the op accepts.
    fn attributes(&self) -> &[AttrSpec] {
        &[]
    }

    /// Whether each output element depends only on the input elements at the same broadcast position.
    ///
    /// Such ops are fused into `chain` nodes, and each backend's elementwise kernel must compute them. So only a
    /// built-in op may say so.
    #[doc(hidden)]
    fn is_elementwise(&self) -> bool {
        false
    }

    /// Whether the op reads an input in its [storage type](crate::DType::is_narrow). Otherwise the builder first
    /// widens that input to f32.
    fn reads_narrow(&self, _input: usize, _ty: &TensorType, _attrs: &Attrs) -> bool {
        false
    }

    /// Checks the inputs and attributes, and gives the output types.
    ///
    /// The builder adds the op's name and the input types to an error.
    fn infer(&self, call: &Call) -> Result<Vec<TensorType>>;

    /// Replaces a call by its canonical form while the graph is built, or gives `None` to keep it.
    ///
    /// Canonical forms keep kernels few: for example, kernels only ever see a reduction over the last axis.
    #[doc(hidden)]
    fn rewrite(
        &self,
        _graph: &mut Graph,
        _call: &Call,
        _inputs: &[Value],
    ) -> Result<Option<Vec<Value>>> {
        Ok(None)
    }

    /// Builds a composite op from simpler ones. This is its definition, bit for bit.
    fn decompose(&self, _graph: &mut Graph, _call: &Call, _inputs: &[Value]) -> Result<Vec<Value>> {
        Err(Error::unsupported(format!("`{}` has no decomposition", self.name())))
    }

    /// Builds the gradients of the inputs, and [gives](Backward::give) them. A gradient that is not given is zero.
    ///
    /// Without this method, a composite op has the gradient of its decomposition, and a gradient that
    /// reaches any other op is an error.
    fn gradient(&self, _graph: &mut Graph, backward: &mut Backward) -> Result<()> {
        backward.decline();
        Ok(())
    }

    /// The work of a call, for rates and energy estimates. No result depends on it.
    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_one_pass(call))
    }

    /// An [index input](Self::index_ranges) that the work is proportional to, such as a count of visible keys.
    /// [`Self::cost`] is then for the top of its range.
    #[doc(hidden)]
    fn cost_follows(&self) -> Option<usize> {
        None
    }

    /// The primitive that does this op's work, where the rest of its decomposition only finds the operands.
    ///
    /// A user's kernel for that primitive was wanted, so the op is then decomposed rather than given to a built-in kernel.
    #[doc(hidden)]
    fn wraps(&self) -> Option<&'static str> {
        None
    }

    /// How many leading inputs are changed in place, into the outputs with the same numbers.
    ///
    /// A kernel finds both bound to the same memory. The runtime copies such an input beforehand
    /// if anything else still needs it.
    fn in_place(&self) -> usize {
        0
    }

    /// The i32 inputs that index memory. The runtime keeps values out of range from kernels.
    fn index_ranges(&self, _call: &Call) -> Result<Vec<IndexRange>> {
        Ok(Vec::new())
    }
}

impl fmt::Debug for dyn Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The values that an index input may hold.
#[derive(Clone, Debug)]
pub struct IndexRange {
    input: usize,
    what: &'static str,
    allowed: RangeInclusive<i32>,
}

impl IndexRange {
    /// Input number `input`, called `what` in errors, holds only values in `allowed`.
    pub fn new(input: usize, what: &'static str, allowed: RangeInclusive<i32>) -> Self {
        Self { input, what, allowed }
    }

    /// The number of the input that holds the indices.
    pub fn input(&self) -> usize {
        self.input
    }

    /// The allowed values.
    pub fn allowed(&self) -> RangeInclusive<i32> {
        self.allowed.clone()
    }

    /// An error if `value` is not allowed.
    pub fn check(&self, value: i32) -> Result<()> {
        if self.allowed.contains(&value) {
            return Ok(());
        }
        let range = if self.allowed.is_empty() {
            String::from(": the axis is empty")
        } else {
            format!(" {} to {}", self.allowed.start(), self.allowed.end())
        };
        let message = format!("{} {value} is out of range{range}", self.what);
        Err(Error::index_out_of_range(value.into(), message))
    }
}

/// An op with concrete attributes and types: a node without its connections.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) op: &'static dyn Op,
    pub(crate) attrs: Attrs,
    pub(crate) inputs: Vec<TensorType>,
    pub(crate) outputs: Vec<TensorType>,
}

impl Call {
    /// A call that another copy of this library has already checked.
    #[doc(hidden)]
    pub fn new(
        op: &'static dyn Op,
        attrs: Attrs,
        inputs: Vec<TensorType>,
        outputs: Vec<TensorType>,
    ) -> Self {
        Self { op, attrs, inputs, outputs }
    }

    /// The op.
    pub fn op(&self) -> &'static dyn Op {
        self.op
    }

    /// All attributes, with defaults filled in.
    pub fn attrs(&self) -> &Attrs {
        &self.attrs
    }

    /// One attribute.
    pub fn attr<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.attrs.get(name)
    }

    /// The input types. Their number is within the op's arity.
    pub fn inputs(&self) -> &[TensorType] {
        &self.inputs
    }

    /// The output types. Inside [`Op::infer`] there are none yet.
    pub fn outputs(&self) -> &[TensorType] {
        &self.outputs
    }
}

pub(crate) fn type_list(types: &[TensorType]) -> String {
    types.iter().map(TensorType::to_string).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = type_list(&self.inputs);
        let outputs = type_list(&self.outputs);
        write!(f, "{}({inputs}) -> {outputs}", self.op.name())?;
        if self.attrs != Attrs::new() {
            write!(f, " {{{}}}", self.attrs)?;
        }
        Ok(())
    }
}
