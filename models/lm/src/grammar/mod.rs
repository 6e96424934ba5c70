//! Holding an answer to a JSON Schema, by masking the tokens that could not lead to a valid value.
//!
//! `llguidance` computes the masks. They may change with its version, so a receipt has the hash of each.

#[cfg_attr(not(feature = "json-schema"), path = "absent.rs")]
mod matcher;

use isobit_core::{Hash, Hasher, Result, ensure};
use isobit_formats::json::Json;

use self::matcher::Matcher;
pub(crate) use self::matcher::Vocabulary;
use crate::{Model, RawJson};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// The most entries under all uses of these keywords, whose cost grows faster than their number.
const MAX_ENTRIES: [(&str, usize); 3] =
    [("properties", 2000), ("required", 2000), ("patternProperties", 32)];
/// A schema with none of these at its top allows nearly anything.
const SHAPING_KEYWORDS: [&str; 9] =
    ["type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"];

/// Finds what is wrong with a schema without a model.
pub(crate) fn check(schema: &RawJson) -> Result<()> {
    ensure!(
        schema.as_str().len() <= MAX_SCHEMA_BYTES,
        "it has over {} KiB",
        MAX_SCHEMA_BYTES >> 10
    );
    let schema = Json::parse(schema.as_str())?;
    ensure!(matches!(schema, Json::Object(_)), "it must be an object");
    ensure!(
        schema.is_blank() || SHAPING_KEYWORDS.iter().any(|keyword| schema.get(keyword).is_some()),
        r#"it has no `type`, nor another keyword that shapes a value; give the schema itself, such as {{"type": "boolean"}}"#
    );
    for (keyword, most) in MAX_ENTRIES {
        ensure!(count_entries(&schema, keyword) <= most, "it has over {most} `{keyword}` in all");
    }
    Ok(())
}

fn count_entries(json: &Json, keyword: &str) -> usize {
    match json {
        Json::Array(items) => items.iter().map(|item| count_entries(item, keyword)).sum(),
        Json::Object(fields) => {
            let own = match json.get(keyword) {
                Some(Json::Array(items)) => items.len(),
                Some(Json::Object(entries)) => entries.0.len(),
                _ => 0,
            };
            own + fields.0.iter().map(|(_, value)| count_entries(value, keyword)).sum::<usize>()
        }
        _ => 0,
    }
}

/// A bit for each token, which is set if the token is allowed. Token `i` is bit `i % 32` of word `i / 32`.
#[derive(Clone)]
pub(crate) struct Mask(Vec<u32>);

impl Mask {
    fn allows(&self, id: usize) -> bool {
        self.0[id / 32] >> (id % 32) & 1 == 1
    }

    pub(crate) fn apply(&self, logits: &mut [f32]) {
        for (id, logit) in logits.iter_mut().enumerate() {
            if !self.allows(id) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    pub(crate) fn hash(&self) -> Hash {
        Hasher::default().bytes(bytemuck::cast_slice(&self.0)).finish()
    }
}

/// How far an answer has come in its schema.
#[derive(Clone)]
pub(crate) struct Grammar {
    matcher: Matcher,
    /// They are allowed just where the text so far is a valid value, as a number is that could go on.
    stop_tokens: Vec<u32>,
    mask: Mask,
}

impl Grammar {
    pub(crate) fn new(model: &Model, schema: &RawJson, stop_tokens: Vec<u32>) -> Result<Self> {
        let matcher = Matcher::new(model.grammar_vocabulary()?, schema)?;
        let mut grammar = Self { matcher, stop_tokens, mask: Mask(Vec::new()) };
        grammar.update_mask()?;
        Ok(grammar)
    }

    /// The tokens that may come next.
    pub(crate) fn mask(&self) -> &Mask {
        &self.mask
    }

    /// Takes the next token, and says whether nothing can follow it.
    pub(crate) fn push(&mut self, id: u32) -> Result<bool> {
        let is_complete = self.matcher.push(id)?;
        if !is_complete {
            self.update_mask()?;
        }
        Ok(is_complete)
    }

    fn update_mask(&mut self) -> Result<()> {
        let (mut words, may_end) = self.matcher.allowed()?;
        for &id in &self.stop_tokens {
            let word = &mut words[id as usize / 32];
            *word = *word & !(1 << (id % 32)) | u32::from(may_end) << (id % 32);
        }
        ensure!(
            words.iter().any(|&word| word != 0),
            "no token of the model can continue the value"
        );
        self.mask = Mask(words);
        Ok(())
    }
}
