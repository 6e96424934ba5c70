//! A language model as a chain of shards.
//!
//! | Module | Job |
//! |---|---|
//! | `cut` | From a model's graph to a folder of shards |
//! | `manifest` | The folder's `chain.json` and `tables.bin` |

mod cut;
mod manifest;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use cut::DecodeGraph;
use half::f16;
use half::slice::HalfFloatSliceExt;
use isobit_core::{DeviceInfo, DeviceOptions, Error, Result, ensure};
use manifest::{HIDDEN_IN, HIDDEN_OUT, Lookup, Manifest, SharedSource};

use crate::Placement;
use crate::engine::{self, Array, Engine, LoadedModel, Session};

/// One sequence through a folder of shards, a position at a step. Its KV cache stays inside Core ML.
pub struct Chain {
    shards: Arc<Shards>,
    sessions: Vec<Box<dyn Session>>,
    /// The hidden state, double-buffered: a shard reads the first array and writes the second, and then they are
    /// swapped.
    hidden: [Array; 2],
    shared: Vec<Array>,
    /// The logit outputs of each shard.
    logits: Vec<Vec<Array>>,
    /// For each position so far, how many layers have cached it.
    depths: Vec<usize>,
    /// Masks multiply, so one value in the cache that is not finite corrupts every later step.
    has_overflowed: bool,
}

struct Shards {
    manifest: Manifest,
    tables: Vec<f16>,
    programs: Vec<Arc<dyn LoadedModel>>,
    info: DeviceInfo,
}

/// What a step starts from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ChainInput<'a> {
    /// A token, which the host embeds.
    Token(u32),
    /// The first layer's input, with any learned position already added.
    Hidden(&'a [f32]),
}

/// What a step gave.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChainStep {
    /// The output of the last layer that ran.
    pub hidden: Vec<f32>,
    /// Empty if only layers were asked for.
    pub logits: Vec<f32>,
    /// The whole step's time.
    pub time: Duration,
    /// Calls to Core ML: one for each shard that ran.
    pub submissions: usize,
    /// Outputs that had to be copied, since they were not written into our buffers.
    pub copied_outputs: usize,
    /// The largest magnitude that any operation gave, or infinity after an overflow. Only the evaluator can tell.
    pub peak: Option<f32>,
}

impl ChainStep {
    /// The first token with the largest logit, if the head ran.
    pub fn top_token(&self) -> Option<usize> {
        let from_last = self.logits.iter().enumerate().rev();
        from_last.max_by(|a, b| a.1.total_cmp(b.1)).map(|(id, _)| id)
    }

    /// False if any value overflowed fp16, as far as the step can tell.
    pub fn is_finite(&self) -> bool {
        self.hidden.iter().chain(&self.logits).chain(&self.peak).all(|value| value.is_finite())
    }
}

impl Chain {
    /// Opens a folder that `export coreml` wrote, with the options of an `ane` device. A shard's `.mlpackage` is
    /// used if it is there, since its hash can be checked, and otherwise its `.mlmodelc`.
    pub fn open(folder: impl AsRef<Path>, options: &DeviceOptions) -> Result<Self> {
        Self::open_on(folder.as_ref(), || engine::open(options))
    }

    fn open_on(folder: &Path, engine: impl FnOnce() -> Result<Arc<dyn Engine>>) -> Result<Self> {
        let (manifest, tables) = Manifest::read(folder)?;
        let find = |shard: &manifest::Shard| {
            let [compiled, package] =
                ["mlmodelc", "mlpackage"].map(|kind| folder.join(format!("{}.{kind}", shard.name)));
            if package.is_dir() {
                manifest::expect_hash(&package, crate::mil::hash_package(&package)?, &shard.hash)?;
            }
            [package, compiled].into_iter().find(|path| path.is_dir()).ok_or_else(|| {
                Error::io(folder, format_args!("the shard {} is missing", shard.name))
            })
        };
        let paths = manifest.shards.iter().map(find).collect::<Result<Vec<_>>>()?;
        let engine = engine()?;
        let programs = paths
            .iter()
            .map(|path| engine.load(path, true).map_err(|error| error.in_file(path)))
            .collect::<Result<_>>()?;
        Self::new(Arc::new(Shards { manifest, tables, programs, info: engine.info() }))
    }

