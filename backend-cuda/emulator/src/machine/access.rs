//! The addresses and data of loads and stores.

use super::FaultResult;
use super::arithmetic::add64;
use super::global::Direction;
use super::grid::Block;
use super::lanes::{LANES, Mask, Row, first_lane, lanes_of, mask_where};
use super::races::Races;
use crate::kernel::{Instruction, Op, Source};

pub(super) struct Addresses {
    pub(super) low: Row,
    pub(super) high: Row,
}

impl Addresses {
    #[inline(always)]
    fn new(low: &Row, high: &Row, offset: i32) -> Self {
        let mut sum = Self { low: Row::ZERO, high: Row::ZERO };
        for lane in 0..LANES {
            [sum.low[lane], sum.high[lane]] =
                add64([low[lane], high[lane]], [offset as u32, (offset >> 31) as u32]);
        }
        sum
    }

    #[inline(always)]
    pub(super) fn of(&self, lane: usize) -> u64 {
        u64::from(self.high[lane]) << 32 | u64::from(self.low[lane])
    }

    #[inline(always)]
    pub(super) fn are_equal(&self, mask: Mask) -> bool {
        let (low, high) = (self.low[first_lane(mask)], self.high[first_lane(mask)]);
        mask & mask_where(|lane| (self.low[lane] != low) | (self.high[lane] != high)) == 0
    }
}

#[inline(always)]
pub(super) fn load<const WORDS: usize>(
    source: Source,
    instruction: &Instruction,
    rows: &mut [Row],
    mask: Mask,
    block: &mut Block,
    first_thread: usize,
) -> FaultResult {
    let row = |index: usize| &rows[instruction.rows[index] as usize];
    let addresses = Addresses::new(row(WORDS), row(WORDS + 1), instruction.immediate);
    let mut data = [Row::ZERO; WORDS];
    match source {
        Source::Global | Source::NonCoherent => {
            let is_coherent = source == Source::Global;
            block.global.load(&addresses, mask, !is_coherent, &mut data)?;
            // A launch never writes what it loads non-coherently, so such a load cannot race.
            if is_coherent {
                let now = block.shared.clock();
                block.global.check_races::<WORDS>(
                    Races::read,
                    &addresses,
                    mask,
                    first_thread,
                    now,
                )?;
            }
            block.global.count(Direction::Load, &addresses, mask, 4 * WORDS)?;
        }
        Source::Shared => block.shared.load(&addresses, mask, first_thread, &mut data)?,
        Source::Parameters => {
            let launch = block.launch;
            for lane in lanes_of(mask) {
                let first = launch.kernel.parameters.locate(addresses.of(lane), 4 * WORDS as u32);
                let first = first.map_err(|error| error.in_lane(lane))?;
                for (row, &word) in data.iter_mut().zip(&launch.parameters[first..]) {
                    row[lane] = word;
                }
            }
        }
    }
    for (&row, new) in instruction.rows.iter().zip(&data) {
        rows[row as usize].assign(mask, new);
    }
    Ok(())
}

#[inline(always)]
pub(super) fn store<const WORDS: usize>(
    instruction: &Instruction,
    rows: &[Row],
    mask: Mask,
    block: &mut Block,
    first_thread: usize,
) -> FaultResult {
    let row = |index: usize| &rows[instruction.rows[index] as usize];
    let addresses = Addresses::new(row(0), row(1), instruction.immediate);
    let data: [&Row; WORDS] = std::array::from_fn(|word| row(2 + word));
    if instruction.op == Op::StoreShared {
        return block.shared.store(&addresses, mask, first_thread, data);
    }
    block.global.store(&addresses, mask, data)?;
    let now = block.shared.clock();
    block.global.check_races::<WORDS>(Races::write, &addresses, mask, first_thread, now)?;
    block.global.count(Direction::Store, &addresses, mask, 4 * WORDS)
}
