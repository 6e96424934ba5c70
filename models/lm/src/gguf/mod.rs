//! GGUF files. Each is presented as the Hugging Face folder that it would be converted from.
//!
//! | Module | Job |
//! |---|---|
//! | `header` | The container |
//! | `tensors` | Names, types and row order |
//! | `config`, `tokenizer` | Metadata as `config.json` and the tokenizer's files |

mod config;
mod header;
mod tensors;
mod tokenizer;

use std::path::Path;

use isobit_core::{Error, Result};

use self::header::Header;
use self::tensors::Tensors;
use crate::config::Settings;
use crate::data_file::DataFile;
use crate::folder::{self, Folder, invalid};
use crate::weights::Weights;

pub(crate) struct Gguf {
    pub(crate) folder: Folder,
    pub(crate) weights: Box<dyn Weights>,
    /// Stop tokens besides those of the folder's config.
    pub(crate) turn_ends: Vec<u32>,
}

pub(crate) fn open(path: &Path) -> Result<Gguf> {
    let file = DataFile::open(path)?;
    if !file.start()?.starts_with(b"GGUF") {
        return Err(invalid(
            path,
            "is a file but not GGUF; give a .gguf file, or the folder that holds config.json and the safetensors",
        ));
    }
    let read = || {
        let Header { metadata, tensors } = Header::read(&file)?;
        let metadata = Settings::new(metadata);
        if metadata.get::<u64>("split.count")?.is_some_and(|parts| parts > 1) {
            return Err(Error::unsupported(
                "it is one part of a split model; join them with `llama-gguf-split --merge`",
            ));
        }
        let architecture = crate::architecture::named(
            "general.architecture",
            metadata.require("general.architecture")?,
        )?;
        let mut tensors = Tensors::new(&file, architecture, tensors)?;
        let config = config::convert(&metadata, architecture, &mut tensors)?;
        let mut documents = tokenizer::convert(&metadata)?;
        documents.insert(folder::CONFIG.into(), config.to_string());
        let turn_ends = tokenizer::turn_ends(&metadata)?;
        Ok(Gguf { folder: Folder::held(path, documents), weights: Box::new(tensors), turn_ends })
    };
    let name = path.display().to_string();
    read().map_err(
        |error| {
            if error.to_string().starts_with(&name) { error } else { error.about(&name) }
        },
    )
}
