//! Ops that are just a short program of other ops. The program is also their shape rule.

use std::ops::RangeInclusive;

use super::prelude::*;

pub(super) type Program = fn(&mut Graph, &Call, &[Value]) -> Result<Vec<Value>>;

pub(super) struct Formula {
    name: &'static str,
    kind: OpKind,
    arity: RangeInclusive<usize>,
    attributes: &'static [AttrSpec],
    in_place: usize,
    discrete: bool,
    cost: fn(&Call) -> Cost,
    program: Program,
}

impl Formula {
    pub(super) const fn new(
        name: &'static str,
        arity: RangeInclusive<usize>,
        program: Program,
    ) -> Self {
        Self {
            name,
            kind: OpKind::Composite,
            arity,
            attributes: &[],
            in_place: 0,
            discrete: false,
            cost: Cost::of_one_pass,
            program,
        }
    }

    /// It is replaced as the graph is built, so that its gradient reuses its intermediate values.
    pub(super) const fn alias(self) -> Self {
        Self { kind: OpKind::Alias, ..self }
    }

    pub(super) const fn with(self, attributes: &'static [AttrSpec]) -> Self {
        Self { attributes, ..self }
    }

    pub(super) const fn changing(self, in_place: usize) -> Self {
        Self { in_place, ..self }
    }

    pub(super) const fn costing(self, cost: fn(&Call) -> Cost) -> Self {
        Self { cost, ..self }
    }

    /// It counts, so even a bounded kernel must give the reference's result.
    pub(super) const fn discrete(self) -> Self {
        Self { discrete: true, ..self }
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
        let inputs = declare(&mut g, call)?;
        let outputs = (self.program)(&mut g, call, &inputs)?;
        outputs.into_iter().map(|output| g.ty(output).cloned()).collect()
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        (self.kind == OpKind::Alias).then(|| (self.program)(g, call, inputs)).transpose()
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        (self.program)(g, call, inputs)
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok((self.cost)(call))
    }

    fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(if self.discrete { Bound::Exact } else { Bound::Decomposition })
    }
}

/// An input for each of a call's, named by number.
pub(super) fn declare(g: &mut Graph, call: &Call) -> Result<Vec<Value>> {
    let declare = |(i, ty): (usize, &TensorType)| g.input(&i.to_string(), ty.dtype(), ty.shape());
    call.inputs().iter().enumerate().map(declare).collect()
}
