//! What an op sees when it builds its gradient.

use crate::{Call, Node, Value};

/// One node on the way back from a loss. See [`Op::gradient`](crate::Op::gradient).
#[derive(Debug)]
pub struct Backward {
    node: Node,
    upstream: Vec<Value>,
    wanted: Vec<bool>,
    /// `None` once the op has said that it has no formula.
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

    /// The values that it computed.
    pub fn outputs(&self) -> &[Value] {
        self.node.outputs()
    }

    /// The gradient of the loss for each output, in f32. It is zeros where the loss does not depend on one.
    pub fn upstream(&self) -> &[Value] {
        &self.upstream
    }

    /// Whether an input's gradient is needed. Building one that is not does no harm.
    pub fn wants(&self, input: usize) -> bool {
        self.wanted.get(input) == Some(&true)
    }

    /// Gives an input its gradient. If that has a shape that the input broadcasts to, it is summed down.
    pub fn give(&mut self, input: usize, gradient: Value) {
        if self.wants(input) {
            self.given.get_or_insert_default().push((input, gradient));
        }
    }

    pub(crate) fn decline(&mut self) {
        self.given = None;
    }

    #[doc(hidden)]
    pub fn into_given(self) -> Option<Vec<(usize, Value)>> {
        self.given
    }
}
