//! Which of a repository's files a model needs.
//!
//! That depends on the files themselves: shards are needed only if there is no single file of weights, and the index
//! names them. So [`walk`] visits the files in order, and each answer decides what is visited next. The same walk
//! serves to download a model, and to take an [`Inventory`] of the cache.

use isobit_core::{Error, Result};
use isobit_formats::folder::{self, Folder, SentenceModule, ShardIndex};

use super::cache::{Presence, Snapshot};
use crate::{CheckConfig, ModelKind};

/// Says what is known of a file, perhaps after downloading it.
type Visit<'a> = dyn FnMut(&str) -> Result<Presence> + 'a;

/// Calls `visit` for each file that loading reads. A model that cannot run is refused before its
/// weights are asked for.
pub(super) fn walk(
    folder: &Folder,
    check_config: CheckConfig,
    visit: &mut Visit<'_>,
) -> Result<()> {
    let adapter = visit(folder::ADAPTER_CONFIG)?;
    let config = visit(folder::CONFIG);
    if adapter == Presence::Cached && config != Ok(Presence::Cached) {
        return Err(Error::unsupported(format!(
            "it has {}, so it is an adapter, which loads only from a folder; fetch it with `hf download \
             ID --local-dir DIR`, and give that to --lora-adapter",
            folder::ADAPTER_CONFIG
        )));
    }
    let kind = match config? {
        Presence::Cached => check_config(folder)?,
        Presence::Absent => {
            let remedy = "if it has GGUF files, name one by adding a tag such as :Q4_K_M";
            return Err(missing_file(folder::CONFIG).with_remedy(remedy));
        }
        Presence::Unknown => return Ok(()),
    };
    match kind {
        ModelKind::Decoder => walk_generation(visit)?,
        ModelKind::Encoder => walk_modules(folder, visit)?,
    }
    walk_tokenizer(folder, visit)?;
    walk_weights(folder, visit)
}

fn walk_modules(folder: &Folder, visit: &mut Visit<'_>) -> Result<()> {
    if visit(folder::MODULES)? != Presence::Cached {
        return Ok(());
    }
    visit(folder::SENTENCE_BERT_CONFIG)?;
    visit(folder::SENTENCE_CONFIG)?;
    for file in SentenceModule::read_all(folder)?.iter().filter_map(SentenceModule::config_file) {
        visit(&file)?;
    }
    Ok(())
}

fn walk_generation(visit: &mut Visit<'_>) -> Result<()> {
    visit(folder::GENERATION_CONFIG)?;
    // The tool template is presumed absent if the rest is whole. It comes first, so that no interrupted download leaves
    // a model that loads without it.
    visit(folder::TOOL_TEMPLATE)?;
    visit(folder::CHAT_TEMPLATE).map(drop)
}

fn walk_tokenizer(folder: &Folder, visit: &mut Visit<'_>) -> Result<()> {
    if visit(folder::TOKENIZER_CONFIG)? != Presence::Unknown && reads_legacy_token_files(folder) {
        visit(folder::SPECIAL_TOKENS)?;
        visit(folder::ADDED_TOKENS)?;
    }
    if visit(folder::TOKENIZER)? != Presence::Absent {
        return Ok(());
    }
    if visit(folder::VOCAB)? == Presence::Absent || visit(folder::MERGES)? == Presence::Absent {
        let either =
            format!("{}, nor {} with {}", folder::TOKENIZER, folder::VOCAB, folder::MERGES);
        return Err(missing_file(&either));
    }
    Ok(())
}

/// Whether the tokenizer reads `special_tokens_map.json` and `added_tokens.json`. If its config cannot be parsed, the
/// answer is no, and loading the tokenizer reports the damage.
fn reads_legacy_token_files(folder: &Folder) -> bool {
    folder.is_superseded(folder::SPECIAL_TOKENS) == Ok(false)
}

fn walk_weights(folder: &Folder, visit: &mut Visit<'_>) -> Result<()> {
    if visit(folder::WEIGHTS)? != Presence::Absent {
        return Ok(());
    }
    match visit(folder::WEIGHTS_INDEX)? {
        Presence::Cached => {}
        Presence::Absent => return Err(missing_file("safetensors weights")),
        Presence::Unknown => return Ok(()),
    }
    for shard in ShardIndex::read(folder)?.shards() {
        if visit(shard)? == Presence::Absent {
            return Err(missing_file(shard));
        }
    }
    Ok(())
}

fn missing_file(what: &str) -> Error {
    Error::unsupported(format!("the model has no {what}"))
}

/// What the cache alone can tell about a model.
pub(super) struct Inventory {
    /// The files that must be asked for before the model can be loaded.
    pub(super) unknown: Vec<String>,
    /// The files that the model can do without while the hub cannot be asked.
    pub(super) presumed_absent: Vec<String>,
    /// An error if the files that are known already rule the model out.
    pub(super) outcome: Result<()>,
}

impl Inventory {
    pub(super) fn of(snapshot: &Snapshot<'_>, check_config: CheckConfig) -> Self {
        let mut unknown = Vec::new();
        let mut presumed_absent = Vec::new();
        let outcome = walk(&snapshot.folder, check_config, &mut |file| {
            let presence = snapshot.presence(file);
            if presence != Presence::Unknown {
                return Ok(presence);
            }
            if is_presumed_absent(snapshot, file) {
                presumed_absent.push(file.into());
                return Ok(Presence::Absent);
            }
            unknown.push(file.into());
            Ok(Presence::Unknown)
        });
        Self { unknown, presumed_absent, outcome }
    }

    /// A clause that names the unknown files, if there are any.
    pub(super) fn describe_unknown(&self) -> Option<String> {
        if self.unknown.is_empty() {
            return None;
        }
        Some(format!("the cache lacks files that the model may have: {}", self.unknown.join(", ")))
    }
}

/// Whether there is good reason, short of a record from the hub, to think that a file is absent.
/// `transformers` leaves no record of these files, and offline it too loads without them.
fn is_presumed_absent(snapshot: &Snapshot<'_>, file: &str) -> bool {
    if snapshot.is_known_to_exist(file) {
        return false;
    }
    if snapshot.was_not_served(file) {
        return true;
    }
    match file {
        // `transformers` looks for an adapter only where `peft` is installed.
        folder::ADAPTER_CONFIG => true,
        // `transformers` finds named templates by listing their folder, which offline is the snapshot's.
        folder::TOOL_TEMPLATE => true,
        // Every shard of an index is required, so the shards make a whole model.
        folder::WEIGHTS => snapshot.presence(folder::WEIGHTS_INDEX) == Presence::Cached,
        _ => false,
    }
}
