//! A plug-in's function as work for the `cpu` backend.

use std::sync::Arc;

use isobit_backend_cpu::Work;
use isobit_core::{Lowering, Result, Site, ensure};

use super::kernel::Lowered;
use super::required;
use crate::abi::{self, Table};
use crate::status::check;

pub(super) fn lower(lowered: Arc<Lowered>, site: &Site<'_>) -> Result<Lowering> {
    let (run, tasks, scratch) =
        (required(lowered.table.run, "run")?, lowered.table.tasks, lowered.table.scratch_bytes);
    ensure!(tasks > 0, "`tasks` is 0");
    let (inputs, in_place) = (site.call().inputs().len(), site.call().op().in_place());
    let outputs: Vec<usize> = site.call().outputs().iter().map(|ty| ty.byte_len()).collect();
    // The list of operands goes in scratch memory, so that a step allocates nothing.
    let operands = inputs + outputs.len();
    let room = (8 * operands).next_multiple_of(64).saturating_add(scratch);
    let work = Work::fallible(tasks, move |task| {
        let list = task.scratch::<u64>(operands).as_mut_ptr().cast::<abi::Opaque>();
        let output = |i: usize| task.output_ptr::<u8>(i, outputs[i]);
        let input = |i: usize| {
            if i < in_place { output(i) } else { task.input::<u8>(i).as_ptr().cast_mut() }
        };
        for (i, operand) in (0..inputs).map(input).chain((0..outputs.len()).map(output)).enumerate()
        {
            // SAFETY: the list has eight bytes for each operand.
            unsafe { list.add(i).write(operand.cast()) };
        }
        let table = abi::Task {
            index: task.index(),
            call: lowered.site.call,
            inputs: list.cast_const().cast(),
            outputs: list.wrapping_add(inputs),
            scratch: task.scratch::<u8>(scratch).as_mut_ptr().cast(),
            ..Table::empty()
        };
        // SAFETY: the operands are those of the call that was lowered.
        check(|error| unsafe { run(lowered.table.state, &table, error) })
            .map_err(|error| error.about(&lowered.kernel))
    });
    work.with_scratch(room).lower(site)
}
