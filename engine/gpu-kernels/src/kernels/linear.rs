//! `linears` and `linear_chain`: linear layers that share their input, as one [GEMV](super::gemv).
//!
//! With many rows a product is not bound by launches, so these kernels decline, and each product is tiled alone.

use isobit_core::{Error, Result};
use isobit_ops::linears as op;
use isobit_ops::shape::IndexMap;

use super::elementwise::chain_formula;
use super::gemv::{self, Epilogue, FloatRows, Product};
use super::int8::QuantisedRows;
use super::matrix::DeviceMatrix;
use super::panels::StridedMatrix;
use super::per_element::strided_offset;
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{U32, Word};

pub(super) fn linears(job: &mut JobBuilder<'_>) -> Result<()> {
    let mut products = Vec::new();
    for (output, ty) in job.call.outputs().iter().enumerate() {
        if ty.is_empty() {
            return Err(Error::unsupported("a product is empty"));
        }
        let weights = vec![weight_matrix(job, 1 + output)?];
        products.push(Product { weights, n: ty.row_len(), out: job.output(output) });
    }
    dispatch(job, &products, None)
}

pub(super) fn linear_chain(job: &mut JobBuilder<'_>) -> Result<()> {
    let call = job.call;
    let first_operand = 1 + op::weights(call)?;
    let weights =
        (1..first_operand).map(|input| weight_matrix(job, input)).collect::<Result<_>>()?;
    let output = &call.outputs()[0];
    let product = Product { weights, n: output.row_len(), out: job.output(0) };

    let formula = chain_formula(op::links(call)?)?;
    let mut operands = Vec::new();
    for (input, ty) in call.inputs().iter().enumerate().skip(first_operand) {
        operands.push((job.input(input), IndexMap::broadcast(ty.shape(), output.shape())));
    }
    let epilogue = |index: U32, products: &[F32]| {
        let mut elements: Vec<U32> = products.iter().map(|product| product.bits()).collect();
        for (array, map) in &operands {
            elements.push(array.load_element(strided_offset(map, index)));
        }
        F32::from_bits(exact_region(|| formula(&elements)))
    };
    dispatch(job, &[product], Some(&epilogue))
}

/// An input that is a linear layer's constant weight, `[n, k]`.
pub(super) fn weight_matrix(job: &mut JobBuilder<'_>, input: usize) -> Result<DeviceMatrix> {
    if !job.is_constant(input) {
        return Err(Error::unsupported("its weights must be constants"));
    }
    let ty = &job.call.inputs()[input];
    DeviceMatrix::prepacked(job, input, StridedMatrix::row_major(ty.shape()[0], ty.row_len()))
}

fn dispatch(
    job: &mut JobBuilder<'_>,
    products: &[Product],
    epilogue: Option<Epilogue<'_>>,
) -> Result<()> {
    let x = &job.call.inputs()[0];
    let rows = x.shape()[0];
    let columns = products.iter().map(|product| product.n * product.weights.len()).sum();
    if !gemv::suits(job, rows, columns) {
        return Err(Error::unsupported("with so many rows, each product is better tiled"));
    }
    if job.call.attr("int8")? {
        let x = QuantisedRows::new(job, 1)?;
        gemv::dispatch(job, &x, products, epilogue)
    } else {
        let x = FloatRows::new(job, StridedMatrix::row_major(rows, x.row_len()))?;
        gemv::dispatch(job, &x, products, epilogue)
    }
}
