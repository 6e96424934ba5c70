//! PTX or WGSL that a user's kernel supplies, in place of a recorded shader.

use isobit_core::{Binding, Call, Launch, Lowering, Result, Site, ensure};

/// What a kernel of the `cuda` or `wgpu` backend can lower to: one launch of its own PTX or WGSL.
///
/// The code's operands are, in order, the inputs that are not changed in place, the outputs, and the scratch memory if
/// there is any.
///
/// - A PTX entry takes a `.u64` pointer for each operand. If there are parameters, its last argument is one
///   `.align 4 .b8` array of them. An entry that takes anything else is refused.
/// - A WGSL shader uses bind group 0. The parameters are a uniform buffer at binding 0, and the operands are storage
///   buffers from binding 1. Inputs are `read`, and the other operands are `read_write`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Code {
    /// The source. A device compiles each text once, so sizes are better given as parameters.
    pub text: String,
    /// The name of the entry point.
    pub entry: String,
    /// The number of workgroups (CUDA's thread blocks) along each axis of the grid.
    pub groups: [u32; 3],
    /// The threads along each axis of a block, for PTX. WGSL states its own `@workgroup_size`.
    pub threads: [u32; 3],
    /// The parameters: 32-bit words that the code can read.
    pub params: Vec<u32>,
}

impl Code {
    /// 4000 bytes of parameters, which every CUDA driver accepts.
    const MAX_PARAMS: usize = 1000;

    /// A launch of `entry` on a grid of `groups`, with one thread in each block and no parameters.
    pub fn new(text: impl Into<String>, entry: impl Into<String>, groups: [u32; 3]) -> Self {
        Self { text: text.into(), entry: entry.into(), groups, threads: [1; 3], params: Vec::new() }
    }

    /// Sets the threads along each axis of a block.
    #[must_use]
    pub fn with_threads(self, threads: [u32; 3]) -> Self {
        Self { threads, ..self }
    }

    /// Sets the parameters.
    #[must_use]
    pub fn with_params(self, params: impl Into<Vec<u32>>) -> Self {
        Self { params: params.into(), ..self }
    }

    /// The lowering for the kernel to return. An empty grid, or more than 1000 parameters, is an error.
    ///
    /// The lowering runs only as the node of `site`.
    ///
    /// # Safety
    /// PTX runs with no checks, and can reach the host's pinned memory. So for this node, with the scratch memory and
    /// the layouts that the kernel adds to the lowering, it must read only its operands, and write only its outputs and
    /// its scratch memory. WGSL is checked, and has no such duty.
    pub unsafe fn lower(self, site: &Site<'_>) -> Result<Lowering> {
        ensure!(
            !self.groups.contains(&0),
            "the groups are {:?}; an unused axis has 1",
            self.groups
        );
        ensure!(
            self.params.len() <= Self::MAX_PARAMS,
            "there are more than {} parameters",
            Self::MAX_PARAMS
        );
        Ok(Lowering::new(LoweredCode { code: self, call: site.call().clone() }))
    }

    /// A launch's operands in binding order, each with whether the code may write it.
    #[doc(hidden)]
    pub fn operands(launch: &Launch) -> impl Iterator<Item = (&Binding, bool)> {
        let read_only = launch.inputs.iter().skip(launch.call.op().in_place());
        let writable = launch.outputs.iter().chain(&launch.scratch);
        read_only.map(|input| (input, false)).chain(writable.map(|output| (output, true)))
    }
}

/// The payload of [`Code::lower`], which safe code cannot make.
#[derive(Debug)]
pub struct LoweredCode {
    code: Code,
    call: Call,
}

impl LoweredCode {
    /// The code.
    pub fn code(&self) -> &Code {
        &self.code
    }

    /// The node that the code was lowered for.
    pub(crate) fn call(&self) -> &Call {
        &self.call
    }
}
