//! Opening an adapter, and choosing the fastest arithmetic that is exact on it.

use std::collections::BTreeSet;
use std::sync::Arc;

use isobit_core::{
    Buffer, DeviceInfo, DeviceOptions, Driver, Error, ErrorKind, Executable, Launch, Result, Usage,
};
use isobit_gpu_kernels::{Arithmetic, Target, failed_self_test, probe, self_test};
use parking_lot::Mutex;

use crate::adapter;
use crate::context::Context;
use crate::memory::Memory;
use crate::pipeline::Pipelines;
use crate::step::WgpuStep;

pub(crate) struct Gpu {
    pub(crate) context: Arc<Context>,
    pub(crate) pipelines: Pipelines,
    pub(crate) target: Target,
    info: DeviceInfo,
    pub(crate) has_self_tests: bool,
    /// Whether a launch whose guarded shader fails its self-test may run in integer arithmetic.
    pub(crate) may_fall_back: bool,
    /// The ops of the launches that do so.
    pub(crate) fallen_back: Mutex<BTreeSet<&'static str>>,
}

/// The `arithmetic` option, unless it leaves the choice to the probe.
pub(crate) fn arithmetic(options: &DeviceOptions) -> Result<Option<Arithmetic>> {
    match options.get("arithmetic").unwrap_or("auto") {
        "auto" => Ok(None),
        "guarded" => Ok(Some(Arithmetic::Guarded)),
        "integer" => Ok(Some(Arithmetic::Integer)),
        other => {
            Err(Error::invalid(format!("`arithmetic` is auto, guarded or integer, not `{other}`")))
        }
    }
}

/// The arithmetic to use, and the reason for the choice.
///
/// `objection` is the probe's reason against guarded arithmetic, if it has one, and `test` runs the self-test.
pub(crate) fn choose(
    wanted: Option<Arithmetic>,
    objection: Option<&str>,
    test: impl Fn(Arithmetic) -> Result<()>,
) -> Result<(Arithmetic, String)> {
    const INEXACT: &str = "guarded arithmetic would not be exact";
    let must_guard = wanted == Some(Arithmetic::Guarded);
    let objection = match objection {
        _ if wanted == Some(Arithmetic::Integer) => "that was asked for".to_string(),
        Some(objection) if must_guard => {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("{INEXACT}, since {objection}"),
            ));
        }
        Some(objection) => objection.to_string(),
        None => match test(Arithmetic::Guarded) {
            Ok(()) => {
                let reason = "native with guards, since fma is fused and fences hold";
                return Ok((Arithmetic::Guarded, reason.into()));
            }
            Err(error) if must_guard => return Err(error.about(INEXACT)),
            Err(error) => error.to_string(),
        },
    };
    test(Arithmetic::Integer)
        .map_err(|error| error.about("it cannot be exact, even in integer arithmetic"))?;
    Ok((Arithmetic::Integer, format!("integer only, since {objection}")))
}

impl Gpu {
    pub(crate) fn open(options: &DeviceOptions, has_self_tests: bool) -> Result<Self> {
        options.expect_only(&["adapter", "arithmetic"])?;
        let wanted = arithmetic(options)?;
        let adapter = adapter::choose(options.get("adapter"))?;
        let name = adapter::describe(&adapter.get_info());
        let info = DeviceInfo::new(&name).on(adapter::hardware(&adapter.get_info()));
        Context::new(&adapter)
            .and_then(|context| Self::new(context, info, wanted, has_self_tests))
            .map_err(|error| error.about(name))
    }

    pub(crate) fn new(
        context: Context,
        info: DeviceInfo,
        wanted: Option<Arithmetic>,
        has_self_tests: bool,
    ) -> Result<Self> {
        let shared_bytes = context.limits.max_compute_workgroup_storage_size;
        let max_bindings = context.limits.max_storage_buffers_per_shader_stage;
        let binding_bytes = context.limits.max_storage_buffer_binding_size;
        let mut gpu = Self {
            context: Arc::new(context),
            pipelines: Pipelines::default(),
            target: Target::default(),
            info,
            has_self_tests,
            may_fall_back: false,
            fallen_back: Mutex::default(),
        };
        let findings = probe(&gpu)
            .map_err(|error| failed_self_test(error.about("the probe did not finish")))?;
        let target = |arithmetic| Target {
            arithmetic,
            max_bindings,
            binding_bytes,
            shared_bytes,
            loop_cap: findings.loop_cap,
            ..Target::default()
        };
        let test =
            |arithmetic| if has_self_tests { self_test(&gpu, target(arithmetic)) } else { Ok(()) };
        let (arithmetic, reason) = choose(wanted, findings.why_guarded_is_inexact(), test)?;
        gpu.target = target(arithmetic);
        gpu.may_fall_back = wanted.is_none() && arithmetic == Arithmetic::Guarded;
        gpu.info = gpu
            .info
            .with_detail(format!("arithmetic: {reason}"))
            .with_detail(format!("probe: {findings}"));
        Ok(gpu)
    }
}

impl Driver for Gpu {
    fn info(&self) -> DeviceInfo {
        let ops = Vec::from_iter(self.fallen_back.lock().iter().copied()).join(", ");
        if ops.is_empty() {
            return self.info.clone();
        }
        self.info.clone().with_detail(format!("in integers, after a failed self-test: {ops}"))
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(Memory::new(&self.context, bytes, usage)?))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(WgpuStep::link(self, &launches, None)?))
    }
}
