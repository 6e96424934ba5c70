//! PTX or WGSL from outside, in place of a shader of our own.

use isobit_core::{Binding, Launch, Lowering, Result, ensure};

/// What a kernel of the `cuda` or `wgpu` backend can lower to: one launch of its own PTX or WGSL.
///
/// Its operands are the inputs that are not changed in place, then the outputs, and then the scratch memory if there is
/// any. PTX takes a `.u64` pointer for each, and last, if there are parameters, one `.align 4 .b8` array of them. WGSL
/// has, in group 0, the parameters as a uniform at binding 0, and the operands as storage from binding 1: inputs are
/// `read`, and the rest `read_write`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Code {
    /// The source. A device compiles each text once, so sizes are better given as parameters.
    pub text: String,
    /// The function to launch.
    pub entry: String,
    /// The groups, or blocks, along each axis.
    pub groups: [u32; 3],
    /// The threads in a block, for PTX. WGSL states its own.
    pub threads: [u32; 3],
    /// Words for the code to read.
    pub params: Vec<u32>,
}

impl Code {
    /// The most parameters: 4000 bytes, which every CUDA driver takes.
    const MAX_PARAMS: usize = 1000;

    /// A launch of `entry`, in blocks of one thread.
    pub fn new(text: impl Into<String>, entry: impl Into<String>, groups: [u32; 3]) -> Self {
        Self { text: text.into(), entry: entry.into(), groups, threads: [1; 3], params: Vec::new() }
    }

    /// Sets the threads in a block.
    #[must_use]
    pub fn with_threads(self, threads: [u32; 3]) -> Self {
        Self { threads, ..self }
    }

    /// Sets the parameters.
    #[must_use]
    pub fn with_params(self, params: impl Into<Vec<u32>>) -> Self {
        Self { params: params.into(), ..self }
    }

    /// The lowering that the kernel returns.
    pub fn lower(self) -> Result<Lowering> {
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
        Ok(Lowering::new(self))
    }

    /// A launch's operands in order, each with whether it is written.
    #[doc(hidden)]
    pub fn operands(launch: &Launch) -> impl Iterator<Item = (&Binding, bool)> {
        let read =
            launch.inputs.iter().skip(launch.call.op().in_place()).map(|input| (input, false));
        read.chain(launch.outputs.iter().chain(&launch.scratch).map(|output| (output, true)))
    }
}
