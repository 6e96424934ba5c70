//! Receipts: what a run computed from which files, in a form that any exact backend can recompute.
//! `docs/receipt-format.md` gives the format, and `docs/auditing.md` what a verdict means.
//!
//! A receipt holds the hashes of the model's files, the input with a hash of its own, and a hash of each step's result.
//! Those three kinds of hash tell a changed model, a changed input and a changed output apart. But a forger can
//! recompute any hash, so each field must also be compared with a replay, or be shown as a claim that was not checked.
//!
//! | Module | Job |
//! |---|---|
//! | `receipt` | [`Receipt`]: making, reading and writing one |
//! | `folder` | Writing one for each line of a file of prompts |
//! | `provenance` | The fields that say which model, release and plug-ins made it |
//! | `generation`, `training`, `onnx` | Each kind's fields, and its replay |
//! | `audit`, `describe` | The checks of one receipt, cheapest first, and what the verdict says of either kind |
//! | `files`, `paths`, `options` | Verifying receipts' files: finding and loading what they name |
//! | `verdict`, `scope`, `verification` | What a replay found, what it covered, and both as text and JSON |
//! | `escape`, `unique_keys` | Printing a receipt's text safely, and refusing keys that are given twice |

mod audit;
mod describe;
mod escape;
mod files;
mod folder;
mod generation;
mod onnx;
mod options;
mod paths;
mod provenance;
mod receipt;
mod scope;
mod training;
mod unique_keys;
mod verdict;
mod verification;

pub use files::{FileVerification, Verifications};
pub use folder::ReceiptFolder;
use isobit_core::{Error, Result};
pub use options::VerifyOptions;
pub use receipt::Receipt;
pub use scope::NotChecked;
pub use verdict::{Cause, Verdict};
pub use verification::Verification;

/// The release that makes and verifies receipts.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Seeds are stored as decimal text, since many readers of JSON round integers past 2^53.
fn parse_seed(text: &str) -> Result<u64> {
    match text.parse::<u64>() {
        Ok(seed) if seed.to_string() == text => Ok(seed),
        _ => Err(Error::invalid(format!("{text:?} is not a seed"))),
    }
}
