//! Control flow within a warp.
//!
//! Lanes at the same instruction form a group. The group that is earliest in the code runs, and
//! merges with any that it catches up with.

use super::arithmetic::{compute, divide};
use super::grid::Block;
use super::lanes::{LANES, Mask, Row, first_lane, lane_indices, mask_where};
use super::shuffle::try_shuffle;
use super::{FaultResult, access, mma};
use crate::error::error;
use crate::kernel::Op;

#[derive(Clone, Copy)]
struct Group {
    place: usize,
    lanes: Mask,
}

/// Groups at different places, the earliest last.
#[derive(Default)]
struct Groups(Vec<Group>);

impl Groups {
    #[inline(always)]
    fn add(&mut self, place: usize, lanes: Mask) {
        if lanes == 0 {
            return;
        }
        let index = self.0.iter().take_while(|group| group.place > place).count();
        match self.0.get_mut(index) {
            Some(group) if group.place == place => group.lanes |= lanes,
            _ => self.0.insert(index, Group { place, lanes }),
        }
    }

    #[inline(always)]
    fn remove(&mut self, place: usize) -> Mask {
        let index = self.0.iter().position(|group| group.place == place);
        index.map_or(0, |index| self.0.remove(index).lanes)
    }

    #[inline(always)]
    fn earliest(&self) -> usize {
        self.0.last().map_or(usize::MAX, |group| group.place)
    }
}

pub(super) struct Warp {
    pub(super) first_thread: usize,
    pub(super) thread_index: [Row; 3],
    /// The instruction that a fault is blamed on.
    pub(super) place: usize,
    /// All but the lanes that are beyond the end of the block.
    lanes: Mask,
    ready: Groups,
    at_shuffle: Groups,
    at_barrier: Groups,
}

impl Warp {
    pub(super) fn new(first_thread: usize, shape: [u32; 3]) -> Self {
        let [width, height, depth] = shape;
        let first = first_thread as u32;
        let [mut x, mut y, mut z] = [first % width, first / width % height, first / width / height];
        let (mut thread_index, mut lanes) = ([Row::ZERO; 3], 0);
        for lane in 0..LANES {
            for (row, index) in thread_index.iter_mut().zip([x, y, z]) {
                row[lane] = index;
            }
            lanes |= Mask::from(z < depth) << lane;
            [x, y, z] = match (x + 1 < width, y + 1 < height) {
                (true, _) => [x + 1, y, z],
                (false, true) => [0, y + 1, z],
                (false, false) => [0, 0, z + 1],
            };
        }
        let [ready, at_shuffle, at_barrier] = Default::default();
        Self { first_thread, thread_index, place: 0, lanes, ready, at_shuffle, at_barrier }
    }

    /// Runs all lanes from `start`, and gives the barrier at which they stop, unless they exit.
    pub(super) fn run(
        &mut self,
        start: usize,
        rows: &mut [Row],
        block: &mut Block,
    ) -> FaultResult<Option<usize>> {
        self.ready.add(start, self.lanes);
        self.run_groups_natively(rows, block)?;
        if let Some(Group { place, lanes }) = self.at_shuffle.0.pop() {
            self.place = place;
            let error = error!(LaunchFailed, "only lanes {lanes:#010x} of a shuffle's mask arrive");
            return Err(error.in_lane(first_lane(lanes)));
        }
        let Some(Group { place, lanes }) = self.at_barrier.0.pop() else { return Ok(None) };
        if lanes != self.lanes {
            self.place = place;
            let error =
                error!(LaunchFailed, "divergent barrier: the thread exits or waits at another");
            return Err(error.in_lane(first_lane(self.lanes & !lanes)));
        }
        Ok(Some(place))
    }

    fn run_groups_natively(&mut self, rows: &mut [Row], block: &mut Block) -> FaultResult {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the processor has both features.
            return unsafe { self.run_groups_with_avx2(rows, block) };
        }
        self.run_groups_portably(rows, block)
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn run_groups_with_avx2(&mut self, rows: &mut [Row], block: &mut Block) -> FaultResult {
        self.run_groups(rows, block)
    }

