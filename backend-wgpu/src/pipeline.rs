//! Compiled shaders, kept for as long as the device is open.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use isobit_core::Result;
use isobit_gpu_kernels::ShaderTest;
use isobit_gpu_kernels::ir::Shader;
use parking_lot::Mutex;

use crate::code::CodePipelines;
use crate::context::Context;
use crate::wgsl::{self, Paging};

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) pipeline: wgpu::ComputePipeline,
    pub(crate) layout: wgpu::BindGroupLayout,
}

/// A recorded shader that has been compiled.
pub(crate) struct CompiledShader {
    pub(crate) pipeline: Pipeline,
    pub(crate) test: ShaderTest,
}

type Slot = Arc<OnceLock<Arc<CompiledShader>>>;

#[derive(Default)]
pub(crate) struct Pipelines {
    recorded: Mutex<HashMap<Shader, HashMap<Paging, Slot>>>,
    pub(crate) user_code: CodePipelines,
}

impl Pipelines {
    #[cfg(test)]
    pub(crate) fn count(&self) -> usize {
        self.recorded.lock().values().map(HashMap::len).sum()
    }

    pub(crate) fn get(
        &self,
        context: &Context,
        shader: &Shader,
        paging: &Paging,
    ) -> Result<Arc<CompiledShader>> {
        let slot = {
            let mut all = self.recorded.lock();
            let known = all.get(shader).and_then(|by_paging| by_paging.get(paging)).cloned();
            known.unwrap_or_else(|| {
                all.entry(shader.clone()).or_default().entry(paging.clone()).or_default().clone()
            })
        };
        // Compiling takes long, so it happens outside the lock.
        if let Some(compiled) = slot.get() {
            return Ok(compiled.clone());
        }
        let pipeline = compile(context, shader, paging)
            .map_err(|error| error.about(format_args!("compiling `{}`", shader.name)))?;
        let compiled = Arc::new(CompiledShader { pipeline, test: ShaderTest::default() });
        Ok(slot.get_or_init(|| compiled).clone())
    }
}

fn compile(context: &Context, shader: &Shader, paging: &Paging) -> Result<Pipeline> {
    let (label, source) =
        (Some(shader.name.as_str()), wgpu::ShaderSource::Wgsl(wgsl::print(shader, paging).into()));
    let checks = wgpu::ShaderRuntimeChecks {
        force_loop_bounding: false,
        bounds_checks: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    context.checked(|| {
        // SAFETY: the IR has only counted loops, and kernels stay inside operands that the runtime validated.
        let module = unsafe {
            context.device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let pipeline = context.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { layout: pipeline.get_bind_group_layout(0), pipeline }
    })
}
