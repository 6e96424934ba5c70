//! Streams and their captures.

use std::thread::{self, ThreadId};

use crate::context::Handles;
use crate::error::{Error, Result, error, require};
use crate::work::Graph;

/// The threads that may not synchronise, allocate or free during a capture.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    /// The graph so far, or why the capture is invalid.
    graph: Result<Graph>,
}

impl Capture {
    fn invalidate(&mut self, action: &str) -> Error {
        if self.graph.is_ok() {
            self.graph = Err(error!(CaptureInvalidated, "{action} invalidated the capture"));
        }
        error!(CaptureUnsupported, "{action} is not permitted during a capture")
    }
}

struct Stream {
    /// Whether it synchronises with the legacy default stream.
    is_blocking: bool,
    capture: Option<Capture>,
}

#[derive(Default)]
pub(crate) struct Streams(Handles<Stream>);

/// The null stream and `CU_STREAM_LEGACY`.
fn is_legacy(handle: usize) -> bool {
    handle <= 1
}

impl Streams {
    pub(crate) fn create(&mut self, is_blocking: bool) -> usize {
        self.0.add(Stream { is_blocking, capture: None })
    }

    pub(crate) fn destroy(&mut self, handle: usize) -> Result {
        self.0.remove(handle).map(drop)
    }

    pub(crate) fn begin_capture(&mut self, handle: usize, mode: CaptureMode) -> Result {
        require!(!is_legacy(handle), CaptureUnsupported, "the default stream cannot be captured");
        let capture = &mut self.0.get(handle)?.capture;
        require!(capture.is_none(), IllegalState, "the stream is already capturing");
        *capture =
            Some(Capture { mode, thread: thread::current().id(), graph: Ok(Graph::default()) });
        Ok(())
    }

    pub(crate) fn end_capture(&mut self, handle: usize) -> Result<Graph> {
        let capture = self.0.get(handle)?.capture.take();
        let capture = capture.ok_or_else(|| error!(IllegalState, "the stream is not capturing"))?;
        let may_end =
            capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        require!(may_end, CaptureWrongThread, "another thread began the capture");
        capture.graph
    }

    /// The graph that work on this stream goes into, if it is not to run.
    pub(crate) fn graph_under_capture(&mut self, handle: usize) -> Result<Option<&mut Graph>> {
        let graph = self.capture(handle)?.map(|capture| capture.graph.as_mut());
        graph.transpose().map_err(|error| error.clone())
    }

    pub(crate) fn refuse_if_capturing(&mut self, handle: usize, action: &str) -> Result {
        self.capture(handle)?.map_or(Ok(()), |capture| Err(capture.invalidate(action)))
    }

    /// Fails if a capture forbids this thread to synchronise, allocate or free, and then invalidates that capture.
    pub(crate) fn refuse_during_capture(&mut self, action: &str) -> Result {
        let mut result = Ok(());
        for capture in self.0.0.values_mut().filter_map(|stream| stream.capture.as_mut()) {
            let is_forbidden = match capture.mode {
                CaptureMode::Global => true,
                CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
                CaptureMode::Relaxed => false,
            };
            if is_forbidden {
                result = Err(capture.invalidate(action));
            }
        }
        result
    }

    fn capture(&mut self, handle: usize) -> Result<Option<&mut Capture>> {
        if !is_legacy(handle) {
            return Ok(self.0.get(handle)?.capture.as_mut());
        }
        let mut result = Ok(None);
        for stream in self.0.0.values_mut().filter(|stream| stream.is_blocking) {
            if let Some(capture) = &mut stream.capture {
                let detail = capture.invalidate("using the default stream").detail;
                result = Err(error!(CaptureImplicit, "{detail}"));
            }
        }
        result
    }
}
