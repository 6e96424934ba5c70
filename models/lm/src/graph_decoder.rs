//! The default decoder: each step is a graph, and the KV cache is a pool of pages in state on the device.
//!
//! A step's rows are padded to one of a few sizes, so that few programs serve any mix of sequences. Rows of padding see
//! no key, and write to a spare page.

use std::sync::Arc;

use isobit_core::{Graph, Result};
use isobit_runtime::{Device, Instance, Program, State};
use parking_lot::Mutex;

use crate::attention::PAGE_LEN;
use crate::decoder::{Decoder, DecoderFactory, KvCache, Limits, NewTokens, OnHead};
use crate::lru::Lru;
use crate::network::Network;
use crate::step::{Stage, StepShape};
use crate::{Model, ModelOptions};

pub(crate) const DEFAULT_CONTEXT: usize = 8192;

/// The rows that a step can have.
pub(crate) const STEP_ROWS: [usize; 28] = [
    1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 192,
    256, 384, 512,
];
/// The rows that a head can have. Each is a vocabulary's worth of memory.
const HEAD_ROWS: [usize; 11] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32];
/// The most rows where the paged ops are decomposed, since a program then grows with its rows.
const DECOMPOSED_ROWS: usize = 64;
const FEW_ROWS: usize = 8;

/// Enough for every stage of two pools, and for a few of the large programs of a device that decomposes.
const CACHED_PROGRAMS: usize = 80;
const CACHED_DECOMPOSED_PROGRAMS: usize = 8;
/// One sequence needs two sizes of step, a head, and decoding alone. A batch's steps vary more.
const INSTANCES_OF_ONE: usize = 5;
const INSTANCES_OF_BATCH: usize = 20;

/// The first of some ascending sizes that holds `rows`.
pub(crate) fn padded(sizes: &[usize], rows: usize) -> usize {
    sizes.iter().copied().find(|&size| size >= rows).unwrap_or(rows)
}

pub(crate) struct GraphDecoderFactory;

impl DecoderFactory for GraphDecoderFactory {
    fn handles(&self, _: &Device) -> bool {
        true
    }

    fn default_context(&self) -> usize {
        DEFAULT_CONTEXT
    }

    fn load(
        &self,
        network: &Network,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Box<dyn Decoder>> {
        let stage = Stage::Decode(one_sequence(network, 1));
        let decode = device.compile_with(&network.stage_graph(stage)?, &options.compile)?;
        let has_kernel =
            |op: &str| decode.plan().calls().any(|planned| planned.call.op().name() == op);
        let decomposes = !(has_kernel("paged_attention") && has_kernel("paged_write"));
        let chunk = network.config.prefill_chunk();
        let capacity = if decomposes { CACHED_DECOMPOSED_PROGRAMS } else { CACHED_PROGRAMS };
        let shared = Programs {
            max_rows: if decomposes { DECOMPOSED_ROWS } else { chunk },
            decomposes,
            decode: (stage, decode),
            others: Mutex::new(Lru::new(capacity)),
        };
        Ok(Box::new(GraphDecoder(Arc::new(shared))))
    }
}

/// A step of one sequence, in a pool that holds one context.
fn one_sequence(network: &Network, rows: usize) -> StepShape {
    let width = network.context.div_ceil(PAGE_LEN);
    StepShape { rows, tables: 1, width, pages: width + 1 }
}

/// The graphs that decode, read a short prompt, and read a full chunk of a long one.
pub(crate) fn typical_graphs(network: &Network) -> Result<Vec<Graph>> {
    /// Past the few rows that kernels treat as decoding.
    const SHORT_PROMPT: usize = 40;
    let layers = |rows: usize| {
        Stage::Layers(one_sequence(network, padded(&STEP_ROWS, rows.min(network.context))))
    };
    let stages = [
        Stage::Decode(one_sequence(network, 1)),
        layers(SHORT_PROMPT),
        layers(network.config.prefill_chunk()),
    ];
    stages.into_iter().map(|stage| network.stage_graph(stage)).collect()
}

struct GraphDecoder(Arc<Programs>);

struct Programs {
    max_rows: usize,
    /// Whether the paged ops run as their decompositions, which gather every page of a table.
    decomposes: bool,
    decode: (Stage, Program),
    others: Mutex<Lru<Stage, Program>>,
}

impl Programs {
    fn get(&self, model: &Model, stage: Stage) -> Result<Program> {
        if stage == self.decode.0 {
            return Ok(self.decode.1.clone());
        }
        let compile = |&stage: &Stage| model.compile(&model.network().stage_graph(stage)?);
        let mut others = self.others.lock();
        others.retain(|&other| !self.displaces(stage, other));
        others.get_or_insert(stage, compile).cloned()
    }

