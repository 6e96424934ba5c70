//! A linked step: dispatches with their bindings ready, which run as one submission.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Error, Executable, Launch, Result, RunContext, Usage};
use isobit_gpu_kernels::{Code, Job, Pass};

use crate::context::Context;
use crate::memory::{ALIGNMENT, Memory, submit_and_fetch};
use crate::pipeline::{Pipeline, Pipelines};
use crate::wgsl::{self, Paging};

/// The words between uniform bindings, which start at multiples of 256 bytes.
const UNIFORM_STRIDE: usize = 64;
/// The most steps with commands recorded ahead. Metal allows only so many that are not yet submitted.
const MOST_AHEAD: usize = 64;

pub(crate) struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

impl Dispatch {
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

pub(crate) struct Step {
    context: Arc<Context>,
    /// The dispatches of each launch.
    launches: Vec<Vec<Dispatch>>,
    /// The buffers that the host may read, and where the last value in each lies.
    results: Vec<(Arc<Memory>, Range<usize>)>,
    /// Commands cannot be replayed. So from the second run on, the next run's are recorded while the
    /// device works.
    recorded: Option<(wgpu::CommandBuffer, Arc<()>)>,
    has_run: bool,
}

/// Groups along one axis are limited, so they fill rows.
fn grid(context: &Context, groups: u32) -> [u32; 3] {
    let rows = groups.div_ceil(context.limits.max_compute_workgroups_per_dimension);
    [groups.div_ceil(rows), rows, 1]
}

impl Step {
    pub(crate) fn link(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        launches: &[Launch],
    ) -> Result<Self> {
        let job = |launch: &Launch| {
            let outside =
                || launch.lowering.payload::<Code>().map(|_| Arc::new(Job { passes: Vec::new() }));
            launch.lowering.payload::<Job>().or_else(|_| outside())
        };
        let jobs = launches.iter().map(job).collect::<Result<Vec<_>>>()?;
        let (mut words, mut starts) = (Vec::new(), Vec::new());
        for pass in jobs.iter().flat_map(|job| &job.passes) {
            let start = words.len();
            let header: [u32; wgsl::HEADER_WORDS] =
                [0, pass.groups, grid(context, pass.groups)[0], 0];
            words.extend(header.iter().chain(&pass.params));
            words.resize(
                start + wgsl::uniform_words(&pass.shader).next_multiple_of(UNIFORM_STRIDE),
                0u32,
            );
            starts.push(4 * start as u64);
        }
        let uniforms = context.buffer(
            4 * words.len() as u64,
            wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
        )?;
        context.write(&uniforms, 0, bytemuck::cast_slice(&words))?;

        let (mut starts, mut linked, mut results) =
            (starts.into_iter(), Vec::new(), HashMap::new());
        for (launch, job) in launches.iter().zip(jobs) {
            let link =
                |(pass, start)| dispatch(context, pipelines, launch, pass, (&uniforms, start));
            let code = launch.lowering.payload::<Code>().ok();
            let outside = code.iter().map(|code| pipelines.outside.dispatch(context, launch, code));
            let dispatches =
                job.passes.iter().zip(&mut starts).map(link).chain(outside).collect::<Result<_>>();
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

/// An operand that passes the binding limit is bound as several pages.
fn dispatch(
    context: &Context,
    pipelines: &Pipelines,
    launch: &Launch,
    pass: &Pass,
    (uniforms, start): (&wgpu::Buffer, u64),
) -> Result<Dispatch> {
    let limit = context.limits.max_storage_buffer_binding_size;
    let mut paging = Paging { page_bytes: 1 << limit.ilog2(), pages: Vec::new() };
    let mut ranges = vec![(uniforms.clone(), start, 4 * wgsl::uniform_words(&pass.shader) as u64)];
    for operand in &pass.operands {
        let binding = operand.binding(launch)?;
        let (memory, len) = (
            binding.buffer::<Memory>()?,
            binding.byte_len().max(1).next_multiple_of(ALIGNMENT) as u64,
        );
        let page = if len <= limit { len } else { paging.page_bytes };
        paging.pages.push(len.div_ceil(page) as u32);
        let starts = (0..len).step_by(page as usize);
        ranges.extend(starts.map(|start| {
            (memory.buffer.clone(), binding.offset() as u64 + start, page.min(len - start))
        }));
    }
    let (needed, most) = (ranges.len() - 1, context.limits.max_storage_buffers_per_shader_stage);
    if needed > most as usize {
        return Err(Error::unsupported(format!(
            "its operands need {needed} bindings of up to {limit} bytes, and this device has {most}"
        )));
    }

    let pipeline = pipelines.get(context, &pass.shader, paging)?;
    Dispatch::new(context, pipeline, &ranges, grid(context, pass.groups))
}

fn record(context: &Context, launches: &[Vec<Dispatch>]) -> Result<wgpu::CommandBuffer> {
    context.record(|encoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for Dispatch { pipeline, bindings, grid } in launches.iter().flatten() {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[]);
            pass.dispatch_workgroups(grid[0], grid[1], grid[2]);
        }
    })
}

impl Executable for Step {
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
            if std::mem::replace(has_run, true) && Arc::strong_count(&context.ahead) <= MOST_AHEAD {
                *recorded = record(context, launches)
                    .ok()
                    .map(|commands| (commands, context.ahead.clone()));
            }
        })
    }
}
