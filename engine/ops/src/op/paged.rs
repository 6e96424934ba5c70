//! A KV cache in pages: writing to it, and attending over it.
//!
//! A pool is `[kv_heads, pages, page_len, size]`. A page table lists the pages of one sequence, in order. Rule 5
//! (attention) counts a key's position in its sequence, so where a page lies changes no bit.

use super::prelude::*;
use crate::shape::AttentionShape;

/// How the keys of `paged_attention` are found. [`AttentionShape`] has the rest, with each row as a batch of one query.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PagedShape {
    /// The pages in the pool.
    pub pages: usize,
    /// The keys in a page.
    pub page_len: usize,
    /// The entries in a page table.
    pub width: usize,
    /// How many consecutive rows use each table.
    pub rows_per_table: usize,
}

impl PagedShape {
    /// The paging of a call, if it is of `paged_attention`.
    pub fn of(call: &Call) -> Result<Option<Self>> {
        if call.op().name() != "paged_attention" {
            return Ok(None);
        }
        let [q, keys, tables] = [0, 1, 4].map(|input| &call.inputs()[input]);
        let [_, pages, page_len, _] = pool_axes(keys)?;
        let [rows, ..] = row_axes(q)?;
        let (&[tables, width], I32) = (tables.shape(), tables.dtype()) else {
            return Err(Error::invalid("the page tables must be i32 [tables, width]"));
        };
        ensure!(rows.is_multiple_of(tables), "{rows} rows cannot share {tables} page tables");
        Ok(Some(Self { pages, page_len, width, rows_per_table: rows / tables.max(1) }))
    }

    /// The types that `attention` would have for q, k and v, if every row had a copy of its own pages.
    pub(super) fn unpaged(self, call: &Call) -> Result<[Vec<usize>; 3]> {
        let [rows, heads, size] = row_axes(&call.inputs()[0])?;
        let [keys, values] = [pool_axes(&call.inputs()[1])?, pool_axes(&call.inputs()[2])?];
        ensure!(keys[1..3] == values[1..3], "the keys and the values have different pages");
        let len = self.width.saturating_mul(self.page_len);
        ensure!(len <= i32::MAX as usize, "a page table cannot span {len} keys");
        let own = |[kv_heads, _, _, size]: [usize; 4]| vec![rows, kv_heads, len, size];
        Ok([vec![rows, heads, 1, size], own(keys), own(values)])
    }
}

pub(super) fn pool_axes(ty: &TensorType) -> Result<[usize; 4]> {
    let axes = ty.shape().try_into();
    axes.map_err(|_| Error::invalid("a pool is [kv_heads, pages, page_len, size]"))
}

pub(super) fn row_axes(ty: &TensorType) -> Result<[usize; 3]> {
    ty.shape().try_into().map_err(|_| Error::invalid("the rows are [rows, heads, size]"))
}

struct PagedAttention;