    #[inline(never)]
    fn run_groups_portably(&mut self, rows: &mut [Row], block: &mut Block) -> FaultResult {
        self.run_groups(rows, block)
    }

    #[inline(always)]
    fn run_groups(&mut self, rows: &mut [Row], block: &mut Block) -> FaultResult {
        while let Some(group) = self.ready.0.pop() {
            self.run_group(group, rows, block)?;
        }
        Ok(())
    }

    /// Runs a group until it exits, waits, or is no longer the earliest.
    #[inline(always)]
    fn run_group(&mut self, group: Group, rows: &mut [Row], block: &mut Block) -> FaultResult {
        let Group { mut place, mut lanes } = group;
        let launch = block.launch;
        let code = &launch.kernel.code[..];
        let mut next_group = self.ready.earliest();
        while place < next_group && lanes != 0 {
            let instruction = &code[place];
            self.place = place;
            place += 1;
            let mut mask = lanes;
            if let Some(guard) = instruction.guard {
                let row = &rows[guard.row as usize];
                let holds = mask_where(|lane| row[lane] != 0);
                mask &= if guard.negated { !holds } else { holds };
                if mask == 0 {
                    continue;
                }
            }
            let (operands, thread) = (&instruction.rows, self.first_thread);
            macro_rules! set {
                ($row:expr) => {
                    rows[operands[0] as usize].assign(mask, &$row)
                };
            }
            match instruction.op {
                Op::Arithmetic(op) => compute(op, operands, rows, mask),
                Op::Divide { signed, remainder } => {
                    divide(signed, remainder, operands, rows, mask)?
                }
                Op::ThreadIndex(axis) => set!(self.thread_index[usize::from(axis)]),
                Op::BlockSize(axis) => set!(Row::splat(launch.block[usize::from(axis)])),
                Op::BlockIndex(axis) => set!(Row::splat(block.index[usize::from(axis)])),
                Op::GridSize(axis) => set!(Row::splat(launch.grid[usize::from(axis)])),
                Op::LaneIndex => set!(*lane_indices()),
                Op::Parameter => {
                    set!(Row::splat(launch.parameters[instruction.immediate as usize]))
                }
                Op::Load(source) => match instruction.writes {
                    1 => access::load::<1>(source, instruction, rows, mask, block, thread)?,
                    2 => access::load::<2>(source, instruction, rows, mask, block, thread)?,
                    _ => access::load::<4>(source, instruction, rows, mask, block, thread)?,
                },
                Op::StoreGlobal | Op::StoreShared => match instruction.reads - 2 {
                    1 => access::store::<1>(instruction, rows, mask, block, thread)?,
                    2 => access::store::<2>(instruction, rows, mask, block, thread)?,
                    _ => access::store::<4>(instruction, rows, mask, block, thread)?,
                },
                Op::Shuffle(mode) => {
                    let arrived = mask | self.at_shuffle.remove(self.place);
                    if try_shuffle(mode, operands, rows, arrived)? {
                        lanes |= arrived;
                    } else {
                        self.at_shuffle.add(self.place, arrived);
                        lanes &= !mask;
                    }
                }
                Op::MatrixProduct { is_odd_column } => {
                    mma::multiply(is_odd_column, operands, rows, mask)?
                }
                Op::Barrier => {
                    self.at_barrier.add(self.place, mask);
                    lanes &= !mask;
                }
                Op::Branch { .. } if mask == lanes => place = instruction.immediate as usize,
                Op::Branch { uniform: true } => {
                    let error = error!(LaunchFailed, "bra.uni is not uniform");
                    return Err(error.in_lane(first_lane(mask)));
                }
                Op::Branch { uniform: false } => {
                    self.ready.add(instruction.immediate as usize, mask);
                    next_group = self.ready.earliest();
                    lanes &= !mask;
                }
                Op::Exit => lanes &= !mask,
            }
        }
        self.ready.add(place, lanes);
        Ok(())
    }
}
