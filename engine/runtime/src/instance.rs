//! A program bound to memory.

use std::collections::{HashMap, HashSet};

use isobit_core::float::with_standard_mode;
use isobit_core::{
    Element, Error, Executable, Launch, Result, RunContext, Source, Tensor, TensorType, Usage,
    Value, ensure,
};

use crate::region::Region;
use crate::state::Changes;
use crate::{Program, State};

/// A program with memory for its inputs, its intermediate values and its state.
///
/// Set the inputs, step, and read the outputs, as often as needed. Inputs keep their values between
/// steps. With [`set_values`](Self::set_values) and [`get_values`](Self::get_values), nothing allocates.
pub struct Instance {
    pub(crate) program: Program,
    state: State,
    changes: Changes,
    pub(crate) executable: Box<dyn Executable>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) slots: Vec<Region>,
    has_results: bool,
}

pub(crate) struct Input {
    pub(crate) name: String,
    pub(crate) value: Value,
    pub(crate) region: Region,
    is_set: bool,
    /// If it holds indices, their mean. The work of a step may follow it.
    pub(crate) mean_index: f64,
    /// In an audited program, the bytes that it was set to.
    pub(crate) given: Vec<u8>,
}

impl Instance {
    pub(crate) fn new(
        program: &Program,
        state: &State,
        rename: &dyn Fn(&str) -> String,
    ) -> Result<Self> {
        let (compiled, plan) = (&*program.0, program.plan());
        ensure!(
            state.device.is(&compiled.device),
            "the state is on another device than the program"
        );
        let allocate =
            |len, usage| Region::zeroed(compiled.device.driver(), len, compiled.band, usage);

        let mut usages = vec![Usage::Intermediate; plan.arena.sizes.len()];
        plan.read_back().for_each(|home| usages[plan.arena.slot_of[&home]] = Usage::Output);
        let slots = plan.arena.sizes.iter().zip(usages).map(|(&len, usage)| allocate(len, usage));
        let slots = slots.collect::<Result<Vec<_>>>()?;
        let mut regions: HashMap<Value, Region> =
            plan.arena.slot_of.iter().map(|(&value, &slot)| (value, slots[slot].clone())).collect();
        let (mut inputs, mut names) = (Vec::new(), HashSet::new());
        for value in compiled.graph.values() {
            let ty = compiled.graph.ty(value)?;
            match compiled.graph.source(value)? {
                Source::Input(name) => {
                    let region = allocate(ty.byte_len(), Usage::Input)?;
                    regions.insert(value, region.clone());
                    inputs.push(Input {
                        name: name.clone(),
                        value,
                        region,
                        is_set: false,
                        mean_index: 0.0,
                        given: Vec::new(),
                    });
                }
                Source::State(name) => {
                    let name = rename(name);
                    ensure!(
                        names.insert(name.clone()),
                        "two of the graph's states are bound to `{name}`"
                    );
                    regions.insert(value, state.region(&name, ty)?);
                }
                _ => {}
            }
        }

        let bind = |(&value, ty): (&Value, &TensorType)| {
            regions[&plan.homes.of(value)].binding(ty.byte_len())
        };
        let mut launches = Vec::new();
        for ((step, constants), scratch) in
            plan.steps.iter().zip(&compiled.constants).zip(&plan.arena.scratch)
        {
            let inputs = step.inputs.iter().zip(step.call.inputs()).zip(constants);
            let inputs = inputs.map(|(input, constant)| {
                constant.as_ref().map_or_else(|| bind(input), |c| c.binding(c.len))
            });
            let outputs = step.outputs.iter().zip(step.call.outputs()).map(bind);
            let scratch = scratch.map(|slot| slots[slot].binding(step.lowering.scratch()));
            launches.push(Launch::new(
                step.call.clone(),
                step.lowering.clone(),
                inputs.collect(),
                outputs.collect(),
                scratch,
            ));
        }
        let executable = compiled.device.driver().link(launches)?;
        Ok(Self {
            program: program.clone(),
            state: state.clone(),
            changes: state.changes(&compiled.graph, rename)?,
            executable,
            inputs,
            slots,
            has_results: false,
        })
    }

    /// The state that it is bound to.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Sets an input. After an error, the input holds what it held before.
    pub fn set(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (index, ty) = self.input(name)?;
        ensure!(ty == tensor.ty(), "input `{name}` is {ty}, not {}", tensor.ty());
        self.write_input(index, tensor.bytes())
    }

