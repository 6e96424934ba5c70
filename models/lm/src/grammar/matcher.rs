//! The calls into `llguidance`.

use std::sync::Arc;

use isobit_core::{Error, ErrorKind, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, ParserFactory};

use crate::{Model, RawJson};

/// Each state takes up to 2 KB, for as long as its answer runs.
const MAX_LEXER_STATES: usize = 50_000;
/// The library compiles a schema by recursion through its references and its properties. This much stack takes the deepest
/// schema that is allowed, and only the part that is used costs memory.
const COMPILER_STACK_BYTES: usize = 512 << 20;

fn failed(error: impl std::fmt::Display) -> Error {
    // Later lines are a backtrace or the parser's state.
    Error::invalid(format!("{error:#}").lines().next().unwrap_or_default())
}

/// A model's tokens as a trie.
pub(crate) struct Vocabulary {
    factory: ParserFactory,
    tokens: usize,
}

impl Vocabulary {
    pub(crate) fn new(model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer();
        let tokens = model.vocabulary();
        let special = || vec![TokTrie::SPECIAL_TOKEN_MARKER, b'?'];
        let bytes = |id| {
            if tokenizer.special_tokens().contains(id) {
                special()
            } else {
                tokenizer.token_bytes(id)
            }
        };
        // Each generation has stop tokens of its own, so the trie's end token is one that the model does not have.
        let words: Vec<Vec<u8>> = (0..tokens as u32).map(bytes).chain([special()]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, tokens as u32), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(failed)?;
        let limits = factory.quiet().limits_mut();
        limits.max_lexer_states = MAX_LEXER_STATES;
        limits.verbose_errors = false;
        Ok(Self { factory, tokens })
    }
}

pub(super) struct Matcher {
    inner: llguidance::Matcher,
    tokens: usize,
}

/// The library's own clones share a lexer, so one answer could use up another's limits.
impl Clone for Matcher {
    fn clone(&self) -> Self {
        Self { inner: self.inner.deep_clone(), tokens: self.tokens }
    }
}

impl Matcher {
    pub(super) fn new(vocabulary: &Vocabulary, schema: &RawJson) -> Result<Self> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || Self::compile(vocabulary, schema)).map_err(
                |error| {
                    Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
                        .with_source(error)
                },
            )?;
            thread.join().unwrap_or_else(|_| Err(Error::invalid("it could not be compiled")))
        })
    }

    fn compile(vocabulary: &Vocabulary, schema: &RawJson) -> Result<Self> {
        let mut schema: serde_json::Value =
            serde_json::from_str(schema.as_str()).map_err(failed)?;
        if schema.get("x-guidance").is_none() {
            // A small model that may write any white space often writes nothing else.
            let layout = JsonCompileOptions {
                item_separator: ", ?".into(),
                key_separator: ": ?".into(),
                whitespace_flexible: false,
                ..JsonCompileOptions::default()
            };
            layout.apply_to(&mut schema);
        }
        let parser = vocabulary.factory.create_parser(TopLevelGrammar::from_json_schema(schema));
        let mut inner = llguidance::Matcher::new(Ok(parser.map_err(failed)?));
        match inner.grammar_warnings().first() {
            Some(warning) => Err(failed(warning)),
            None => Ok(Self { inner, tokens: vocabulary.tokens }),
        }
    }

    /// Says whether nothing can follow the token.
    pub(super) fn push(&mut self, id: u32) -> Result<bool> {
        self.inner.consume_token(id).map_err(failed)?;
        Ok(self.inner.is_stopped())
    }

    /// The words of the mask, and whether the text may end here.
    pub(super) fn allowed(&mut self) -> Result<(Vec<u32>, bool)> {
        let mut mask = self.inner.compute_mask_or_eos().map_err(failed)?;
        let may_end = mask.is_allowed(self.tokens as u32);
        mask.disallow_token(self.tokens as u32);
        Ok((mask.as_slice()[..self.tokens.div_ceil(32)].to_vec(), may_end))
    }
}
