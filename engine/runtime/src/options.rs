//! Options for the compiler. Of these, only allowing bounded kernels can change a result.

use crate::Guards;

/// How to compile a graph.
#[derive(Clone, Debug, Default)]
pub struct CompileOptions {
    pub(crate) allow_bounded: bool,
    pub(crate) pinned: Vec<String>,
    pub(crate) primitives_only: bool,
    pub(crate) trace_nodes: bool,
    pub(crate) guards: Option<Guards>,
}

impl CompileOptions {
    /// The defaults: only exact kernels, selected by priority.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets bounded kernels be selected. The plan and every trace then name the ones that were.
    #[must_use]
    pub fn allow_bounded(self, allow: bool) -> Self {
        Self { allow_bounded: allow, ..self }
    }

    /// Whether bounded kernels may run.
    #[doc(hidden)]
    pub fn allows_bounded(&self) -> bool {
        self.allow_bounded
    }

    /// Offers nodes to the kernel with this id, such as `cpu/matmul`, before any other.
    ///
    /// A node that the kernel declines goes to the others as usual. A pinned kernel's launches are never fused.
    #[must_use]
    pub fn pin(mut self, kernel: &str) -> Self {
        self.pinned.push(kernel.into());
        self
    }

    /// Decomposes every composite op, even where a fused kernel would take it.
    #[must_use]
    pub fn primitives_only(self, only: bool) -> Self {
        Self { primitives_only: only, ..self }
    }

    /// Keeps every node's outputs, so that a trace can hash them. Their buffers are never reused, and no two nodes are
    /// fused.
    #[must_use]
    pub fn trace_nodes(self, trace: bool) -> Self {
        Self { trace_nodes: trace, ..self }
    }

    /// Surrounds inputs, constants and arena buffers with guards, for `Instance::step_audited`.
    #[doc(hidden)]
    #[must_use]
    pub fn audited(self, guards: Guards) -> Self {
        Self { guards: Some(guards), ..self }
    }
}
