//! What a kernel lowers a node to: a sequence of dispatches.

use std::sync::Arc;

use isobit_core::{
    Binding, Call, DType, Driver, Error, Launch, Layout, Lowering, Result, Site, TensorType, ensure,
};

use crate::ir::{MAX_PARAMS, Shader};
use crate::kernels::PanelLayout;
use crate::lang::{self, GlobalArray};
use crate::payload::ensure_same_call;
use crate::{Arithmetic, Target};

/// Adds the dispatches for a node to its job.
pub(crate) type BuildJob = fn(&mut JobBuilder<'_>) -> Result<()>;

/// The payload of a GPU kernel's [`Lowering`].
#[derive(Debug)]
pub struct Job {
    /// The dispatches, in order. Each must see the stores of the dispatches before it.
    pub dispatches: Vec<Dispatch>,
    /// The node that the job was made for, and which of its inputs are constants.
    pub(crate) call: Call,
    pub(crate) constants: Vec<bool>,
    scratch_bytes: usize,
    packed_constants: Vec<(usize, PanelLayout)>,
    /// How a registered kernel made the job. The jobs of the probe and the self-tests have none.
    pub(crate) recipe: Option<Recipe>,
}

/// What it takes to make a job like another, for other sizes or another arithmetic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    pub(crate) build: BuildJob,
    /// The device, with the arithmetic of its exact kernels.
    pub(crate) target: Target,
    pub(crate) is_relaxed: bool,
}

impl Job {
    /// An error unless the launch has the node, the device and the memory that the job was made for.
    pub(crate) fn ensure_made_for(&self, launch: &Launch, target: Target) -> Result<()> {
        ensure_same_call(&self.call, launch)?;
        let call = &self.call;
        if let Some(recipe) = self.recipe {
            ensure!(recipe.target == target, "{call}: its lowering was made for another device");
        }
        let scratch_bytes = launch.scratch.as_ref().map_or(0, Binding::byte_len);
        ensure!(
            scratch_bytes >= self.scratch_bytes,
            "{call}: its lowering needs {} bytes of scratch memory, not {scratch_bytes}",
            self.scratch_bytes
        );
        for (input, binding) in launch.inputs.iter().enumerate().take(call.inputs().len()) {
            let is_packed = self.packed_constants.iter().any(|&(packed, _)| packed == input);
            let bytes = input_bytes(call, &self.packed_constants, input);
            // A layout can be added to a lowering but not replaced, so one that is there as expected is ours.
            let has_layout = launch.lowering.layout(input).is_some();
            ensure!(
                has_layout == is_packed && binding.byte_len() >= bytes,
                "{call}: its lowering was made for another layout of input {input}"
            );
        }
        Ok(())
    }

    /// The same launch in integer arithmetic, for a device on which a guarded shader has failed its self-test.
    pub fn in_integer_arithmetic(&self, driver: &dyn Driver, launch: &Launch) -> Result<Arc<Self>> {
        let mut recipe = self.recipe.ok_or_else(|| Error::invalid("no kernel made the job"))?;
        recipe.target.arithmetic = Arithmetic::Integer;
        let site = Site::new(&self.call, &self.constants, driver);
        let mut builder = JobBuilder::new(&site, recipe.target);
        (recipe.build)(&mut builder)?;
        let job = builder.finish(Some(recipe)).payload::<Self>()?;
        job.ensure_made_for(launch, recipe.target)?;
        Ok(job)
    }
}

/// One run of a shader on a grid of workgroups.
#[derive(Debug)]
pub struct Dispatch {
    /// The code that each thread runs.
    pub shader: Shader,
    /// The values of the shader's parameters, followed by its lookup tables.
    ///
    /// The first is 0, and the shader adds it to its workgroup's number. So a backend can run the grid in parts.
    pub params: Vec<u32>,
    /// The number of workgroups, which is never 0.
    pub workgroups: u32,
    /// What each of the shader's buffers is bound to.
    ///
    /// A shader reads and writes whole 32-bit words, so a binding must reach to the end of its last word.
    pub buffers: Vec<LaunchBuffer>,
    /// An estimate from above of the instructions that one thread runs, unless guarded arithmetic falls back.
    pub instructions: u64,
    /// An upper bound on the loop iterations of one thread, to compare with [`Target::loop_cap`].
    pub(crate) max_iterations: u64,
}

/// One of the buffers that the runtime gives to a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchBuffer {
    /// The node's input with this index.
    Input(usize),
    /// The node's output with this index.
    Output(usize),
    /// The memory in which a job's dispatches pass results to each other.
    Scratch,
}

impl LaunchBuffer {
    /// The memory that `launch` binds to this buffer.
    pub fn binding(self, launch: &Launch) -> Result<&Binding> {
        let binding = match self {
            Self::Input(i) => launch.inputs.get(i),
            Self::Output(i) => launch.outputs.get(i),
            Self::Scratch => launch.scratch.as_ref(),
        };
        binding.ok_or_else(|| Error::invalid(format!("{} has no operand {self:?}", launch.call)))
    }
}

/// What a kernel is given: the node to lower, and a place to add dispatches and to ask for scratch memory.
pub(crate) struct JobBuilder<'a> {
    site: &'a Site<'a>,
    pub(crate) call: &'a Call,
    pub(crate) target: Target,
    /// Whether the node stands in for a larger one in a self-test, and so need not keep the device busy.
    pub(crate) is_sample: bool,
    dispatches: Vec<Dispatch>,
    scratch_words: usize,
    scratch_arrays: usize,
    /// The index and layout of each constant input that the runtime is to pack.
    packed_constants: Vec<(usize, PanelLayout)>,
}

