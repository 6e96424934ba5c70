//! Buffer assignment: a linear scan over the launches, with a best-fit free list.
//!
//! At each launch, the values whose live ranges start there and the kernel's scratch memory take buffers from the free
//! list. Only then are the buffers of the ranges that end there released. So an output never shares a buffer with
//! another operand of its launch, unless the op works in place.
//!
//! The arena is a set of separate buffers rather than offsets into one, since some devices limit the size of a buffer,
//! or cannot bind one for both reading and writing.

use std::collections::{BTreeSet, HashMap};

use isobit_core::{Result, Value};

use super::in_place::Aliases;
use super::liveness::Liveness;
use crate::compiler::schedule::{PlannedLaunch, Schedule};

/// A free buffer serves a request only if it is at most this many times as large, so that a small value with a long
/// live range does not tie up a large buffer.
const MAX_OVERSIZE: usize = 4;
/// A free buffer is enlarged for a request if it falls short by at most the request divided by this.
const MAX_SHORTFALL_DIVISOR: usize = 4;

/// Reusing a buffer makes a later launch depend on an earlier one (write after read). So within a run of independent
/// launches of one op, such as the attention of each sequence in a batch, the release of a buffer up to this size is
/// deferred until the run ends. The launches then share no memory, and a backend can run them concurrently.
const MAX_DEFERRED_BYTES: usize = 32 << 10;
/// Deferred releases are carried out once there are this many, which bounds the memory that they cost.
const MAX_DEFERRED_RELEASES: usize = 64;

/// The buffers of the arena, and what each holds. A buffer is named by its index.
pub(super) struct BufferAssignment {
    /// In bytes.
    pub(super) sizes: Vec<usize>,
    /// The buffer of each owner that is computed.
    pub(super) by_owner: HashMap<Value, usize>,
    pub(super) scratch_by_launch: Vec<Option<usize>>,
}

/// Assigns buffers so that no two values that are live at the same time share one.
pub(super) fn assign_buffers(
    schedule: &Schedule,
    aliases: &Aliases,
    liveness: &Liveness,
) -> Result<BufferAssignment> {
    let mut allocator = BestFitAllocator::default();
    let mut by_owner = HashMap::new();
    let mut scratch_by_launch = Vec::new();

    for (index, launch) in schedule.launches.iter().enumerate() {
        let continues_run = index > 0 && can_overlap(&schedule.launches[index - 1], launch);
        if !continues_run || allocator.deferred.len() >= MAX_DEFERRED_RELEASES {
            allocator.release_deferred();
        }

        let owners: Vec<Value> = launch.operands().map(|operand| aliases.owner(operand)).collect();
        for &owner in &owners {
            assign_if_new(schedule, owner, &mut allocator, &mut by_owner)?;
        }
        let scratch = match launch.lowering.scratch() {
            0 => None,
            bytes => Some(allocator.allocate(bytes)),
        };
        scratch_by_launch.push(scratch);

        for owner in owners {
            if liveness.ends_at(owner, index)
                && let Some(&buffer) = by_owner.get(&owner)
            {
                allocator.release_or_defer(buffer);
            }
        }
        if let Some(buffer) = scratch {
            allocator.release(buffer);
        }
    }

    // No launch writes an empty result, but the host still needs a buffer to read it from.
    for value in schedule.read_by_host() {
        assign_if_new(schedule, aliases.owner(value), &mut allocator, &mut by_owner)?;
    }
    Ok(BufferAssignment { sizes: allocator.sizes, by_owner, scratch_by_launch })
}

/// Gives an owner a buffer, if it is computed and has none yet.
fn assign_if_new(
    schedule: &Schedule,
    owner: Value,
    allocator: &mut BestFitAllocator,
    by_owner: &mut HashMap<Value, usize>,
) -> Result<()> {
    if schedule.is_computed(owner) && !by_owner.contains_key(&owner) {
        let bytes = schedule.graph.ty(owner)?.byte_len();
        by_owner.insert(owner, allocator.allocate(bytes));
    }
    Ok(())
}

/// Whether a launch has the same op as the one before it, and does not read that one's results.
fn can_overlap(previous: &PlannedLaunch, launch: &PlannedLaunch) -> bool {
    previous.op_name() == launch.op_name()
        && !previous.outputs.iter().any(|output| launch.inputs.contains(output))
}

/// Hands out buffers by index. No memory exists yet, so a buffer can still grow.
#[derive(Default)]
struct BestFitAllocator {
    sizes: Vec<usize>,
    /// The size and the index of each free buffer. It is a set, so releasing a buffer twice at once is harmless.
    free: BTreeSet<(usize, usize)>,
    /// Buffers that are dead but not yet free. See [`MAX_DEFERRED_BYTES`].
    deferred: Vec<usize>,
}

impl BestFitAllocator {
    /// The smallest free buffer that fits, or else the largest that nearly fits, enlarged, or else a new one.
    fn allocate(&mut self, bytes: usize) -> usize {
        let largest = bytes.saturating_mul(MAX_OVERSIZE);
        let smallest = bytes - bytes / MAX_SHORTFALL_DIVISOR;
        let best_fit = self.free.range((bytes, 0)..=(largest, usize::MAX)).next();
        let near_fit = self.free.range((smallest, 0)..(bytes, 0)).next_back();

        if let Some(&(size, buffer)) = best_fit.or(near_fit) {
            self.free.remove(&(size, buffer));
            self.sizes[buffer] = size.max(bytes);
            return buffer;
        }
        self.sizes.push(bytes);
        self.sizes.len() - 1
    }

    fn release(&mut self, buffer: usize) {
        self.free.insert((self.sizes[buffer], buffer));
    }

    fn release_or_defer(&mut self, buffer: usize) {
        if self.sizes[buffer] <= MAX_DEFERRED_BYTES {
            self.deferred.push(buffer);
        } else {
            self.release(buffer);
        }
    }

    fn release_deferred(&mut self) {
        while let Some(buffer) = self.deferred.pop() {
            self.release(buffer);
        }
    }
}
