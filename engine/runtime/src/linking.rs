//! Allocating an instance's memory, and binding each planned launch to it for the driver to link.

use std::collections::HashMap;

use isobit_core::{Binding, Executable, Launch, Result, Source, Usage, Value, ensure};

use crate::compiler::TypedValue;
use crate::instance::InputSlot;
use crate::region::Region;
use crate::{Program, State};

/// A program's launches as the driver runs them, with the memory that only this instance uses.
pub(crate) struct LinkedProgram {
    pub(crate) executable: Box<dyn Executable>,
    pub(crate) inputs: Vec<InputSlot>,
    /// The buffers of the memory plan, by index.
    pub(crate) arena: Vec<Region>,
}

/// Links a program against `state`.
///
/// A tensor that `state` lacks is added to it, as zeros.
pub(crate) fn link(program: &Program, state: &State) -> Result<LinkedProgram> {
    ensure!(
        state.device().is_same(program.device()),
        "the state is on another device than the program"
    );
    let arena = allocate_arena(program)?;

    let graph = program.graph();
    let mut inputs = Vec::new();
    let mut named_regions = HashMap::new();
    for value in graph.values() {
        let ty = graph.ty(value)?;
        match graph.source(value)? {
            Source::Input(name) => {
                let region = allocate(program, ty.byte_len(), Usage::Input)?;
                named_regions.insert(value, region.clone());
                inputs.push(InputSlot::new(name, value, region));
            }
            Source::State(name) => {
                named_regions.insert(value, state.region_or_zeros(name, ty)?);
            }
            _ => {}
        }
    }

    let launches = bind_launches(program, &arena, &named_regions);
    let executable = program.device().driver().link(launches)?;
    Ok(LinkedProgram { executable, inputs, arena })
}

fn allocate(program: &Program, len: usize, usage: Usage) -> Result<Region> {
    let driver = program.device().driver();
    match program.guards() {
        Some(guards) => guards.allocate(driver, len, usage),
        None => Region::zeroed(driver, len, usage),
    }
}

fn allocate_arena(program: &Program) -> Result<Vec<Region>> {
    let plan = program.plan();
    let sizes = plan.memory.buffer_sizes();
    let mut usages = vec![Usage::Intermediate; sizes.len()];
    for value in plan.schedule.read_by_host() {
        usages[plan.memory.buffer(value)] = Usage::Output;
    }
    sizes.iter().zip(usages).map(|(&len, usage)| allocate(program, len, usage)).collect()
}

/// Replaces each value of each launch by its memory. `named_regions` holds the inputs and the state.
fn bind_launches(
    program: &Program,
    arena: &[Region],
    named_regions: &HashMap<Value, Region>,
) -> Vec<Launch> {
    let plan = program.plan();
    let bind = |operand: TypedValue<'_>| -> Binding {
        let owner = plan.memory.owner(operand.value);
        let region = match named_regions.get(&owner) {
            Some(region) => region,
            None => &arena[plan.memory.buffer(owner)],
        };
        region.binding(operand.ty.byte_len())
    };

    let mut launches = Vec::new();
    for (index, planned) in plan.launches().iter().enumerate() {
        let mut inputs = Vec::new();
        for (input, constant) in planned.typed_inputs().zip(&program.constants()[index]) {
            inputs.push(match constant {
                // A packed constant has its layout's size, and not its type's.
                Some(region) => region.binding(region.len),
                None => bind(input),
            });
        }
        let outputs = planned.typed_outputs().map(bind).collect();
        let scratch_buffer = plan.memory.scratch_buffer(index);
        let scratch =
            scratch_buffer.map(|buffer| arena[buffer].binding(planned.lowering.scratch()));
        let call = planned.call.clone();
        launches.push(Launch::new(call, planned.lowering.clone(), inputs, outputs, scratch));
    }
    launches
}
