//! From a job to compiled shaders that have passed their self-tests, and the memory that each will be bound to.

use isobit_core::{Error, Executable, Launch, Reason, Result};
use isobit_gpu_kernels::ir::Shader;
use isobit_gpu_kernels::{Dispatch, Job};

use crate::context::Context;
use crate::driver::Gpu;
use crate::memory::{ALIGNMENT, Memory};
use crate::pipeline::Pipeline;
use crate::step::WgpuStep;
use crate::wgsl::{self, Paging};

/// A buffer, an offset and a size.
type BufferRange = (wgpu::Buffer, u64, u64);

/// A part of a grid has at least this many workgroups, whatever they are estimated to cost, since fewer would take as long.
const MIN_WORKGROUPS_PER_PART: u64 = 32;

/// A dispatch, or a part of its grid, that lacks only its place in the step's uniform buffer.
pub(crate) struct CompiledDispatch {
    pub(crate) pipeline: Pipeline,
    pub(crate) uniforms: Vec<u32>,
    /// The storage bindings, in order.
    pub(crate) ranges: Vec<BufferRange>,
    pub(crate) grid: [u32; 3],
    /// An estimate from above, over all its threads.
    pub(crate) instructions: u64,
}

/// What one pipeline is compiled from.
#[derive(Clone, Copy)]
pub(crate) struct PagedShader<'a> {
    shader: &'a Shader,
    paging: &'a Paging,
}

/// Compiles the dispatches of a job. If a guarded shader fails its self-test, the job may run in integers instead.
pub(crate) fn compile_job(
    gpu: &Gpu,
    launch: &Launch,
    job: &Job,
    under_test: Option<PagedShader<'_>>,
) -> Result<Vec<CompiledDispatch>> {
    let compile_all = |job: &Job| -> Result<Vec<_>> {
        let mut parts = Vec::new();
        for dispatch in &job.dispatches {
            parts.extend(compile(gpu, launch, job, dispatch, under_test)?);
        }
        Ok(parts)
    };
    match compile_all(job) {
        Err(error) if gpu.may_fall_back && error.reason() == Some(&Reason::WrongResults) => {
            let Ok(integer_job) = job.in_integer_arithmetic(gpu, launch) else { return Err(error) };
            let dispatches = compile_all(&integer_job)?;
            gpu.fallen_back.lock().insert(launch.call.op().name());
            Ok(dispatches)
        }
        compiled => compiled,
    }
}

/// Gives the parts of the grid, each of which fits one submission.
fn compile(
    gpu: &Gpu,
    launch: &Launch,
    job: &Job,
    dispatch: &Dispatch,
    under_test: Option<PagedShader<'_>>,
) -> Result<Vec<CompiledDispatch>> {
    let context = &gpu.context;
    let shader = &dispatch.shader;
    let least_paging = under_test.filter(|tested| tested.shader == shader);
    let (paging, ranges) = page(context, launch, dispatch, least_paging.map(|own| own.paging))?;
    let compiled = gpu.pipelines.get(context, shader, &paging)?;
    if gpu.has_self_tests {
        let link = |sample: Vec<Launch>| -> Result<Box<dyn Executable>> {
            let under_test = PagedShader { shader, paging: &paging };
            Ok(Box::new(WgpuStep::link(gpu, &sample, Some(under_test))?))
        };
        compiled.test.ensure_passed(gpu, &link, job, dispatch)?;
    }

    let per_workgroup = dispatch.instructions.saturating_mul(shader.workgroup_size.into());
    let fitting = context.submission_instructions / per_workgroup.max(1);
    let per_part = fitting.max(MIN_WORKGROUPS_PER_PART).min(dispatch.workgroups.into()) as u32;
    let part = |first: u32| {
        let workgroups = per_part.min(dispatch.workgroups - first);
        // A device limits the workgroups along one axis, so a long grid is folded into rows.
        let rows = workgroups.div_ceil(context.limits.max_compute_workgroups_per_dimension);
        let grid = [workgroups.div_ceil(rows), rows, 1];
        let header: [u32; wgsl::HEADER_WORDS] = [0, workgroups, grid[0], 0];
        let mut uniforms = [&header[..], &[first], &dispatch.params[1..]].concat();
        uniforms.resize(wgsl::uniform_words(shader), 0);
        let instructions = per_workgroup.saturating_mul(workgroups.into());
        let pipeline = compiled.pipeline.clone();
        CompiledDispatch { pipeline, uniforms, ranges: ranges.clone(), grid, instructions }
    };
    Ok((0..dispatch.workgroups).step_by(per_part as usize).map(part).collect())
}

/// The storage bindings of a dispatch. A buffer that exceeds the device's binding limit is bound as several pages.
///
/// The paging is part of the compiled shader. So a self-test's small buffers get spare pages, up to those of `least`.
fn page(
    context: &Context,
    launch: &Launch,
    dispatch: &Dispatch,
    least: Option<&Paging>,
) -> Result<(Paging, Vec<BufferRange>)> {
    let limit = context.limits.max_storage_buffer_binding_size;
    let mut paging = Paging { page_bytes: 1 << limit.ilog2(), pages: Vec::new() };
    let mut ranges = Vec::new();
    for (index, operand) in dispatch.buffers.iter().enumerate() {
        let binding = operand.binding(launch)?;
        let memory = binding.buffer::<Memory>()?;
        let len = binding.byte_len().max(1).next_multiple_of(ALIGNMENT) as u64;
        let least_pages = least.map_or(1, |least| least.pages[index]);
        let page = if len <= limit && least_pages == 1 { len } else { paging.page_bytes };
        for start in (0..len).step_by(page as usize) {
            let offset = binding.offset() as u64 + start;
            ranges.push((memory.buffer.clone(), offset, page.min(len - start)));
        }
        let pages = len.div_ceil(page) as u32;
        for _ in pages..least_pages {
            let spare = context.buffer(ALIGNMENT as u64, wgpu::BufferUsages::STORAGE)?;
            ranges.push((spare, 0, ALIGNMENT as u64));
        }
        paging.pages.push(pages.max(least_pages));
    }
    let needed = ranges.len();
    let most = context.limits.max_storage_buffers_per_shader_stage;
    if needed > most as usize {
        return Err(Error::unsupported(format!(
            "its operands need {needed} bindings of up to {limit} bytes, and this device has {most}"
        )));
    }
    Ok((paging, ranges))
}
