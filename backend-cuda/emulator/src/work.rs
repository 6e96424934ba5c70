//! Launches, copies and fills, whether run at once or kept in a graph.

use std::collections::BTreeSet;
use std::ptr;

use crate::error::{Error, Result, error, require};
use crate::machine::Launch;
use crate::memory::{Kind, Memory};

pub(crate) enum Work {
    Launch {
        launch: Launch,
        module: usize,
    },
    Fill {
        to: u64,
        value: u8,
        bytes: usize,
    },
    /// Pinned host memory takes part under its device address, so that it is checked too.
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Upload {
        to: u64,
        from: Pageable,
        bytes: usize,
    },
    Download {
        to: Pageable,
        from: u64,
        bytes: usize,
    },
}

/// Host memory that the driver knows nothing about.
pub(crate) struct Pageable(*mut u8);

// SAFETY: the promise made to `Pageable::new` holds on whichever thread runs the work.
unsafe impl Send for Pageable {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pageable {}

impl Pageable {
    /// # Safety
    ///
    /// The pointer must be valid for its copy whenever that copy runs.
    pub(crate) unsafe fn new(pointer: *mut u8) -> Result<Self> {
        require!(!pointer.is_null(), InvalidValue, "the host pointer is null");
        Ok(Self(pointer))
    }
}

impl Work {
    /// The address of each allocation that this names, having checked the bounds of copies.
    pub(crate) fn allocations(&self, memory: &Memory) -> Result<Vec<u64>> {
        let holding = |address, bytes| Ok(memory.span(address, bytes)?.0.address);
        match *self {
            Self::Launch { ref launch, .. } => {
                let allocations = launch.pointers().filter_map(|pointer| memory.near(pointer).ok());
                Ok(allocations.map(|allocation| allocation.address).collect())
            }
            Self::Fill { to, bytes, .. } | Self::Upload { to, bytes, .. } => {
                Ok(vec![holding(to, bytes)?])
            }
            Self::Copy { to, from, bytes } => Ok(vec![holding(to, bytes)?, holding(from, bytes)?]),
            Self::Download { from, bytes, .. } => Ok(vec![holding(from, bytes)?]),
        }
    }

    pub(crate) fn run(&self, memory: &Memory) -> Result {
        match *self {
            Self::Launch { ref launch, .. } => launch.run(memory)?,
            Self::Fill { to, value, bytes } => {
                let (to, range) = memory.span(to, bytes)?;
                // SAFETY: `span` has checked the bounds.
                unsafe { to.host_pointer(range.start).write_bytes(value, bytes) };
                to.mark_written(range);
            }
            Self::Copy { to, from, bytes } => copy(memory, to, from, bytes)?,
            Self::Upload { to, ref from, bytes } => {
                let (to, range) = memory.span(to, bytes)?;
                // SAFETY: `span` has checked one side, and `Pageable` vouches for the other.
                unsafe { ptr::copy(from.0, to.host_pointer(range.start), bytes) };
                to.mark_written(range);
            }
            Self::Download { ref to, from, bytes } => {
                let (from, range) = memory.span(from, bytes)?;
                if let Some(offset) = from.first_unwritten(range.clone()) {
                    return Err(unwritten(from.describe(from.address + offset as u64)));
                }
                // SAFETY: `span` has checked one side, and `Pageable` vouches for the other.
                unsafe { ptr::copy(from.host_pointer(range.start), to.0, bytes) };
            }
        }
        Ok(())
    }
}

fn copy(memory: &Memory, to: u64, from: u64, bytes: usize) -> Result {
    let overlaps = to.abs_diff(from) < bytes as u64;
    let ((to, to_range), (from, from_range)) = (memory.span(to, bytes)?, memory.span(from, bytes)?);
    require!(!overlaps, InvalidValue, "the source and destination of a copy overlap");
    match from.first_unwritten(from_range.clone()) {
        None => to.mark_written(to_range.clone()),
        // Moving padding about on the device is harmless until something reads it.
        Some(_) if to.kind == Kind::Device => {
            to.copy_marks(to_range.start, &from, from_range.clone())
        }
        Some(offset) => return Err(unwritten(from.describe(from.address + offset as u64))),
    }
    // SAFETY: `span` has checked the bounds of both sides.
    unsafe {
        ptr::copy(from.host_pointer(from_range.start), to.host_pointer(to_range.start), bytes)
    };
    Ok(())
}

fn unwritten(place: String) -> Error {
    error!(InvalidValue, "copy of unwritten global memory to the host, at {place}")
}

#[derive(Default)]
pub(crate) struct Graph {
    pub(crate) nodes: Vec<Work>,
    /// The addresses of the allocations that must be live for the graph to run.
    pub(crate) allocations: BTreeSet<u64>,
}
