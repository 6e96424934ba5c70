//! A launch's payload, checked against the launch.
//!
//! GPU code does no bounds checks, so it is safe only for the node that it was lowered for. Safe code can keep a
//! [`Lowering`](isobit_core::Lowering), change it, and return it for another node. So a payload records what it was
//! made for, and a driver gets at it only through [`Payload::of`].

use std::any::Any;
use std::sync::Arc;

use isobit_core::{Call, Error, Launch, Op, Result, ensure};

use crate::{Job, LoweredCode, Target};

/// What a launch runs on a GPU.
pub enum Payload {
    /// The dispatches of a built-in kernel.
    Job(Arc<Job>),
    /// The code of a user's kernel.
    Code(Arc<LoweredCode>),
}

impl Payload {
    /// The payload of a launch on a device that is `target`. It is an error if it was made for any other.
    pub fn of(launch: &Launch, target: Target) -> Result<Self> {
        if let Ok(job) = launch.lowering.payload::<Job>() {
            job.ensure_made_for(launch, target)?;
            return Ok(Self::Job(job));
        }
        let Ok(code) = launch.lowering.payload::<LoweredCode>() else {
            let error = Error::invalid("the kernel must finish with `Code::lower`");
            return Err(error.about(&launch.call));
        };
        ensure_same_call(code.call(), launch)?;
        Ok(Self::Code(code))
    }
}

/// Any op can take any name, so the Rust types are compared too.
pub(crate) fn is_same_op(a: &dyn Op, b: &dyn Op) -> bool {
    let type_of = |op: &dyn Any| op.type_id();
    type_of(a) == type_of(b) && a.name() == b.name()
}

pub(crate) fn ensure_same_call(lowered: &Call, launch: &Launch) -> Result<()> {
    let call = &launch.call;
    // An attribute that is NaN does not equal itself, but prints the same.
    let has_same_attrs =
        lowered.attrs() == call.attrs() || lowered.attrs().to_string() == call.attrs().to_string();
    ensure!(
        is_same_op(lowered.op(), call.op())
            && lowered.inputs() == call.inputs()
            && lowered.outputs() == call.outputs()
            && has_same_attrs,
        "{call}: its lowering was made for {lowered}; a kernel must lower each node anew"
    );
    Ok(())
}
