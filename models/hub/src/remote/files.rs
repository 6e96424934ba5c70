//! Which of a repository's files a model needs. Each answer decides what is asked for next.

use isobit_core::{Error, Result};
use isobit_formats::folder::{self, Folder, ShardIndex};

use super::cache::Snapshot;
use crate::CheckConfig;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Presence {
    /// The file is in the snapshot.
    Here,
    /// The commit has no such file.
    Absent,
    /// The file is not in the snapshot, and the commit has it or may have it.
    Unknown,
}

type Get<'a> = dyn FnMut(&str) -> Result<Presence> + 'a;

/// Calls `get` for each file that loading reads. A model that cannot run is refused before its
/// weights are asked for.
pub(super) fn walk(folder: &Folder, check_config: CheckConfig, get: &mut Get<'_>) -> Result<()> {
    let adapter = get(folder::ADAPTER_CONFIG)?;
    let config = get(folder::CONFIG);
    if adapter == Presence::Here && config != Ok(Presence::Here) {
        return Err(Error::unsupported(format!(
            "it has {}, so it is an adapter, and adapters are not supported; merge it into its \
             base model, and give the folder of that",
            folder::ADAPTER_CONFIG
        )));
    }
    match config? {
        Presence::Here => check_config(folder)?,
        Presence::Absent => return Err(has_no(folder::CONFIG)),
        Presence::Unknown => return Ok(()),
    }
    get(folder::GENERATION_CONFIG)?;
    tokenizer(folder, get)?;
    weights(folder, get)
}

fn tokenizer(folder: &Folder, get: &mut Get<'_>) -> Result<()> {
    // This comes first, so that no interrupted download leaves a model that loads without it.
    get(folder::TOOL_TEMPLATE)?;
    get(folder::CHAT_TEMPLATE)?;
    if get(folder::TOKENIZER_CONFIG)? != Presence::Unknown && reads_older_token_files(folder) {
        get(folder::SPECIAL_TOKENS)?;
        get(folder::ADDED_TOKENS)?;
    }
    if get(folder::TOKENIZER)? != Presence::Absent {
        return Ok(());
    }
    if get(folder::VOCAB)? == Presence::Absent || get(folder::MERGES)? == Presence::Absent {
        let either =
            format!("{}, nor {} with {}", folder::TOKENIZER, folder::VOCAB, folder::MERGES);
        return Err(has_no(&either));
    }
    Ok(())
}

/// What is wrong with a file that cannot be parsed is for the tokenizer to report.
fn reads_older_token_files(folder: &Folder) -> bool {
    folder.is_superseded(folder::SPECIAL_TOKENS) == Ok(false)
}

fn weights(folder: &Folder, get: &mut Get<'_>) -> Result<()> {
    if get(folder::WEIGHTS)? != Presence::Absent {
        return Ok(());
    }
    match get(folder::WEIGHTS_INDEX)? {
        Presence::Here => {}
        Presence::Absent => return Err(has_no("safetensors weights")),
        Presence::Unknown => return Ok(()),
    }
    for shard in ShardIndex::read(folder)?.shards() {
        if get(shard)? == Presence::Absent {
            return Err(has_no(shard));
        }
    }
    Ok(())
}

fn has_no(what: &str) -> Error {
    Error::unsupported(format!("the model has no {what}"))
}

/// What the cache alone can tell about a model.
pub(super) struct Survey {
    /// The files without which it must not be loaded.
    pub(super) unknown: Vec<String>,
    /// The files that it can do without while the hub cannot be asked.
    pub(super) presumed_absent: Vec<String>,
    /// An error if the files that are known already rule the model out.
    pub(super) outcome: Result<()>,
}

impl Survey {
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
    pub(super) fn lacking(&self) -> Option<String> {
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
        // It looks for an adapter only where `peft` is installed.
        folder::ADAPTER_CONFIG => true,
        // It finds named templates by listing their folder, which offline is the snapshot's.
        folder::TOOL_TEMPLATE => true,
        // Every shard of an index is required, so those make a whole model.
        folder::WEIGHTS => snapshot.presence(folder::WEIGHTS_INDEX) == Presence::Here,
        _ => false,
    }
}
