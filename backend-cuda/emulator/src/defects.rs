//! Defects that a device can be given, to test that they are noticed.

use std::env;

use crate::error::Result;
use crate::kernel::{Arithmetic, Kernel, Op};
use crate::settings::optional_number;
use crate::work::Work;

#[derive(Clone, Default)]
pub(crate) struct Defects {
    /// The entry whose `fma` rounds its product first.
    unfused: Option<String>,
    /// Which `fma` of that entry does so, if not all.
    unfused_index: Option<usize>,
    /// The work at which a stream silently stops: an entry, `upload`, `download` or `fill`.
    abort: Option<String>,
}

impl Defects {
    pub(crate) fn from_environment() -> Result<Self> {
        Ok(Self {
            unfused: env::var("ISOBIT_EMULATOR_UNFUSED").ok(),
            unfused_index: optional_number("ISOBIT_EMULATOR_UNFUSED_INDEX")?,
            abort: env::var("ISOBIT_EMULATOR_ABORT").ok(),
        })
    }

    pub(crate) fn miscompile(&self, kernel: &mut Kernel) {
        if self.unfused.as_ref() != Some(&kernel.name) {
            return;
        }
        let fused = Op::Arithmetic(Arithmetic::FloatFma);
        let instructions = kernel.code.iter_mut().filter(|instruction| instruction.op == fused);
        for (index, instruction) in instructions.enumerate() {
            if self.unfused_index.is_none_or(|only| only == index) {
                instruction.op = Op::Arithmetic(Arithmetic::UnfusedFma);
            }
        }
    }

    pub(crate) fn aborts_at(&self, work: &Work) -> bool {
        let name = match work {
            Work::Launch { launch, .. } => &launch.kernel.name,
            Work::Upload { .. } => "upload",
            Work::Download { .. } => "download",
            Work::Fill { .. } => "fill",
            Work::Copy { .. } => return false,
        };
        self.abort.as_deref() == Some(name)
    }
}
