//! Composite ops that are defined by one function, which builds the op from other ops.
//!
//! That function is the decomposition and also the shape rule: building it in a scratch graph gives the output types.

use std::any::Any;
use std::ops::RangeInclusive;

use super::prelude::*;

/// Checks a call and builds its outputs from its inputs.
pub(super) type FormulaBody = fn(&mut Graph, &Call, &[Value]) -> Result<Vec<Value>>;

/// An op that a [`FormulaBody`] defines.
pub(super) struct Formula {
    name: &'static str,
    kind: OpKind,
    arity: RangeInclusive<usize>,
    attributes: &'static [AttrSpec],
    in_place: usize,
    discrete: bool,
    cost: fn(&Call) -> Cost,
    body: FormulaBody,
    differentiated_body: Option<FormulaBody>,
}

impl Formula {
    pub(super) const fn new(
        name: &'static str,
        arity: RangeInclusive<usize>,
        body: FormulaBody,
    ) -> Self {
        Self {
            name,
            kind: OpKind::Composite,
            arity,
            attributes: &[],
            in_place: 0,
            discrete: false,
            cost: Cost::of_one_pass,
            body,
            differentiated_body: None,
        }
    }

    /// Makes the op an alias, which is expanded as the graph is built, so its gradient reuses the intermediate values.
    pub(super) const fn alias(self) -> Self {
        Self { kind: OpKind::Alias, ..self }
    }

    pub(super) const fn with_attributes(self, attributes: &'static [AttrSpec]) -> Self {
        Self { attributes, ..self }
    }

    /// See [`Op::in_place`].
    pub(super) const fn with_in_place(self, in_place: usize) -> Self {
        Self { in_place, ..self }
    }

    pub(super) const fn with_cost(self, cost: fn(&Call) -> Cost) -> Self {
        Self { cost, ..self }
    }

    /// Gives autograd a decomposition of its own, with the same bits.
    pub(super) const fn with_differentiated_body(self, body: FormulaBody) -> Self {
        Self { differentiated_body: Some(body), ..self }
    }

    /// Marks an op that counts things, for which even a bounded kernel must give the reference's result.
    pub(super) const fn discrete(self) -> Self {
        Self { discrete: true, ..self }
    }

    fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(if self.discrete { Bound::Exact } else { Bound::Decomposition })
    }
}

impl Op for Formula {
    fn name(&self) -> &str {
        self.name
    }

    fn kind(&self) -> OpKind {
        self.kind
    }

    fn arity(&self) -> RangeInclusive<usize> {
        self.arity.clone()
    }

    fn attributes(&self) -> &[AttrSpec] {
        self.attributes
    }

    fn in_place(&self) -> usize {
        self.in_place
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let mut g = Graph::new();
        let inputs = declare_inputs(&mut g, call)?;
        let outputs = (self.body)(&mut g, call, &inputs)?;
        outputs.into_iter().map(|output| g.ty(output).cloned()).collect()
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        if self.kind != OpKind::Alias {
            return Ok(None);
        }
        Ok(Some((self.body)(g, call, inputs)?))
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        (self.body)(g, call, inputs)
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok((self.cost)(call))
    }
}

register_bound!(Formula);

/// Appends the decomposition of `call` that autograd differentiates, and gives the values that stand for its outputs.
pub(crate) fn decompose_to_differentiate(
    g: &mut Graph,
    call: &Call,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let op: &dyn Any = call.op();
    match op.downcast_ref::<Formula>().and_then(|formula| formula.differentiated_body) {
        Some(body) => body(g, call, inputs),
        None => g.decompose(call, inputs),
    }
}

/// Adds a graph input for each of a call's inputs, named by its number.
pub(super) fn declare_inputs(g: &mut Graph, call: &Call) -> Result<Vec<Value>> {
    let mut inputs = Vec::new();
    for (number, ty) in call.inputs().iter().enumerate() {
        inputs.push(g.input(&number.to_string(), ty.dtype(), ty.shape())?);
    }
    Ok(inputs)
}
