//! What `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json` add to a vocabulary, as
//! `transformers` reads them.

use std::collections::BTreeMap;

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{Tokenizer, files, guarded};

/// New tokens get their ids in this order.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The tokenizer's class in `transformers`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Llama,
    Gpt2,
    Qwen2,
    Other,
}

impl Class {
    fn of(settings: &ConfigMap, model: &ConfigMap) -> Result<Self> {
        let name: Option<&str> = settings.get("tokenizer_class")?.or(model.get("tokenizer_class")?);
        let name = name.map(|name| name.trim_end_matches("Fast"));
        Ok(match (name, model.get("model_type")?) {
            (Some("Qwen2Tokenizer"), _) | (_, Some("qwen2")) | (None, Some("qwen3")) => Self::Qwen2,
            (Some("GPT2Tokenizer"), _) | (None, Some("gpt2")) => Self::Gpt2,
            (Some("LlamaTokenizer" | "CodeLlamaTokenizer"), _) => Self::Llama,
            _ => Self::Other,
        })
    }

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
    pub fn read(folder: &Folder) -> Result<Self> {
        let about = |error: Error| error.in_file(&folder.path(folder::TOKENIZER_CONFIG));
        let mut settings: Map<String, Value> = folder.optional_json(folder::TOKENIZER_CONFIG)?;
        let mut older_tokens = BTreeMap::new();
        if !folder.is_superseded(folder::SPECIAL_TOKENS)? {
            settings.extend(folder.optional_json::<Map<_, _>>(folder::SPECIAL_TOKENS)?);
            older_tokens = folder.optional_json(folder::ADDED_TOKENS)?;
        }
        let settings = ConfigMap(settings);
        let class = Class::of(&settings, &folder.json(folder::CONFIG)?).map_err(about)?;
        let trained = files::read(folder, class)?;
        let is_framed = folder.has(folder::TOKENIZER);
        Self::amended(trained, class, &settings, older_tokens, is_framed).map_err(about)
    }

    fn amended(
        mut trained: tokenizers::Tokenizer,
        class: Class,
        settings: &ConfigMap,
        older_tokens: BTreeMap<String, u32>,
        is_framed: bool,
    ) -> Result<Self> {
        let is_resplit = set_splitting(&mut trained, class, settings)?;
        let named = named_tokens(&trained, class, settings)?;
        let has_new_tokens = add_tokens(&mut trained, settings, &named, older_tokens)?;
        let splits_specials = settings.get("split_special_tokens")?.unwrap_or(false);
        trained.set_encode_special_tokens(splits_specials);

        let named: BTreeMap<_, _> =
            named.into_iter().map(|(name, token)| (name, token.content)).collect();
        let side = |flag: &str, name: &str| -> Result<Vec<u32>> {
            let is_added = settings.get(flag)?.unwrap_or(false);
            let token = named.get(name).filter(|_| is_added);
            Ok(token.and_then(|token| trained.token_to_id(token)).into_iter().collect())
        };
        let frame = [side("add_bos_token", "bos_token")?, side("add_eos_token", "eos_token")?];
        let mut controls = Vec::new();
        if settings.get("sanitize_control_tokens")? == Some(true) {
            controls = settings.get("chat_control_tokens")?.unwrap_or_default();
        }
        let mut tokenizer = Self::new(trained, &controls)?;
        // The post-processor of `tokenizer.json` overrules the two flags.
        if !is_framed {
            let [prefix, suffix] = frame;
            tokenizer.affixes = super::Affixes { prefix, suffix };
        }
        let is_amended = is_resplit || has_new_tokens || splits_specials;
        Ok(Self { named, is_amended, ..tokenizer })
    }
}

fn parse<T: DeserializeOwned>(step: &Value) -> Result<T> {
    serde_json::from_str(&step.to_string()).map_err(|error| Error::invalid(error.to_string()))
}

