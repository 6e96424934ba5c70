//! A KV cache on a device with the record of its pages, and the steps that extend its sequences.

use isobit_core::Result;

use crate::decoder::{KvCache, Limits, NewTokens};
use crate::graph_decoder::{STEP_ROWS, padded};
use crate::logits::{HeadOutputs, Logits};
use crate::pages::{PagePool, Sequence};
use crate::sampler::Sampler;
use crate::{Completion, Model, Token};

/// Padding a step by more rows than this costs more than another pass over the weights.
const MAX_PADDING: usize = 16;

/// How many of `rows` that are waiting to put in a step.
pub(crate) fn rows_to_take(rows: usize) -> usize {
    if padded(&STEP_ROWS, rows) - rows <= MAX_PADDING {
        return rows;
    }
    STEP_ROWS.into_iter().rfind(|&size| size <= rows).unwrap_or(rows)
}

pub(crate) struct Cache {
    pub(crate) model: Model,
    pub(crate) limits: Limits,
    pub(crate) pool: PagePool,
    /// Made when it is first needed.
    device: Option<Box<dyn KvCache>>,
    /// The revision of the weights that filled the cache.
    revision: u64,
}

/// One sequence's part of a step. The sequence must have room for it.
pub(crate) struct Extension<'a> {
    pub(crate) sequence: &'a mut Sequence,
    pub(crate) tokens: Vec<u32>,
    /// The first position whose logits are wanted.
    pub(crate) first_output: usize,
}

/// The logits after the token at a position of the step's sequence number `extension`.
pub(crate) struct Output<'a> {
    pub(crate) extension: usize,
    pub(crate) position: usize,
    pub(crate) logits: Logits<'a>,
}

/// One completion's part of a step: its next `rows` tokens that are not cached.
pub(crate) struct Turn<'a> {
    pub(crate) sequence: &'a mut Sequence,
    pub(crate) completion: &'a mut Completion,
    pub(crate) rows: usize,
}

impl Cache {
    pub(crate) fn new(model: &Model, pages: usize) -> Self {
        let limits = model.decoder().limits();
        Self {
            model: model.clone(),
            limits,
            pool: PagePool::new(pages, limits.page_len, limits.can_copy_pages),
            device: None,
            revision: model.revision(),
        }
    }

    fn device(&mut self) -> Result<(&mut dyn KvCache, &Model)> {
        let device = match &mut self.device {
            Some(device) => device,
            none => none.insert(self.model.decoder().new_cache(&self.model, self.pool.capacity())?),
        };
        Ok((&mut **device, &self.model))
    }

    pub(crate) fn warm_up(&mut self) -> Result<()> {
        let (device, model) = self.device()?;
        device.warm_up(model)
    }

