//! The checks that a backend makes when it opens a device. They run straight on the driver, below the runtime.

pub(crate) mod hard_cases;
mod probe;
mod self_test;

use isobit_core::{
    Attrs, Binding, Call, Driver, Graph, Launch, Lowering, Result, RunContext, Site, Tensor, Usage,
};
pub use probe::{ProbeResults, probe};
pub use self_test::self_test;

/// The call of `op` on these inputs. The graph builder must not rewrite the op into others.
fn build_call(op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Call> {
    let mut graph = Graph::new();
    let values: Vec<_> = inputs.iter().map(|input| graph.constant(input.clone())).collect();
    graph.apply_named(op, &values, attrs)?;
    Ok(graph.nodes()[0].call().clone())
}

/// Runs one launch on constant inputs, and gives its only output. Any indices among the inputs must be in range.
fn run_launch(
    driver: &dyn Driver,
    call: &Call,
    inputs: &[Tensor],
    lower: impl FnOnce(&Site<'_>) -> Result<Lowering>,
) -> Result<Tensor> {
    let are_constant = vec![true; inputs.len()];
    let lowering = lower(&Site::new(call, &are_constant, driver))?;

    let mut bindings = Vec::new();
    for (index, tensor) in inputs.iter().enumerate() {
        let layout = lowering.layout(index);
        let len = layout.map_or(tensor.ty().byte_len(), |layout| layout.byte_len(tensor.ty()));
        let buffer = driver.upload(len, &mut |bytes| match layout {
            Some(layout) => layout.pack(tensor, bytes),
            None => {
                bytes.copy_from_slice(tensor.bytes());
                Ok(())
            }
        })?;
        bindings.push(Binding::new(buffer, 0, len));
    }
    let output_type = &call.outputs()[0];
    let output = driver.allocate(output_type.byte_len(), Usage::Output)?;
    let outputs = vec![Binding::new(output.clone(), 0, output_type.byte_len())];
    let scratch_len = lowering.scratch();
    let scratch = Binding::new(driver.allocate(scratch_len, Usage::Intermediate)?, 0, scratch_len);

    let launch = Launch::new(call.clone(), lowering, bindings, outputs, Some(scratch));
    // SAFETY: each buffer is new, has its operand's size and layout, and is used by nothing else.
    unsafe {
        driver.link(vec![launch])?.run(&mut RunContext::default())?;
        Tensor::filled_by(output_type.clone(), |bytes| output.read(0, bytes))
    }
}
