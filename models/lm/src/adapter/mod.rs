//! LoRA adapters (Hu et al., 2021): a linear layer gains the product of two thin matrices, and its own weight is frozen.
//!
//! | Module | Job |
//! |---|---|
//! | `lora` | [`Lora`]: the settings of a new adapter |
//! | `config` | PEFT's `adapter_config.json`: which layers are adapted, and by what rank and scale |
//! | `source` | An adapter's files, and the tokenizer's files that it may bring |
//! | `merge` | Adding an adapter into the weights |

mod config;
mod lora;
pub(crate) mod merge;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;

use isobit_core::{Constant, Error, Graph, Hash, Result};
use isobit_formats::DataFile;
use isobit_formats::folder::{self, Documents};
use isobit_formats::json::sorted;
use isobit_ops::optim::Init;

use self::config::AdapterConfig;
pub use self::lora::Lora;
pub use self::source::AdapterSource;
use crate::network::Network;
use crate::parameters::Parameters;
use crate::weights::Weights;

/// What PEFT puts before a model's own names.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";
/// The entry of the weights' metadata that has the [hash](crate::provenance::weights_hash) of a base model from a path.
pub(crate) const BASE_METADATA: &str = "isobit.base";
/// The random stream of a new adapter's first layer. The data's orders take the streams from 0.
const FIRST_STREAM: u32 = 1 << 31;

/// The inputs and the outputs of each linear layer that can be adapted, by its name without `.weight`.
type LinearLayers = BTreeMap<String, [usize; 2]>;

/// How one layer is adapted.
#[derive(Clone, Copy)]
pub(crate) struct LowRank {
    pub(crate) rank: usize,
    pub(crate) scale: f32,
}

pub(crate) struct Adapter {
    pub(crate) layers: BTreeMap<String, LowRank>,
    /// Each layer's [`matrix_names`].
    pub(crate) parameters: Parameters,
    /// `adapter_config.json`, and any files that replace the base model's.
    pub(crate) documents: Documents,
    /// The settings that change only how PEFT would train it.
    pub(crate) training_settings: Vec<String>,
    /// The folder's path and the hashes of its documents, if it was read from one.
    pub(crate) origin: Option<(String, BTreeMap<String, Hash>)>,
}

/// The names of a layer's A and B.
pub(crate) fn matrix_names(layer: &str) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("{layer}.lora_{matrix}.weight"))
}

/// The names and the shapes of a layer's A and B.
fn matrices(layer: &str, rank: usize, linears: &LinearLayers) -> [(String, [usize; 2]); 2] {
    let [inputs, outputs] = linears[layer];
    let [a, b] = matrix_names(layer);
    [(a, [rank, inputs]), (b, [outputs, rank])]
}

impl Adapter {
    /// Reads an adapter of `base`. It must have just the tensors that its config implies.
    pub(crate) fn read(source: &AdapterSource, base: &Network) -> Result<Self> {
        let linears = base.linear_layers()?;
        let layers = source
            .config
            .choose_layers(&linears)
            .map_err(|error| error.in_file(&source.config_path()))?;
        let weights = source.weights(&layers, &linears)?;
        let adapter = Self::of(layers, &linears, weights, source.documents.clone())?;
        let training_settings = source.config.training_settings.clone();
        Ok(Self { training_settings, origin: source.origin.clone(), ..adapter })
    }

    /// A new adapter, which changes nothing until it is trained. A is drawn as PEFT draws it, and B is zero.
    pub(crate) fn initial(lora: &Lora, base: &Network) -> Result<Self> {
        let linears = base.linear_layers()?;
        let settings = lora.peft_config(&linears, base.config.architecture.has_conv1d)?;
        let text = sorted(settings).to_string();
        let settings = folder::parse(folder::ADAPTER_CONFIG.as_ref(), &text)?;
        let documents = Documents::from([(folder::ADAPTER_CONFIG.into(), text)]);
        let layers = AdapterConfig::parse(&settings)?.choose_layers(&linears)?;

        let mut weights = AdapterWeights::default();
        for (stream, (layer, &LowRank { rank, .. })) in (FIRST_STREAM..).zip(&layers) {
            let [(a, a_shape), (b, b_shape)] = matrices(layer, rank, &linears);
            let [_, inputs] = a_shape;
            let bound = isobit_core::float::with_standard_mode(|| (1.0 / inputs as f32).sqrt());
            weights
                .constants
                .insert(a, Init::Uniform(bound).tensor(a_shape, lora.seed, stream)?.into());
            weights.constants.insert(b, Init::Constant(0.0).tensor(b_shape, 0, 0)?.into());
        }
        Self::of(layers, &linears, weights, documents)
    }

    fn of(
        layers: BTreeMap<String, LowRank>,
        linears: &LinearLayers,
        weights: AdapterWeights,
        documents: Documents,
    ) -> Result<Self> {
        // Parameters are known once a graph has asked for them.
        let parameters = Parameters::frozen(Box::new(weights));
        let mut g = Graph::new();
        for (layer, low_rank) in &layers {
            for (name, shape) in matrices(layer, low_rank.rank, linears) {
                parameters.value(&mut g, &name, &shape)?;
            }
        }
        Ok(Self { layers, parameters, documents, training_settings: Vec::new(), origin: None })
    }

    /// The same adapter with other tensors, which no file holds.
    pub(crate) fn with_parameters(&self, parameters: Parameters) -> Self {
        Self {
            layers: self.layers.clone(),
            parameters,
            documents: self.documents.clone(),
            training_settings: self.training_settings.clone(),
            origin: None,
        }
    }
}

/// An adapter's tensors, whose shapes have been checked.
#[derive(Default)]
struct AdapterWeights {
    constants: BTreeMap<String, Constant>,
    file: Option<Arc<DataFile>>,
}

impl Weights for AdapterWeights {
    fn get(&self, name: &str, _: &[usize]) -> Result<Constant> {
        let constant = self.constants.get(name).cloned();
        constant.ok_or_else(|| Error::invalid(format!("the adapter has no `{name}`")))
    }

    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        self.file.iter().map(|file| (folder::ADAPTER_WEIGHTS.into(), file.clone())).collect()
    }
}
