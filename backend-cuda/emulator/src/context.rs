//! What a context owns, and its sticky fault.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::defects::Defects;
use crate::error::{Error, Result, error, require};
use crate::kernel::Kernel;
use crate::memory::Memory;
use crate::stream::Streams;
use crate::work::{Graph, Work};

/// Handles are numbers that are never used again, so a stale or foreign one is always refused.
pub(crate) fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Relaxed)
}

/// The live objects of one kind.
pub(crate) struct Handles<T>(pub(crate) HashMap<usize, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Handles<T> {
    pub(crate) fn add(&mut self, object: T) -> usize {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub(crate) fn get(&mut self, handle: usize) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| stale(handle))
    }

    pub(crate) fn remove(&mut self, handle: usize) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| stale(handle))
    }
}

fn stale(handle: usize) -> Error {
    error!(InvalidHandle, "{handle:#x} is not a live handle of this kind in the current context")
}

pub(crate) struct Function {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) module: usize,
}

pub(crate) struct Event {
    pub(crate) is_timed: bool,
    pub(crate) record: Record,
}

#[derive(Clone, Copy)]
pub(crate) enum Record {
    Never,
    At(Instant),
    Captured,
}

#[derive(Default)]
pub(crate) struct Objects {
    /// Each module's functions, by name.
    pub(crate) modules: Handles<HashMap<String, usize>>,
    pub(crate) functions: Handles<Function>,
    pub(crate) streams: Streams,
    pub(crate) graphs: Handles<Arc<Graph>>,
    pub(crate) executable_graphs: Handles<Arc<Graph>>,
    pub(crate) events: Handles<Event>,
}

pub(crate) struct Context {
    pub(crate) memory: Memory,
    /// Never held while work runs.
    objects: Mutex<Objects>,
    fault: OnceLock<Error>,
    /// On hardware the host may not learn of a fault until it next synchronises, so the emulator reports it no sooner.
    fault_is_reported: AtomicBool,
    pub(crate) defects: Defects,
    /// Whether work is being dropped, which lasts until a stream is synchronised.
    pub(crate) is_aborting: AtomicBool,
}

impl Context {
    pub(crate) fn new(capacity: usize, defects: Defects) -> Self {
        Self {
            memory: Memory::new(capacity),
            objects: Mutex::default(),
            fault: OnceLock::new(),
            fault_is_reported: AtomicBool::new(false),
            defects,
            is_aborting: AtomicBool::new(false),
        }
    }

    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock()
    }

    /// Fails with the fault, once a synchronisation has reported it.
    pub(crate) fn require_healthy(&self) -> Result {
        if self.fault_is_reported.load(Relaxed) { self.synchronize() } else { Ok(()) }
    }

    pub(crate) fn synchronize(&self) -> Result {
        let Some(fault) = self.fault.get() else { return Ok(()) };
        self.fault_is_reported.store(true, Relaxed);
        Err(fault.clone())
    }

    /// Runs the work, or records it if the stream is capturing.
    pub(crate) fn submit(&self, stream: usize, work: Work) -> Result {
        if let Some(graph) = self.objects().streams.graph_under_capture(stream)? {
            graph.allocations.extend(work.allocations(&self.memory)?);
            graph.nodes.push(work);
            return Ok(());
        }
        self.run(&work)?;
        // A copy to pageable memory returns only when it is done.
        if let Work::Download { .. } = work { self.synchronize() } else { Ok(()) }
    }

    pub(crate) fn launch_graph(&self, handle: usize, stream: usize) -> Result {
        let graph = {
            let mut objects = self.objects();
            objects.streams.refuse_if_capturing(stream, "launching a graph")?;
            let graph = objects.executable_graphs.get(handle)?.clone();
            self.require_resources(&graph, &objects)?;
            graph
        };
        graph.nodes.iter().try_for_each(|work| self.run(work))
    }

    pub(crate) fn require_resources(&self, graph: &Graph, objects: &Objects) -> Result {
        for work in &graph.nodes {
            if let Work::Launch { launch, module } = work {
                let (is_loaded, name) =
                    (objects.modules.0.contains_key(module), &launch.kernel.name);
                require!(
                    is_loaded,
                    InvalidValue,
                    "the graph runs `{name}`, whose module is unloaded"
                );
            }
        }
        for &address in &graph.allocations {
            let is_live = self.memory.near(address).is_ok();
            require!(is_live, InvalidValue, "the graph uses freed memory at address {address:#x}");
        }
        Ok(())
    }

    fn run(&self, work: &Work) -> Result {
        if self.defects.aborts_at(work) {
            self.is_aborting.store(true, Relaxed);
        }
        if self.fault.get().is_some() || self.is_aborting.load(Relaxed) {
            return Ok(());
        }
        match (work.run(&self.memory), work) {
            (Err(fault), Work::Launch { .. }) => {
                self.fault.get_or_init(|| fault);
                Ok(())
            }
            (result, _) => result,
        }
    }
}
