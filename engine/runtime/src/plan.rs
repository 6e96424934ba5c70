//! The compiler's result, and how it prints.

use std::collections::BTreeSet;
use std::fmt;

use isobit_core::{Call, Kernel, Lowering, Source, Value};

use crate::Device;
use crate::compiler::{MemoryPlan, PlannedLaunch, Schedule};

/// The kernels that a program launches, in order, and the memory that they share.
///
/// It prints as a table with a row for each launch: its kernel, `outputs = inputs`, and its call. There, `%3` is the
/// arena's buffer number 3, `const7` is a constant, and inputs and state go by their names.
pub struct Plan {
    device_name: String,
    pub(crate) schedule: Schedule,
    pub(crate) memory: MemoryPlan,
}

/// The node of the user's graph that a launch is attributed to in plans, profiles and timelines.
pub(crate) struct LaunchOrigin<'a> {
    pub(crate) op: &'static str,
    pub(crate) label: &'a str,
}

/// A launch as its kernel sees it.
#[doc(hidden)]
pub struct PlannedCall<'a> {
    pub call: &'a Call,
    /// Whether each input is a constant.
    pub constants: Vec<bool>,
    pub kernel: &'static dyn Kernel,
    pub lowering: &'a Lowering,
}

impl Plan {
    pub(crate) fn new(device: &Device, schedule: Schedule, memory: MemoryPlan) -> Self {
        Self { device_name: device.to_string(), schedule, memory }
    }

    /// The id of each launch's kernel, in order.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = String> {
        self.launches().iter().map(|launch| launch.kernel.id())
    }

    /// Each launch, in order.
    #[doc(hidden)]
    pub fn calls(&self) -> impl Iterator<Item = PlannedCall<'_>> {
        let is_constant =
            |&input: &Value| matches!(self.schedule.graph.source(input), Ok(Source::Constant(_)));
        self.launches().iter().map(move |launch| PlannedCall {
            call: &launch.call,
            constants: launch.inputs.iter().map(is_constant).collect(),
            kernel: launch.kernel,
            lowering: &launch.lowering,
        })
    }

    /// Why kernels passed over nodes that they were offered. Each reason starts with the kernel's id.
    pub fn declined(&self) -> impl Iterator<Item = &str> {
        self.schedule.rejections.iter().map(String::as_str)
    }

    /// The ids of the bounded kernels in the plan, sorted. With none, the results are the reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        let bounded = self.launches().iter().filter(|launch| launch.is_bounded());
        let ids: BTreeSet<String> = bounded.map(|launch| launch.kernel.id()).collect();
        ids.into_iter().collect()
    }

    /// The bytes of memory that an instance needs, beyond inputs, constants and state.
    pub fn arena_bytes(&self) -> usize {
        self.memory.buffer_sizes().iter().sum()
    }

    pub(crate) fn launches(&self) -> &[PlannedLaunch] {
        &self.schedule.launches
    }

    /// A launch that is part of no node, such as a copy into state, is attributed to its own op.
    pub(crate) fn origin(&self, launch: &PlannedLaunch) -> LaunchOrigin<'_> {
        let Some(index) = launch.origin else {
            return LaunchOrigin { op: launch.op_name(), label: "" };
        };
        let node = &self.schedule.graph.nodes()[index];
        LaunchOrigin { op: node.call().op().name(), label: node.label() }
    }

    /// The printed name of the memory that holds a value.
    fn location(&self, value: Value) -> String {
        let owner = self.memory.owner(value);
        match self.schedule.graph.source(owner) {
            Ok(Source::Input(name) | Source::State(name)) => name.clone(),
            Ok(Source::Constant(_)) => format!("const{}", owner.index()),
            _ => format!("%{}", self.memory.buffer(owner)),
        }
    }

    /// Where a launch writes and reads, as `outputs = inputs`.
    pub(crate) fn dataflow(&self, launch: &PlannedLaunch) -> String {
        let list = |values: &[Value]| {
            values.iter().map(|&value| self.location(value)).collect::<Vec<_>>().join(", ")
        };
        format!("{} = {}", list(&launch.outputs), list(&launch.inputs))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launches = self.launches().len();
        let bytes = self.arena_bytes();
        let buffers = self.memory.buffer_sizes().len();
        writeln!(
            f,
            "{}: {launches} launches, {bytes} bytes in {buffers} buffers",
            self.device_name
        )?;

        for (index, launch) in self.launches().iter().enumerate() {
            let kernel = launch.kernel.id();
            let dataflow = self.dataflow(launch);
            write!(f, "{index:>4}  {kernel:<20}  {dataflow:<24}  {}", launch.call)?;

            let origin = self.origin(launch);
            if origin.op != launch.op_name() {
                write!(f, "  [part of {}]", origin.op)?;
            }
            if launch.is_bounded() {
                write!(f, "  [bounded]")?;
            }
            if !origin.label.is_empty() {
                write!(f, "  [{}]", origin.label)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
