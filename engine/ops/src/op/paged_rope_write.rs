//! RoPE on a step's queries and keys, and the writes of its keys and values into a [paged](super::paged) cache, as one node.
//!
//! The inputs are the two pools, q, k and v as `[rows, heads, size]`, `cos` and `sin` as `[rows, size / 2]`, and the slots.
//! The outputs are the pools and the rotated q.

use super::paged::{pool_axes, row_axes};
use super::prelude::*;

struct PagedRopeWrite;

impl Op for PagedRopeWrite {
    signature!("paged_rope_write", Composite, 8..=8);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(&call.inputs()[..7], &[F32])?;
        let [keys, values, q, k, v, cos, sin, slots] = std::array::from_fn(|i| &call.inputs()[i]);
        let [kv_heads, pages, page_len, size] = pool_axes(keys)?;
        let [value_heads, value_pages @ .., value_size] = pool_axes(values)?;
        let [rows, heads, _] = row_axes(q)?;
        ensure!(value_pages == [pages, page_len], "the pools have different pages");
        ensure!(
            pages.saturating_mul(page_len) <= i32::MAX as usize,
            "the pools have too many slots"
        );
        ensure!(size.is_multiple_of(2), "the head size must be even");
        let expect = |name: &str, ty: &TensorType, shape: &[usize]| {
            ensure!(ty.shape() == shape, "{name} must be {shape:?}");
            Ok(())
        };
        expect("q", q, &[rows, heads, size])?;
        expect("k", k, &[rows, kv_heads, size])?;
        expect("v", v, &[rows, value_heads, value_size])?;
        expect("cos", cos, &[rows, size / 2])?;
        expect("sin", sin, &[rows, size / 2])?;
        ensure!(slots.dtype() == I32 && slots.shape() == [rows], "the slots must be i32 [{rows}]");
        Ok(vec![keys.clone(), values.clone(), q.clone()])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [keys, values, q, k, v, cos, sin, slots] = std::array::from_fn(|input| inputs[input]);
        let table = &call.inputs()[5];
        let for_every_head = [table.shape()[0], 1, table.row_len()];
        let cos = g.reshape(cos, &for_every_head)?;
        let sin = g.reshape(sin, &for_every_head)?;
        let q = g.rope(q, cos, sin)?;
        let k = g.rope(k, cos, sin)?;
        Ok(vec![g.paged_write(keys, k, slots)?, g.paged_write(values, v, slots)?, q])
    }

    fn in_place(&self) -> usize {
        2
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let slots: usize = call.inputs()[0].shape()[1..3].iter().product();
        Ok(vec![IndexRange::new(7, "slot", 0..=slots as i32 - 1)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(call.inputs()[2..5].iter().map(Cost::of_copying).sum())
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Err(Error::unsupported("it has no gradient; train with `rope` and `write`"))
    }
}

register_op!(PagedRopeWrite);
