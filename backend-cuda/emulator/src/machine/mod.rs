//! Running a kernel, a warp at a time.
//!
//! | Module | Job |
//! |---|---|
//! | `grid` | Blocks, and their barriers |
//! | `warp` | Control flow within a warp |
//! | `lanes` | Rows and lane masks |
//! | `arithmetic` | Integer and float operations |
//! | `shuffle` | Exchanges between lanes |
//! | `mma` | Integer matrix products of a warp |
//! | `access` | The addresses and data of loads and stores |
//! | `global` | Checked access to global memory |
//! | `footprint` | Whether a launch writes what it loads with `ld.global.nc` |
//! | `races` | Whether two threads access a word of global memory in no order |
//! | `traffic` | Counts of bytes and sectors |
//! | `shared` | Checked access to shared memory |
//! | `float_mode` | Independence from the calling thread's rounding and flushing |

mod access;
mod arithmetic;
mod float_mode;
mod footprint;
mod global;
mod grid;
mod lanes;
mod mma;
mod races;
mod shared;
mod shuffle;
mod traffic;
mod warp;

use std::sync::Arc;

use crate::driver::Driver;
use crate::error::{Error, Result, require};
use crate::kernel::{Kernel, Space};
use crate::memory::Memory;

pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

pub(crate) struct Launch {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) parameters: Vec<u32>,
}

/// An error and the lane that made it.
struct Fault {
    lane: usize,
    error: Error,
}

impl Error {
    #[cold]
    fn in_lane(self, lane: usize) -> Box<Fault> {
        Box::new(Fault { lane, error: self })
    }
}

/// The result of running an instruction, which may fault.
type FaultResult<T = ()> = Result<T, Box<Fault>>;

impl Launch {
    pub(crate) fn check_limits(&self, dynamic_shared: u32) -> Result {
        let Self { kernel, grid, block, .. } = self;
        let name = &kernel.name;
        let fits = |sizes: &[u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
        };
        require!(fits(grid, MAX_GRID), InvalidValue, "`{name}`: grid {grid:?} is out of range");
        require!(
            fits(block, MAX_BLOCK) && self.threads() <= MAX_THREADS,
            InvalidValue,
            "`{name}`: block {block:?} is out of range"
        );
        require!(
            kernel.required_block.is_none_or(|required| required == *block),
            InvalidValue,
            "`{name}`: block {block:?} differs from .reqntid"
        );
        require!(
            kernel.max_threads.is_none_or(|max| u64::from(self.threads()) <= max),
            InvalidValue,
            "`{name}`: block {block:?} exceeds .maxntid"
        );
        let shared = kernel.shared.bytes + u64::from(dynamic_shared);
        require!(
            shared <= Space::MAX_SHARED_BYTES,
            InvalidValue,
            "`{name}`: {shared} bytes of shared memory is too much"
        );
        Ok(())
    }

    pub(crate) fn run(&self, memory: &Memory) -> Result {
        let _mode = float_mode::Standard::enter();
        let Some(counts) = &Driver::get()?.settings.counts else {
            return grid::run(self, memory, false).map(drop);
        };
        let global = grid::run(self, memory, true)?;
        let buffers: Vec<_> = self.pointers().map(|pointer| global.traffic_at(pointer)).collect();
        counts.add_line(&format!(
            r#"{{"kernel":"{}","blocks":{},"threads":{},"buffers":[{}]}}"#,
            self.kernel.name,
            self.grid.map(u64::from).iter().product::<u64>(),
            self.threads(),
            buffers.join(",")
        ))
    }

    /// The values of the parameters that have the size of a pointer.
    pub(crate) fn pointers(&self) -> impl Iterator<Item = u64> {
        let variables = self.kernel.parameters.variables.iter();
        variables.filter(|variable| variable.bytes == 8).map(|variable| {
            let words = &self.parameters[variable.first_word..];
            u64::from(words[1]) << 32 | u64::from(words[0])
        })
    }

    fn threads(&self) -> u32 {
        self.block.iter().product()
    }
}
