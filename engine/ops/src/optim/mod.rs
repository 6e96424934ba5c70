//! Training as part of a graph. The step count, the schedule and clipping all live on the device, so forward,
//! backward and update are one program that needs nothing from the host but data.
//!
//! | Module | Job |
//! |---|---|
//! | `optimizer`, `settings` | [`Optimizer`], and what a checkpoint keeps of it |
//! | `update` | The nodes of one update |
//! | `init` | Seeded initial weights |

mod init;
mod optimizer;
mod settings;
mod update;

pub use init::Init;
pub use optimizer::Optimizer;
pub use settings::Clip;
pub use update::Update;
