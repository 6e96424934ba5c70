//! Sharing rows between registers that are not live together.
//!
//! A kernel may name thousands of registers, at 128 bytes each for every warp. Few are live at
//! once, and sharing rows keeps those in the processor's nearest cache.

use super::scope::Value;
use crate::kernel::{Instruction, Op};

/// The line and the name of the first such register.
pub(super) fn read_but_never_written<'a>(
    code: &[Instruction],
    values: &[Value<'a>],
) -> Option<(u32, &'a str)> {
    let mut is_written = vec![false; values.len()];
    for row in code.iter().flat_map(written) {
        is_written[row] = true;
    }
    code.iter().find_map(|instruction| {
        read(instruction).find_map(|row| match values[row] {
            Value::Register(name) if !is_written[row] => Some((instruction.line, name)),
            _ => None,
        })
    })
}

/// Renumbers the rows of `code`, and gives the constants that lead them and the number of rows.
pub(super) fn share(code: &mut [Instruction], values: &[Value]) -> (Vec<u32>, usize) {
    let mut renumbered = vec![0; values.len()];
    let mut constants = Vec::new();
    let mut starting = vec![Vec::new(); code.len()];
    let mut ending = vec![Vec::new(); code.len()];
    for (value, span) in live_spans(code, values.len()).into_iter().enumerate() {
        match (&values[value], span) {
            (_, None) => {}
            (&Value::Constant(bits), _) => {
                renumbered[value] = constants.len() as u32;
                constants.push(bits);
            }
            (Value::Register(_), Some((first, last))) => {
                starting[first].push(value);
                ending[last].push(value);
            }
        }
    }

    let mut rows = constants.len() as u32;
    let mut free = Vec::new();
    for (place, instruction) in code.iter_mut().enumerate() {
        for &value in &starting[place] {
            renumbered[value] = free.pop().unwrap_or_else(|| {
                rows += 1;
                rows - 1
            });
        }
        free.extend(ending[place].iter().map(|&value| renumbered[value]));
        let operands = &mut instruction.rows[..usize::from(instruction.writes + instruction.reads)];
        for row in operands.iter_mut().chain(instruction.guard.as_mut().map(|guard| &mut guard.row))
        {
            *row = renumbered[*row as usize];
        }
    }
    (constants, rows as usize)
}

/// For each value that is used, the first and last instruction at which it may be live.
///
/// A value is dead outside a span if the only way into the span is through an instruction that
/// overwrites the value. Any other value is taken to be live throughout the kernel.
fn live_spans(code: &[Instruction], values: usize) -> Vec<Option<(usize, usize)>> {
    let everywhere = (0, code.len() - 1);
    let mut spans = vec![None; values];
    let mut jumps = Vec::new();
    for (place, instruction) in code.iter().enumerate() {
        let after_write = if instruction.guard.is_none() { (place, place) } else { everywhere };
        let reads = read(instruction).map(|row| (row, everywhere));
        for (row, if_first) in reads.chain(written(instruction).map(|row| (row, after_write))) {
            let (_, last) = spans[row].get_or_insert(if_first);
            *last = place.max(*last);
        }
        if let Op::Branch { .. } = instruction.op {
            jumps.push((instruction.immediate as usize, place));
        }
    }
    jumps.sort_unstable();
    for span in spans.iter_mut().flatten() {
        let later = jumps.partition_point(|&(target, _)| target <= span.0);
        for &(target, source) in &jumps[later..] {
            if target > span.1 || *span == everywhere {
                break;
            }
            *span = if source < span.0 { everywhere } else { (span.0, source.max(span.1)) };
        }
    }
    spans
}

fn written(instruction: &Instruction) -> impl Iterator<Item = usize> {
    instruction.rows[..instruction.writes.into()].iter().map(|&row| row as usize)
}

fn read(instruction: &Instruction) -> impl Iterator<Item = usize> {
    let sources = &instruction.rows[instruction.writes.into()..][..instruction.reads.into()];
    sources.iter().copied().chain(instruction.guard.map(|guard| guard.row)).map(|row| row as usize)
}
