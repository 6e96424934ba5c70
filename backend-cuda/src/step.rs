//! A linked step: its kernels, captured once as a CUDA graph.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use isobit_core::{Binding, Buffer, Executable, Launch, Result, RunContext, Usage};
use isobit_gpu_kernels::{Code, Job};

use crate::context::{Context, Owned, Stream};
use crate::library::{check, get};
use crate::memory::{Heap, Memory};
use crate::module::{Function, Modules, TRANSFER_THREADS};

const RUNNING: &str = "running a step";

/// One kernel launch.
struct Call {
    function: Arc<Function>,
    blocks: [u32; 3],
    threads: [u32; 3],
    addresses: Vec<u64>,
    /// The last argument, if there are any.
    params: Vec<u32>,
}

/// # Safety
/// The context is current, and the calls' memory is live and as their kernels expect it.
unsafe fn queue<'a>(
    calls: impl IntoIterator<Item = &'a Call>,
    stream: sys::CUstream,
) -> Result<()> {
    calls.into_iter().try_for_each(|call| {
        let addresses =
            call.addresses.iter().map(|address| ptr::from_ref(address).cast::<c_void>());
        let params = (!call.params.is_empty()).then_some(call.params.as_ptr().cast());
        let mut arguments: Vec<_> = addresses.chain(params).map(<*const _>::cast_mut).collect();
        let (function, arguments) = (call.function.handle, arguments.as_mut_ptr());
        // SAFETY: the caller's duty. The driver copies the arguments, which are those that the entry declares.
        check("launching a kernel", unsafe {
            sys::cuLaunchKernel(
                function,
                call.blocks[0],
                call.blocks[1],
                call.blocks[2],
                call.threads[0],
                call.threads[1],
                call.threads[2],
                0,
                stream,
                arguments,
                ptr::null_mut(),
            )
        })
    })
}

pub(crate) struct Step {
    graph: Owned<sys::CUgraphExec>,
    stream: Stream,
    /// The copy of twins to the device, and back.
    transfers: [Option<Call>; 2],
    /// The calls of each launch.
    launches: Vec<Vec<Call>>,
    /// A graph does not keep its memory alive.
    _memory: Vec<Arc<Memory>>,
}

impl Step {
    pub(crate) fn link(
        context: &Arc<Context>,
        heap: &Arc<Heap>,
        modules: &Modules,
        launches: &[Launch],
    ) -> Result<Self> {
        let (mut used, mut linked) = (BTreeMap::new(), Vec::new());
        for launch in launches {
            let mut address = |binding: &Binding| {
                let memory = binding.buffer::<Memory>()?;
                Ok(used.entry(memory.address()).or_insert(memory).address()
                    + binding.offset() as u64)
            };
            if let Ok(code) = launch.lowering.payload::<Code>() {
                linked.push(vec![Call {
                    function: modules.of_code(&code)?,
                    blocks: code.groups,
                    threads: code.threads,
                    addresses: Code::operands(launch)
                        .map(|(binding, _)| address(binding))
                        .collect::<Result<_>>()?,
                    params: code.params.clone(),
                }]);
                continue;
            }
            let mut calls = Vec::new();
            for pass in &launch.lowering.payload::<Job>()?.passes {
                let addresses =
                    pass.operands.iter().map(|operand| address(operand.binding(launch)?));
                let (function, mut params) = (modules.get(&pass.shader)?, pass.params.clone());
                params.resize(pass.shader.param_words().max(1), 0);
                calls.push(Call {
                    function,
                    blocks: [pass.groups, 1, 1],
                    threads: [pass.shader.threads, 1, 1],
                    addresses: addresses.collect::<Result<_>>()?,
                    params,
                });
            }
            linked.push(calls);
        }
        let mut memory: Vec<_> = used.into_values().collect();
        let transfers = transfers(heap, modules, &mut memory)?;
        let stream = Stream::new(context)?;
        let graph = capture(
            &stream,
            transfers[0].iter().chain(linked.iter().flatten()).chain(&transfers[1]),
        )?;
        Ok(Self { graph, stream, transfers, launches: linked, _memory: memory })
    }
}

/// The calls that copy the twins among `memory` in and out. Their lists join it.
fn transfers(
    heap: &Arc<Heap>,
    modules: &Modules,
    memory: &mut Vec<Arc<Memory>>,
) -> Result<[Option<Call>; 2]> {
    let entry =
        |memory: &Arc<Memory>| Some([memory.twin()?, memory.address(), memory.len as u64 / 16]);
    let inward: Vec<_> = memory.iter().filter_map(entry).collect();
    if inward.is_empty() {
        return Ok([None, None]);
    }
    let outward = inward.iter().map(|&[twin, device, units]| [device, twin, units]);
    let entries: Vec<_> = inward.iter().copied().chain(outward).collect();
    let bytes: &[u8] = bytemuck::cast_slice(&entries);
    let lists = Arc::new(heap.allocate(bytes.len(), Usage::Constant)?);
    // SAFETY: the buffer is new, and has that size.
    unsafe { lists.write(0, bytes)? };
    memory.push(lists.clone());
    Ok([0, bytes.len() as u64 / 2].map(|start| {
        let (function, addresses) = (modules.transfer.clone(), vec![lists.address() + start]);
        Some(Call {
            function,
            blocks: [inward.len() as u32, 1, 1],
            threads: [TRANSFER_THREADS, 1, 1],
            addresses,
            params: Vec::new(),
        })
    }))
}

fn capture<'a>(
    stream: &Stream,
    calls: impl Iterator<Item = &'a Call>,
) -> Result<Owned<sys::CUgraphExec>> {
    let (context, doing) = (&stream.context, "building a CUDA graph");
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: captured calls do not run. Each handle is written by the call that makes it, and the graph is
    // not needed once it has been instantiated.
    context.enter(|| unsafe {
        let quiet = context.quiet();
        check(doing, sys::cuStreamBeginCapture_v2(stream.handle, mode))?;
        let queued = queue(calls, stream.handle);
        let graph = get(doing, |graph| sys::cuStreamEndCapture(stream.handle, graph));
        drop(quiet);
        let graph = graph.map_err(|error| queued.clone().err().unwrap_or(error))?;
        let instantiate = |executable| sys::cuGraphInstantiateWithFlags(executable, graph, 0);
        let executable =
            queued.and_then(|()| context.own(doing, instantiate, sys::cuGraphExecDestroy));
        check(doing, sys::cuGraphDestroy(graph)).and(executable)
    })
}

impl Executable for Step {
    unsafe fn run(&mut self, run: &mut RunContext<'_>) -> Result<()> {
        if run.times().is_none() {
            return self.stream.run(RUNNING, |stream| {
                // SAFETY: the caller's duties are the kernels' needs, and the graph's memory is live.
                check(RUNNING, unsafe { sys::cuGraphLaunch(self.graph.handle, stream) })
            });
        }
        // SAFETY: as above.
        let alone =
            |calls: &[Call]| self.stream.run(RUNNING, |stream| unsafe { queue(calls, stream) });
        alone(self.transfers[0].as_slice())?;
        for (index, calls) in self.launches.iter().enumerate() {
            run.time(index, || alone(calls))?;
        }
        alone(self.transfers[1].as_slice())
    }
}
