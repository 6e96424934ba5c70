//! Streams, graphs and events.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Handle, Out, context, context_outside_capture, give};
use crate::context::{Event, Record};
use crate::error::{Result, error, require};
use crate::stream::CaptureMode;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
/// Concerns only allocation nodes, which no graph here has.
const GRAPH_AUTO_FREE_ON_LAUNCH: u64 = 1;

export! {
    /// Creates a stream.
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        let context = context()?;
        require!(flags & !STREAM_NON_BLOCKING == 0, InvalidValue, "unknown flags {flags:#x}");
        give(stream, || Ok(context.objects().streams.create(flags != STREAM_NON_BLOCKING)))
    }

    /// Destroys a stream.
    fn cuStreamDestroy_v2(stream: Handle) {
        context()?.objects().streams.destroy(stream)
    }

    /// Reports any kernel's fault.
    fn cuStreamSynchronize(stream: Handle) {
        let context = context_outside_capture("synchronising")?;
        context.objects().streams.refuse_if_capturing(stream, "synchronising")?;
        context.is_aborting.store(false, Relaxed);
        context.synchronize()
    }

    /// Starts to record the stream's work instead of running it.
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let context = context()?;
        let mode = match mode {
            0 => CaptureMode::Global,
            1 => CaptureMode::ThreadLocal,
            2 => CaptureMode::Relaxed,
            _ => return Err(error!(InvalidValue, "unknown capture mode {mode}")),
        };
        context.objects().streams.begin_capture(stream, mode)
    }

    /// Ends a capture and gives its graph, or null if it was invalidated.
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let context = context()?;
        let mut objects = context.objects();
        let captured = objects.streams.end_capture(stream);
        let handle = captured.map(|captured| objects.graphs.add(Arc::new(captured)));
        give(graph, || Ok(*handle.as_ref().unwrap_or(&0)))?;
        handle.map(drop)
    }

    /// Makes an executable graph, which may outlive the graph.
    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) {
        let context = context()?;
        require!(flags & !GRAPH_AUTO_FREE_ON_LAUNCH == 0, InvalidValue, "unknown flags {flags:#x}");
        let mut objects = context.objects();
        let graph = objects.graphs.get(graph)?.clone();
        context.require_resources(&graph, &objects)?;
        give(executable, || Ok(objects.executable_graphs.add(graph)))
    }

    /// Runs an executable graph, whose memory and modules must all be live.
    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        context()?.launch_graph(executable, stream)
    }

    /// Destroys a graph.
    fn cuGraphDestroy(graph: Handle) {
        context()?.objects().graphs.remove(graph).map(drop)
    }

    /// Destroys an executable graph.
    fn cuGraphExecDestroy(executable: Handle) {
        context()?.objects().executable_graphs.remove(executable).map(drop)
    }

    /// Creates an event.
    fn cuEventCreate(event: Out<Handle>, flags: u32) {
        let context = context()?;
        let known = EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING;
        require!(flags & !known == 0, InvalidValue, "unknown flags {flags:#x}");
        let new = Event { is_timed: flags & EVENT_DISABLE_TIMING == 0, record: Record::Never };
        give(event, || Ok(context.objects().events.add(new)))
    }

    /// Records the time in an event, unless the stream is capturing.
    fn cuEventRecord(event: Handle, stream: Handle) {
        let context = context()?;
        let mut objects = context.objects();
        let is_captured = objects.streams.graph_under_capture(stream)?.is_some();
        objects.events.get(event)?.record =
            if is_captured { Record::Captured } else { Record::At(Instant::now()) };
        Ok(())
    }

    /// Reports any kernel's fault.
    fn cuEventSynchronize(event: Handle) {
        let context = context_outside_capture("synchronising")?;
        recorded_time(context.objects().events.get(event)?)?;
        context.synchronize()
    }

    /// Gives the milliseconds between two events.
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        let context = context()?;
        let time = |handle| {
            let mut objects = context.objects();
            let event = objects.events.get(handle)?;
            let time = recorded_time(event)?.filter(|_| event.is_timed);
            time.ok_or_else(|| error!(InvalidHandle, "the event is untimed or was never recorded"))
        };
        let (start, end) = (time(start)?, time(end)?);
        // One of the two differences saturates at zero.
        give(milliseconds, || Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3))
    }

    /// Destroys an event.
    fn cuEventDestroy_v2(event: Handle) {
        context()?.objects().events.remove(event).map(drop)
    }
}

fn recorded_time(event: &Event) -> Result<Option<Instant>> {
    match event.record {
        Record::Never => Ok(None),
        Record::At(time) => Ok(Some(time)),
        Record::Captured => Err(error!(CapturedEvent, "the event was last recorded in a capture")),
    }
}
