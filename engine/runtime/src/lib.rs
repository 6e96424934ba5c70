//! From a graph to results: `Graph` → [`Device::compile`] → [`Program`] → [`Instance`] → step.
//!
//! | Module | Job |
//! |---|---|
//! | `device`, `options` | An open backend, its packed constants, and how to compile for it |
//! | `lower` | Picks kernels, decomposes what none takes, and guards indices |
//! | `fuse` | Joins elementwise launches into chains |
//! | `place` | Decides what happens in place, and adds the copies that state needs |
//! | `plan` | Shares memory among values, and prints the result |
//! | `program`, `state`, `instance` | Binding a plan to memory, and running it |
//! | `region`, `audit` | Device memory, and the checks that conformance makes on it |
//! | `trace` | Hashes, times and joules of a step |
//! | `recording`, `costs` | Recording a device's steps, and the work of each launch |
//! | `profile`, `timeline` | Sharing time and joules among ops, and drawing them |

mod audit;
mod costs;
mod device;
mod fuse;
mod instance;
mod lower;
mod options;
mod place;
mod plan;
mod profile;
mod program;
mod recording;
mod region;
mod state;
mod timeline;
mod trace;

pub use device::Device;
pub use instance::Instance;
pub use options::CompileOptions;
pub use plan::Plan;
pub use profile::{OpTime, Profile};
pub use program::Program;
pub use recording::{Detail, Recording};
pub use state::State;
pub use trace::{NodeTrace, Trace};
