//! Checks every registered kernel against the reference. `docs/conformance.md` explains the oracles.
//!
//! | Module | Job |
//! |---|---|
//! | `suite` | [`Suite`]: finds the kernels in the registry and runs everything |
//! | `example`, `case`, `cases`, `draw` | A call's operands, families of them, the built-in families, and seeded data |
//! | `user_call` | A call of a user's graph, and seeded data for it |
//! | `checks` | One kernel on one case, and the checks of a whole device |
//! | `oracle` | What the right answer is: bits, bounds, and f64 |
//! | `shrink` | From a failing case to a small one |
//! | `workload` | What each kernel is timed on |
//! | `vectors` | Cases for a program in any language, and judging its outputs |
//! | [`function`] | The same cases for a function that the caller runs, such as one in Python |
//! | `report` | Outcomes, as a table, JSON, JUnit and HTML |
//! | `diff`, `sweep`, `support` | Two devices on one graph; functions on every input; ops by backend |

mod case;
mod cases;
mod checks;
mod diff;
mod draw;
mod example;
pub mod function;
mod oracle;
mod report;
mod shrink;
mod suite;
mod support;
mod sweep;
mod user_call;
mod vectors;
mod workload;

pub use case::Cases;
pub use cases::case_graphs;
pub use diff::{Divergence, first_divergence};
pub use draw::Draw;
pub use example::Example;
// The oracle.
use isobit_backend_reference as _;
pub use report::{
    Benchmark, DeviceEnergy, DeviceEntry, Errors, Failure, LiveTable, Outcome, Report, Selection,
    Spread, Status, set_program,
};
pub use suite::{CallChecker, Event, Progress, Suite};
pub use support::support_table;
pub use sweep::{FUNCTIONS, Sweep, sweep};
pub use vectors::{Answer, Judge, Vector};
pub use workload::{Workload, workloads};

const REFERENCE: &str = "reference";
