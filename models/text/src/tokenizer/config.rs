//! What `tokenizer_config.json` changes in a vocabulary, as `transformers` reads it: the pre-tokenizer, the added
//! tokens and the affixes. Older folders keep part of this in `special_tokens_map.json` and `added_tokens.json`.

use std::collections::BTreeMap;

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::normalizers::{BertNormalizer, Lowercase, Sequence};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{Affixes, Tokenizer, catch_panic, components, files};

/// Named tokens that the vocabulary lacks get their ids in this order.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The tokenizer's class in `transformers`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenizerClass {
    Llama,
    Gpt2,
    Qwen2,
    Other,
}

impl TokenizerClass {
    fn of(config: &ConfigMap, model_config: &ConfigMap) -> Result<Self> {
        let name: Option<&str> =
            config.get("tokenizer_class")?.or(model_config.get("tokenizer_class")?);
        let name = name.map(|name| name.trim_end_matches("Fast"));
        Ok(match (name, model_config.get("model_type")?) {
            (Some("Qwen2Tokenizer"), _) | (_, Some("qwen2")) | (None, Some("qwen3")) => Self::Qwen2,
            (Some("GPT2Tokenizer"), _) | (None, Some("gpt2")) => Self::Gpt2,
            (Some("LlamaTokenizer" | "CodeLlamaTokenizer"), _) => Self::Llama,
            _ => Self::Other,
        })
    }

    /// The name and text of each token that the class has unless the config says otherwise.
    fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Other => &[],
        }
    }
}

impl Tokenizer {
    /// Reads a folder's vocabulary, and applies its config files.
    pub fn read(folder: &Folder) -> Result<Self> {
        let in_config = |error: Error| error.in_file(&folder.path(folder::TOKENIZER_CONFIG));
        let mut fields: Map<String, Value> = folder.optional_json(folder::TOKENIZER_CONFIG)?;
        let mut legacy_added_tokens = BTreeMap::new();
        if !folder.is_superseded(folder::SPECIAL_TOKENS)? {
            fields.extend(folder.optional_json::<Map<_, _>>(folder::SPECIAL_TOKENS)?);
            legacy_added_tokens = folder.optional_json(folder::ADDED_TOKENS)?;
        }
        let fields = ConfigMap(fields);
        let class =
            TokenizerClass::of(&fields, &folder.json(folder::CONFIG)?).map_err(in_config)?;
        let config = TokenizerConfig {
            fields,
            class,
            legacy_added_tokens,
            has_tokenizer_json: folder.has(folder::TOKENIZER),
        };
        config.apply(files::read(folder, class)?).map_err(in_config)
    }

    /// [`Self::read`] for an encoder, whose WordPiece class takes its normaliser's flags from the config. With
    /// `lowercases`, text is first put in lower case, as sentence-transformers can.
    pub fn read_for_encoder(folder: &Folder, lowercases: bool) -> Result<Self> {
        let mut tokenizer = Self::read(folder)?;
        let Some(inner) = &mut tokenizer.inner else { return Ok(tokenizer) };
        let fields: ConfigMap = folder.optional_json(folder::TOKENIZER_CONFIG)?;
        let mut normalizer = inner.get_normalizer().cloned();
        if let Some(NormalizerWrapper::BertNormalizer(bert)) = &mut normalizer {
            set_bert_flags(bert, &fields)
                .map_err(|error| error.in_file(&folder.path(folder::TOKENIZER_CONFIG)))?;
        }
        if lowercases {
            let stages = [Lowercase.into()].into_iter().chain(normalizer).collect();
            normalizer = Some(Sequence::new(stages).into());
        }
        catch_panic(|| inner.with_normalizer(normalizer).map(drop))?;
        Ok(tokenizer)
    }
}

/// The generic class keeps the normaliser of `tokenizer.json`. The others build their own, with these defaults.
fn set_bert_flags(normalizer: &mut BertNormalizer, fields: &ConfigMap) -> Result<()> {
    let class: Option<&str> = fields.get("tokenizer_class")?;
    if !matches!(class, Some("PreTrainedTokenizerFast" | "TokenizersBackend")) {
        normalizer.lowercase = fields.get("do_lower_case")?.unwrap_or(true);
        normalizer.handle_chinese_chars = fields.get("tokenize_chinese_chars")?.unwrap_or(true);
        normalizer.strip_accents = fields.get("strip_accents")?;
    }
    Ok(())
}

struct TokenizerConfig {
    fields: ConfigMap,
    class: TokenizerClass,
    /// The ids in `added_tokens.json`, by their text.
    legacy_added_tokens: BTreeMap<String, u32>,
    has_tokenizer_json: bool,
}

