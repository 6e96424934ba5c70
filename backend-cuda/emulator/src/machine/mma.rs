//! `mma` of signed bytes, by the PTX ISA's "Matrix Fragments for mma.m16n8k32" and "... for mma.m16n8k16 with integer
//! type".
//!
//! A lane has `groupID = lane >> 2` and `threadID_in_group = lane % 4`. It holds the elements of A in row `groupID` or
//! `groupID + 8`, and those of B in column `groupID`. In each 16 of k, it holds the four from `4 * threadID_in_group`.
//! Its results are in those two rows, in the columns `2 * threadID_in_group` and the next.

use super::FaultResult;
use super::arithmetic::dot_bytes;
use super::lanes::{Mask, Row, first_lane};
use crate::error::error;

/// One of the four results. The operands are that result, then A's and B's registers for each 16 of k, and then C.
#[inline(always)]
pub(super) fn multiply(
    is_odd_column: bool,
    operands: &[u32; 6],
    rows: &mut [Row],
    mask: Mask,
) -> FaultResult {
    if mask != Mask::MAX {
        let error = error!(LaunchFailed, "only lanes {mask:#010x} of a warp run an aligned mma");
        return Err(error.in_lane(first_lane(mask)));
    }
    let [_, a_low, b_low, a_high, b_high, c] = operands.map(|row| &rows[row as usize]);
    let result = Row::from_fn(|lane| {
        let row = lane >> 2;
        let column = 2 * (lane % 4) + usize::from(is_odd_column);
        let mut sum = c[lane];
        for thread_in_group in 0..4 {
            let [a, b] = [row, column].map(|group| 4 * group + thread_in_group);
            sum = dot_bytes(a_low[a], b_low[b], sum);
            sum = dot_bytes(a_high[a], b_high[b], sum);
        }
        sum
    });
    rows[operands[0] as usize] = result;
    Ok(())
}
