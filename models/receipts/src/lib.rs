//! Receipts: what a run computed from which files, in a form that any exact backend can recompute.
//! `docs/receipts.md` gives the format.
//!
//! A receipt holds the hashes of the model's files, the input with a hash of its own, and a hash of each step's result.
//! Verifying recomputes the steps. Those three kinds of hash then tell a changed model, a changed input and a changed
//! output apart, and the steps' hashes show where a difference starts.
//!
//! | Module | Job |
//! |---|---|
//! | `receipt` | [`Receipt`]: making, reading, writing and verifying one |
//! | `generation`, `training` | Each kind's fields, and its replay |
//! | `verify_file` | Finding and loading what a receipt's file names |
//! | `verdict` | What a replay found |
//! | `unique_keys` | Refusing keys that are given twice |

mod generation;
mod receipt;
mod training;
mod unique_keys;
mod verdict;
mod verify_file;

use isobit_core::{Error, Result};
pub use receipt::Receipt;
pub use verdict::{Cause, Verdict};
pub use verify_file::{Verification, VerifyOptions};

/// Seeds are stored as decimal text, since many readers of JSON round integers past 2^53.
fn parse_seed(text: &str) -> Result<u64> {
    text.parse().map_err(|_| Error::invalid(format!("`{text}` is not a seed")))
}
