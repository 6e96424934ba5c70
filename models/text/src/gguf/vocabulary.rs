//! A GGUF file's tokens, and the parts of a tokenizer that follow from their types and roles.

use std::collections::HashMap;

use isobit_core::Result;
use isobit_formats::ConfigMap;
use serde_json::{Map, Value, json};

use super::TOKENS_KEY;

// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

pub(super) struct Vocabulary<'a> {
    metadata: &'a ConfigMap,
    /// Each token's text, by its id.
    pub(super) tokens: Vec<&'a str>,
    /// The id that each text encodes to. Where tokens have the same text, that is the first.
    pub(super) ids: HashMap<&'a str, usize>,
    /// Each token's type. The list is empty if the file has none.
    types: Vec<i32>,
}

#[derive(Clone, Copy)]
struct Token<'a> {
    id: usize,
    text: &'a str,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn read(metadata: &'a ConfigMap) -> Result<Self> {
        let tokens: Vec<&str> = metadata.require(TOKENS_KEY)?;
        let types = metadata.get("tokenizer.ggml.token_type")?.unwrap_or_default();
        let mut ids = HashMap::with_capacity(tokens.len());
        for (id, &text) in tokens.iter().enumerate() {
            ids.entry(text).or_insert(id);
        }
        Ok(Self { metadata, tokens, ids, types })
    }

    /// The token that the file names for a role such as `bos`, if its id is in the vocabulary.
    fn token_for(&self, role: &str) -> Result<Option<Token<'a>>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let Some(id) = self.metadata.get::<usize>(&key)? else { return Ok(None) };
        Ok(self.tokens.get(id).map(|&text| Token { id, text }))
    }

    fn is_special(&self, id: usize) -> bool {
        matches!(self.types.get(id), Some(&(UNKNOWN | CONTROL)))
    }

    /// The model's `vocab` in `tokenizer.json`.
    pub(super) fn ids_json(&self) -> Value {
        Value::Object(self.ids.iter().map(|(&text, &id)| (text.into(), id.into())).collect())
    }

    /// The `added_tokens` of `tokenizer.json`.
    pub(super) fn added_tokens(&self) -> Value {
        let mut added = Vec::new();
        for (id, (text, &token_type)) in self.tokens.iter().zip(&self.types).enumerate() {
            let is_special = self.is_special(id);
            if is_special || token_type == USER_DEFINED {
                added.push(json!({
                    "id": id, "content": text, "special": is_special,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        Value::Array(added)
    }

    /// The `post_processor` of `tokenizer.json`, which adds BOS and EOS if the file asks for them.
    pub(super) fn post_processor(&self, adds_bos_by_default: bool) -> Result<Value> {
        let adds_bos =
            self.metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos_by_default);
        let adds_eos = self.metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
        let bos = self.token_for("bos")?.filter(|_| adds_bos);
        let eos = self.token_for("eos")?.filter(|_| adds_eos);

        let affix =
            |token: Token<'_>| json!({ "SpecialToken": { "id": token.text, "type_id": 0 } });
        let template = |sequence: &str| {
            let mut pieces = Vec::new();
            pieces.extend(bos.map(affix));
            pieces.push(json!({ "Sequence": { "id": sequence, "type_id": 0 } }));
            pieces.extend(eos.map(affix));
            pieces
        };
        let pair = [template("A"), template("B")].concat();
        let mut special_tokens = Map::new();
        for Token { id, text } in [bos, eos].into_iter().flatten() {
            special_tokens
                .insert(text.into(), json!({ "id": text, "ids": [id], "tokens": [text] }));
        }
        Ok(json!({
            "type": "TemplateProcessing",
            "single": template("A"),
            "pair": pair,
            "special_tokens": special_tokens,
        }))
    }

    /// The contents of `tokenizer_config.json`.
    pub(super) fn tokenizer_config(&self) -> Result<Value> {
        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
        for (role, name) in [("bos", "bos_token"), ("eos", "eos_token")] {
            if let Some(token) = self.token_for(role)? {
                config[name] = token.text.into();
            }
        }
        // Naming a token here makes it special, which an ordinary token such as `!` must not become by being the
        // padding.
        for (role, name) in [("unknown", "unk_token"), ("padding", "pad_token")] {
            if let Some(token) = self.token_for(role)?
                && self.is_special(token.id)
            {
                config[name] = token.text.into();
            }
        }
        Ok(config)
    }
}