impl TokenizerConfig {
    fn apply(&self, mut inner: tokenizers::Tokenizer) -> Result<Tokenizer> {
        let changes_splitting = self.set_pre_tokenizer(&mut inner)?;
        let named = self.named_tokens(&inner)?;
        let changes_tokens = self.add_tokens(&mut inner, &named)?;
        let splits_special_tokens = self.flag("split_special_tokens")?;
        inner.set_encode_special_tokens(splits_special_tokens);

        let named_tokens: BTreeMap<String, String> =
            named.into_iter().map(|(name, token)| (name, token.content)).collect();
        let affix = |flag: &str, name: &str| -> Result<Vec<u32>> {
            if self.flag(flag)?
                && let Some(token) = named_tokens.get(name)
                && let Some(id) = inner.token_to_id(token)
            {
                return Ok(vec![id]);
            }
            Ok(Vec::new())
        };
        let affixes = Affixes {
            prefix: affix("add_bos_token", "bos_token")?,
            suffix: affix("add_eos_token", "eos_token")?,
        };
        let mut control_tokens = Vec::new();
        if self.flag("sanitize_control_tokens")? {
            control_tokens = self.fields.get("chat_control_tokens")?.unwrap_or_default();
        }

        let mut tokenizer = Tokenizer::new(inner, &control_tokens)?;
        // The post-processor of `tokenizer.json` overrules `add_bos_token` and `add_eos_token`.
        if !self.has_tokenizer_json {
            tokenizer.affixes = affixes;
        }
        tokenizer.named_tokens = named_tokens;
        tokenizer.is_changed_by_config =
            changes_splitting || changes_tokens || splits_special_tokens;
        Ok(tokenizer)
    }

    fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.fields.get(name)?.unwrap_or(false))
    }

    /// Applies `legacy` and `add_prefix_space`. Returns whether that changed the normaliser or the pre-tokenizer.
    fn set_pre_tokenizer(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<bool> {
        // Normalisers cannot be compared, but their JSON can.
        let stages = |tokenizer: &tokenizers::Tokenizer| {
            json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()])
        };
        let before = stages(tokenizer);
        let add_prefix_space: Option<bool> = self.fields.get("add_prefix_space")?;
        match (self.class, add_prefix_space) {
            // Some byte-level tokenizers were published under Llama's class name.
            (TokenizerClass::Llama, _) if !is_byte_level(tokenizer) => {
                let is_legacy = self.flag("legacy")?;
                set_metaspace(tokenizer, add_prefix_space.unwrap_or(true), is_legacy)?;
            }
            (TokenizerClass::Gpt2 | TokenizerClass::Qwen2, Some(add_prefix_space)) => {
                set_byte_level_prefix_space(tokenizer, add_prefix_space);
            }
            _ => {}
        }
        Ok(stages(tokenizer) != before)
    }

    /// `bos_token` and the like, with their names, in the order in which new ones get ids. The names are also variables
    /// of the chat template.
    fn named_tokens(&self, tokenizer: &tokenizers::Tokenizer) -> Result<Vec<(String, AddedToken)>> {
        let mut values = BTreeMap::<String, Value>::new();
        for &(name, text) in self.class.default_tokens() {
            if !self.fields.has(name) && tokenizer.token_to_id(text).is_some() {
                values.insert(name.into(), text.into());
            }
        }
        for name in self.fields.names().filter(|name| name.ends_with("_token")) {
            if let Some(value) = self.fields.get(name)? {
                values.insert(name.into(), value);
            }
        }
        if let Some(Value::Object(extra)) = self.fields.get("extra_special_tokens")? {
            values.extend(extra);
        }

        let mut tokens = Vec::new();
        for (name, value) in values {
            // A flag such as `add_bos_token` has a name of the same form, but is no token.
            if let Some(token) = parse_token(&value, true) {
                tokens.push((name, token));
            }
        }
        tokens.sort_by_key(|(name, _)| {
            let rank = STANDARD_NAMES.iter().position(|standard| standard == name);
            rank.unwrap_or(STANDARD_NAMES.len())
        });
        Ok(tokens)
    }

    /// Adds the tokens that the config lists or names. Returns whether any was new, or had other flags.
    fn add_tokens(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
        named: &[(String, AddedToken)],
    ) -> Result<bool> {
        let mut special: Vec<AddedToken> = named.iter().map(|(_, token)| token.clone()).collect();
        for list in ["extra_special_tokens", "additional_special_tokens"] {
            if let Some(Value::Array(values)) = self.fields.get(list)? {
                special.extend(values.iter().filter_map(|value| parse_token(value, true)));
            }
        }
        let mut special_by_text: BTreeMap<&str, &AddedToken> =
            special.iter().map(|token| (token.content.as_str(), token)).collect();

        // Three sources give tokens with ids, and each overrules the one before.
        let mut by_id = BTreeMap::new();
        for (text, &id) in &self.legacy_added_tokens {
            let is_special = special_by_text.contains_key(text.as_str());
            by_id.insert(id, AddedToken::from(text, is_special));
        }
        let before = tokenizer.get_added_tokens_decoder();
        by_id.extend(before.clone());
        let listed: BTreeMap<u32, Value> =
            self.fields.get("added_tokens_decoder")?.unwrap_or_default();
        for (id, value) in listed {
            let Some(token) = parse_token(&value, false) else {
                let problem = format!("`added_tokens_decoder` has no `content` for {id}");
                return Err(Error::invalid(problem));
            };
            by_id.insert(id, token);
        }

        // A special token that has an id is marked as special. The others are appended, once each.
        let mut tokens: Vec<AddedToken> = by_id.into_values().collect();
        for token in &mut tokens {
            if special_by_text.remove(token.content.as_str()).is_some() {
                token.special = true;
            }
        }
        for token in &special {
            if let Some(token) = special_by_text.remove(token.content.as_str()) {
                tokens.push(token.clone());
            }
        }
        catch_panic(|| tokenizer.add_tokens(tokens))?;
        Ok(tokenizer.get_added_tokens_decoder() != before)
    }
}

