//! The compiler's result: launches in order, and where each value lives.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use isobit_core::{Grade, Graph, Result, Source, Value};

use crate::fuse::fuse;
use crate::lower::{IndexCheck, Lowerer, Step};
use crate::place::{Homes, place};
use crate::{CompileOptions, Device};

/// The bytes of a buffer that is cheap to keep for longer than it is needed, and how many are so kept.
const SMALL: usize = 32 << 10;
const MOST_WAITING: usize = 64;

/// The kernels that a program launches, in order, and the memory that they share. It prints as a table.
pub struct Plan {
    device: String,
    /// The user's graph, followed by the nodes that lowering added.
    pub(crate) graph: Graph,
    pub(crate) steps: Vec<Step>,
    pub(crate) homes: Homes,
    /// Where to read each output, then each traced node's outputs.
    pub(crate) results: Vec<Value>,
    pub(crate) input_checks: Vec<IndexCheck>,
    pub(crate) computed_checks: Vec<IndexCheck>,
    pub(crate) arena: Arena,
    declined: BTreeSet<String>,
}

/// Buffers that values with disjoint lifetimes take turns in.
///
/// They are separate buffers, not offsets in one, since some devices cannot bind one buffer for both
/// reading and writing, or limit its size.
#[derive(Default)]
pub(crate) struct Arena {
    pub(crate) sizes: Vec<usize>,
    pub(crate) slot_of: HashMap<Value, usize>,
    /// Each step's scratch slot.
    pub(crate) scratch: Vec<Option<usize>>,
    /// Size and slot.
    free: BTreeSet<(usize, usize)>,
}

impl Arena {
    /// The tightest free slot that is not wastefully large, or one that is a little too small, enlarged, or
    /// a new one.
    fn take(&mut self, bytes: usize) -> usize {
        let mut larger = self.free.range((bytes, 0)..=(bytes.saturating_mul(4), usize::MAX));
        let mut smaller = self.free.range((bytes - bytes / 4, 0)..(bytes, 0));
        if let Some(&(size, slot)) = larger.next().or(smaller.next_back()) {
            self.free.remove(&(size, slot));
            self.sizes[slot] = size.max(bytes);
            return slot;
        }
        self.sizes.push(bytes);
        self.sizes.len() - 1
    }

    fn give_back(&mut self, slot: usize) {
        self.free.insert((self.sizes[slot], slot));
    }
}

impl Plan {
    pub(crate) fn new(device: &Device, graph: &Graph, options: &CompileOptions) -> Result<Self> {
        let mut results: Vec<Value> = graph.outputs().iter().map(|&(_, value)| value).collect();
        if options.trace_nodes {
            results.extend(graph.nodes().iter().flat_map(|node| node.outputs()));
        }
        let nexts = graph.assignments().iter().map(|&(_, next)| next);
        let wanted: Vec<Value> = results.iter().copied().chain(nexts).collect();

        let mut lowerer = Lowerer::new(device, graph, options, &wanted)?;
        fuse(&mut lowerer, &wanted)?;
        let homes = place(&mut lowerer, &mut results)?;
        let Lowerer { graph, steps, input_checks, computed_checks, declined, .. } = lowerer;
        let (device, arena) = (device.to_string(), Arena::default());
        let mut plan = Self {
            device,
            graph,
            steps,
            homes,
            results,
            input_checks,
            computed_checks,
            arena,
            declined,
        };
        plan.arena = plan.share_memory()?;
        Ok(plan)
    }

