//! The checks that a backend makes of a device. They run straight on the driver, below the runtime.
//!
//! | Module | Checks | When |
//! |---|---|---|
//! | `probe` | What the native float instructions do | When a wgpu device opens |
//! | `self_test` | Five kernels, against stored hashes | When a device opens |
//! | `shader_test`, `samples`, `witnesses` | Each shader that rounds floats, against the reference | Before its first use |

pub(crate) mod hard_cases;
mod probe;
mod samples;
mod self_test;
mod shader_test;
#[cfg(test)]
mod tests;
mod witnesses;

use isobit_core::{
    Attrs, Binding, Call, Driver, Executable, Graph, Launch, Lowering, Result, RunContext, Site,
    Tensor, Usage,
};
pub use probe::{ProbeResults, probe};
pub use self_test::{failed_self_test, self_test};
pub use shader_test::ShaderTest;

/// Links launches for a device, as [`Driver::link`] does.
pub type Link<'a> = &'a dyn Fn(Vec<Launch>) -> Result<Box<dyn Executable>>;

/// A graph whose outputs are those of `op` on these constants. The graph builder must not rewrite the op into others.
fn build_graph(op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Graph> {
    let mut graph = Graph::new();
    let values: Vec<_> = inputs.iter().map(|input| graph.constant(input.clone())).collect();
    graph.apply_named(op, &values, attrs)?;
    let outputs = graph.nodes()[0].outputs().to_vec();
    for (number, output) in outputs.into_iter().enumerate() {
        graph.output(&number.to_string(), output)?;
    }
    Ok(graph)
}

/// The call of [`build_graph`].
fn build_call(op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Call> {
    Ok(build_graph(op, inputs, attrs)?.nodes()[0].call().clone())
}

/// Runs one launch on constant inputs, and gives its first output. Any indices among the inputs must be in range.
fn run_launch(
    driver: &dyn Driver,
    call: &Call,
    inputs: &[Tensor],
    lower: impl FnOnce(&Site<'_>) -> Result<Lowering>,
) -> Result<Tensor> {
    let are_constant = vec![true; inputs.len()];
    let lowering = lower(&Site::new(call, &are_constant, driver))?;
    let link = |launches| driver.link(launches);
    Ok(run_lowering(driver, &link, call, inputs, lowering)?.swap_remove(0))
}

/// Runs a lowering of `call`, and gives its outputs. Any indices among the inputs must be in range.
fn run_lowering(
    driver: &dyn Driver,
    link: Link<'_>,
    call: &Call,
    inputs: &[Tensor],
    lowering: Lowering,
) -> Result<Vec<Tensor>> {
    let mut output_buffers = Vec::new();
    let mut output_bindings = Vec::new();
    for ty in call.outputs() {
        let buffer = driver.allocate(ty.byte_len(), Usage::Output)?;
        output_bindings.push(Binding::new(buffer.clone(), 0, ty.byte_len()));
        output_buffers.push(buffer);
    }

    let mut input_bindings = Vec::new();
    for (index, tensor) in inputs.iter().enumerate() {
        if index < call.op().in_place() {
            // SAFETY: the buffer is new, and has the type of the input that it replaces.
            unsafe { output_buffers[index].write(0, tensor.bytes())? };
            input_bindings.push(output_bindings[index].clone());
            continue;
        }
        let layout = lowering.layout(index);
        let len = layout.map_or(tensor.ty().byte_len(), |layout| layout.byte_len(tensor.ty()));
        let buffer = driver.upload(len, &mut |bytes| match layout {
            Some(layout) => layout.pack(tensor, bytes),
            None => {
                bytes.copy_from_slice(tensor.bytes());
                Ok(())
            }
        })?;
        input_bindings.push(Binding::new(buffer, 0, len));
    }
    let scratch_len = lowering.scratch();
    let scratch = Binding::new(driver.allocate(scratch_len, Usage::Intermediate)?, 0, scratch_len);

    let launch =
        Launch::new(call.clone(), lowering, input_bindings, output_bindings, Some(scratch));
    // SAFETY: each buffer is new, has its operand's size and layout, and is used by nothing else.
    unsafe { link(vec![launch])?.run(&mut RunContext::default())? };
    let mut outputs = Vec::new();
    for (ty, buffer) in call.outputs().iter().zip(output_buffers) {
        // SAFETY: the buffer has this type, and the step is over.
        outputs.push(Tensor::filled_by(ty.clone(), |bytes| unsafe { buffer.read(0, bytes) })?);
    }
    Ok(outputs)
}