/// Reads a token that is given as a string, or as an object with `content` and its flags.
fn parse_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let flag = |name: &str| value[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let token = AddedToken::from(content, is_special)
        .single_word(flag("single_word").unwrap_or(false))
        .lstrip(flag("lstrip").unwrap_or(false))
        .rstrip(flag("rstrip").unwrap_or(false))
        .normalized(flag("normalized").unwrap_or(!is_special));
    Some(token)
}

/// Whether the normaliser, the pre-tokenizer or the decoder is `ByteLevel`, or is a sequence that holds one.
fn is_byte_level(tokenizer: &tokenizers::Tokenizer) -> bool {
    fn in_normalizer(normalizer: &NormalizerWrapper) -> bool {
        match normalizer {
            NormalizerWrapper::Sequence(parts) => parts.as_ref().iter().any(in_normalizer),
            single => matches!(single, NormalizerWrapper::ByteLevel(_)),
        }
    }
    fn in_pre_tokenizer(pre_tokenizer: &PreTokenizerWrapper) -> bool {
        match pre_tokenizer {
            PreTokenizerWrapper::Sequence(parts) => parts.as_ref().iter().any(in_pre_tokenizer),
            single => matches!(single, PreTokenizerWrapper::ByteLevel(_)),
        }
    }
    fn in_decoder(decoder: &DecoderWrapper) -> bool {
        match decoder {
            DecoderWrapper::Sequence(parts) => parts.get_decoders().iter().any(in_decoder),
            single => matches!(single, DecoderWrapper::ByteLevel(_)),
        }
    }
    tokenizer.get_normalizer().is_some_and(in_normalizer)
        || tokenizer.get_pre_tokenizer().is_some_and(in_pre_tokenizer)
        || tokenizer.get_decoder().is_some_and(in_decoder)
}

/// Gives a tokenizer the stages of `LlamaTokenizer`, whatever its file had. The legacy scheme adds a space after every
/// special token, and not only at the start of the text.
fn set_metaspace(
    tokenizer: &mut tokenizers::Tokenizer,
    add_prefix_space: bool,
    is_legacy: bool,
) -> Result<()> {
    let prepend_scheme = match (add_prefix_space, is_legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    let pre_tokenizer: PreTokenizerWrapper = parse_component(json!({
        "type": "Metaspace",
        "replacement": components::METASPACE,
        "prepend_scheme": prepend_scheme,
        "split": false,
    }))?;
    let decoder: DecoderWrapper =
        parse_component(components::sentencepiece_decoder(add_prefix_space))?;
    catch_panic(|| tokenizer.with_normalizer(None::<NormalizerWrapper>))?;
    tokenizer.with_pre_tokenizer(Some(pre_tokenizer));
    tokenizer.with_decoder(Some(decoder));
    Ok(())
}

fn parse_component<T: DeserializeOwned>(json: Value) -> Result<T> {
    serde_json::from_value(json)
        .map_err(|error| Error::invalid(error.to_string()).with_source(error))
}

/// Sets `add_prefix_space` on a `ByteLevel` pre-tokenizer that stands alone or directly in a sequence.
fn set_byte_level_prefix_space(tokenizer: &mut tokenizers::Tokenizer, add_prefix_space: bool) {
    let Some(mut pre_tokenizer) = tokenizer.get_pre_tokenizer().cloned() else { return };
    let parts = match &mut pre_tokenizer {
        PreTokenizerWrapper::Sequence(parts) => parts.as_mut(),
        single => std::slice::from_mut(single),
    };
    for part in parts {
        if let PreTokenizerWrapper::ByteLevel(byte_level) = part {
            byte_level.add_prefix_space = add_prefix_space;
        }
    }
    tokenizer.with_pre_tokenizer(Some(pre_tokenizer));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_component(name: &str, component: Value) -> tokenizers::Tokenizer {
        let model = json!({ "type": "BPE", "vocab": {}, "merges": [] });
        files::build(json!({ "model": model, name: component })).unwrap()
    }

    #[test]
    fn byte_level_is_found_by_structure_and_not_by_text() {
        let nested =
            components::sequence(vec![components::sequence(components::qwen2_pre_tokenizers())]);
        assert!(is_byte_level(&with_component("pre_tokenizer", nested)));
        assert!(is_byte_level(&with_component("decoder", components::gpt2_byte_level())));
        assert!(is_byte_level(&with_component("normalizer", json!({ "type": "ByteLevel" }))));
        assert!(!is_byte_level(&with_component("decoder", components::replace("ByteLevel", ""))));
    }
}
