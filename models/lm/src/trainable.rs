//! A model as part of a graph of the caller's, with weights that can change.

use isobit_core::{Error, Graph, Result, Value, ensure};
use isobit_runtime::{Device, State};

use crate::folder::Folder;
use crate::network::Network;
use crate::parameters::Parameters;
use crate::source::{read_network, read_text};
use crate::weights::Weights;
use crate::{Model, ModelOptions};

impl Model {
    /// A copy whose weights are f32 [state](Self::weights) on the device. It gives the same bits until they change.
    pub fn trainable(&self) -> Result<Self> {
        ensure!(self.sharded().is_none(), "ane needs constant weights, so it cannot train");
        let network = live(self.network(), self.device())?;
        let text = || Ok(self.text().clone());
        let copy = Self::new(network, text, self.device(), self.compile_options(), None)?;
        Ok(copy.stopping_at(self.stop_tokens()))
    }

    /// Loads straight into state, without packing the weights first.
    pub(crate) fn trainable_from(
        folder: &Folder,
        weights: impl Weights + 'static,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let network = read_network(folder, Box::new(weights), options)?;
        let text = std::sync::Arc::new(read_text(folder, &network.config)?);
        // Building a graph is what finds the tensors.
        let mut g = Graph::new();
        let tokens = g.input("tokens", isobit_core::DType::I32, [1, 1])?;
        network.forward(&mut g, tokens)?;
        Self::new(live(&network, device)?, || Ok(text), device, &options.compile, None)
    }

    /// A [trainable](Self::trainable) model's weights, by their Hugging Face names. Bind a graph that holds the model
    /// to a state that [extends](State::extended) this one. The model's conversations follow any change.
    pub fn weights(&self) -> Option<&State> {
        if let Parameters::Live(state, _) = &self.network().parameters { Some(state) } else { None }
    }

    /// Adds the model to a graph: from i32 `[sequences, tokens]` to logits, `[sequences, tokens, vocabulary]`.
    ///
    /// Each sequence starts at position 0, and gets the bits that generation gives it. Pad short ones at the end.
    pub fn forward(&self, g: &mut Graph, tokens: Value) -> Result<Value> {
        g.transaction(|g| self.network().forward(g, tokens))
    }

    /// The name and the value in a graph of each of a [trainable](Self::trainable) model's weights, sorted by name.
    pub fn parameters(&self, g: &mut Graph) -> Result<Vec<(String, Value)>> {
        let parameters = &self.network().parameters;
        ensure!(
            self.weights().is_some(),
            "the model's weights are constants; use `Model::trainable`"
        );
        let named = |g: &mut Graph, name: String| {
            Ok((name.clone(), parameters.value(g, &name, &parameters.shape(&name)?)?))
        };
        g.transaction(|g| parameters.names().into_iter().map(|name| named(g, name)).collect())
    }

    /// An empty state, on top of the weights if they are state.
    pub(crate) fn new_state(&self) -> Result<State> {
        self.weights().map_or_else(|| Ok(State::new(self.device())), State::extended)
    }

    /// A number that changes whenever the weights do.
    pub(crate) fn revision(&self) -> u64 {
        self.weights().map_or(0, State::revision)
    }

    pub(crate) fn expect_revision(&self, revision: u64) -> Result<()> {
        let changed = || {
            Error::invalid("another thread changed the model's weights during the call; try again")
        };
        (self.revision() == revision).then_some(()).ok_or_else(changed)
    }
}

fn live(network: &Network, device: &Device) -> Result<Network> {
    let (state, names) = (State::new(device), network.parameters.names());
    names.iter().try_for_each(|name| state.insert(name, &network.parameters.widened(name)?))?;
    Network::new(network.config.clone(), Parameters::Live(state, names), network.context)
}
