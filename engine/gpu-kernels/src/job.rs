//! What a kernel lowers a node to: a few passes of shaders.

use isobit_core::{Call, DType, Error, Lowering, Result, Site, TensorType};

use crate::Target;
use crate::ir::{MAX_PARAMS, Shader};
use crate::kernels::Panels;
use crate::lang::{self, Array};

/// The payload of a GPU kernel's [`Lowering`].
#[derive(Debug)]
pub struct Job {
    /// Each sees the stores of those before it.
    pub passes: Vec<Pass>,
}

/// One launch of a shader.
#[derive(Debug)]
pub struct Pass {
    /// The code.
    pub shader: Shader,
    /// Its parameters, and then its tables.
    pub params: Vec<u32>,
    /// The number of groups, which is not 0.
    pub groups: u32,
    /// What each of the shader's buffers is bound to.
    ///
    /// A shader reads and writes whole words, so a binding must reach to the end of its last word.
    pub operands: Vec<Operand>,
    /// The most loop iterations that one thread makes.
    pub(crate) iterations: u64,
}

/// A piece of a launch's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operand {
    Input(usize),
    Output(usize),
    Scratch,
}

impl Operand {
    /// Where it is in a launch.
    pub fn binding(self, launch: &isobit_core::Launch) -> Result<&isobit_core::Binding> {
        match self {
            Self::Input(i) => launch.inputs.get(i),
            Self::Output(i) => launch.outputs.get(i),
            Self::Scratch => launch.scratch.as_ref(),
        }
        .ok_or_else(|| Error::invalid(format!("{} has no operand {self:?}", launch.call)))
    }
}

/// A job as a kernel builds it.
pub(crate) struct Draft<'a> {
    site: &'a Site<'a>,
    pub(crate) call: &'a Call,
    pub(crate) target: Target,
    passes: Vec<Pass>,
    scratch_words: usize,
    packed: Option<(usize, Panels)>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(site: &'a Site<'a>, target: Target) -> Self {
        Self { site, call: site.call(), target, passes: Vec::new(), scratch_words: 0, packed: None }
    }

    pub(crate) fn input(&self, input: usize) -> Array {
        array(Operand::Input(input), &self.call.inputs()[input])
    }

    pub(crate) fn output(&self, output: usize) -> Array {
        array(Operand::Output(output), &self.call.outputs()[output])
    }

    /// Memory for `len` words that passes hand on to each other.
    pub(crate) fn scratch(&mut self, dtype: DType, len: usize) -> Result<Array> {
        let start = self.scratch_words;
        self.scratch_words += len.next_multiple_of(4);
        if u32::try_from(self.scratch_words).is_err() {
            return Err(Error::unsupported("it needs more than 16 GiB of scratch memory"));
        }
        Ok(Array { operand: Operand::Scratch, start, dtype, len })
    }

    pub(crate) fn is_constant(&self, input: usize) -> bool {
        self.site.is_constant(input)
    }

    /// Adds a pass, unless it has no groups. An error says what limit of the device it would pass.
    pub(crate) fn pass(
        &mut self,
        name: &str,
        (groups, threads): (usize, u32),
        body: impl FnOnce(),
    ) -> Result<()> {
        let Ok(groups) = i32::try_from(groups) else {
            return Err(Error::unsupported(format!("it needs {groups} groups of threads")));
        };
        if groups == 0 {
            return Ok(());
        }
        let pass = lang::record(self.target, name, (groups as u32, threads), body);
        let shared: u32 = pass.shader.shared.iter().map(|memory| 4 * memory.words).sum();
        let refusal = match self.target.loop_cap {
            Some(cap) if pass.iterations > cap.into() => format!(
                "a thread may loop {} times, and this driver stops loops at {cap}; update it",
                pass.iterations
            ),
            _ if shared > self.target.shared_bytes => {
                format!("it shares {shared} bytes in a group")
            }
            _ if pass.params.len() > MAX_PARAMS => "its operands have too many axes".into(),
            _ => {
                self.passes.push(pass);
                return Ok(());
            }
        };
        Err(Error::unsupported(refusal))
    }

    pub(crate) fn finish(self) -> Lowering {
        let lowering = Lowering::new(Job { passes: self.passes });
        let lowering = lowering.with_scratch(4 * self.scratch_words);
        self.packed
            .into_iter()
            .fold(lowering, |all, (input, panels)| all.with_layout(input, panels))
    }

    /// Asks for a constant input in panels.
    pub(crate) fn pack(&mut self, input: usize, panels: Panels) {
        self.packed = Some((input, panels));
    }
}

fn array(operand: Operand, ty: &TensorType) -> Array {
    Array { operand, start: 0, dtype: ty.dtype(), len: ty.len() }
}
