//! A linked step: dispatches with their bindings ready, which run as one submission.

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

        let mut linked = Vec::new();
        let mut results = HashMap::new();
        for (launch, (payload, dispatches)) in launches.iter().zip(compiled) {
            let mut bound = Vec::new();
            for (start, dispatch) in dispatches {
                let mut ranges =
                    vec![(uniforms.clone(), start, 4 * dispatch.uniforms.len() as u64)];
                ranges.extend(dispatch.ranges);
                bound.push(BoundDispatch::new(context, dispatch.pipeline, &ranges, dispatch.grid));
            }
            if let Payload::Code(lowered) = payload {
                bound.push(gpu.pipelines.user_code.dispatch(context, launch, lowered.code()));
            }
            let bound = bound.into_iter().collect::<Result<_>>();
            linked.push(bound.map_err(|error| error.about(&launch.call))?);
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

fn record(context: &Context, launches: &[Vec<BoundDispatch>]) -> Result<RecordedPass> {
    context.record_pass(|compute| {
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
                let commands = Some(record(context, launch)?);
                run.time(index, || submit_and_fetch(context, commands, &mut [], || ()))?;
            }
            return submit_and_fetch(context, None, &mut fetches, || ());
        }
        let commands = recorded
            .take()
            .map_or_else(|| record(context, launches), |(commands, _)| Ok(commands))?;
        submit_and_fetch(context, Some(commands), &mut fetches, || {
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