    fn new(shards: Arc<Shards>) -> Result<Self> {
        let manifest = &shards.manifest;
        let channels = |name: &str, size| Array::new(name, &[1, size, 1, 1], false);
        let logits = |shard: &manifest::Shard| {
            (0..)
                .zip(&shard.logits)
                .map(|(part, &size)| channels(&format!("logits_{part}"), size))
                .collect()
        };
        Ok(Self {
            sessions: shards
                .programs
                .iter()
                .map(|program| program.clone().session())
                .collect::<Result<_>>()?,
            hidden: [channels(HIDDEN_IN, manifest.width)?, channels(HIDDEN_OUT, manifest.width)?],
            shared: manifest
                .shared
                .iter()
                .map(|shared| Array::new(&shared.name, &shared.shape, false))
                .collect::<Result<_>>()?,
            logits: manifest.shards.iter().map(logits).collect::<Result<_>>()?,
            depths: Vec::new(),
            has_overflowed: false,
            shards,
        })
    }

    /// Another sequence on the same shards, with an empty cache of its own.
    pub fn fresh(&self) -> Result<Self> {
        Self::new(self.shards.clone())
    }

    /// Replaces the cache by an empty one.
    pub fn reset(&mut self) -> Result<()> {
        *self = self.fresh()?;
        Ok(())
    }

    /// Forgets all but the first `positions`.
    pub fn truncate(&mut self, positions: usize) {
        self.depths.truncate(positions);
    }

    /// The position of the next step.
    pub fn position(&self) -> usize {
        self.depths.len()
    }

    /// The model's layers.
    pub fn layers(&self) -> usize {
        self.shards.manifest.shards.iter().map(|shard| shard.layers).sum()
    }

    /// The length of a hidden state.
    pub fn width(&self) -> usize {
        self.shards.manifest.width
    }

    /// The device that runs the shards.
    pub fn info(&self) -> &DeviceInfo {
        &self.shards.info
    }

    /// Where each operation of each shard is expected to run.
    pub fn placements(&self) -> Result<Vec<Placement>> {
        let mut all = Vec::new();
        for (shard, program) in self.shards.manifest.shards.iter().zip(&self.shards.programs) {
            all.extend(
                program
                    .placements()?
                    .into_iter()
                    .map(|placement| Placement { shard: shard.name.clone(), ..placement }),
            );
        }
        Ok(all)
    }

    /// Runs every layer and the head. After an error the position is unchanged.
    pub fn step(&mut self, input: ChainInput<'_>) -> Result<ChainStep> {
        self.run(input, self.layers(), true)
    }

    /// Runs the first `layers` alone, which must be where a shard ends. Later steps can go no deeper until this one is
    /// forgotten.
    pub fn step_layers(&mut self, input: ChainInput<'_>, layers: usize) -> Result<ChainStep> {
        self.run(input, layers, false)
    }

