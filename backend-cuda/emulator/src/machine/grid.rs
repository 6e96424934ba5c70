//! Blocks, and their barriers.

use std::cell::Cell;

use super::global::Global;
use super::lanes::{LANES, Row};
use super::shared::Shared;
use super::warp::Warp;
use super::{Fault, Launch};
use crate::error::{Error, Result, error};
use crate::memory::Memory;

thread_local! {
    /// Kept between launches, so that a small launch does not pay for clearing registers.
    static SPARE_ROWS: Cell<Vec<Row>> = const { Cell::new(Vec::new()) };
}

/// What the warps of the running block have in common.
pub(super) struct Block<'a> {
    pub(super) launch: &'a Launch,
    pub(super) index: [u32; 3],
    pub(super) global: Global<'a>,
    pub(super) shared: Shared<'a>,
}

/// Gives the launch's view of global memory, which has its traffic if that `is_counted`.
pub(super) fn run<'a>(
    launch: &'a Launch,
    memory: &'a Memory,
    is_counted: bool,
) -> Result<Global<'a>> {
    let kernel = &*launch.kernel;
    let first_threads = (0..launch.threads() as usize).step_by(LANES);
    let mut warps: Vec<Warp> = first_threads.map(|first| Warp::new(first, launch.block)).collect();

    // With no barrier, each warp finishes before the next starts, so they take turns at one file.
    let (files, stride) = if kernel.has_barrier { (warps.len(), kernel.rows) } else { (1, 0) };
    let mut rows = SPARE_ROWS.try_with(Cell::take).unwrap_or_default();
    rows.resize(rows.len().max(files * kernel.rows), Row::ZERO);
    for file in 0..files {
        for (row, &bits) in rows[file * stride..].iter_mut().zip(&kernel.constants) {
            *row = Row::splat(bits);
        }
    }

    let global = Global::new(memory, kernel.has_non_coherent_load, is_counted);
    let mut block = Block { launch, index: [0; 3], global, shared: Shared::new(&kernel.shared) };
    for z in 0..launch.grid[2] {
        for y in 0..launch.grid[1] {
            for x in 0..launch.grid[0] {
                block.index = [x, y, z];
                block.run(&mut warps, &mut rows, stride)?;
            }
        }
    }
    // A thread that is ending has no use for them.
    _ = SPARE_ROWS.try_with(|spare| spare.set(rows));
    Ok(block.global)
}

impl Block<'_> {
    fn run(&mut self, warps: &mut [Warp], rows: &mut [Row], stride: usize) -> Result {
        self.shared.start_block();
        let mut start = 0;
        loop {
            let mut barrier = None;
            for (index, warp) in warps.iter_mut().enumerate() {
                let stop = warp.run(start, &mut rows[index * stride..], self);
                let stop = stop.map_err(|fault| self.describe(warp, *fault))?;
                if index > 0 && stop != barrier {
                    let (this, first) = (self.describe_stop(stop), self.describe_stop(barrier));
                    let error = error!(
                        LaunchFailed,
                        "divergent barrier: the thread {this} but the first {first}"
                    );
                    return Err(self.describe(warp, Fault { lane: 0, error }));
                }
                barrier = stop;
            }
            let Some(barrier) = barrier else { return Ok(()) };
            self.shared.pass_barrier();
            start = barrier + 1;
        }
    }

    fn describe_stop(&self, barrier: Option<usize>) -> String {
        let code = &self.launch.kernel.code;
        barrier.map_or("exits".to_owned(), |place| format!("waits at line {}", code[place].line))
    }

    fn describe(&self, warp: &Warp, Fault { lane, error }: Fault) -> Error {
        let kernel = &self.launch.kernel;
        let (name, line, block) = (&kernel.name, kernel.code[warp.place].line, self.index);
        let thread = warp.thread_index.map(|row| row[lane]);
        let detail = format!(
            "kernel `{name}`, line {line}, block {block:?}, thread {thread:?}: {}",
            error.detail
        );
        Error { detail, ..error }
    }
}
