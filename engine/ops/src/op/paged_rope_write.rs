//! RoPE on a step's queries and keys, and the writes of its keys and values into a [paged](super::paged) cache, as one node.
//!
//! The inputs are the two pools, q, k and v as `[rows, heads, size]`, `cos` and `sin` as `[rows, size / 2]`, and the slots.
//! The outputs are the pools and the rotated q.

use super::formula::declare_inputs;
use super::prelude::*;

struct PagedRopeWrite;

impl Op for PagedRopeWrite {
    signature!("paged_rope_write", Composite, 8..=8);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let types = call.inputs();
        common_dtype(&types[..7], &[F32])?;
        let [keys, values, q, _, _, cos] = [0, 1, 2, 3, 4, 5].map(|input| &types[input]);
        let rows = types[7].len();
        ensure!(q.rank() == 3 && q.shape()[0] == rows, "q must be [{rows}, heads, size]");
        let table = [rows, q.row_len() / 2];
        ensure!(cos.shape() == table && types[6] == *cos, "cos and sin must be {table:?}");
        // The parts check the rest.
        let mut g = Graph::new();
        let inputs = declare_inputs(&mut g, call)?;
        self.decompose(&mut g, call, &inputs)?;
        ensure!(keys.shape()[1..3] == values.shape()[1..3], "the pools have different pages");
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
