//! What a backend runs when it opens a device, straight on its driver.

pub(crate) mod hard;
mod probe;
mod self_test;

use isobit_core::{
    Attrs, Binding, Call, Driver, Graph, Launch, Lowering, Result, RunContext, Site, Tensor, Usage,
};
pub use probe::{Findings, probe};
pub use self_test::self_test;

/// The call of an op that the builder does not rewrite.
fn call(op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Call> {
    let mut g = Graph::new();
    let values: Vec<_> = inputs.iter().map(|input| g.constant(input.clone())).collect();
    g.apply_named(op, &values, attrs)?;
    Ok(g.nodes()[0].call().clone())
}

/// Runs one launch on constant inputs, whose indices are in range, and gives its only output.
fn run(
    driver: &dyn Driver,
    call: &Call,
    inputs: &[Tensor],
    lower: impl FnOnce(&Site<'_>) -> Result<Lowering>,
) -> Result<Tensor> {
    let lowering = lower(&Site::new(call, &vec![true; inputs.len()], driver))?;
    let upload = |(i, tensor): (usize, &Tensor)| {
        let layout = lowering.layout(i);
        let len = layout.map_or(tensor.ty().byte_len(), |layout| layout.byte_len(tensor.ty()));
        let buffer = driver.upload(len, &mut |bytes| match layout {
            Some(layout) => layout.pack(tensor, bytes),
            None => {
                bytes.copy_from_slice(tensor.bytes());
                Ok(())
            }
        })?;
        Ok(Binding::new(buffer, 0, len))
    };
    let inputs = inputs.iter().enumerate().map(upload).collect::<Result<_>>()?;
    let (ty, scratch) = (&call.outputs()[0], lowering.scratch());
    let output = driver.allocate(ty.byte_len(), Usage::Output)?;
    let outputs = vec![Binding::new(output.clone(), 0, ty.byte_len())];
    let scratch = Binding::new(driver.allocate(scratch, Usage::Intermediate)?, 0, scratch);
    let launch = Launch::new(call.clone(), lowering, inputs, outputs, Some(scratch));
    // SAFETY: each buffer is new, has its operand's size and layout, and is used by nothing else.
    unsafe {
        driver.link(vec![launch])?.run(&mut RunContext::default())?;
        Tensor::filled_by(ty.clone(), |bytes| output.read(0, bytes))
    }
}
