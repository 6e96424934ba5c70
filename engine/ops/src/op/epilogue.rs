//! Epilogue fusion: a `matmul` or a `conv` and then a `chain`, as one node.
//!
//! The first two inputs are the product's. In the `program`, value 0 is the product and the other inputs follow, so a
//! bias and a ReLU are `add(0,1);relu(2)`.

use super::chain::MAX_INPUTS;
use super::conv;
use super::formula::declare_inputs;
use super::prelude::*;
use crate::shape::MatmulShape;

const PROGRAM: AttrSpec = AttrSpec::new("program", AttrKind::Text);

struct WithEpilogue {
    name: &'static str,
    product: &'static str,
    attributes: &'static [AttrSpec],
}

/// The op that fuses `product` with a chain, if there is one.
pub fn fused_op(product: &str) -> Option<&'static str> {
    [MATMUL, CONV].iter().find(|op| op.product == product).map(|op| op.name)
}

/// The call of `chain` that a call of `matmul_chain` or `conv_chain` ends with.
pub fn chain_call(call: &Call) -> Result<Call> {
    let mut g = Graph::new();
    let inputs = declare_inputs(&mut g, call)?;
    g.decompose(call, &inputs)?;
    let last = g.nodes().last().filter(|node| node.call().op().name() == "chain");
    last.map(|node| node.call().clone())
        .ok_or_else(|| Error::invalid(format!("{call} has no chain")))
}

impl Op for WithEpilogue {
    fn name(&self) -> &str {
        self.name
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=MAX_INPUTS + 1
    }

    fn attributes(&self) -> &[AttrSpec] {
        self.attributes
    }

    fn reads_narrow(&self, input: usize, ty: &TensorType, _: &Attrs) -> bool {
        let first_narrow = if self.product == "matmul" { 1 } else { 2 };
        input >= first_narrow && !ty.dtype().is_block()
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        ensure!(
            call.inputs()[..2].iter().all(|ty| ty.rank() >= 2),
            "the product's operands need two axes"
        );
        let mut g = Graph::new();
        let inputs = declare_inputs(&mut g, call)?;
        let [product, output] = self.build(&mut g, call, &inputs)?;
        let product = g.ty(product)?;
        ensure!(g.ty(output)? == product, "the program must give {product}, as the product does");
        Ok(vec![product.clone()])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [_, output] = self.build(g, call, inputs)?;
        Ok(vec![output])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        if self.product == "conv" {
            return conv::cost(call);
        }
        let products = call.outputs()[0].len() as f64 * MatmulShape::of(call)?.k as f64;
        Ok(Cost::of_one_pass(call).with_products(products))
    }
}

impl WithEpilogue {
    /// Gives the product and the output.
    fn build(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<[Value; 2]> {
        let mut attrs = Attrs::new();
        for (name, value) in call.attrs().iter().filter(|(name, _)| *name != PROGRAM.name()) {
            attrs = attrs.with(name, value.clone());
        }
        let product = g.op(self.product, &inputs[..2], &attrs)?;
        let program = Attrs::new().with("program", call.attr::<&str>("program")?);
        Ok([product, g.op("chain", &[&[product], &inputs[2..]].concat(), &program)?])
    }
}

const MATMUL: WithEpilogue = WithEpilogue {
    name: "matmul_chain",
    product: "matmul",
    attributes: &[
        PROGRAM,
        AttrSpec::new("transpose_a", AttrKind::Bool).or("false"),
        AttrSpec::new("transpose_b", AttrKind::Bool).or("false"),
    ],
};

const CONV: WithEpilogue = WithEpilogue {
    name: "conv_chain",
    product: "conv",
    attributes: &[
        PROGRAM,
        conv::ATTRIBUTES[0],
        conv::ATTRIBUTES[1],
        conv::ATTRIBUTES[2],
        conv::ATTRIBUTES[3],
    ],
};

register_op!(MATMUL, CONV);
