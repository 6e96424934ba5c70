//! The gradient of a linear layer's input, from the weight in the form that the layer itself reads.
//!
//! The bits are those of `matmul`. A matmul would pack a second copy of a constant weight, along its other axis, and would
//! hold GGUF blocks in f32.

use super::prelude::*;
use crate::shape::MatmulShape;

struct LinearTranspose;

impl Op for LinearTranspose {
    signature!("linear_transpose", Composite, 2..=2, "transpose_b": Bool = "false");

    fn reads_narrow(&self, input: usize, ty: &TensorType, attrs: &Attrs) -> bool {
        input == 1 && (!ty.dtype().is_block() || attrs.get("transpose_b") == Ok(false))
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let is_matrix = |ty: &TensorType| ty.rank() == 2 && ty.dtype().widened() == F32;
        ensure!(call.inputs().iter().all(is_matrix), "takes two matrices of floats");
        let dims = MatmulShape::of(call)?;
        let inner = call.inputs()[1].shape()[usize::from(call.attr::<bool>("transpose_b")?)];
        ensure!(dims.k == inner, "inner sizes differ, {} and {inner}", dims.k);
        one_output(F32, [dims.m, dims.n])
    }

    /// `gather` reads a packed weight on every backend, so the f32 copy lasts only for this product.
    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut weight = inputs[1];
        if !call.attr::<bool>("transpose_b")? && !call.inputs()[1].is_empty() {
            let rows = g.arange(call.inputs()[1].shape()[0])?;
            weight = g.gather(weight, rows)?;
        }
        Ok(vec![g.op("matmul", &[inputs[0], weight], call.attrs())?])
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Err(Error::unsupported("it has no gradient; use `matmul`"))
    }

    fn wraps(&self) -> Option<&'static str> {
        Some("matmul")
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let products = call.outputs()[0].len() as f64 * call.inputs()[0].row_len() as f64;
        Ok(Cost::of_one_pass(call).with_products(products))
    }
}

register_op!(LinearTranspose);