    /// A decomposed step of many rows is a large program, and a long prompt needs one for each width, so only one is kept.
    fn displaces(&self, stage: Stage, other: Stage) -> bool {
        let is_large = |stage| matches!(stage, Stage::Layers(shape) if shape.rows > FEW_ROWS);
        self.decomposes && stage != other && is_large(stage) && is_large(other)
    }
}

impl Decoder for GraphDecoder {
    fn decode_program(&self) -> &Program {
        &self.0.decode.1
    }

    fn prefill_program(&self, model: &Model) -> Result<Program> {
        let rows = padded(&STEP_ROWS, self.0.max_rows.min(model.context()));
        self.0.get(model, Stage::Layers(one_sequence(model.network(), rows)))
    }

    fn limits(&self) -> Limits {
        let rows = self.0.max_rows;
        Limits { page_len: PAGE_LEN, rows, sequences: rows, can_copy_pages: true }
    }

    fn new_cache(&self, model: &Model, pages: usize) -> Result<Box<dyn KvCache>> {
        let full_width = model.context().div_ceil(PAGE_LEN);
        let is_varied = pages > full_width && !self.0.decomposes;
        Ok(Box::new(StateCache {
            programs: self.0.clone(),
            state: model.new_state()?,
            spare_page: pages,
            full_width,
            instances: Lru::new(if is_varied { INSTANCES_OF_BATCH } else { INSTANCES_OF_ONE }),
        }))
    }
}

struct StateCache {
    programs: Arc<Programs>,
    state: State,
    /// The pool's last page, which is no sequence's.
    spare_page: usize,
    /// The pages of a whole context.
    full_width: usize,
    instances: Lru<Stage, Instance>,
}

impl StateCache {
    fn instance(&mut self, model: &Model, stage: Stage) -> Result<&mut Instance> {
        self.instances.retain(|&other| !self.programs.displaces(stage, other));
        self.instances
            .get_or_insert(stage, |&stage| self.programs.get(model, stage)?.bind(&self.state))
    }

    /// The shape that any sequences fit.
    fn any_sequences(&self, rows: usize) -> StepShape {
        StepShape { rows, tables: rows, width: self.full_width, pages: self.spare_page + 1 }
    }

