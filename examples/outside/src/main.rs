//! Defines an op with a decomposition and a gradient, runs it on every backend that has a device, and prints the backends
//! that were linked.

use std::ops::RangeInclusive;

use isobit::extend::{Backward, Call, Op, Registry, register_op};
use isobit::{Attrs, DType, Device, ErrorKind, Graph, Ops, Result, Tensor, TensorType, Value};
// A crate that is never named is not linked.
#[cfg(feature = "vault")]
use isobit_example_backend as _;

/// Drops the fraction. Its gradient passes straight through, as quantisation-aware training needs.
struct Truncate;

register_op!(Truncate);

impl Op for Truncate {
    fn name(&self) -> &str {
        "my-truncate"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(vec![TensorType::new(DType::F32, call.inputs()[0].shape())?])
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let whole = g.cast(inputs[0], DType::I32)?;
        Ok(vec![g.cast(whole, DType::F32)?])
    }

    fn gradient(&self, _: &mut Graph, backward: &mut Backward) -> Result<()> {
        backward.give(0, backward.upstream()[0]);
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut g = Graph::new();
    let x = g.constant(Tensor::new([2], &[1.5, -2.75])?);
    let y = g.apply_named("my-truncate", &[x], &Attrs::new())?[0];
    let squares = g.mul(y, y)?;
    let loss = g.sum(squares, -1)?;
    let slope = g.gradients(loss, &[x])?[0];
    g.output("slope", slope)?;

    let linked: Vec<_> = Registry::linked()?.backends().map(|backend| backend.name()).collect();
    for &backend in &linked {
        match Device::open(backend) {
            Err(error) if error.kind() == ErrorKind::Unavailable => eprintln!("skipped: {error}"),
            device => assert_eq!(device?.compile(&g)?.run(&[])?[0].values::<f32>()?, [2.0, -4.0]),
        }
    }
    for absent in
        ["ane", "cpu", "cuda", "wgpu"].into_iter().filter(|backend| !linked.contains(backend))
    {
        let error = Device::open(absent).expect_err("it was not linked").to_string();
        assert!(error.contains(&format!("cargo feature `{absent}`")), "{error}");
    }
    println!("{}", linked.join(" "));
    Ok(())
}