impl<'a> JobBuilder<'a> {
    pub(crate) fn new(site: &'a Site<'a>, target: Target) -> Self {
        Self {
            site,
            call: site.call(),
            target,
            is_sample: false,
            dispatches: Vec::new(),
            scratch_words: 0,
            scratch_arrays: 0,
            packed_constants: Vec::new(),
        }
    }

    pub(crate) fn input(&self, index: usize) -> GlobalArray {
        whole_buffer(LaunchBuffer::Input(index), &self.call.inputs()[index])
    }

    pub(crate) fn output(&self, index: usize) -> GlobalArray {
        whole_buffer(LaunchBuffer::Output(index), &self.call.outputs()[index])
    }

    /// Reserves scratch memory for `len` 32-bit elements, aligned to 16 bytes.
    pub(crate) fn scratch(&mut self, dtype: DType, len: usize) -> Result<GlobalArray> {
        let first_word = self.scratch_words;
        self.scratch_words += len.next_multiple_of(4);
        if u32::try_from(self.scratch_words).is_err() {
            return Err(Error::unsupported("it needs more than 16 GiB of scratch memory"));
        }
        let number = self.scratch_arrays;
        self.scratch_arrays += 1;
        Ok(GlobalArray { buffer: LaunchBuffer::Scratch, first_word, number, dtype, len })
    }

    pub(crate) fn is_constant(&self, input: usize) -> bool {
        self.site.is_constant(input)
    }

    /// Asks the runtime to pack a constant input into panels, once, when it uploads the constant.
    pub(crate) fn pack_constant(&mut self, input: usize, layout: PanelLayout) {
        self.packed_constants.push((input, layout));
    }

    /// Adds a dispatch whose threads each run the code that `body` records. An empty grid adds nothing.
    ///
    /// A dispatch that exceeds a limit of the device is an error and is not added, so a kernel may try another way.
    pub(crate) fn dispatch(
        &mut self,
        name: &str,
        workgroups: usize,
        workgroup_size: u32,
        body: impl FnOnce(),
    ) -> Result<()> {
        if i32::try_from(workgroups).is_err() {
            return Err(Error::unsupported(format!("it needs {workgroups} groups of threads")));
        }
        if workgroups == 0 {
            return Ok(());
        }
        let dispatch =
            lang::record_dispatch(self.target, name, workgroups as u32, workgroup_size, body);
        self.check_limits(&dispatch)?;
        self.dispatches.push(dispatch);
        Ok(())
    }

    fn check_limits(&self, dispatch: &Dispatch) -> Result<()> {
        let iterations = dispatch.max_iterations;
        if let Some(cap) = self.target.loop_cap
            && iterations > cap.into()
        {
            return Err(Error::unsupported(format!(
                "a thread may loop {iterations} times, and this driver stops loops at {cap}; update it"
            )));
        }
        let shared_bytes: u32 = dispatch.shader.shared.iter().map(|array| 4 * array.words).sum();
        if shared_bytes > self.target.shared_bytes {
            return Err(Error::unsupported(format!("it shares {shared_bytes} bytes in a group")));
        }
        let bindings: u64 = dispatch.buffers.iter().map(|&buffer| self.bindings(buffer)).sum();
        let Target { max_bindings, binding_bytes, .. } = self.target;
        if bindings > max_bindings.into() {
            return Err(Error::unsupported(format!(
                "its operands need {bindings} bindings of up to {binding_bytes} bytes, and this device has {max_bindings}"
            )));
        }
        if dispatch.params.len() > MAX_PARAMS {
            return Err(Error::unsupported("its operands have too many axes"));
        }
        Ok(())
    }

    fn bindings(&self, buffer: LaunchBuffer) -> u64 {
        let bytes = match buffer {
            LaunchBuffer::Input(input) => input_bytes(self.call, &self.packed_constants, input),
            LaunchBuffer::Output(output) => self.call.outputs()[output].byte_len(),
            LaunchBuffer::Scratch => 4 * self.scratch_words,
        } as u64;
        let limit = self.target.binding_bytes;
        if bytes <= limit { 1 } else { bytes.div_ceil(1 << limit.ilog2()) }
    }

    pub(crate) fn finish(self, recipe: Option<Recipe>) -> Lowering {
        let scratch_bytes = 4 * self.scratch_words;
        let job = Job {
            constants: (0..self.call.inputs().len()).map(|input| self.is_constant(input)).collect(),
            dispatches: self.dispatches,
            call: self.call.clone(),
            scratch_bytes,
            packed_constants: self.packed_constants.clone(),
            recipe,
        };
        let mut lowering = Lowering::new(job).with_scratch(scratch_bytes);
        for (input, layout) in self.packed_constants {
            lowering = lowering.with_layout(input, layout);
        }
        lowering
    }
}

/// The size of an input on the device, where it may be packed.
fn input_bytes(call: &Call, packed: &[(usize, PanelLayout)], input: usize) -> usize {
    let ty = &call.inputs()[input];
    let layout = packed.iter().find(|&&(own, _)| own == input);
    layout.map_or(ty.byte_len(), |(_, layout)| layout.byte_len(ty))
}

fn whole_buffer(buffer: LaunchBuffer, ty: &TensorType) -> GlobalArray {
    GlobalArray { buffer, first_word: 0, number: 0, dtype: ty.dtype(), len: ty.len() }
}
