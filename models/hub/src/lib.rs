//! From the name of a model to its folder: one on the disk, or a snapshot of the Hugging Face hub.
//!
//! | Module | Job |
//! |---|---|
//! | `locate` | Telling paths from hub ids and their revisions |
//! | `remote` | The hub's cache and its client, with the feature `download` |

mod locate;
#[cfg(feature = "download")]
mod remote;

use isobit_core::Result;
use isobit_formats::folder::Folder;

pub use self::locate::{Located, cached_main, hub_name, is_hub_name, locate, path_name};

/// The progress of one file's download.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in the model's folder.
    pub file: &'a str,
    /// The bytes that have arrived, including any that an earlier run left.
    pub done: u64,
    /// The file's size, if the server gave it.
    pub total: Option<u64>,
}

/// A function that is called as a download advances.
pub type OnDownload = dyn Fn(&Download<'_>) + Send + Sync;

/// Refuses a model by its `config.json`, so that the weights of one that cannot run are never downloaded.
pub type CheckConfig = fn(&Folder) -> Result<ModelKind>;

/// Which files go with a model's config, tokenizer and weights.
#[derive(Clone, Copy, Debug)]
pub enum ModelKind {
    /// Those of generation.
    Decoder,
    /// Those of sentence-transformers.
    Encoder,
}