    /// Empties the cache, whose open sequences are given, if the weights have changed since it was filled.
    pub(crate) fn clear_if_stale<'a>(&mut self, open: impl IntoIterator<Item = &'a mut Sequence>) {
        let revision = self.model.revision();
        if self.revision != revision {
            self.revision = revision;
            self.clear(open);
        }
    }

    /// Empties some sequences, and forgets every page that no other uses.
    pub(crate) fn clear<'a>(&mut self, sequences: impl IntoIterator<Item = &'a mut Sequence>) {
        for sequence in sequences {
            self.pool.close(sequence);
        }
        self.pool.forget_idle();
    }

    /// A sequence for a completion, with whatever it can reuse. `None` if there is no room for it now.
    pub(crate) fn open(&mut self, completion: &Completion) -> Result<Option<Sequence>> {
        let scope = completion.options().cache_scope;
        let opened = self.pool.open(scope, completion.reusable(), completion.inputs().len());
        let Some((mut sequence, copy)) = opened else { return Ok(None) };
        if let Some(copy) = copy {
            let copied = self
                .device()
                .and_then(|(device, model)| device.copy_page(model, copy.from, copy.to));
            copied.inspect_err(|_| self.clear([&mut sequence]))?;
        }
        Ok(Some(sequence))
    }

    /// Runs a step, and passes the logits that are wanted to `on_outputs`, in order and a few at a time. Their values stay on
    /// the device unless `needs_values`.
    ///
    /// After an error, the sequences are empty.
    pub(crate) fn step(
        &mut self,
        extensions: &mut [Extension<'_>],
        needs_values: bool,
        on_outputs: &mut dyn FnMut(&[Output<'_>]) -> Result<()>,
    ) -> Result<()> {
        if let Err(error) = self.run(extensions, needs_values, on_outputs) {
            self.clear(extensions.iter_mut().map(|extension| &mut *extension.sequence));
            return Err(error);
        }
        for extension in extensions {
            self.pool.commit(extension.sequence, &extension.tokens);
        }
        Ok(())
    }

    fn run(
        &mut self,
        extensions: &[Extension<'_>],
        needs_values: bool,
        on_outputs: &mut dyn FnMut(&[Output<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut sequences = Vec::new();
        let mut places = Vec::new();
        for (number, Extension { sequence, tokens, first_output }) in extensions.iter().enumerate()
        {
            let start = sequence.len();
            let outputs = start.max(*first_output)..start + tokens.len();
            sequences.push(NewTokens {
                pages: sequence.pages(),
                start,
                tokens,
                outputs: outputs.len(),
            });
            places.extend(outputs.map(|position| (number, position)));
        }
        let mut places = places.into_iter();
        let revision = self.revision;
        let (device, model) = self.device()?;
        device.step(model, &sequences, &mut |instance, rows| {
            model.expect_revision(revision)?;
            let head = HeadOutputs::read(instance, needs_values)?;
            let mut outputs = Vec::new();
            for (row, (extension, position)) in (0..rows).zip(&mut places) {
                outputs.push(Output { extension, position, logits: head.row(row)? });
            }
            on_outputs(&outputs)
        })?;
        model.expect_revision(revision)
    }

    /// Runs a step of some completions. Gives the token of each that got one, or the error that ends it, by its place in
    /// `turns`.
    pub(crate) fn advance(
        &mut self,
        sampler: &mut Sampler,
        turns: Vec<Turn<'_>>,
    ) -> Vec<(usize, Result<Token>)> {
        let mut extensions = Vec::new();
        let mut completions = Vec::new();
        for Turn { sequence, completion, rows } in turns {
            let tokens = completion.inputs()[sequence.len()..][..rows].to_vec();
            extensions.push(Extension {
                sequence,
                tokens,
                first_output: completion.reusable().len(),
            });
            completions.push(completion);
        }
        let needs_values = completions.iter().any(|completion| completion.needs_logits());
        let context = self.model.context();
        let mut results = Vec::new();
        let stepped = self.step(&mut extensions, needs_values, &mut |outputs| {
            let mut last_rows = Vec::new();
            for output in outputs {
                let completion = &mut completions[output.extension];
                if completion.stop().is_some() {
                    continue;
                }
                if output.position + 1 == completion.sequence().len() {
                    last_rows.push(output);
                } else if let Err(error) = completion.score_prompt(output.logits) {
                    completion.fail();
                    results.push((output.extension, Err(error)));
                }
            }
            let choices: Vec<_> = last_rows
                .iter()
                .map(|output| (completions[output.extension].next_place(), output.logits))
                .collect();
            for (output, token) in last_rows.iter().zip(sampler.choose(&choices)?) {
                let completion = &mut completions[output.extension];
                let token = completion.push(token, output.logits, context);
                results.push((output.extension, token.inspect_err(|_| completion.fail())));
            }
            Ok(())
        });
        if let Err(error) = stepped {
            for (number, completion) in completions.iter_mut().enumerate() {
                if completion.stop().is_none() {
                    completion.fail();
                    results.push((number, Err(error.clone())));
                }
            }
        }
        results
    }
}
