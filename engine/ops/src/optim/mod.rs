//! Training as part of a graph. The step count, the schedule and clipping all live on the device, so forward,
//! backward and update are one program that needs nothing from the host but data.
//!
//! | Module | Job |
//! |---|---|
//! | `optimizer`, `config` | [`Optimizer`], and its hyperparameters as a checkpoint stores them |
//! | `update` | The nodes of one update |
//! | `init` | Seeded initial weights |

mod config;
mod init;
mod optimizer;
mod update;

pub use config::Clip;
pub use init::Init;
pub use optimizer::Optimizer;
pub use update::Update;