    fn run(
        &mut self,
        input: ChainInput<'_>,
        layers: usize,
        wants_logits: bool,
    ) -> Result<ChainStep> {
        let start = Instant::now();
        let shards = self.shards.clone();
        let mut step = ChainStep::default();
        let count = self.shards_for(layers)?;
        self.write_inputs(input)?;
        let wanted = if wants_logits { shards.programs.len() } else { count };
        for ((shard, session), logits) in
            shards.manifest.shards.iter().zip(&mut self.sessions).zip(&mut self.logits).take(wanted)
        {
            let [from, to] = &mut self.hidden;
            let has_layers = shard.layers > 0;
            let inputs: Vec<&Array> =
                [&*from].into_iter().chain(self.shared.iter().filter(|_| has_layers)).collect();
            let mut outputs: Vec<&mut Array> =
                has_layers.then_some(&mut *to).into_iter().chain(logits.iter_mut()).collect();
            let stats =
                session.predict(&inputs, &mut outputs).map_err(|error| error.about(&shard.name))?;
            if has_layers {
                std::mem::swap(&mut from.name, &mut to.name);
                std::mem::swap(from, to);
            }
            step.logits.extend(
                logits.iter().filter(|_| wants_logits).flat_map(|part| part.halves().to_f32_vec()),
            );
            step.submissions += 1;
            step.copied_outputs += stats.copied;
            step.peak = stats.peak.map(|peak| peak.max(step.peak.unwrap_or(0.0)));
        }
        self.depths.push(layers);
        self.has_overflowed = self.hidden[0].halves().iter().any(|value| !value.is_finite());
        Ok(ChainStep {
            hidden: self.hidden[0].halves().to_f32_vec(),
            time: start.elapsed(),
            ..step
        })
    }

    /// How many shards hold the first `layers`.
    fn shards_for(&self, layers: usize) -> Result<usize> {
        let context = self.shards.manifest.context;
        let cached = self.depths.last().copied().unwrap_or(layers);
        ensure!(!self.has_overflowed, "an earlier step overflowed fp16; reset the chain");
        ensure!(self.position() < context, "the context of {context} positions is full");
        let mut ends = Vec::new();
        let mut end = 0;
        for shard in self.shards.manifest.shards.iter().take_while(|shard| shard.layers > 0) {
            end += shard.layers;
            ends.push(end);
        }
        let Some(last_shard) = ends.iter().position(|&end| end == layers) else {
            return Err(Error::invalid(format!(
                "no shard ends after {layers} layers; they end after {ends:?}, and smaller shards give more choice"
            )));
        };
        ensure!(
            layers <= cached,
            "earlier positions ran only {cached} layers; reset the chain first"
        );
        Ok(last_shard + 1)
    }

    /// Writes the hidden state and the shared inputs for the next position.
    fn write_inputs(&mut self, input: ChainInput<'_>) -> Result<()> {
        let Shards { manifest, tables, .. } = &*self.shards;
        let position = self.position();
        let row = |lookup: &Lookup, token: usize, width: usize| {
            &tables[lookup.start + width * if lookup.by_token { token } else { position }..]
                [..width]
        };
        let hidden = self.hidden[0].halves_mut();
        match input {
            ChainInput::Token(token) => {
                ensure!(
                    (token as usize) < manifest.vocabulary(),
                    "token id {token} is out of range 0 to {}",
                    manifest.vocabulary() - 1
                );
                hidden.fill(f16::ZERO);
                for lookup in &manifest.embedding {
                    hidden
                        .iter_mut()
                        .zip(row(lookup, token as usize, manifest.width))
                        .for_each(|(sum, &part)| *sum += part);
                }
            }
            ChainInput::Hidden(values) => {
                ensure!(
                    values.len() == hidden.len(),
                    "the hidden state has {} values, not {}",
                    values.len(),
                    hidden.len()
                );
                hidden.convert_from_f32_slice(values);
                ensure!(
                    hidden.iter().all(|value| value.is_finite()),
                    "the hidden state is not finite in fp16"
                );
            }
        }
        for (shared, array) in manifest.shared.iter().zip(&mut self.shared) {
            let to = array.halves_mut();
            let mut ones = |places: std::ops::Range<usize>| {
                to.fill(f16::ZERO);
                to[places].fill(f16::ONE);
            };
            match &shared.source {
                SharedSource::Table(lookup) => to.copy_from_slice(row(lookup, 0, to.len())),
                SharedSource::Seen => ones(0..position + 1),
                SharedSource::Slot => ones(position..position + 1),
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Chain({} shards at position {})", self.sessions.len(), self.position())
    }
}