/// Applies `legacy` and `add_prefix_space`. Gives whether that changed anything.
fn set_splitting(
    tokenizer: &mut tokenizers::Tokenizer,
    class: Class,
    settings: &ConfigMap,
) -> Result<bool> {
    let steps = |tokenizer: &tokenizers::Tokenizer| {
        json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()])
    };
    let before = steps(tokenizer);
    let adds_space: Option<bool> = settings.get("add_prefix_space")?;
    // Some byte-level tokenizers were published under Llama's class name.
    let is_byte_level =
        json!([before, tokenizer.get_decoder()]).to_string().contains("\"ByteLevel\"");
    match (class, adds_space) {
        (Class::Llama, _) if !is_byte_level => {
            let adds_space = adds_space.unwrap_or(true);
            let scheme = match (adds_space, settings.get("legacy")?) {
                (false, _) => "never",
                (true, Some(true)) => "always",
                (true, _) => "first",
            };
            let marks = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
            let decoder = json!({ "type": "Sequence", "decoders": [
                { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
                { "type": "ByteFallback" },
                { "type": "Fuse" },
                { "type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0 },
            ] });
            guarded(|| tokenizer.with_normalizer(None::<NormalizerWrapper>).map(drop))?;
            tokenizer.with_pre_tokenizer(Some(parse::<PreTokenizerWrapper>(&marks)?));
            tokenizer.with_decoder(Some(parse::<DecoderWrapper>(&decoder)?));
        }
        (Class::Gpt2 | Class::Qwen2, Some(adds_space)) => {
            let mut splitter = before[1].clone();
            let each = match splitter.get("pretokenizers") {
                Some(_) => splitter["pretokenizers"].as_array_mut().map_or(&mut [][..], |all| all),
                None => std::slice::from_mut(&mut splitter),
            };
            for step in each.iter_mut().filter(|step| step["type"] == "ByteLevel") {
                step["add_prefix_space"] = adds_space.into();
            }
            tokenizer.with_pre_tokenizer(parse::<Option<PreTokenizerWrapper>>(&splitter)?);
        }
        _ => {}
    }
    Ok(steps(tokenizer) != before)
}

/// A token as a string, or as an object with `content` and its flags.
fn token(value: &Value, is_special: bool) -> Option<AddedToken> {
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

/// `bos_token` and the like, which are also the template's variables.
fn named_tokens(
    tokenizer: &tokenizers::Tokenizer,
    class: Class,
    settings: &ConfigMap,
) -> Result<Vec<(String, AddedToken)>> {
    let mut values = Map::new();
    for &(name, spelling) in class.default_tokens() {
        if !settings.has(name) && tokenizer.token_to_id(spelling).is_some() {
            values.insert(name.into(), spelling.into());
        }
    }
    for name in settings.names().filter(|name| name.ends_with("_token")) {
        values.extend(settings.get::<Value>(name)?.map(|value| (name.into(), value)));
    }
    if let Some(Value::Object(extra)) = settings.get("extra_special_tokens")? {
        values.extend(extra);
    }
    let tokens =
        values.iter().filter_map(|(name, value)| Some((name.clone(), token(value, true)?)));
    let mut tokens: Vec<_> = tokens.collect();
    tokens
        .sort_by_key(|(name, _)| STANDARD_NAMES.iter().take_while(|known| *known != name).count());
    Ok(tokens)
}

/// Adds the tokens that the settings list or name. Gives whether any was new, or had other flags.
fn add_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &ConfigMap,
    named: &[(String, AddedToken)],
    older_tokens: BTreeMap<String, u32>,
) -> Result<bool> {
    let mut specials: Vec<AddedToken> = named.iter().map(|(_, token)| token.clone()).collect();
    for list in ["extra_special_tokens", "additional_special_tokens"] {
        if let Some(Value::Array(values)) = settings.get(list)? {
            specials.extend(values.iter().filter_map(|value| token(value, true)));
        }
    }
    let spelt: BTreeMap<&str, &AddedToken> =
        specials.iter().map(|token| (token.content.as_str(), token)).collect();

    let before = tokenizer.get_added_tokens_decoder();
    let mut by_id = BTreeMap::new();
    for (content, id) in older_tokens {
        let is_special = spelt.contains_key(content.as_str());
        by_id.insert(id, AddedToken::from(content, is_special));
    }
    by_id.extend(before.clone());
    let listed: BTreeMap<u32, Value> = settings.get("added_tokens_decoder")?.unwrap_or_default();
    for (id, value) in listed {
        let wrong = || Error::invalid(format!("`added_tokens_decoder` has no `content` for {id}"));
        by_id.insert(id, token(&value, false).ok_or_else(wrong)?);
    }
    let mut tokens: Vec<AddedToken> = by_id.into_values().collect();
    let mut unlisted = spelt.clone();
    for token in &mut tokens {
        token.special |= unlisted.remove(token.content.as_str()).is_some();
    }
    tokens.extend(
        specials.iter().filter_map(|token| unlisted.remove(token.content.as_str())).cloned(),
    );
    guarded(|| tokenizer.add_tokens(tokens))?;
    Ok(tokenizer.get_added_tokens_decoder() != before)
}
