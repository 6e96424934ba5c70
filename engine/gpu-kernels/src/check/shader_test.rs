//! The self-test of one compiled shader, which runs before the first step that uses the shader.
//!
//! A driver's compiler may split one `fma` and not another, so a test of one shader says little about the next. Each
//! shader that rounds floats therefore runs a small [sample](super::samples) of its op, and must give the bits that the
//! reference backend gives. The sample lowers to the very same shader, so nothing more is compiled to test it.

use std::sync::{LazyLock, OnceLock};

use isobit_backend_reference as _;
use isobit_core::float::with_standard_mode;
use isobit_core::{
    Call, DeviceOptions, Driver, Error, ErrorKind, Graph, Lowering, Reason, Registry, Result, Site,
    Tensor,
};
use isobit_runtime::{CompileOptions, Device};

use super::samples::samples;
use super::{Link, build_graph, run_lowering};
use crate::ir::{Opcode, Routine, Shader, Statement};
use crate::job::{JobBuilder, Recipe};
use crate::{Dispatch, Job};

/// Whether a compiled shader has passed its self-test. A backend keeps one beside each.
#[derive(Default)]
pub struct ShaderTest(OnceLock<Result<()>>);

impl ShaderTest {
    /// Tests the shader of one of a job's dispatches, unless that has been done.
    ///
    /// `link` must use the compiled shader that the step will use. Wrong bits are an error with
    /// [`Reason::WrongResults`]. After any other error, the next call tries again.
    pub fn ensure_passed(
        &self,
        driver: &dyn Driver,
        link: Link<'_>,
        job: &Job,
        dispatch: &Dispatch,
    ) -> Result<()> {
        // The jobs of the checks themselves have no recipe, and a relaxed kernel promises no bits.
        let Some(recipe) = job.recipe.filter(|recipe| !recipe.is_relaxed) else { return Ok(()) };
        if let Some(outcome) = self.0.get() {
            return outcome.clone();
        }
        let outcome = with_standard_mode(|| test(driver, link, job, recipe, dispatch));
        match outcome {
            Err(error) if error.reason() != Some(&Reason::WrongResults) => Err(error),
            outcome => self.0.get_or_init(|| outcome).clone(),
        }
    }
}

fn test(
    driver: &dyn Driver,
    link: Link<'_>,
    job: &Job,
    recipe: Recipe,
    dispatch: &Dispatch,
) -> Result<()> {
    if !rounds_floats(&dispatch.shader) {
        return Ok(());
    }
    for case in cases(driver, job, recipe, dispatch)? {
        let outputs = run_lowering(driver, link, &case.call, &case.inputs, case.lowering)?;
        if outputs != on_reference(&case.graph)? {
            let message = format!(
                "in the self-test, the kernel `{}` does not give the reference's bits; \
                 update the GPU's driver, or use another device",
                job.call.op().name()
            );
            return Err(Error::new(ErrorKind::Device, message).with_reason(Reason::WrongResults));
        }
    }
    Ok(())
}

/// Whether a shader has an operation of rule 1 (arithmetic), native or in soft float.
///
/// One with no `fma` counts too, since a compiler may contract its `mul` and `add`.
pub(super) fn rounds_floats(shader: &Shader) -> bool {
    let mut rounds = false;
    shader.body.walk(&mut |statement| {
        let Statement::Let { op, .. } = statement else { return };
        rounds |= match op {
            Opcode::Float { .. } => true,
            Opcode::Call(routine) => !matches!(routine, Routine::I32ToF32 | Routine::F16ToF32),
            _ => false,
        };
    });
    rounds
}

/// A sample that runs the shader under test.
pub(super) struct Case {
    graph: Graph,
    call: Call,
    inputs: Vec<Tensor>,
    lowering: Lowering,
}

/// The samples that lower to a dispatch's shader. It is an error if there is none, so no shader runs untested.
pub(super) fn cases(
    driver: &dyn Driver,
    job: &Job,
    recipe: Recipe,
    dispatch: &Dispatch,
) -> Result<Vec<Case>> {
    let op = job.call.op().name();
    let mut cases = Vec::new();
    for sample in samples(&job.call, dispatch, recipe.target)? {
        let graph = build_graph(op, &sample.inputs, &sample.attrs)?;
        let call = graph.nodes()[0].call().clone();
        let site = Site::new(&call, &job.constants, driver);
        let mut builder = JobBuilder::new(&site, recipe.target);
        builder.is_sample = true;
        (recipe.build)(&mut builder)?;
        let lowering = builder.finish(None);
        if lowering.payload::<Job>()?.dispatches.iter().any(|own| own.shader == dispatch.shader) {
            cases.push(Case { graph, call, inputs: sample.inputs, lowering });
        }
    }
    if cases.is_empty() {
        let name = &dispatch.shader.name;
        let message = format!("the shader `{name}` has no self-test, which is a bug in isobit");
        return Err(Error::new(ErrorKind::Device, message));
    }
    Ok(cases)
}

fn on_reference(graph: &Graph) -> Result<Vec<Tensor>> {
    static REFERENCE: LazyLock<Result<Device>> = LazyLock::new(|| {
        // The built-in kernels are named after their ops. No kernel that a user has linked is trusted here.
        let mut registry = Registry::linked()?.clone();
        registry.retain_kernels(|kernel| kernel.name() == kernel.op());
        Device::open_in(&registry, "reference", &DeviceOptions::new())
    });
    let options = CompileOptions::new().primitives_only(true);
    REFERENCE.clone()?.compile_with(graph, &options)?.run(&[])
}
