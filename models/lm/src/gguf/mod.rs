//! A GGUF file, presented as the Hugging Face folder that it would be converted from.
//!
//! | Module | Job |
//! |---|---|
//! | `tensors` | Names and row order |
//! | `config` | Metadata as `config.json` |

mod config;
mod tensors;

use std::path::Path;

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use isobit_formats::gguf::GgufModel;
use isobit_formats::json::sorted;

use self::tensors::GgufWeights;
use crate::architecture::{self, Architecture};
use crate::load::ModelSource;

pub(crate) fn source(path: &Path) -> Result<ModelSource> {
    let in_file = |error: Error| error.in_file(path);
    let file = GgufModel::open(path)?;
    let metadata = &file.metadata;
    let architecture = read_architecture(metadata).map_err(in_file)?;
    let mut weights = GgufWeights::new(&file, architecture);
    let config = config::convert(metadata, architecture, &mut weights).map_err(in_file)?;
    let mut documents = isobit_text::gguf::convert(metadata).map_err(in_file)?;
    documents.insert(folder::CONFIG.into(), sorted(config).to_string());
    let extra_stops = isobit_text::gguf::turn_ends(metadata).map_err(in_file)?;
    Ok(ModelSource { extra_stops, ..ModelSource::new(Folder::in_memory(path, documents), weights) })
}

fn read_architecture(metadata: &ConfigMap) -> Result<&'static Architecture> {
    architecture::named("general.architecture", metadata.require("general.architecture")?)
}