    /// Sets an input from its elements, in row-major order.
    pub fn set_values<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let (index, ty) = self.input(name)?;
        let fits = ty.dtype() == T::DTYPE && ty.len() == values.len();
        ensure!(fits, "input `{name}` is {ty}, not {} values of {}", values.len(), T::DTYPE);
        self.write_input(index, T::as_bytes(values))
    }

    fn input(&self, name: &str) -> Result<(usize, &TensorType)> {
        let index = position("input", name, self.inputs.iter().map(|input| input.name.as_str()))?;
        Ok((index, self.program.0.graph.ty(self.inputs[index].value)?))
    }

    fn write_input(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        let input = &mut self.inputs[index];
        let mut mean_index = 0.0;
        for check in
            self.program.plan().input_checks.iter().filter(|check| check.value == input.value)
        {
            let indices = bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word));
            mean_index = crate::costs::mean(indices.clone());
            check
                .check(indices)
                .map_err(|error| error.about(format_args!("input `{}`", input.name)))?;
        }
        // SAFETY: only this instance has the region, and it is borrowed mutably.
        unsafe { input.region.write(bytes)? };
        (input.is_set, input.mean_index) = (true, mean_index);
        if input.region.band > 0 {
            input.given = bytes.into();
        }
        Ok(())
    }

    /// Runs the program once.
    ///
    /// An index that the graph itself computes can only be checked afterwards. If one was out of range,
    /// this is an error and there are no outputs, but state has been updated, with the index clamped.
    pub fn step(&mut self) -> Result<()> {
        self.run_recorded(None)
    }

    pub(crate) fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        if let Some(unset) = self.inputs.iter().find(|input| !input.is_set) {
            return Err(Error::invalid(format!("input `{}` has not been set", unset.name)));
        }
        self.has_results = false;
        let state = self.state.lock_for_step(self.changes);
        // SAFETY: `new` bound each operand to a region of its size. Indices were checked when they were
        // compiled or set, or are clamped by the plan. Constants are never written, the state is
        // locked, and all other memory belongs to this instance.
        with_standard_mode(|| unsafe { self.executable.run(context) })?;
        drop(state);
        for check in &self.program.plan().computed_checks {
            let mut extreme = [0; 4];
            // SAFETY: only this instance has the region, and the step is over.
            unsafe { self.slot(check.value).read(&mut extreme)? };
            check.check([i32::from_le_bytes(extreme)])?;
        }
        self.has_results = true;
        Ok(())
    }

    /// An output of the last step.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (index, ty) = self.output(name)?;
        self.result(index, ty)
    }

    /// Copies an output of the last step into `values`.
    pub fn get_values<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        let (index, ty) = self.output(name)?;
        let fits = ty.dtype() == T::DTYPE && ty.len() == values.len();
        ensure!(fits, "output `{name}` is {ty}, not {} values of {}", values.len(), T::DTYPE);
        let region = self.result_region(index)?;
        // SAFETY: only this instance has the region, and a step needs it borrowed mutably.
        T::fill(values, |bytes| unsafe { region.read(bytes) })
    }

    /// Every output of the last step, in the order that they were declared.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        let graph = &self.program.0.graph;
        graph
            .outputs()
            .iter()
            .enumerate()
            .map(|(index, &(_, value))| self.result(index, graph.ty(value)?))
            .collect()
    }

    fn output(&self, name: &str) -> Result<(usize, &TensorType)> {
        let graph = &self.program.0.graph;
        let index =
            position("output", name, graph.outputs().iter().map(|(name, _)| name.as_str()))?;
        Ok((index, graph.ty(graph.outputs()[index].1)?))
    }

    pub(crate) fn result(&self, index: usize, ty: &TensorType) -> Result<Tensor> {
        let region = self.result_region(index)?;
        // SAFETY: only this instance has the region, and a step needs it borrowed mutably.
        unsafe { region.tensor(ty) }
    }

    fn result_region(&self, index: usize) -> Result<&Region> {
        ensure!(self.has_results, "there are no outputs until a step succeeds");
        Ok(self.slot(self.program.plan().results[index]))
    }

    fn slot(&self, value: Value) -> &Region {
        let plan = self.program.plan();
        &self.slots[plan.arena.slot_of[&plan.homes.of(value)]]
    }
}

fn position<'a>(
    role: &str,
    name: &str,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<usize> {
    names.clone().position(|known| known == name).ok_or_else(|| {
        Error::invalid(format!(
            "there is no {role} `{name}`; the graph has {:?}",
            names.collect::<Vec<_>>()
        ))
    })
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Instance of {:?}", self.program)
    }
}
