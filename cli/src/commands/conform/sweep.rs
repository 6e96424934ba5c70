//! `conform --sweep`.

use isobit::internal::{FUNCTIONS, sweep};
use isobit::{Device, Result};
use serde_json::json;

use crate::output;

/// Sweeps these functions, or all of them, and gives whether they passed.
pub(super) fn run(device: &Device, ops: &[String], wants_json: bool) -> Result<bool> {
    let names = if ops.is_empty() {
        FUNCTIONS.into()
    } else {
        Vec::from_iter(ops.iter().map(String::as_str))
    };
    let mut results = Vec::new();
    let mut failed = 0;
    for name in names {
        output::note(format_args!("sweeping {name} on {device}"));
        let found = sweep(device, name, 0, 1)?;
        let status = if found.passed() { "passed" } else { "failed" };
        failed += usize::from(!found.passed());
        results.push(json!({
            "name": name,
            "status": status,
            "inputs": found.inputs,
            "worst_ulps": found.worst_ulps,
            "worst_input_bits": found.worst_input.to_bits(),
        }));
        if !wants_json {
            output::print_line(format_args!(
                "{name:<5} {status}: at most {:.3} ULP, at {:e}, over {} inputs",
                found.worst_ulps, found.worst_input, found.inputs
            ))?;
        }
    }
    if wants_json {
        let passed = results.len() - failed;
        output::print_line(
            json!({ "passed": passed, "failed": failed, "skipped": 0, "results": results }),
        )?;
    }
    Ok(failed == 0)
}
