//! A program bound to memory: setting its inputs, running a step and reading its outputs.

use std::fmt;

use isobit_core::float::with_standard_mode;
use isobit_core::{
    Artifact, Element, Error, Executable, Result, RunContext, Tensor, TensorType, Value, ensure,
};

use crate::cost_model::mean_index;
use crate::linking::{LinkedProgram, link};
use crate::region::Region;
use crate::state::WrittenScopes;
use crate::{Program, State};

/// A program with memory for its inputs, its intermediate values and its state.
///
/// Set the inputs, step, and read the outputs, as often as needed. Inputs keep their values between
/// steps. With [`set_values`](Self::set_values) and [`get_values`](Self::get_values), a step allocates no
/// tensor memory, and on `cpu` nothing at all.
pub struct Instance {
    pub(crate) program: Program,
    state: State,
    written_scopes: WrittenScopes,
    executable: Box<dyn Executable>,
    pub(crate) inputs: Vec<InputSlot>,
    /// The buffers of the memory plan, by index.
    pub(crate) arena: Vec<Region>,
    /// Whether the last step succeeded.
    has_results: bool,
}

/// The memory of one of the graph's inputs, and what is known of its contents.
pub(crate) struct InputSlot {
    pub(crate) name: String,
    pub(crate) value: Value,
    pub(crate) region: Region,
    is_set: bool,
    /// For an input that holds indices, their mean, which the [cost model](crate::cost_model) needs.
    pub(crate) mean_index: f64,
    /// In an audited program, the bytes that the input was set to.
    pub(crate) host_copy: Vec<u8>,
}

impl InputSlot {
    pub(crate) fn new(name: &str, value: Value, region: Region) -> Self {
        let name = name.into();
        Self { name, value, region, is_set: false, mean_index: 0.0, host_copy: Vec::new() }
    }
}

impl Instance {
    pub(crate) fn new(program: &Program, state: &State) -> Result<Self> {
        let LinkedProgram { executable, inputs, arena } = link(program, state)?;
        Ok(Self {
            program: program.clone(),
            state: state.clone(),
            written_scopes: state.scopes_written_by(program.graph())?,
            executable,
            inputs,
            arena,
            has_results: false,
        })
    }

    /// The state that the instance is bound to.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Sets an input. After an error, the input holds what it held before.
    pub fn set(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (index, ty) = self.find_input(name)?;
        ensure!(ty == tensor.ty(), "input `{name}` is {ty}, not {}", tensor.ty());
        self.write_input(index, tensor.bytes())
    }

