//! A linked step: dispatches with their bindings ready, which run as one submission unless a watchdog might end it.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Executable, Launch, Result, RunContext, Usage};
use isobit_gpu_kernels::Payload;

use crate::context::{Context, RecordedPass};
use crate::dispatch::{PagedShader, compile_job};
use crate::driver::Gpu;
use crate::memory::{Memory, submit_and_fetch};
use crate::pipeline::Pipeline;

/// The words between uniform bindings, which start at multiples of 256 bytes.
const UNIFORM_STRIDE: usize = 64;
/// The most steps with commands recorded ahead. Metal allows only so many that are not yet submitted.
const MAX_PRERECORDED: usize = 64;

/// A dispatch with its pipeline compiled and its bind group made.
pub(crate) struct BoundDispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
    /// An estimate over all its threads. A user's WGSL has none, and counts as 0.
    instructions: u64,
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
        Ok(Self { pipeline: pipeline.pipeline, bindings, grid, instructions: 0 })
    }
}

pub(crate) struct WgpuStep {
    context: Arc<Context>,
    dispatches: Vec<BoundDispatch>,
    /// Which of those each launch has.
    launches: Vec<Range<usize>>,
    /// Which of them each submission has. There is at least one.
    submissions: Vec<Range<usize>>,
    /// The buffers that the host may read, and where the last value in each lies.
    results: Vec<(Arc<Memory>, Range<usize>)>,
    /// A command buffer cannot be submitted twice. So from the second run on, the next run's first commands are recorded
    /// while the device works. The `Arc` counts this step in [`Context::prerecorded`].
    recorded: Option<(RecordedPass, Arc<()>)>,
    has_run: bool,
}

impl WgpuStep {
    /// `under_test` is the shader that the launches are a sample of, if they are one.
    pub(crate) fn link(
        gpu: &Gpu,
        launches: &[Launch],
        under_test: Option<PagedShader<'_>>,
    ) -> Result<Self> {
        let context = &gpu.context;
        // One uniform buffer holds the parameters of every recorded dispatch. A user's WGSL has its own.
        let mut words: Vec<u32> = Vec::new();
        let mut compiled = Vec::new();
        for launch in launches {
            let payload = Payload::of(launch, gpu.target)?;
            let mut dispatches = Vec::new();
            if let Payload::Job(job) = &payload {
                let own = compile_job(gpu, launch, job, under_test);
                for dispatch in own.map_err(|error| error.about(&launch.call))? {
                    let start = 4 * words.len() as u64;
                    words.extend(&dispatch.uniforms);
                    words.resize(words.len().next_multiple_of(UNIFORM_STRIDE), 0);
                    dispatches.push((start, dispatch));
                }
            }
            compiled.push((payload, dispatches));
        }
        let uniforms = context.buffer(
            4 * words.len() as u64,
            wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
        )?;
        context.write(&uniforms, 0, bytemuck::cast_slice(&words))?;

        let mut all = Vec::new();
        let mut linked = Vec::new();
        let mut results = HashMap::new();
        for (launch, (payload, dispatches)) in launches.iter().zip(compiled) {
            let mut bound = Vec::new();
            for (start, dispatch) in dispatches {
                let mut ranges =
                    vec![(uniforms.clone(), start, 4 * dispatch.uniforms.len() as u64)];
                ranges.extend(dispatch.ranges);
                let instructions = dispatch.instructions;
                let own = BoundDispatch::new(context, dispatch.pipeline, &ranges, dispatch.grid);
                bound.push(own.map(|own| BoundDispatch { instructions, ..own }));
            }
            if let Payload::Code(lowered) = payload {
                bound.push(gpu.pipelines.user_code.dispatch(context, launch, lowered.code()));
            }
            let first = all.len();
            for dispatch in bound {
                all.push(dispatch.map_err(|error| error.about(&launch.call))?);
            }
            linked.push(first..all.len());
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
            submissions: cut(context, &all),
            dispatches: all,
            launches: linked,
            results: results.into_values().collect(),
            recorded: None,
            has_run: false,
        })
    }
}

/// Cuts dispatches into submissions that each keep within the context's instructions, or have only one.
fn cut(context: &Context, dispatches: &[BoundDispatch]) -> Vec<Range<usize>> {
    let mut submissions = Vec::new();
    let mut first = 0;
    let mut instructions = 0u64;
    for (index, dispatch) in dispatches.iter().enumerate() {
        instructions = instructions.saturating_add(dispatch.instructions);
        if instructions > context.submission_instructions && index > first {
            submissions.push(first..index);
            first = index;
            instructions = dispatch.instructions;
        }
    }
    submissions.push(first..dispatches.len());
    submissions
}

fn record(context: &Context, dispatches: &[BoundDispatch]) -> Result<RecordedPass> {
    context.record_pass(|compute| {
        for BoundDispatch { pipeline, bindings, grid, .. } in dispatches {
            compute.set_pipeline(pipeline);
            compute.set_bind_group(0, bindings, &[]);
            compute.dispatch_workgroups(grid[0], grid[1], grid[2]);
        }
    })
}

impl Executable for WgpuStep {
    unsafe fn run(&mut self, run: &mut RunContext<'_>) -> Result<()> {
        let Self { context, dispatches, launches, submissions, results, recorded, has_run } = self;
        let fetches =
            results.iter().filter_map(|(memory, range)| memory.before_step(range).transpose());
        let mut fetches = fetches.collect::<Result<Vec<_>>>()?;
        if run.times().is_some() {
            // Not every device has timestamps, so each launch is submitted and waited for on its own.
            for (index, launch) in launches.iter().enumerate() {
                let own = &dispatches[launch.clone()];
                let parts = cut(context, own).into_iter().map(|part| record(context, &own[part]));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                let submit = |commands| submit_and_fetch(context, Some(commands), &mut [], || ());
                run.time(index, || parts.into_iter().try_for_each(submit))?;
            }
            return submit_and_fetch(context, None, &mut fetches, || ());
        }
        let record = |submission: &Range<usize>| record(context, &dispatches[submission.clone()]);
        let mut commands = match recorded.take() {
            Some((commands, _)) => commands,
            None => record(&submissions[0])?,
        };
        for submission in &submissions[1..] {
            let mut next = None;
            submit_and_fetch(context, Some(commands), &mut [], || next = Some(record(submission)))?;
            commands = next.unwrap_or_else(|| record(submission))?;
        }
        submit_and_fetch(context, Some(commands), &mut fetches, || {
            if std::mem::replace(has_run, true)
                && Arc::strong_count(&context.prerecorded) <= MAX_PRERECORDED
            {
                *recorded = record(&submissions[0])
                    .ok()
                    .map(|commands| (commands, context.prerecorded.clone()));
            }
        })
    }
}
