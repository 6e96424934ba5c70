//! The split-K matmul, for the shapes that suit neither the tiled kernel nor the GEMV: small batched products, those with
//! few columns, and large ones in integer arithmetic.
//!
//! A workgroup has consecutive outputs, and each thread one chunk of K for one of them at a time. Operands come
//! straight from global memory.

use isobit_core::Result;
use isobit_ops::DOT_CHUNK;

use super::Matmul;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::kernels::dot::SplitK;
use crate::kernels::segment::WARP_SIZE;
use crate::lang::{Var, if_then, param, workgroup_id};

const WORKGROUP_SIZE: u32 = 256;
/// With this many outputs, one thread for each keeps a device busy.
const SATURATING_OUTPUTS: usize = 1 << 17;
/// The most chunks that one thread is left to walk alone for that reason.
const MAX_UNSPLIT_CHUNKS: usize = 256;

pub(super) fn dispatch(job: &mut JobBuilder<'_>, matmul: &Matmul) -> Result<()> {
    let outputs = matmul.out.len;
    let outputs_per_workgroup = WORKGROUP_SIZE as usize / choose_splits(outputs, matmul.shape.k);
    let workgroups = outputs.div_ceil(outputs_per_workgroup);
    job.dispatch("matmul_split", workgroups, WORKGROUP_SIZE, || {
        let split_k = SplitK::new(outputs_per_workgroup);
        let total = Var::new(F32::ZERO);
        let index = workgroup_id() * param(outputs_per_workgroup) + split_k.output;
        let in_bounds = index.lt(param(outputs));
        let (batch_and_row, column) = index.div_rem_size(matmul.shape.n);
        let (batch, row) = batch_and_row.div_rem_size(matmul.shape.m);

        let [a_batch, b_batch] = matmul.operand_batches(batch);
        let a = matmul.a.row(a_batch, row);
        let b = matmul.b.row(b_batch, column);
        matmul.with_dot_product(a, b, |dot| split_k.accumulate(total, dot, in_bounds));
        if_then(in_bounds & split_k.is_leader(), || matmul.out.store(index, total.get()));
    })
}

/// The threads that share each output, a power of two.
fn choose_splits(outputs: usize, k: usize) -> usize {
    let chunks = k.div_ceil(DOT_CHUNK).next_power_of_two();
    if outputs >= SATURATING_OUTPUTS && chunks <= MAX_UNSPLIT_CHUNKS {
        return 1;
    }
    // A workgroup keeps a warp's worth of outputs if there are that many, so that its loads coalesce.
    let min_outputs_per_workgroup = outputs.next_power_of_two().min(WARP_SIZE as usize);
    chunks.min(WORKGROUP_SIZE as usize / min_outputs_per_workgroup)
}
