//! Opening an adapter, and choosing the fastest arithmetic that is exact on it.

use std::sync::Arc;

use isobit_core::{
    Buffer, DeviceInfo, DeviceOptions, Driver, Error, ErrorKind, Executable, Launch, Result, Usage,
};
use isobit_gpu_kernels::{Arithmetic, ProbeResults, Target, probe, self_test};

use crate::adapter;
use crate::context::Context;
use crate::memory::Memory;
use crate::pipeline::Pipelines;
use crate::step::WgpuStep;

pub(crate) struct Gpu {
    pub(crate) context: Arc<Context>,
    pipelines: Pipelines,
    target: Target,
    info: DeviceInfo,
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
    let refuse = |reason: String| Error::new(ErrorKind::Unavailable, reason);
    let objection = match objection {
        _ if wanted == Some(Arithmetic::Integer) => "that was asked for".to_string(),
        Some(objection) => objection.to_string(),
        None => match test(Arithmetic::Guarded) {
            Ok(()) => {
                return Ok((
                    Arithmetic::Guarded,
                    "native with guards, since fma is fused and fences hold".into(),
                ));
            }
            Err(error) => error.to_string(),
        },
    };
    if wanted == Some(Arithmetic::Guarded) {
        return Err(refuse(format!("guarded arithmetic would not be exact, since {objection}")));
    }
    test(Arithmetic::Integer).map_err(|error| {
        refuse(format!("it cannot be exact, even in integer arithmetic: {error}"))
    })?;
    Ok((Arithmetic::Integer, format!("integer only, since {objection}")))
}

impl Gpu {
    pub(crate) fn open(options: &DeviceOptions) -> Result<Self> {
        options.expect_only(&["adapter", "arithmetic"])?;
        let (wanted, adapter) = (arithmetic(options)?, adapter::choose(options.get("adapter"))?);
        let name = adapter::describe(&adapter.get_info());
        Context::new(&adapter)
            .and_then(|context| Self::new(context, &name, wanted))
            .map(|gpu| Self { info: gpu.info.on(adapter::hardware(&adapter.get_info())), ..gpu })
            .map_err(|error| Error::new(ErrorKind::Unavailable, format!("{name}: {error}")))
    }

    pub(crate) fn new(context: Context, name: &str, wanted: Option<Arithmetic>) -> Result<Self> {
        let shared_bytes = context.limits.max_compute_workgroup_storage_size;
        let (context, info) = (Arc::new(context), DeviceInfo::new(name));
        let gpu =
            Self { context, pipelines: Pipelines::default(), target: Target::default(), info };
        let findings: ProbeResults = probe(&gpu)?;
        let target = |arithmetic| Target {
            arithmetic,
            shared_bytes,
            loop_cap: findings.loop_cap,
            ..Target::default()
        };
        let (arithmetic, reason) =
            choose(wanted, findings.why_guarded_is_inexact(), |arithmetic| {
                self_test(&gpu, target(arithmetic))
            })?;
        let info = DeviceInfo::new(name)
            .with_detail(format!("arithmetic: {reason}"))
            .with_detail(format!("probe: {findings}"));
        Ok(Self { target: target(arithmetic), info, ..gpu })
    }

    pub(crate) fn target(&self) -> Target {
        self.target
    }
}

impl Driver for Gpu {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(Memory::new(&self.context, bytes, usage)?))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(WgpuStep::link(&self.context, &self.pipelines, &launches)?))
    }
}
