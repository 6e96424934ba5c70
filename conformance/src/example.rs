//! The operands of one call, and its graph.

use isobit_core::{Attrs, Call, DType, Graph, Op, Result, Tensor};

use crate::draw::Draw;

/// The inputs and attributes of one call.
#[derive(Clone, Debug)]
pub struct Example {
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) attrs: Attrs,
    pub(crate) constants: Vec<usize>,
    /// Inputs that are an earlier input again, and which.
    aliases: Vec<(usize, usize)>,
    pub(crate) batch: Option<Batch>,
}

/// An axis along which outputs are independent.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Batch {
    /// Each input that has the axis, and which of its axes that is.
    pub(crate) inputs: Vec<(usize, usize)>,
    pub(crate) output: usize,
}

impl Example {
    /// A call with these inputs, set at run time.
    pub fn new(inputs: impl Into<Vec<Tensor>>) -> Self {
        Self {
            inputs: inputs.into(),
            attrs: Attrs::new(),
            constants: Vec::new(),
            aliases: Vec::new(),
            batch: None,
        }
    }

    /// Sets an attribute.
    #[must_use]
    pub fn with(self, name: &str, value: impl Into<isobit_core::Attr>) -> Self {
        Self { attrs: self.attrs.with(name, value), ..self }
    }

    /// Makes an input a constant, which a kernel may pack.
    #[must_use]
    pub fn constant(mut self, input: usize) -> Self {
        self.constants.push(input);
        self
    }

    /// Declares a batch axis, as `(input, axis)` pairs and an axis of the outputs. The suite then
    /// checks that running rows alone or in chunks changes no bit.
    #[must_use]
    pub fn batched(self, inputs: &[(usize, usize)], output: usize) -> Self {
        Self { batch: Some(Batch { inputs: inputs.to_vec(), output }), ..self }
    }

    pub(crate) fn with_some_constants(mut self, draw: &mut Draw) -> Self {
        let certain = draw.below(self.inputs.len());
        self.constants
            .extend((0..self.inputs.len()).filter(|&input| input == certain || draw.below(2) == 0));
        self
    }

    pub(crate) fn with_aliases(mut self) -> Self {
        for input in 0..self.inputs.len() {
            let ty = self.inputs[input].ty();
            let can_alias = |&earlier: &usize| {
                self.inputs[earlier].ty() == ty && ty.dtype().widened() == DType::F32
            };
            if let Some(earlier) = (0..input).find(can_alias) {
                self.inputs[input] = self.inputs[earlier].clone();
                self.aliases.push((input, earlier));
                self.batch = None;
            }
        }
        self
    }

    fn alias_of(&self, input: usize) -> Option<usize> {
        self.aliases.iter().find(|&&(alias, _)| alias == input).map(|&(_, earlier)| earlier)
    }

    /// The graph of the call. Inputs and outputs are named by number.
    pub(crate) fn graph(&self, op: &'static dyn Op) -> Result<Graph> {
        let mut g = Graph::new();
        let mut inputs = Vec::new();
        for (i, tensor) in self.inputs.iter().enumerate() {
            inputs.push(match self.alias_of(i) {
                Some(earlier) => inputs[earlier],
                None if self.constants.contains(&i) => g.constant(tensor.clone()),
                None => g.input(&i.to_string(), tensor.dtype(), tensor.shape())?,
            });
        }
        for (i, output) in g.apply(op, &inputs, &self.attrs)?.into_iter().enumerate() {
            g.output(&i.to_string(), output)?;
        }
        Ok(g)
    }

    /// The name and the tensor of each input of [`Self::graph`].
    pub(crate) fn feeds(&self) -> impl Iterator<Item = (String, &Tensor)> {
        self.inputs
            .iter()
            .enumerate()
            .filter(|(i, _)| !self.constants.contains(i) && self.alias_of(*i).is_none())
            .map(|(i, tensor)| (i.to_string(), tensor))
    }
}

/// The call of a graph that is just one node of `op`: one that reaches a kernel unchanged.
pub(crate) fn sole_call<'a>(graph: &'a Graph, op: &str) -> Option<&'a Call> {
    match graph.nodes() {
        [node] if node.call().op().name() == op => Some(node.call()),
        _ => None,
    }
}
