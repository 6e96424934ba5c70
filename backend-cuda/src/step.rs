//! A linked step: its kernels, captured once as a CUDA graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys;
use isobit_core::{Binding, Buffer, Executable, Launch, Result, RunContext, Usage};
use isobit_gpu_kernels::{Code, Payload};

use crate::context::Owned;
use crate::driver::Gpu;
use crate::library::{check, get};
use crate::memory::{Heap, Memory};
use crate::module::{Modules, TRANSFER_THREADS};
use crate::stream::{KernelLaunch, Stream, queue};

const RUNNING: &str = "running a step";

pub(crate) struct CudaStep {
    graph: Owned<sys::CUgraphExec>,
    stream: Stream,
    /// The kernels that copy the staging buffers to the device before the step, and back after it.
    transfers: [Option<KernelLaunch>; 2],
    /// The kernels of each of the runtime's launches.
    launches: Vec<Vec<KernelLaunch>>,
    /// A graph does not keep its memory alive.
    _memory: Vec<Arc<Memory>>,
}

impl CudaStep {
    pub(crate) fn link(gpu: &Gpu, launches: &[Launch]) -> Result<Self> {
        let Gpu { context, heap, modules, .. } = gpu;
        let mut used = BTreeMap::new();
        let mut linked = Vec::new();
        for launch in launches {
            let mut address = |binding: &Binding| {
                let memory = binding.buffer::<Memory>()?;
                Ok(used.entry(memory.address()).or_insert(memory).address()
                    + binding.offset() as u64)
            };
            let job = match Payload::of(launch, gpu.target)? {
                Payload::Job(job) => job,
                Payload::Code(lowered) => {
                    let code = lowered.code();
                    let addresses = Code::operands(launch).map(|(binding, _)| address(binding));
                    let addresses = addresses.collect::<Result<Vec<_>>>()?;
                    let function = modules.of_code(code, addresses.len());
                    linked.push(vec![KernelLaunch {
                        function: function.map_err(|error| error.about(&launch.call))?,
                        blocks: code.groups,
                        threads: code.threads,
                        addresses,
                        params: code.params.clone(),
                    }]);
                    continue;
                }
            };
            let mut calls = Vec::new();
            for dispatch in &job.dispatches {
                let addresses =
                    dispatch.buffers.iter().map(|operand| address(operand.binding(launch)?));
                let function = modules.get(&dispatch.shader)?;
                gpu.ensure_tested(&function, &job, dispatch)?;
                let mut params = dispatch.params.clone();
                params.resize(dispatch.shader.param_words().max(1), 0);
                calls.push(KernelLaunch {
                    function,
                    blocks: [dispatch.workgroups, 1, 1],
                    threads: [dispatch.shader.workgroup_size, 1, 1],
                    addresses: addresses.collect::<Result<_>>()?,
                    params,
                });
            }
            linked.push(calls);
        }
        let mut memory: Vec<_> = used.into_values().collect();
        let transfers = transfers(heap, modules, &mut memory)?;
        let stream = Stream::new(context, &modules.finish)?;
        let calls = transfers[0].iter().chain(linked.iter().flatten()).chain(&transfers[1]);
        let graph = capture(&stream.raw, calls.chain([&stream.finish]))?;
        Ok(Self { graph, stream, transfers, launches: linked, _memory: memory })
    }
}

/// The two kernel launches that copy the staged buffers among `memory` to the device and back. The buffer that holds
/// their lists of copies is added to `memory`.
fn transfers(
    heap: &Arc<Heap>,
    modules: &Modules,
    memory: &mut Vec<Arc<Memory>>,
) -> Result<[Option<KernelLaunch>; 2]> {
    let entry = |memory: &Arc<Memory>| {
        Some([memory.staging_address()?, memory.address(), memory.len as u64 / 16])
    };
    let inward: Vec<_> = memory.iter().filter_map(entry).collect();
    if inward.is_empty() {
        return Ok([None, None]);
    }
    let outward = inward.iter().map(|&[staging, device, units]| [device, staging, units]);
    let entries: Vec<_> = inward.iter().copied().chain(outward).collect();
    let bytes: &[u8] = bytemuck::cast_slice(&entries);
    let lists = Arc::new(heap.allocate(bytes.len(), Usage::Constant)?);
    // SAFETY: the buffer is new, and has that size.
    unsafe { lists.write(0, bytes)? };
    memory.push(lists.clone());
    Ok([0, bytes.len() as u64 / 2].map(|start| {
        let (function, addresses) = (modules.transfer.clone(), vec![lists.address() + start]);
        Some(KernelLaunch {
            function,
            blocks: [inward.len() as u32, 1, 1],
            threads: [TRANSFER_THREADS, 1, 1],
            addresses,
            params: Vec::new(),
        })
    }))
}

fn capture<'a>(
    stream: &Owned<sys::CUstream>,
    calls: impl Iterator<Item = &'a KernelLaunch>,
) -> Result<Owned<sys::CUgraphExec>> {
    let (context, doing) = (&stream.context, "building a CUDA graph");
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: captured calls do not run. Each handle is written by the call that makes it, and the graph is
    // not needed once it has been instantiated.
    context.enter(|| unsafe {
        let capture_lock = context.lock_captures();
        check(doing, sys::cuStreamBeginCapture_v2(stream.handle, mode))?;
        let queued = queue(calls, stream.handle);
        let graph = get(doing, |graph| sys::cuStreamEndCapture(stream.handle, graph));
        drop(capture_lock);
        let graph = graph.map_err(|error| queued.clone().err().unwrap_or(error))?;
        let instantiate = |executable| sys::cuGraphInstantiateWithFlags(executable, graph, 0);
        let executable =
            queued.and_then(|()| context.own(doing, instantiate, sys::cuGraphExecDestroy));
        check(doing, sys::cuGraphDestroy(graph)).and(executable)
    })
}

impl Executable for CudaStep {
    unsafe fn run(&mut self, run: &mut RunContext<'_>) -> Result<()> {
        if run.times().is_none() {
            return self.stream.run_with_own_finish(RUNNING, |stream| {
                // SAFETY: the caller guarantees what the kernels need of their buffers, and the graph's memory is live.
                check(RUNNING, unsafe { sys::cuGraphLaunch(self.graph.handle, stream) })
            });
        }
        let alone = |calls: &[KernelLaunch]| {
            // SAFETY: as above.
            self.stream.run(RUNNING, |stream| unsafe { queue(calls, stream) })
        };
        alone(self.transfers[0].as_slice())?;
        for (index, calls) in self.launches.iter().enumerate() {
            run.time(index, || alone(calls))?;
        }
        alone(self.transfers[1].as_slice())
    }
}
