//! Sharing each step among several processes, with the bits of one.
//!
//! Rule 9 (gradients) adds the sequences' gradients in ascending order, which no all-reduce does. So each worker owns a
//! slice of the parameters, is sent every sequence's gradient of that slice, and adds them in order. The totals then go
//! to all, and each worker applies the same update.
//!
//! | Module | Job |
//! |---|---|
//! | `peers` | Small messages to all the workers, and naming the one that disagrees |
//! | `sum` | Adding gradients in order |
//! | `sharing` | What a trainer does to join the others, and to share a step |

mod peers;
mod sharing;
mod sum;

use isobit_core::Result;

pub(crate) use self::peers::{Facts, Peers};

/// Moves bytes between the processes that share a run. The Python package implements it with `torch.distributed`.
pub trait Workers: Send + Sync {
    /// This worker's number, from 0.
    fn rank(&self) -> usize;

    /// How many workers there are.
    fn count(&self) -> usize;

    /// What messages call this worker's machine.
    fn host(&self) -> String;

    /// Sends `outgoing[r]` to each worker r, and fills `incoming[r]` with what that worker sends to this one.
    ///
    /// Every worker makes the same calls, in the same order, with lengths that match. The entries at this worker's own
    /// rank are empty, and an empty message need not be sent. If a worker has gone, this is an error.
    fn exchange(&self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()>;
}