    fn share_memory(&self) -> Result<Arena> {
        let operands = |step| self.operands(step).map(|value| self.homes.of(value));
        let mut last_use = HashMap::new();
        for (index, step) in self.steps.iter().enumerate() {
            last_use.extend(operands(step).map(|home| (home, index)));
        }
        last_use.extend(self.read_back().map(|home| (home, usize::MAX)));

        let mut arena = Arena::default();
        let settle = |arena: &mut Arena, home: Value| -> Result<()> {
            if matches!(self.graph.source(home)?, Source::Node(_))
                && !arena.slot_of.contains_key(&home)
            {
                let slot = arena.take(self.graph.ty(home)?.byte_len());
                arena.slot_of.insert(home, slot);
            }
            Ok(())
        };
        // Small buffers wait for the end of a run of like launches, which then share no memory and can overlap.
        let mut waiting = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let continues = |last: &Step| {
                last.call.op().name() == step.call.op().name()
                    && !last.outputs.iter().any(|output| step.inputs.contains(output))
            };
            if waiting.len() >= MOST_WAITING || !self.steps[..index].last().is_some_and(continues) {
                waiting.drain(..).for_each(|slot| arena.give_back(slot));
            }
            operands(step).try_for_each(|home| settle(&mut arena, home))?;
            let scratch =
                (step.lowering.scratch() > 0).then(|| arena.take(step.lowering.scratch()));
            arena.scratch.push(scratch);
            let finished = operands(step).filter(|home| last_use[home] == index);
            let finished = finished.filter_map(|home| arena.slot_of.get(&home).copied());
            let (small, large): (Vec<_>, Vec<_>) =
                finished.partition(|&slot| arena.sizes[slot] <= SMALL);
            waiting.extend(small);
            large.into_iter().chain(scratch).for_each(|slot| arena.give_back(slot));
        }
        // Empty results have no step.
        self.read_back().try_for_each(|home| settle(&mut arena, home))?;
        Ok(arena)
    }

    /// The values that the host reads after a step.
    pub(crate) fn read_back(&self) -> impl Iterator<Item = Value> {
        let checked = self.computed_checks.iter().map(|check| &check.value);
        self.results.iter().chain(checked).map(|&value| self.homes.of(value))
    }

    fn operands<'a>(&self, step: &'a Step) -> impl Iterator<Item = Value> + 'a {
        step.inputs.iter().chain(&step.outputs).copied()
    }

    /// The id of each launch's kernel, in order.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = String> {
        self.steps.iter().map(|step| step.kernel.id())
    }

    /// Why kernels passed over nodes that they were offered. Each reason starts with the kernel's id.
    pub fn declined(&self) -> impl Iterator<Item = &str> {
        self.declined.iter().map(String::as_str)
    }

    /// The ids of the bounded kernels in the plan. With none, the results are the reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        let bounded = self.steps.iter().filter(|step| step.kernel.grade() != Grade::Exact);
        bounded.map(|step| step.kernel.id()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The memory that an instance needs, beyond inputs, constants and state.
    pub fn arena_bytes(&self) -> usize {
        self.arena.sizes.iter().sum()
    }

    /// The op of the user's graph that a step is part of, and its label.
    pub(crate) fn origin<'a>(&'a self, step: &'a Step) -> (&'static str, &'a str) {
        let node = step.origin.map(|node| &self.graph.nodes()[node]);
        node.map_or((step.call.op().name(), ""), |node| (node.call().op().name(), node.label()))
    }

    fn location(&self, value: Value) -> String {
        let home = self.homes.of(value);
        match self.graph.source(home) {
            Ok(Source::Input(name) | Source::State(name)) => name.clone(),
            Ok(Source::Constant(_)) => format!("const{}", home.index()),
            _ => format!("%{}", self.arena.slot_of[&home]),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (launches, buffers) = (self.steps.len(), self.arena.sizes.len());
        writeln!(
            f,
            "{}: {launches} launches, {} bytes in {buffers} buffers",
            self.device,
            self.arena_bytes()
        )?;
        let list = |values: &[Value]| {
            values.iter().map(|&value| self.location(value)).collect::<Vec<_>>().join(", ")
        };
        for (index, step) in self.steps.iter().enumerate() {
            let flow = format!("{} = {}", list(&step.outputs), list(&step.inputs));
            write!(f, "{index:>4}  {:<20}  {flow:<24}  {}", step.kernel.id(), step.call)?;
            let (op, label) = self.origin(step);
            let part_of = (op != step.call.op().name()).then(|| format!("part of {op}"));
            let bounded = (step.kernel.grade() != Grade::Exact).then(|| "bounded".to_string());
            let label = (!label.is_empty()).then(|| label.to_string());
            [part_of, bounded, label]
                .into_iter()
                .flatten()
                .try_for_each(|note| write!(f, "  [{note}]"))?;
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