    fn shape_of(&self, sequences: &[NewTokens<'_>]) -> StepShape {
        let rows = sequences.iter().map(|new| new.tokens.len()).sum();
        let mut shape = self.any_sequences(padded(&STEP_ROWS, rows));
        if self.programs.decomposes {
            let longest = sequences.iter().map(|new| new.start + new.tokens.len()).max();
            let pages = longest.unwrap_or(0).div_ceil(PAGE_LEN);
            shape.width = pages.next_power_of_two().min(self.full_width);
            if sequences.len() == 1 {
                shape.tables = 1;
            }
        }
        shape
    }

    fn run(&mut self, model: &Model, stage: Stage, inputs: &StepInputs) -> Result<&Instance> {
        let instance = self.instance(model, stage)?;
        instance.set_values("tokens", &inputs.tokens)?;
        instance.set_values("positions", &inputs.positions)?;
        instance.set_values("slots", &inputs.slots)?;
        instance.set_values("visible", &inputs.visible)?;
        instance.set_values("tables", &inputs.tables)?;
        instance.step()?;
        Ok(instance)
    }
}

#[derive(Default)]
struct StepInputs {
    tokens: Vec<i32>,
    positions: Vec<i32>,
    slots: Vec<i32>,
    visible: Vec<i32>,
    tables: Vec<i32>,
    /// The rows that need logits.
    output_rows: Vec<i32>,
}

impl StepInputs {
    fn new(sequences: &[NewTokens<'_>], shape: StepShape) -> Self {
        let mut inputs = Self::default();
        for new in sequences {
            let mut table: Vec<i32> = new.pages.iter().map(|&page| page as i32).collect();
            table.resize(shape.width, 0);
            for (position, &token) in (new.start..).zip(new.tokens) {
                let slot = new.pages[position / PAGE_LEN] as usize * PAGE_LEN + position % PAGE_LEN;
                inputs.tokens.push(token as i32);
                inputs.positions.push(position as i32);
                inputs.slots.push(slot as i32);
                inputs.visible.push(position as i32 + 1);
                inputs.tables.extend(&table);
            }
            let end = inputs.tokens.len() as i32;
            inputs.output_rows.extend(end - new.outputs as i32..end);
        }
        inputs.tokens.resize(shape.rows, 0);
        inputs.positions.resize(shape.rows, 0);
        inputs.slots.resize(shape.rows, ((shape.pages - 1) * PAGE_LEN) as i32);
        inputs.visible.resize(shape.rows, 0);
        inputs.tables.resize(shape.tables * shape.width, 0);
        inputs
    }
}

impl KvCache for StateCache {
    fn step(
        &mut self,
        model: &Model,
        sequences: &[NewTokens<'_>],
        on_head: &mut OnHead<'_>,
    ) -> Result<()> {
        let shape = self.shape_of(sequences);
        let inputs = StepInputs::new(sequences, shape);
        if shape.rows == 1 {
            let instance = self.run(model, Stage::Decode(shape), &inputs)?;
            return if inputs.output_rows.is_empty() { Ok(()) } else { on_head(instance, 1) };
        }
        self.run(model, Stage::Layers(shape), &inputs)?;
        for rows in inputs.output_rows.chunks(HEAD_ROWS[HEAD_ROWS.len() - 1]) {
            let mut padded_rows = rows.to_vec();
            padded_rows.resize(padded(&HEAD_ROWS, rows.len()), 0);
            let instance = self.instance(model, Stage::Head(padded_rows.len()))?;
            instance.set_values("rows", &padded_rows)?;
            instance.step()?;
            on_head(instance, rows.len())?;
        }
        Ok(())
    }

    fn copy_page(&mut self, model: &Model, from: u32, to: u32) -> Result<()> {
        let pages = self.spare_page + 1;
        let heads = 0..model.config().kv_heads;
        let from: Vec<i32> = heads.map(|head| (head * pages) as i32 + from as i32).collect();
        let instance = self.instance(model, Stage::CopyPage(pages))?;
        instance.set_values("from", &from)?;
        instance.set_values("to", &[to as i32])?;
        instance.step()
    }

    /// A device that decomposes has a program for each width of table too, which are too many to keep.
    fn warm_up(&mut self, model: &Model) -> Result<()> {
        if self.programs.decomposes {
            return Ok(());
        }
        let sizes = STEP_ROWS[1..].iter().filter(|&&rows| rows <= self.programs.max_rows);
        let mut stages: Vec<Stage> =
            sizes.map(|&rows| Stage::Layers(self.any_sequences(rows))).collect();
        stages.extend(HEAD_ROWS.map(Stage::Head));
        stages.extend([Stage::Decode(self.any_sequences(1)), Stage::CopyPage(self.spare_page + 1)]);
        self.instances = Lru::new(stages.len());
        stages.into_iter().try_for_each(|stage| self.instance(model, stage).map(drop))
    }
}
