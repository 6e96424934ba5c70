//! Choosing tokens from a step's logits.
//!
//! A step gives the greedy token. Any other choice is made here, by small programs whose settings are inputs, so that no
//! setting compiles the model again.

use std::collections::BTreeMap;

use isobit_core::{DType, Graph, Result, Tensor};
use isobit_ops::Draw;
use isobit_ops::host::random_key;
use isobit_runtime::Instance;

use crate::completion::Sampled;
use crate::lru::Lru;
use crate::{GenerateOptions, Model, TopLogprob, step};

/// A program draws for a power of two rows, up to this.
const MAX_ROWS: usize = 16;
/// Top-k is rounded up to one of these, or to the whole vocabulary.
const SORTED_COUNTS: [usize; 2] = [64, 1024];
const CACHED_INSTANCES: usize = 6;

/// The place in a generation that a row of logits is for.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) options: &'a GenerateOptions,
    pub(crate) prompt: &'a [u32],
    pub(crate) generated: &'a [u32],
}

impl Place<'_> {
    fn is_greedy(&self) -> bool {
        self.options.sampling.settings().0 == 0.0
    }

    fn needs_logits(&self) -> bool {
        let options = self.options;
        options.hash
            || options.top_logprobs > 0
            || !self.is_greedy()
            || options.adjustments.changes_logits()
    }

    fn top_k(&self, vocabulary: usize) -> usize {
        let (_, top_k, _) = self.options.sampling.settings();
        if top_k == 0 { vocabulary } else { top_k.min(vocabulary) }
    }

    /// How many candidates its program sorts, if it sorts any.
    fn sorted(&self, vocabulary: usize) -> Option<usize> {
        let (_, _, top_p) = self.options.sampling.settings();
        let k = self.top_k(vocabulary);
        let count = SORTED_COUNTS.into_iter().find(|&count| count >= k).unwrap_or(vocabulary);
        (k < vocabulary || top_p < 1.0).then_some(count.min(vocabulary))
    }

    fn key(&self) -> [i32; 4] {
        let position = self.prompt.len() + self.generated.len();
        random_key(self.options.seed, self.options.stream, position as u32)
    }

    fn append_adjusted(&self, logits: &[f32], to: &mut Vec<f32>) {
        let start = to.len();
        to.extend(logits);
        self.options.adjustments.apply(&mut to[start..], self.prompt, self.generated);
    }
}

/// What decides a program that draws.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DrawShape {
    rows: usize,
    sorted: Option<usize>,
}

impl DrawShape {
    pub(crate) fn graph(self, vocabulary: usize) -> Result<Graph> {
        let mut g = Graph::new();
        let logits = g.input("logits", DType::F32, [self.rows, vocabulary])?;
        let key = g.input("key", DType::I32, [self.rows, 4])?;
        let mut column = |name, dtype| g.input(name, dtype, [self.rows, 1]);
        let draw = Draw {
            temperature: column("temperature", DType::F32)?,
            sorted: self.sorted,
            top_k: self.sorted.map(|_| column("top_k", DType::I32)).transpose()?,
            weight_limit: self.sorted.map(|_| column("weight_limit", DType::I32)).transpose()?,
            min_p: Some(column("min_p", DType::F32)?),
        };
        let token = draw.add_to(&mut g, logits, key)?;
        g.output("token", token)?;
        Ok(g)
    }
}

/// The outputs of a step with [`Head::Greedy`](step::Head::Greedy).
pub(crate) struct GreedyRows {
    tokens: Tensor,
    logprobs: Tensor,
    logits: Option<Tensor>,
}

impl GreedyRows {
    /// The logits stay on the device unless one of `places` needs them.
    pub(crate) fn read(instance: &Instance, places: &[Place<'_>]) -> Result<Self> {
        let needs_logits = places.iter().any(Place::needs_logits);
        Ok(Self {
            tokens: instance.get("token")?,
            logprobs: instance.get("logprobs")?,
            logits: needs_logits.then(|| instance.get("logits")).transpose()?,
        })
    }
}

pub(crate) struct Sampler {
    model: Model,
    instances: Lru<DrawShape, Instance>,
    adjusted: Vec<f32>,
}

impl Sampler {
    pub(crate) fn new(model: &Model) -> Self {
        Self { model: model.clone(), instances: Lru::new(CACHED_INSTANCES), adjusted: Vec::new() }
    }