    /// Sets an input from its elements, in row-major order.
    pub fn set_values<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let (index, ty) = self.find_input(name)?;
        let fits = ty.dtype() == T::DTYPE && ty.len() == values.len();
        ensure!(fits, "input `{name}` is {ty}, not {} values of {}", values.len(), T::DTYPE);
        self.write_input(index, T::as_bytes(values))
    }

    /// An input's index in `self.inputs`, and its type.
    fn find_input(&self, name: &str) -> Result<(usize, &TensorType)> {
        let names = self.inputs.iter().map(|input| input.name.as_str());
        let index = index_of_name("input", name, names)?;
        Ok((index, self.program.graph().ty(self.inputs[index].value)?))
    }

    /// Makes the input's bounds checks, and only then copies the bytes to the device.
    fn write_input(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        let input = &mut self.inputs[index];
        let indices = || bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word));

        let mut holds_indices = false;
        for check in &self.program.plan().schedule.index_checks.on_input {
            if check.value == input.value {
                holds_indices = true;
                let name_input = |error: Error| error.about(format_args!("input `{}`", input.name));
                check.check(indices()).map_err(name_input)?;
            }
        }

        // SAFETY: only this instance has the region, and the instance is borrowed mutably.
        unsafe { input.region.write(bytes)? };
        input.is_set = true;
        if holds_indices {
            input.mean_index = mean_index(indices());
        }
        if self.program.guards().is_some() {
            if input.host_copy.len() != bytes.len() {
                input.host_copy = crate::audit::zeroed_bytes(bytes.len())?;
            }
            input.host_copy.copy_from_slice(bytes);
        }
        Ok(())
    }

    /// Runs the program once.
    ///
    /// An index that the graph itself computes can only be checked afterwards. If one was out of range,
    /// this is an error and there are no outputs, but state has been updated, with the index clamped.
    pub fn step(&mut self) -> Result<()> {
        self.step_and_record(None)
    }

    /// Runs every launch once, without telling the device's recordings.
    pub(crate) fn execute(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        if let Some(unset) = self.inputs.iter().find(|input| !input.is_set) {
            return Err(Error::invalid(format!("input `{}` has not been set", unset.name)));
        }
        self.has_results = false;
        isobit_core::interrupt::poll()?;

        let state_lock = self.state.lock_for_step(self.written_scopes);
        // SAFETY: `link` bound each operand to a region of its size. Indices were checked when they were compiled or
        // set, or are clamped by the plan. Constants are never written, the state is locked, and all other memory
        // belongs to this instance.
        with_standard_mode(|| unsafe { self.executable.run(context) })?;
        drop(state_lock);

        self.check_computed_indices()?;
        self.has_results = true;
        Ok(())
    }

    /// Reads back the extremes of the indices that the step clamped, and makes their bounds checks.
    fn check_computed_indices(&self) -> Result<()> {
        for check in &self.program.plan().schedule.index_checks.after_step {
            let mut extreme = [0; 4];
            // SAFETY: only this instance has the region, and a step needs the instance borrowed mutably.
            unsafe { self.arena_region(check.value).read(&mut extreme)? };
            check.check([i32::from_le_bytes(extreme)])?;
        }
        Ok(())
    }

    /// An output of the last step.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (index, ty) = self.find_output(name)?;
        self.read_result(index, ty)
    }

    /// Copies an output of the last step into `values`.
    pub fn get_values<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        let (index, ty) = self.find_output(name)?;
        let fits = ty.dtype() == T::DTYPE && ty.len() == values.len();
        ensure!(fits, "output `{name}` is {ty}, not {} values of {}", values.len(), T::DTYPE);
        let region = self.result_region(index)?;
        // SAFETY: only this instance has the region, and a step needs the instance borrowed mutably.
        T::fill(values, |bytes| unsafe { region.read(bytes) })
    }

    /// Every output of the last step, in the order that they were declared.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        let graph = self.program.graph();
        let mut tensors = Vec::new();
        for (index, &(_, value)) in graph.outputs().iter().enumerate() {
            tensors.push(self.read_result(index, graph.ty(value)?)?);
        }
        Ok(tensors)
    }

    /// An output's index among the schedule's results, and its type.
    fn find_output(&self, name: &str) -> Result<(usize, &TensorType)> {
        let graph = self.program.graph();
        let names = graph.outputs().iter().map(|(name, _)| name.as_str());
        let index = index_of_name("output", name, names)?;
        let (_, value) = graph.outputs()[index];
        Ok((index, graph.ty(value)?))
    }

    /// Copies the schedule's result with this index to the host. A result may be a view, so the caller gives the type.
    pub(crate) fn read_result(&self, index: usize, ty: &TensorType) -> Result<Tensor> {
        let region = self.result_region(index)?;
        // SAFETY: only this instance has the region, and a step needs the instance borrowed mutably.
        unsafe { region.read_tensor(ty) }
    }

    fn result_region(&self, index: usize) -> Result<&Region> {
        ensure!(self.has_results, "there are no outputs until a step succeeds");
        Ok(self.arena_region(self.program.plan().schedule.results[index]))
    }

    fn arena_region(&self, value: Value) -> &Region {
        &self.arena[self.program.plan().memory.buffer(value)]
    }

    pub(crate) fn export(&self) -> Result<Vec<Artifact>> {
        self.executable.export()
    }
}

/// The position of `name` among `names`, or an error that lists them. `role` is `input` or `output`.
fn index_of_name<'a>(
    role: &str,
    name: &str,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<usize> {
    if let Some(index) = names.clone().position(|known| known == name) {
        return Ok(index);
    }
    let names: Vec<&str> = names.collect();
    Err(Error::invalid(format!("there is no {role} `{name}`; the graph has {names:?}")))
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Instance of {:?}", self.program)
    }
}
