//! Checks every registered kernel against the reference. `docs/conformance.md` explains the oracles.
//!
//! | Module | Job |
//! |---|---|
//! | `suite` | [`Suite`]: finds the kernels in the registry and runs everything |
//! | `case`, `cases`, `draw` | What a case is, the built-in ones, and their seeded data |
//! | `checks` | One kernel on one case, and the checks of a whole device |
//! | `oracle` | What the right answer is: bits, bounds, and f64 |
//! | `shrink` | From a failing case to a small one |
//! | `workload` | What each kernel is timed on |
//! | `report` | Outcomes, as a table, JSON, JUnit and HTML |
//! | `diff`, `sweep`, `support` | Two devices on one graph; functions on every input; ops by backend |

mod case;
mod cases;
mod checks;
mod diff;
mod draw;
mod oracle;
mod report;
mod shrink;
mod suite;
mod support;
mod sweep;
mod workload;

pub use case::{Cases, Example};
pub use cases::case_graphs;
pub use diff::{Divergence, first_divergence};
pub use draw::Draw;
// The oracle.
use isobit_backend_reference as _;
pub use report::{Benchmark, DeviceEnergy, Errors, Failure, Outcome, Report, Spread, Status};
pub use suite::{Progress, Suite};
pub use support::support_table;
pub use sweep::{FUNCTIONS, Sweep, sweep};
pub use workload::{Workload, workloads};

const REFERENCE: &str = "reference";