    /// Chooses the token for each place, from its row.
    pub(crate) fn choose(
        &mut self,
        greedy: &GreedyRows,
        places: &[Place<'_>],
    ) -> Result<Vec<Sampled>> {
        let ids = greedy.tokens.values::<i32>()?.iter();
        let mut chosen: Vec<Sampled> = ids
            .zip(greedy.logprobs.values::<f32>()?)
            .map(|(&id, &logprob)| Sampled { id: id as u32, logprob, ..Sampled::default() })
            .collect();
        let Some(logits) = &greedy.logits else { return Ok(chosen) };
        let rows: Vec<&[f32]> = logits.values()?.chunks(self.model.vocabulary()).collect();
        let tokens = self.tokens(&rows, places, &chosen)?;

        for (((sampled, token), logits), place) in
            chosen.iter_mut().zip(tokens).zip(rows).zip(places)
        {
            // `log_softmax` is `(x - max) - log(sum)`, and the greedy token's is `0 - log(sum)`.
            let (largest, offset) = (logits[sampled.id as usize], sampled.logprob);
            let logprob = |id: u32| (logits[id as usize] - largest) + offset;
            let top = likeliest(logits, place.options.top_logprobs).into_iter();
            *sampled = Sampled {
                id: token,
                logprob: logprob(token),
                logits_hash: place.options.hash.then(|| step::row_hash(logits)).transpose()?,
                top: top.map(|id| TopLogprob { id, logprob: logprob(id) }).collect(),
            };
        }
        Ok(chosen)
    }

    fn tokens(
        &mut self,
        rows: &[&[f32]],
        places: &[Place<'_>],
        greedy: &[Sampled],
    ) -> Result<Vec<u32>> {
        let mut tokens: Vec<u32> = greedy.iter().map(|sampled| sampled.id).collect();
        let mut to_draw = BTreeMap::<Option<usize>, Vec<usize>>::new();
        // Logits that are not finite end their generation, whatever is drawn.
        for row in (0..rows.len()).filter(|&row| !greedy[row].logprob.is_nan()) {
            let place = &places[row];
            if !place.is_greedy() {
                to_draw.entry(place.sorted(self.model.vocabulary())).or_default().push(row);
            } else if place.options.adjustments.changes_logits() {
                self.adjusted.clear();
                place.append_adjusted(rows[row], &mut self.adjusted);
                tokens[row] = likeliest(&self.adjusted, 1)[0];
            }
        }
        for (sorted, mut waiting) in to_draw {
            while !waiting.is_empty() {
                let count = MAX_ROWS.min(1 << waiting.len().ilog2());
                let group = waiting.split_off(waiting.len() - count);
                self.adjusted.clear();
                for &row in &group {
                    places[row].append_adjusted(rows[row], &mut self.adjusted);
                }
                let places: Vec<Place<'_>> = group.iter().map(|&row| places[row]).collect();
                let drawn = self.draw(DrawShape { rows: count, sorted }, &places)?;
                for (&row, &token) in group.iter().zip(drawn.values::<i32>()?) {
                    tokens[row] = token as u32;
                }
            }
        }
        Ok(tokens)
    }

    /// Draws from the adjusted logits.
    fn draw(&mut self, shape: DrawShape, places: &[Place<'_>]) -> Result<Tensor> {
        fn column<T>(places: &[Place<'_>], value: impl Fn(&Place<'_>) -> T) -> Vec<T> {
            places.iter().map(value).collect()
        }
        let model = &self.model;
        let instance =
            self.instances.get_or_insert(shape, |&shape| model.draw_program(shape)?.instance())?;
        let settings = |place: &Place<'_>| place.options.sampling.settings();
        instance.set_values("logits", &self.adjusted)?;
        instance.set_values("key", column(places, |place| place.key()).as_flattened())?;
        instance.set_values("temperature", &column(places, |place| settings(place).0))?;
        instance.set_values("min_p", &column(places, |place| place.options.adjustments.min_p))?;
        if shape.sorted.is_some() {
            let top_k = column(places, |place| place.top_k(model.vocabulary()) as i32);
            instance.set_values("top_k", &top_k)?;
            let limits = column(places, |place| Draw::weight_limit(settings(place).2));
            instance.set_values("weight_limit", &limits)?;
        }
        instance.step()?;
        instance.get("token")
    }
}

/// The ids of the `count` largest logits, in rule 7's order.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = Vec::new();
    if count == 0 {
        return ids;
    }
    for (id, logit) in logits.iter().enumerate() {
        let stays_ahead = |&other: &u32| logits[other as usize].total_cmp(logit).is_ge();
        if ids.len() < count || !stays_ahead(&ids[count - 1]) {
            ids.insert(ids.partition_point(stays_ahead), id as u32);
            ids.truncate(count);
        }
    }
    ids
}
