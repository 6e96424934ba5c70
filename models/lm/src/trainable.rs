//! A model as part of a graph of the caller's, with weights that can change.

use std::sync::Arc;

use isobit_core::{Graph, Result, Value, ensure};
use isobit_formats::folder::{Documents, Folder};
use isobit_formats::safetensors::SafetensorsFile;
use isobit_runtime::{Device, State};

use crate::adapter::Adapter;
use crate::load::ModelSource;
use crate::network::Network;
use crate::parameters::Parameters;
use crate::weights::SafetensorsWeights;
use crate::{Activations, Lora, Model, ModelOptions, decoder};

impl Model {
    /// A copy whose weights are f32 [state](Self::weights) on the device. It gives the same bits until they change.
    ///
    /// If the model has an adapter, only the adapter's weights are copied, and the others stay frozen.
    pub fn trainable(&self) -> Result<Self> {
        self.trainable_from(self.network())
    }

    /// The model with a new adapter, whose weights are its only [state](Self::weights). The others are shared with this
    /// model, and stay as they are stored.
    pub fn trainable_lora(&self, lora: &Lora) -> Result<Self> {
        ensure!(
            !self.has_adapter(),
            "the model has an adapter already; leave out --lora to go on training that one, or merge it first"
        );
        ensure!(
            self.weights().is_none(),
            "LoRA needs frozen weights, and this model's are trainable"
        );
        let network = self.network();
        self.trainable_from(&network.with_adapter(Adapter::initial(lora, network)?))
    }

    fn trainable_from(&self, network: &Network) -> Result<Self> {
        let network = copy_into_state(network, self.device())?;
        let copy = Self::new(network, || Ok(self.assets().clone()), self.device(), self.options())?;
        Ok(copy.with_stop_tokens(self.stop_tokens()))
    }

    /// A [trainable](Self::trainable) model's weights, by their Hugging Face names. Bind a graph that holds the model
    /// to a state that [extends](State::extended) this one. The model's conversations follow any change.
    pub fn weights(&self) -> Option<&State> {
        match self.network().tuned() {
            Parameters::Trainable { state, .. } => Some(state),
            Parameters::Frozen { .. } => None,
        }
    }

    /// Adds the model to a graph: from i32 `[sequences, tokens]` to logits, `[sequences, tokens, vocabulary]`.
    ///
    /// Each sequence starts at position 0, and gets the bits that generation gives it. Pad short ones at the end.
    pub fn forward(&self, g: &mut Graph, tokens: Value) -> Result<Value> {
        g.transaction(|g| self.network().forward(g, tokens))
    }

    /// The name and the value in a graph of each of a [trainable](Self::trainable) model's weights, sorted by name.
    pub fn parameters(&self, g: &mut Graph) -> Result<Vec<(String, Value)>> {
        ensure!(
            self.weights().is_some(),
            "the model's weights are constants; use `Model::trainable`"
        );
        let parameters = self.network().tuned();
        g.transaction(|g| {
            let mut named = Vec::new();
            for name in parameters.names() {
                let value = parameters.value(g, &name, &parameters.shape(&name)?)?;
                named.push((name, value));
            }
            Ok(named)
        })
    }
}

#[doc(hidden)]
impl Model {
    /// Loads weights straight into state, without packing them first.
    pub fn load_trainable(
        folder: Folder,
        weights: Arc<SafetensorsFile>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let source = ModelSource::new(folder, SafetensorsWeights::single(weights));
        let default_context = decoder::factory_for(device).default_context();
        let (network, asset_reader) = source.into_network(options, default_context)?;
        let assets = asset_reader.read()?;
        network.find_parameters()?;
        Self::new(copy_into_state(&network, device)?, || Ok(assets), device, options)
    }

    /// The sorted names of the weights that training changes.
    pub fn parameter_names(&self) -> Vec<String> {
        self.network().tuned().names()
    }

    /// How many numbers those hold.
    pub fn parameter_count(&self) -> Result<u64> {
        let parameters = self.network().tuned();
        let mut count = 0;
        for name in parameters.names() {
            count += parameters.shape(&name)?.iter().product::<usize>() as u64;
        }
        Ok(count)
    }

    /// The adapter's settings that change only how PEFT would train it, and that isobit does not apply.
    pub fn unapplied_adapter_settings(&self) -> Vec<String> {
        self.network()
            .adapter
            .as_ref()
            .map(|adapter| adapter.training_settings.clone())
            .unwrap_or_default()
    }

    /// The adapter's config, and any files that it has in place of the base model's.
    pub fn adapter_documents(&self) -> Option<&Documents> {
        self.network().adapter.as_ref().map(|adapter| &adapter.documents)
    }

    /// An empty state, on top of the weights if they are state.
    pub fn new_state(&self) -> Result<State> {
        match self.weights() {
            Some(weights) => weights.extended(),
            None => Ok(State::new(self.device())),
        }
    }

    /// A number that changes whenever the weights do.
    pub fn revision(&self) -> u64 {
        self.weights().map_or(0, State::revision)
    }

    /// An error if the weights have changed since they had this revision.
    pub fn expect_revision(&self, revision: u64) -> Result<()> {
        ensure!(
            self.revision() == revision,
            "another thread changed the model's weights during the call; try again"
        );
        Ok(())
    }
}

fn copy_into_state(network: &Network, device: &Device) -> Result<Network> {
    decoder::factory_for(device).expect_trainable()?;
    ensure!(
        network.activations() == Activations::F32,
        "a model with int8 activations cannot be trained, since rounding has no gradient; load it with f32 activations"
    );
    let state = State::new(device);
    let names = network.tuned().names();
    for name in &names {
        state.insert(name, &network.tuned().to_f32(name)?)?;
    }
    let parameters = Parameters::Trainable { state, names };
    match &network.adapter {
        Some(adapter) => Ok(network.with_adapter(adapter.with_parameters(parameters))),
        None => Network::new(network.config.clone(), parameters, network.context),
    }
}