impl Op for PagedAttention {
    signature!("paged_attention", Composite, 5..=5, "scale": Float);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(&call.inputs()[..3], &[F32])?;
        let dims = AttentionShape::of(call)?;
        let visible = &call.inputs()[3];
        ensure!(
            visible.dtype() == I32 && visible.shape() == [dims.batches],
            "the fourth input counts each row's visible keys, in i32 [{}]",
            dims.batches
        );
        one_output(F32, [dims.batches, dims.heads, dims.value_size])
    }

    /// It goes table by table, so that only one sequence's keys are gathered at a time.
    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let dims = AttentionShape::of(call)?;
        let paging =
            PagedShape::of(call)?.ok_or_else(|| Error::invalid("the call has no pages"))?;
        let [q, keys, values, visible, tables] = [0, 1, 2, 3, 4].map(|input| inputs[input]);
        if dims.batches == 0 || dims.keys == 0 {
            return Ok(vec![g.full(call.outputs()[0].shape(), 0.0)?]);
        }
        let first_pages: Vec<i32> =
            (0..dims.kv_heads).map(|head| (head * paging.pages) as i32).collect();
        let first_pages = g.constant(Tensor::new([dims.kv_heads, 1], &first_pages)?);
        let attrs = Attrs::new().with("scale", dims.scale);
        let rows = paging.rows_per_table as i64;

        let mut outputs = Vec::new();
        for table in 0..dims.batches as i64 / rows {
            let pages = g.slice(tables, 0, table, table + 1)?;
            let pages = g.add(first_pages, pages)?;
            let mut gathered = |pool, size| {
                let pool =
                    g.reshape(pool, &[dims.kv_heads * paging.pages, paging.page_len, size])?;
                let own = g.gather(pool, pages)?;
                g.reshape(own, &[dims.kv_heads, dims.keys, size])
            };
            let k = gathered(keys, dims.size)?;
            let v = gathered(values, dims.value_size)?;
            let q = g.slice(q, 0, table * rows, (table + 1) * rows)?;
            let q = g.transpose(q, &[1, 0, 2])?;
            let visible = g.slice(visible, 0, table * rows, (table + 1) * rows)?;
            let output = g.op("attention", &[q, k, v, visible], &attrs)?;
            outputs.push(g.transpose(output, &[1, 0, 2])?);
        }
        Ok(vec![if let [only] = outputs[..] { only } else { g.concat(&outputs, 0)? }])
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let keys = AttentionShape::of(call)?.keys as i32;
        let [_, pages, ..] = pool_axes(&call.inputs()[1])?;
        Ok(vec![
            IndexRange::new(3, "visible key count", 0..=keys),
            IndexRange::new(4, "page", 0..=pages as i32 - 1),
        ])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let dims = AttentionShape::of(call)?;
        let row_len = (dims.size + dims.value_size) as f64;
        // However many rows a sequence has, it is read once. The rows are taken to be of one sequence.
        let bytes = 4.0 * row_len * (dims.kv_heads * dims.keys) as f64;
        let scores = (dims.batches * dims.heads) as f64 * dims.keys as f64;
        Ok(Cost::new(0.0, bytes).with_products(scores * row_len))
    }

    fn cost_follows(&self) -> Option<usize> {
        Some(3)
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Err(Error::unsupported("`paged_attention` has no gradient; train with `attention`"))
    }

    fn wraps(&self) -> Option<&'static str> {
        Some("attention")
    }
}

struct PagedWrite;

impl Op for PagedWrite {
    signature!("paged_write", Composite, 3..=3);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(&call.inputs()[..2], &[F32, I32])?;
        let [pool, new, slots] = [0, 1, 2].map(|input| &call.inputs()[input]);
        let [kv_heads, pages, page_len, size] = pool_axes(pool)?;
        let [rows, ..] = row_axes(new)?;
        ensure!(
            new.shape()[1..] == [kv_heads, size],
            "the rows must be [rows, {kv_heads}, {size}]"
        );
        ensure!(slots.dtype() == I32 && slots.shape() == [rows], "the slots must be i32 [{rows}]");
        ensure!(pages.saturating_mul(page_len) <= i32::MAX as usize, "the pool has too many slots");
        Ok(vec![pool.clone()])
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [kv_heads, pages, page_len, size] = pool_axes(&call.inputs()[0])?;
        let mut pool = g.reshape(inputs[0], &[kv_heads, pages * page_len, size])?;
        let rows = g.transpose(inputs[1], &[1, 0, 2])?;
        for row in 0..call.inputs()[2].len() as i64 {
            let new = g.slice(rows, 1, row, row + 1)?;
            let slot = g.slice(inputs[2], 0, row, row + 1)?;
            pool = g.write(pool, new, slot, 1)?;
        }
        Ok(vec![g.reshape(pool, call.inputs()[0].shape())?])
    }

    fn in_place(&self) -> usize {
        1
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let [_, pages, page_len, _] = pool_axes(&call.inputs()[0])?;
        Ok(vec![IndexRange::new(2, "slot", 0..=(pages * page_len) as i32 - 1)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.inputs()[1]))
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Err(Error::unsupported("`paged_write` has no gradient; train with `write`"))
    }

    fn wraps(&self) -> Option<&'static str> {
        Some("write")
    }
}

register_op!(PagedAttention);
register_op!(PagedWrite);
register_bound!(PagedWrite => Bound::Movement);
