//! The scheduler: continuous batching of any number of prompts over one paged KV cache.
//!
//! Each step has a row for every prompt that is decoding, and then a chunk of those that are still being read, oldest first.
//! A prompt starts when the cache has room for it. If one that is running needs a page and there is none, the youngest gives
//! up its pages and waits, and later reads its tokens again. None of this changes a bit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use isobit_core::{Result, ensure};

use crate::cache::{Cache, Turn, rows_to_take};
use crate::pages::Sequence;
use crate::sampler::Sampler;
use crate::{Completion, GenerateOptions, Model, Token};

const MAX_WIDTH: usize = 256;
const DEFAULT_CACHE_BYTES: u64 = 4 << 30;
/// Prefill fills a step of several prompts to this many rows, which bounds how long one waits for another.
const SHARED_STEP_ROWS: usize = 128;
/// It gets this many rows, though, however many prompts are decoding.
const MIN_PREFILL_ROWS: usize = 64;
/// A prompt waits for another to finish reading their common prefix if that saves more rows than this.
const ROWS_WORTH_WAITING: usize = 16;

/// An iterator over the tokens of several prompts, each with its prompt's number. Each prompt gets the bits that it
/// gets alone.
///
/// Prompts start in the order in which they were added, and a prefix that several have is read once. An error ends only the
/// prompts that it is reported for.
pub struct Batch {
    cache: Cache,
    sampler: Sampler,
    width: usize,
    /// The prompts that have been added and not removed, by number.
    completions: BTreeMap<usize, Completion>,
    next_number: usize,
    waiting: BTreeSet<usize>,
    running: BTreeMap<usize, Sequence>,
    /// Tokens that have been computed, and not given out yet.
    ready: VecDeque<(usize, Result<Token>)>,
    totals: BatchStatus,
}

/// What a batch is doing, and what it has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchStatus {
    /// The prompts that have pages.
    pub running: usize,
    /// The prompts that wait for their turn or for pages.
    pub waiting: usize,
    /// The pages that the cache can hold.
    pub pages: usize,
    /// Those that running prompts hold.
    pub pages_in_use: usize,
    /// Those that are kept in case their prefix comes again.
    pub pages_idle: usize,
    /// The steps so far.
    pub steps: u64,
    /// The tokens that have gone through the model, for prefill or for decoding.
    pub tokens_read: u64,
    /// The tokens that were found in the cache instead.
    pub tokens_reused: u64,
    /// The tokens that have been generated.
    pub tokens_generated: u64,
    /// The times that an idle page was taken for other tokens.
    pub evictions: u64,
    /// The times that a running prompt gave up its pages.
    pub preemptions: u64,
}

/// The rows that each prompt has in a step, by its number.
#[derive(Default)]
struct Plan {
    turns: BTreeMap<usize, usize>,
    rows: usize,
}

impl Plan {
    fn add(&mut self, number: usize, rows: usize) {
        self.turns.insert(number, rows);
        self.rows += rows;
    }
}

impl Model {
    /// An empty batch that runs up to `width` prompts at a time, within the model's
    /// [budget for a cache](crate::ModelOptions::cache_bytes).
    pub fn batch(&self, width: usize) -> Result<Batch> {
        ensure!(
            (1..=MAX_WIDTH).contains(&width),
            "a batch must decode from 1 to {MAX_WIDTH} prompts at a time, not {width}"
        );
        let width = width.min(self.decoder().limits().sequences);
        Ok(Batch {
            cache: Cache::new(self, self.cache_pages(width)?),
            sampler: Sampler::new(self),
            width,
            completions: BTreeMap::new(),
            next_number: 0,
            waiting: BTreeSet::new(),
            running: BTreeMap::new(),
            ready: VecDeque::new(),
            totals: BatchStatus::default(),
        })
    }

