//! What an op sees when it builds its gradient.

use crate::{Call, Node, Value};

/// One node's part in the backward pass: its operands, its outputs' gradients, and the gradients that it gives.
///
/// See [`Op::gradient`](crate::Op::gradient).
#[derive(Debug)]
pub struct Backward {
    node: Node,
    upstream: Vec<Value>,
    wanted: Vec<bool>,
    /// Each input's number and gradient, or `None` if the op has no gradient formula of its own.
    given: Option<Vec<(usize, Value)>>,
}

impl Backward {
    #[doc(hidden)]
    pub fn new(node: Node, upstream: Vec<Value>, wanted: Vec<bool>) -> Self {
        Self { node, upstream, wanted, given: Some(Vec::new()) }
    }

    /// The op, its attributes and its types.
    pub fn call(&self) -> &Call {
        self.node.call()
    }

    /// The values that the node read.
    pub fn inputs(&self) -> &[Value] {
        self.node.inputs()
    }

    /// The values that the node computed.
    pub fn outputs(&self) -> &[Value] {
        self.node.outputs()
    }

    /// The gradient of the loss for each output, in f32. An output that the loss does not depend on has zeros.
    pub fn upstream(&self) -> &[Value] {
        &self.upstream
    }

    /// Whether an input's gradient is needed. Giving a gradient that is not needed does no harm.
    pub fn wants(&self, input: usize) -> bool {
        self.wanted.get(input) == Some(&true)
    }

    /// Gives an input its gradient. If the input was broadcast, the gradient may have the broadcast shape, and
    /// autograd sums it down to the input's.
    pub fn give(&mut self, input: usize, gradient: Value) {
        if self.wants(input) {
            self.given.get_or_insert_default().push((input, gradient));
        }
    }

    /// Tells autograd to differentiate the op's decomposition instead.
    #[doc(hidden)]
    pub fn decline(&mut self) {
        self.given = None;
    }

    #[doc(hidden)]
    pub fn into_given(self) -> Option<Vec<(usize, Value)>> {
        self.given
    }
}
