//! Choosing tokens from a step's logits.
//!
//! A step gives the greedy token. Any other choice is made here, by small programs whose settings are inputs, so that no
//! setting compiles the model again.

use std::collections::BTreeMap;

use isobit_core::{DType, Graph, Result, Tensor};
use isobit_ops::Draw;
use isobit_ops::host::random_key;
use isobit_runtime::Instance;

use crate::grammar::Mask;
use crate::logits::{Logits, likeliest};
use crate::lru::Lru;
use crate::{GenerateOptions, Model};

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
    /// The tokens that a schema allows there.
    pub(crate) mask: Option<&'a Mask>,
}

impl Place<'_> {
    fn is_greedy(&self) -> bool {
        self.options.sampling.settings().0 == 0.0
    }

    fn changes_logits(&self) -> bool {
        self.options.adjustments.changes_logits() || self.mask.is_some()
    }

    /// Whether the choice can be other than the step's greedy token.
    pub(crate) fn needs_logits(&self) -> bool {
        !self.is_greedy() || self.changes_logits()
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
        if let Some(mask) = self.mask {
            mask.apply(&mut to[start..]);
        }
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

pub(crate) struct Sampler {
    model: Model,
    instances: Lru<DrawShape, Instance>,
    adjusted: Vec<f32>,
}

impl Sampler {
    pub(crate) fn new(model: &Model) -> Self {
        Self { model: model.clone(), instances: Lru::new(CACHED_INSTANCES), adjusted: Vec::new() }
    }

    /// Readies every program that draws, and keeps them.
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        let vocabulary = self.model.vocabulary();
        let counts = SORTED_COUNTS.into_iter().chain([vocabulary]);
        let mut shapes = Vec::new();
        for sorted in counts.map(|count| Some(count.min(vocabulary))).chain([None]) {
            shapes
                .extend((0..=MAX_ROWS.ilog2()).map(|power| DrawShape { rows: 1 << power, sorted }));
        }
        self.instances = Lru::new(shapes.len());
        shapes
            .into_iter()
            .try_for_each(|shape| instance(&mut self.instances, &self.model, shape).map(drop))
    }

    /// Chooses the token for each place, from its logits.
    pub(crate) fn choose(&mut self, choices: &[(Place<'_>, Logits<'_>)]) -> Result<Vec<u32>> {
        let mut tokens: Vec<u32> = choices.iter().map(|(_, logits)| logits.greedy).collect();
        let mut to_draw = BTreeMap::<Option<usize>, Vec<usize>>::new();
        for (row, (place, logits)) in choices.iter().enumerate() {
            // Logits that are not finite end their generation, whatever is drawn.
            if !logits.is_finite() {
                continue;
            }
            if !place.is_greedy() {
                to_draw.entry(place.sorted(self.model.vocabulary())).or_default().push(row);
            } else if place.changes_logits() {
                self.adjusted.clear();
                place.append_adjusted(logits.values, &mut self.adjusted);
                tokens[row] = likeliest(&self.adjusted, 1)[0];
            }
        }
        for (sorted, mut waiting) in to_draw {
            while !waiting.is_empty() {
                let count = MAX_ROWS.min(1 << waiting.len().ilog2());
                let group = waiting.split_off(waiting.len() - count);
                self.adjusted.clear();
                for &row in &group {
                    let (place, logits) = &choices[row];
                    place.append_adjusted(logits.values, &mut self.adjusted);
                }
                let places: Vec<Place<'_>> = group.iter().map(|&row| choices[row].0).collect();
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
        let instance = instance(&mut self.instances, model, shape)?;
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

fn instance<'a>(
    instances: &'a mut Lru<DrawShape, Instance>,
    model: &Model,
    shape: DrawShape,
) -> Result<&'a mut Instance> {
    instances.get_or_insert(shape, |&shape| model.draw_program(shape)?.instance())
}
