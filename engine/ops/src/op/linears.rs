//! Linear layers that share their input, as one node, so that a GPU can launch them together.
//!
//! The inputs are `x [M, K]` and then weights `[N, K]`. With `int8` each product is `linear_int8`, and otherwise `matmul`.
//! `linears` gives the products of two or three weights, such as q, k and v. `linear_chain` has one or two `weights`, and
//! gives a `chain` whose first values are their products and whose others are the remaining inputs. So a gated feed-forward
//! layer is `silu(0);mul(2,1)`.

use super::chain::{self, MAX_INPUTS};
use super::prelude::*;

/// The most weights of `linears`.
pub const MAX_WEIGHTS: usize = 3;
/// The most weights of `linear_chain`.
pub const MAX_CHAINED_WEIGHTS: usize = 2;

/// How many of a call's inputs, from the second on, are weights.
pub fn weights(call: &Call) -> Result<usize> {
    if call.op().name() == "linears" {
        return Ok(call.inputs().len() - 1);
    }
    let weights: usize = call.attr("weights")?;
    ensure!(
        (1..=MAX_CHAINED_WEIGHTS).contains(&weights),
        "`weights` is 1 or {MAX_CHAINED_WEIGHTS}, not {weights}"
    );
    ensure!(weights < call.inputs().len(), "it needs `x` and {weights} weights");
    Ok(weights)
}

/// The program of a `linear_chain` call as a graph, whose first values are the products and then the other inputs.
pub fn links(call: &Call) -> Result<Graph> {
    let mut inputs = product_types(call)?;
    inputs.extend_from_slice(&call.inputs()[1 + inputs.len()..]);
    chain::graph(&Call::new(call.op(), call.attrs().clone(), inputs, Vec::new()))
}

fn product_types(call: &Call) -> Result<Vec<TensorType>> {
    let x = &call.inputs()[0];
    let (&[rows, k], F32) = (x.shape(), x.dtype()) else {
        return Err(Error::invalid("`x` must be a matrix of floats"));
    };
    let is_int8: bool = call.attr("int8")?;
    let mut products = Vec::new();
    for weight in &call.inputs()[1..=weights(call)?] {
        ensure!(
            weight.dtype().widened() == F32 && weight.rank() == 2 && weight.row_len() == k,
            "each weight must be floats of [N, {k}]"
        );
        ensure!(
            !is_int8 || weight.dtype().is_block(),
            "with `int8`, each weight must be of a block type, such as q4_k"
        );
        products.push(TensorType::new(F32, [rows, weight.shape()[0]])?);
    }
    Ok(products)
}

fn products(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let is_int8: bool = call.attr("int8")?;
    let x = inputs[0];
    let product = |&weight| if is_int8 { g.linear_int8(x, weight) } else { g.linear(x, weight) };
    inputs[1..=weights(call)?].iter().map(product).collect()
}

fn cost(call: &Call) -> Result<Cost> {
    let outputs: usize = product_types(call)?.iter().map(TensorType::len).sum();
    let products = outputs as f64 * call.inputs()[0].row_len() as f64;
    Ok(Cost::of_one_pass(call).with_products(products))
}

fn no_gradient() -> Result<()> {
    Err(Error::unsupported("it has no gradient; train with `linear`, which the compiler fuses"))
}

struct Linears;

impl Op for Linears {
    signature!("linears", Composite, 3..=1 + MAX_WEIGHTS, "int8": Bool = "false");

    fn reads_narrow(&self, input: usize, _: &TensorType, _: &Attrs) -> bool {
        input > 0
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        product_types(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        products(g, call, inputs)
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        no_gradient()
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        cost(call)
    }
}

struct LinearChain;

impl Op for LinearChain {
    signature!("linear_chain", Composite, 2..=1 + MAX_INPUTS, "program": Text, "weights": Int = "1", "int8": Bool = "false");

    fn reads_narrow(&self, input: usize, ty: &TensorType, attrs: &Attrs) -> bool {
        let is_weight = attrs.get("weights").is_ok_and(|weights: usize| input <= weights);
        input > 0 && (is_weight || !ty.dtype().is_block())
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let products = product_types(call)?;
        let product = &products[0];
        ensure!(products.iter().all(|other| other == product), "the weights' shapes differ");
        let links = links(call)?;
        let output = links.ty(links.outputs()[0].1)?.clone();
        ensure!(output == *product, "the program must give {product}, as a product does");
        Ok(vec![output])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut values = products(g, call, inputs)?;
        values.extend(&inputs[1 + values.len()..]);
        let program = Attrs::new().with("program", call.attr::<&str>("program")?);
        Ok(vec![g.op("chain", &values, &program)?])
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        no_gradient()
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        cost(call)
    }
}

register_op!(Linears, LinearChain);
