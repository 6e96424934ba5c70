//! Exchanges between lanes.

use super::FaultResult;
use super::lanes::{LANES, Mask, Row, first_lane, lane_indices, mask_where, truth};
use crate::error::error;
use crate::kernel::Shuffle;

/// Shuffles and gives true, or gives false if a lane that a member mask names has yet to arrive.
#[inline(always)]
pub(super) fn try_shuffle(
    mode: Shuffle,
    operands: &[u32; 6],
    rows: &mut [Row],
    arrived: Mask,
) -> FaultResult<bool> {
    let row = |index: usize| &rows[operands[index] as usize];
    let (values, b, c, members) = (row(2), row(3), row(4), row(5));
    let refuse = |lanes: Mask, problem: &str| {
        let lane = first_lane(lanes);
        Err(error!(LaunchFailed, "shuffle with mask {:#010x} {problem}", members[lane])
            .in_lane(lane))
    };

    let mut unchecked = arrived;
    while unchecked != 0 {
        let lane = first_lane(unchecked);
        let group = members[lane];
        let naming_group = arrived & mask_where(|lane| members[lane] == group);
        if naming_group & !group != 0 {
            return refuse(naming_group & !group, "is run by a lane outside the mask");
        }
        if group & !arrived != 0 {
            return Ok(false);
        }
        if naming_group != group {
            return refuse(naming_group, "names a lane that gives another mask");
        }
        unchecked &= !group;
    }

    let (sources, in_range) = match mode {
        Shuffle::Up => pick(b, c, |own, b, _| own.wrapping_sub(b), i32::ge),
        Shuffle::Down => pick(b, c, |own, b, _| own.wrapping_add(b), i32::le),
        Shuffle::Butterfly => pick(b, c, |own, b, _| own ^ b, i32::le),
        Shuffle::Index => pick(b, c, |own, b, segment| own & segment | b & !segment, i32::le),
    };
    let undefined = arrived & mask_where(|lane| members[lane].wrapping_shr(sources[lane]) & 1 == 0);
    if undefined != 0 {
        return refuse(undefined, "reads a lane outside the mask");
    }
    let new = Row::from_fn(|lane| values[sources[lane] as usize % LANES]);
    rows[operands[0] as usize].assign(arrived, &new);
    rows[operands[1] as usize].assign(arrived, &in_range);
    Ok(true)
}

/// The lane that each lane reads, and whether that is the one it asked for.
#[inline(always)]
fn pick(
    b: &Row,
    c: &Row,
    wanted: impl Fn(i32, i32, i32) -> i32,
    is_within: impl Fn(&i32, &i32) -> bool,
) -> (Row, Row) {
    let lanes = lane_indices();
    let (mut sources, mut in_range) = (Row::ZERO, Row::ZERO);
    for lane in 0..LANES {
        let own = lanes[lane] as i32;
        let (clamp, segment) = (c[lane] as i32 & 31, (c[lane] >> 8) as i32 & 31);
        let source = wanted(own, b[lane] as i32 & 31, segment);
        in_range[lane] = truth(is_within(&source, &(own & segment | clamp & !segment)));
        sources[lane] = source as u32 & in_range[lane] | own as u32 & !in_range[lane];
    }
    (sources, in_range)
}
