//! A linked step: dispatches with their bindings ready, which run as one submission.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Error, Executable, Launch, Result, RunContext, Usage};
use isobit_gpu_kernels::{Code, Dispatch, Job};

use crate::context::Context;
use crate::memory::{ALIGNMENT, Memory, submit_and_fetch};
use crate::pipeline::{Pipeline, Pipelines};
use crate::wgsl::{self, Paging};

/// The words between uniform bindings, which start at multiples of 256 bytes.
const UNIFORM_STRIDE: usize = 64;
/// The most steps with commands recorded ahead. Metal allows only so many that are not yet submitted.
const MAX_PRERECORDED: usize = 64;

/// A dispatch with its pipeline compiled and its bind group made.
pub(crate) struct BoundDispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

impl BoundDispatch {
    /// `ranges` are the bindings in order: a buffer, an offset and a size.
    pub(crate) fn new(
        context: &Context,
        pipeline: Pipeline,
        ranges: &[(wgpu::Buffer, u64, u64)],
        grid: [u32; 3],
    ) -> Result<Self> {
        let entry = |(binding, (buffer, offset, size))| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset,
                size: NonZeroU64::new(size),
            }),
        };
        let entries: Vec<_> = (0..)
            .zip(ranges.iter().map(|(buffer, offset, size)| (buffer, *offset, *size)))
            .map(entry)
            .collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let bindings = context.checked(|| context.device.create_bind_group(&descriptor))?;
        Ok(Self { pipeline: pipeline.pipeline, bindings, grid })
    }
}

pub(crate) struct WgpuStep {
    context: Arc<Context>,
    /// The dispatches of each launch.
    launches: Vec<Vec<BoundDispatch>>,
    /// The buffers that the host may read, and where the last value in each lies.
    results: Vec<(Arc<Memory>, Range<usize>)>,
    /// A command buffer cannot be submitted twice. So from the second run on, the next run's commands are recorded
    /// while the device works. The `Arc` counts this step in [`Context::prerecorded`].
    recorded: Option<(wgpu::CommandBuffer, Arc<()>)>,
    has_run: bool,
}

/// A device limits the workgroups along one axis, so a long grid is folded into rows.
fn grid(context: &Context, groups: u32) -> [u32; 3] {
    let rows = groups.div_ceil(context.limits.max_compute_workgroups_per_dimension);
    [groups.div_ceil(rows), rows, 1]
}

impl WgpuStep {
    pub(crate) fn link(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        launches: &[Launch],
    ) -> Result<Self> {
        let job = |launch: &Launch| match launch.lowering.payload::<Job>() {
            Ok(job) => Ok(job),
            // A user's WGSL is bound below, and needs no place in the step's uniform buffer.
            Err(_) => {
                launch.lowering.payload::<Code>().map(|_| Arc::new(Job { dispatches: Vec::new() }))
            }
        };
        let jobs = launches.iter().map(job).collect::<Result<Vec<_>>>()?;
        // One uniform buffer holds the parameters of every dispatch.
        let mut words = Vec::new();
        let mut starts = Vec::new();
        for dispatch in jobs.iter().flat_map(|job| &job.dispatches) {
            let start = words.len();
            let header: [u32; wgsl::HEADER_WORDS] =
                [0, dispatch.workgroups, grid(context, dispatch.workgroups)[0], 0];
            words.extend(header.iter().chain(&dispatch.params));
            words.resize(
                start + wgsl::uniform_words(&dispatch.shader).next_multiple_of(UNIFORM_STRIDE),
                0u32,
            );
            starts.push(4 * start as u64);
        }
        let uniforms = context.buffer(
            4 * words.len() as u64,
            wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
        )?;
        context.write(&uniforms, 0, bytemuck::cast_slice(&words))?;

        let mut starts = starts.into_iter();
        let mut linked = Vec::new();
        let mut results = HashMap::new();
        for (launch, job) in launches.iter().zip(jobs) {
            let link =
                |(dispatch, start)| bind(context, pipelines, launch, dispatch, (&uniforms, start));
            let code = launch.lowering.payload::<Code>().ok();
            let user_code =
                code.iter().map(|code| pipelines.user_code.dispatch(context, launch, code));
            let dispatches = job
                .dispatches
                .iter()
                .zip(&mut starts)
                .map(link)
                .chain(user_code)
                .collect::<Result<_>>();
            linked.push(dispatches.map_err(|error| error.about(&launch.call))?);
            for output in launch.outputs.iter().filter(|output| output.byte_len() > 0) {
                let memory = output.buffer::<Memory>()?;
                if memory.usage == Usage::Output {
                    results.insert(
                        Arc::as_ptr(&memory),
                        (memory, output.offset()..output.offset() + output.byte_len()),
                    );
                }
            }
        }
        Ok(Self {
            context: context.clone(),
            launches: linked,
            results: results.into_values().collect(),
            recorded: None,
            has_run: false,
        })
    }
}