    /// A cache holds at least one context, so the oldest prompt can always go on.
    fn cache_pages(&self, width: usize) -> Result<usize> {
        let config = self.config();
        let page_len = self.decoder().limits().page_len;
        let page_floats = page_len * config.kv_heads * config.head_dim;
        let page_bytes = (2 * config.layers * page_floats * size_of::<f32>()) as u64;
        let least = self.context().div_ceil(page_len);
        let pages = match self.options().cache_bytes {
            None => (DEFAULT_CACHE_BYTES / page_bytes).min((width * least) as u64),
            Some(bytes) => {
                let needed = least as u64 * page_bytes;
                ensure!(
                    bytes >= needed,
                    "a context of {} tokens needs {} MiB of KV cache; allow that much, or shorten the context",
                    self.context(),
                    needed.div_ceil(1 << 20)
                );
                bytes / page_bytes
            }
        };
        // A layer's keys are one tensor, which also has a spare page.
        let most = (i32::MAX as usize / page_floats).saturating_sub(1);
        Ok((pages.min(most as u64) as usize).max(least))
    }
}

impl Batch {
    /// Adds a prompt, at any time, and gives its number.
    pub fn add(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<usize> {
        Ok(self.add_completion(Completion::new(&self.cache.model, prompt, options)?))
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn model(&self) -> &Model {
        &self.cache.model
    }

    /// [`Self::add`], for a new completion of the batch's model.
    #[doc(hidden)]
    pub fn add_completion(&mut self, completion: Completion) -> usize {
        let number = self.next_number;
        self.next_number += 1;
        if completion.stop().is_none() {
            self.waiting.insert(number);
        }
        self.completions.insert(number, completion);
        number
    }

    /// A prompt, with what has been computed for it. Its tokens may be ahead of the iterator.
    pub fn completion(&self, number: usize) -> Option<&Completion> {
        self.completions.get(&number)
    }

    /// Takes a prompt out, whether or not it has ended, and frees its pages. Until then the batch keeps it.
    pub fn remove(&mut self, number: usize) -> Option<Completion> {
        self.waiting.remove(&number);
        self.stop_running(number);
        self.completions.remove(&number)
    }

    /// Lets past prefixes fill the whole budget. Otherwise they get only as many pages as prompts have ever held at once.
    pub fn keep_prefixes(&mut self) {
        self.cache.pool.fills_with_idle = true;
    }

    /// For prompts from several users. A prefix is then shared only by whole pages, or by a prompt that repeats or continues
    /// all of another, so a guess at another's prompt is confirmed only if it is right up to such an end.
    pub fn guard_prompts(&mut self) {
        self.cache.pool.shares_only_to_ends = true;
    }

    /// Compiles all that a step could need, so that no prompt waits for the compiler. A backend with no kernels for the paged
    /// ops still compiles as it goes.
    pub fn warm_up(&mut self) -> Result<()> {
        self.cache.warm_up()?;
        self.sampler.warm_up()
    }

    /// What it is doing, and what it has done.
    pub fn status(&self) -> BatchStatus {
        let pool = &self.cache.pool;
        BatchStatus {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: pool.capacity(),
            pages_in_use: pool.in_use(),
            pages_idle: pool.idle(),
            evictions: pool.evictions(),
            ..self.totals
        }
    }

    /// Runs to the end or to the first error, and gives the prompts that it holds, in order.
    pub fn finish(mut self) -> Result<Vec<Completion>> {
        for (number, token) in &mut self {
            token.map_err(|error| error.about(format_args!("prompt {number}")))?;
        }
        Ok(self.completions.into_values().collect())
    }

    /// Runs one step, and gives every token that has not been given out. A step of prefill may have none.
    pub fn step(&mut self) -> Vec<(usize, Result<Token>)> {
        self.advance();
        self.ready.drain(..).collect()
    }

    fn advance(&mut self) {
        self.retire_ended();
        self.cache.clear_if_stale(self.running.values_mut());
        self.make_room();
        let plan = self.plan();
        if plan.rows > 0 {
            self.run(&plan);
            self.retire_ended();
        }
    }

    fn stop_running(&mut self, number: usize) {
        if let Some(mut sequence) = self.running.remove(&number) {
            self.cache.pool.close(&mut sequence);
        }
    }

    fn retire_ended(&mut self) {
        self.running.retain(|number, sequence| {
            let has_ended = self.completions.get_mut(number).is_none_or(Completion::has_ended);
            if has_ended {
                self.cache.pool.close(sequence);
            }
            !has_ended
        });
    }

    /// Gives each running prompt pages for all its tokens, at the cost of the youngest.
    fn make_room(&mut self) {
        for number in Vec::from_iter(self.running.keys().copied()) {
            let len = self.completions[&number].inputs().len();
            while let Some(sequence) = self.running.get_mut(&number)
                && !self.cache.pool.reserve(sequence, len)
                && let Some(&youngest) = self.running.keys().next_back()
            {
                self.stop_running(youngest);
                self.waiting.insert(youngest);
                self.totals.preemptions += 1;
            }
        }
    }

    /// The tokens that a running prompt has yet to put through the model.
    fn pending(&self, number: usize) -> usize {
        self.completions[&number].inputs().len() - self.running[&number].len()
    }

    fn plan(&mut self) -> Plan {
        let (decoding, reading): (Vec<usize>, Vec<usize>) =
            self.running.keys().partition(|&&number| self.pending(number) == 1);
        let mut plan = Plan::default();
        decoding.iter().for_each(|&number| plan.add(number, 1));

        let max_rows = self.cache.limits.rows;
        let shared_rows = SHARED_STEP_ROWS.max(plan.rows + MIN_PREFILL_ROWS).min(max_rows);
        let mut reading = reading.into_iter();
        while plan.rows < shared_rows
            && let Some(number) = reading.next().or_else(|| self.admit())
        {
            let limit = if plan.rows == 0 { max_rows } else { shared_rows };
            let wanted = limit.min(plan.rows + self.pending(number));
            let taken = rows_to_take(wanted);
            let total = if taken > plan.rows { taken } else { wanted };
            plan.add(number, total - plan.rows);
            if total < wanted {
                break;
            }
        }
        plan
    }

    /// Starts the prompt whose turn it is, if it can start now.
    fn admit(&mut self) -> Option<usize> {
        while self.running.len() < self.width {
            let number = *self.waiting.first()?;
            let has_ended = self.completions.get_mut(&number)?.has_ended();
            if !has_ended && self.is_prefix_being_read(&self.completions[&number]) {
                return None;
            }
            let completion = self.completions.get_mut(&number)?;
            let opened = if has_ended { Ok(None) } else { self.cache.open(completion) };
            match opened {
                Ok(None) if has_ended => {}
                Ok(None) => return None,
                Ok(Some(sequence)) => {
                    if completion.tokens().is_empty() {
                        completion.cached_tokens = sequence.len();
                    }
                    self.totals.tokens_reused += sequence.len() as u64;
                    self.running.insert(number, sequence);
                    return self.waiting.pop_first();
                }
                Err(error) => {
                    completion.fail();
                    self.ready.push_back((number, Err(error)));
                }
            }
            self.waiting.remove(&number);
        }
        None
    }

    fn is_prefix_being_read(&self, completion: &Completion) -> bool {
        self.running.iter().any(|(number, sequence)| {
            let other = &self.completions[number];
            let common = self.cache.pool.would_share(other.inputs(), completion.reusable());
            self.pending(*number) > 1
                && other.options().cache_scope == completion.options().cache_scope
                && common > sequence.len().max(other.cached_tokens + ROWS_WORTH_WAITING)
        })
    }

    fn run(&mut self, plan: &Plan) {
        // Both maps lend out many values at once only by iteration, so the completions leave theirs for the step.
        let rows = &plan.turns;
        let mut completions: Vec<(usize, Completion)> =
            rows.keys().filter_map(|number| self.completions.remove_entry(number)).collect();
        let sequences = self.running.iter_mut().filter(|(number, _)| rows.contains_key(number));
        let turns = sequences.zip(&mut completions).map(|((number, sequence), (_, completion))| {
            Turn { sequence, completion, rows: rows[number] }
        });

        for (turn, token) in self.cache.advance(&mut self.sampler, turns.collect()) {
            self.totals.tokens_generated += u64::from(token.is_ok());
            self.ready.push_back((completions[turn].0, token));
        }
        self.completions.extend(completions);
        self.totals.steps += 1;
        self.totals.tokens_read += plan.rows as u64;
    }
}

impl Iterator for Batch {
    type Item = (usize, Result<Token>);

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && !(self.running.is_empty() && self.waiting.is_empty()) {
            self.advance();
        }
        self.ready.pop_front()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batch({} prompts, {} at a time)", self.completions.len(), self.width)
    }
}
