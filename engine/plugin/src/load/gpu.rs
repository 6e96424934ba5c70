//! A plug-in's PTX or WGSL as work for a GPU backend.

use isobit_core::{Lowering, Result, Site};
use isobit_gpu_kernels::Code;

use super::kernel::Lowered;
use crate::abi;

pub(super) fn lower(lowered: &Lowered, site: &Site<'_>) -> Result<Lowering> {
    // SAFETY: the lowering has not been released.
    let code = unsafe {
        let table = abi::table(lowered.table.code)?;
        Code::new(
            abi::text(table.text, "the code")?,
            abi::text(table.entry, "the entry")?,
            table.groups,
        )
        .with_threads(table.threads)
        .with_params(abi::slice(table.params, table.param_count)?)
    };
    // SAFETY: a plug-in is native code that the user chose to load, and answers for its GPU code as for the rest.
    let lowering = unsafe { code.lower(site)? };
    Ok(lowering.with_scratch(lowered.table.scratch_bytes))
}