/// Compiles and binds a dispatch. A buffer that exceeds the device's binding limit is bound as several pages.
fn bind(
    context: &Context,
    pipelines: &Pipelines,
    launch: &Launch,
    dispatch: &Dispatch,
    (uniforms, start): (&wgpu::Buffer, u64),
) -> Result<BoundDispatch> {
    let limit = context.limits.max_storage_buffer_binding_size;
    let mut paging = Paging { page_bytes: 1 << limit.ilog2(), pages: Vec::new() };
    let mut ranges =
        vec![(uniforms.clone(), start, 4 * wgsl::uniform_words(&dispatch.shader) as u64)];
    for operand in &dispatch.buffers {
        let binding = operand.binding(launch)?;
        let memory = binding.buffer::<Memory>()?;
        let len = binding.byte_len().max(1).next_multiple_of(ALIGNMENT) as u64;
        let page = if len <= limit { len } else { paging.page_bytes };
        paging.pages.push(len.div_ceil(page) as u32);
        let starts = (0..len).step_by(page as usize);
        ranges.extend(starts.map(|start| {
            (memory.buffer.clone(), binding.offset() as u64 + start, page.min(len - start))
        }));
    }
    let needed = ranges.len() - 1;
    let most = context.limits.max_storage_buffers_per_shader_stage;
    if needed > most as usize {
        return Err(Error::unsupported(format!(
            "its operands need {needed} bindings of up to {limit} bytes, and this device has {most}"
        )));
    }

    let pipeline = pipelines.get(context, &dispatch.shader, paging)?;
    BoundDispatch::new(context, pipeline, &ranges, grid(context, dispatch.workgroups))
}

fn record(context: &Context, launches: &[Vec<BoundDispatch>]) -> Result<wgpu::CommandBuffer> {
    context.record(|encoder| {
        let mut compute = encoder.begin_compute_pass(&Default::default());
        for BoundDispatch { pipeline, bindings, grid } in launches.iter().flatten() {
            compute.set_pipeline(pipeline);
            compute.set_bind_group(0, bindings, &[]);
            compute.dispatch_workgroups(grid[0], grid[1], grid[2]);
        }
    })
}

impl Executable for WgpuStep {
    unsafe fn run(&mut self, run: &mut RunContext<'_>) -> Result<()> {
        let Self { context, launches, results, recorded, has_run } = self;
        let fetches =
            results.iter().filter_map(|(memory, range)| memory.before_step(range).transpose());
        let mut fetches = fetches.collect::<Result<Vec<_>>>()?;
        if run.times().is_some() {
            // Not every device has timestamps, so each launch is submitted and waited for on its own.
            for (index, launch) in launches.chunks(1).enumerate() {
                let commands = vec![record(context, launch)?];
                run.time(index, || submit_and_fetch(context, commands, &mut [], || ()))?;
            }
            return submit_and_fetch(context, Vec::new(), &mut fetches, || ());
        }
        let commands = recorded
            .take()
            .map_or_else(|| record(context, launches), |(commands, _)| Ok(commands))?;
        submit_and_fetch(context, vec![commands], &mut fetches, || {
            if std::mem::replace(has_run, true)
                && Arc::strong_count(&context.prerecorded) <= MAX_PRERECORDED
            {
                *recorded = record(context, launches)
                    .ok()
                    .map(|commands| (commands, context.prerecorded.clone()));
            }
        })
    }
}
