//! The layers that an architecture is written in. Hidden states are `[sequences × tokens, hidden_size]`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use isobit_core::{Constant, DType, Error, Graph, Result, TensorType, Value, ensure};
use isobit_ops::host::RopeTable;
use isobit_ops::{Ops, expression};

use crate::Activations;
use crate::adapter::{Adapter, LowRank, matrix_names};
use crate::attention::{Attention, CacheInputs, StepLayout};
use crate::config::Config;
use crate::parameters::Parameters;

/// A model's settings and tensors, from which its graphs are built.
pub struct Network {
    pub(crate) config: Config,
    pub(crate) context: usize,
    /// Networks that differ only in their adapters share these, and so share one copy on the device.
    pub(crate) parameters: Arc<Parameters>,
    pub(crate) adapter: Option<Adapter>,
    activations: Activations,
    /// RoPE's cosines and sines for every position of the context.
    rope_tables: Option<[Constant; 2]>,
}

/// The tables are computed when first compiled. By then the weights have shown that the config's sizes are real.
fn lazy_rope_tables(rope: &RopeTable, context: usize) -> Result<[Constant; 2]> {
    let ty = TensorType::new(DType::F32, [context, rope.frequencies().len()])?;
    let tables = Arc::new(OnceLock::new());
    Ok([true, false].map(|is_cos| {
        let rope = rope.clone();
        let tables = tables.clone();
        Constant::lazy(ty.clone(), move || {
            let (cos, sin) = tables.get_or_init(|| rope.cos_sin(context)).clone()?;
            Ok(if is_cos { cos } else { sin })
        })
    }))
}

impl Network {
    pub(crate) fn new(config: Config, parameters: Parameters, context: usize) -> Result<Self> {
        let rope_tables =
            config.rope.as_ref().map(|rope| lazy_rope_tables(rope, context)).transpose()?;
        let parameters = Arc::new(parameters);
        let activations = Activations::F32;
        Ok(Self { config, context, parameters, adapter: None, activations, rope_tables })
    }

    /// The same weights, with this adapter in place of any other.
    pub(crate) fn with_adapter(&self, adapter: Adapter) -> Self {
        Self {
            config: self.config.clone(),
            context: self.context,
            parameters: self.parameters.clone(),
            adapter: Some(adapter),
            activations: self.activations,
            rope_tables: self.rope_tables.clone(),
        }
    }

    /// The tensors that training changes and saving writes: the adapter's, if there is one.
    pub(crate) fn tuned(&self) -> &Parameters {
        self.adapter.as_ref().map_or(&self.parameters, |adapter| &adapter.parameters)
    }

    /// Builds a graph, which is what finds the tensors.
    pub(crate) fn find_parameters(&self) -> Result<()> {
        let mut g = Graph::new();
        let tokens = g.input("tokens", DType::I32, [1, 1])?;
        self.forward(&mut g, tokens).map(drop)
    }

    /// The inputs and the outputs of each linear layer in the blocks, by its name without `.weight`.
    pub(crate) fn linear_layers(&self) -> Result<BTreeMap<String, [usize; 2]>> {
        self.find_parameters()?;
        let mut layers = BTreeMap::new();
        for name in self.parameters.names() {
            let is_in_block = name.split('.').any(|part| part.parse::<usize>().is_ok());
            if let Some(layer) = name.strip_suffix(".weight").filter(|_| is_in_block)
                && let [rows, columns] = self.parameters.shape(&name)?[..]
            {
                let has_conv1d = self.config.architecture.has_conv1d;
                layers.insert(
                    layer.into(),
                    if has_conv1d { [rows, columns] } else { [columns, rows] },
                );
            }
        }
        Ok(layers)
    }

    /// An error if the choice would change nothing.
    pub(crate) fn with_activations(self, activations: Activations) -> Result<Self> {
        let network = Self { activations, ..self };
        if activations == Activations::Int8 {
            let graph = network.contiguous_graph(1, 1)?;
            ensure!(
                graph.nodes().iter().any(|node| node.call().op().name() == "linear_int8"),
                "int8 activations are for quantised weights, and this model has none; use a GGUF file such as a \
                 Q8_0 or Q4_K_M, or f32 activations"
            );
        }
        Ok(network)
    }

    /// The arithmetic of the quantised matrices.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The nodes of each layer in one of this network's graphs, found by their labels.
    pub fn layer_nodes(&self, graph: &Graph) -> Vec<Range<usize>> {
        let first_with = |label: &str| {
            graph.nodes().iter().take_while(|node| !node.label().starts_with(label)).count()
        };
        let mut starts: Vec<usize> =
            (0..self.config.layers).map(|layer| first_with(&format!("layer {layer} "))).collect();
        starts.push(first_with("head"));
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// The nodes of each attention block and each feed-forward block in one of this network's graphs.
    pub fn block_nodes(graph: &Graph) -> Vec<Range<usize>> {
        let mut blocks = Vec::new();
        let mut start = 0;
        for nodes in graph.nodes().chunk_by(|a, b| a.label() == b.label()) {
            if nodes[0].label().starts_with("layer ") {
                blocks.push(start..start + nodes.len());
            }
            start += nodes.len();
        }
        blocks
    }

    /// From ids to the hidden states after the last attention block, adding to the KV cache if there is one.
    pub(crate) fn hidden(&self, g: &mut Graph, tokens: Value, layout: StepLayout) -> Result<Value> {
        g.set_label("embedding");
        let attention = Attention::new(g, layout, self.rope_tables.as_ref())?;
        (self.config.architecture.hidden)(&mut Layers { g, network: self }, tokens, &attention)
    }

    /// From those hidden states to logits. Nothing here reaches the KV cache, so most rows of a prompt skip it.
    pub(crate) fn logits(&self, g: &mut Graph, hidden: Value) -> Result<Value> {
        let architecture = self.config.architecture;
        let mut layers = Layers { g, network: self };
        let hidden = (architecture.feed_forward)(&mut layers, self.config.layers - 1, hidden)?;
        layers.g.set_label("head");
        (architecture.logits)(&mut layers, hidden)
    }

    /// From i32 `[sequences, tokens]` to `[sequences, tokens, vocabulary]`, with no cache.
    pub(crate) fn forward(&self, g: &mut Graph, tokens: Value) -> Result<Value> {
        let ty = g.ty(tokens)?;
        let (&[sequences @ (1..), len], DType::I32) = (ty.shape(), ty.dtype()) else {
            return Err(Error::invalid(format!("the tokens are {ty}, not i32[sequences, tokens]")));
        };
        self.check_length(len)?;
        let positions = g.arange(len)?;
        let positions = g.broadcast_to(positions, &[sequences, len])?;
        let tokens = g.flatten(tokens)?;
        let positions = g.flatten(positions)?;
        let layout = StepLayout { sequences, positions, cache: CacheInputs::None };
        let hidden = self.hidden(g, tokens, layout)?;
        let logits = self.logits(g, hidden)?;
        g.reshape(logits, &[sequences, len, self.config.vocab_size])
    }

    /// An error if sequences of `len` tokens do not fit the context.
    pub fn check_length(&self, len: usize) -> Result<()> {
        if len > self.context {
            let message =
                format!("sequences of {len} tokens do not fit the context of {}", self.context);
            return Err(Error::context_too_long(len, self.context, message));
        }
        Ok(())
    }
}

/// A graph, and the layers that add to it. Each takes its tensors' name without `.weight` or `.bias`.
pub(crate) struct Layers<'a> {
    pub(crate) g: &'a mut Graph,
    network: &'a Network,
}

impl<'a> Layers<'a> {
    pub(crate) fn config(&self) -> &'a Config {
        &self.network.config
    }

    fn tensor(&mut self, name: &str, part: &str, shape: &[usize]) -> Result<Value> {
        self.network.parameters.value(self.g, &format!("{name}.{part}"), shape)
    }

    pub(crate) fn embed(&mut self, name: &str, rows: usize, ids: Value) -> Result<Value> {
        let table = self.tensor(name, "weight", &[rows, self.config().hidden_size])?;
        self.g.gather(table, ids)
    }

    pub(crate) fn linear(
        &mut self,
        name: &str,
        x: Value,
        outputs: usize,
        biased: bool,
    ) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[outputs, self.g.ty(x)?.row_len()])?;
        let product = self.multiply_transposed(x, weight)?;
        let y = if biased { self.add_bias(name, product)? } else { product };
        self.adapt(name, x, y)
    }

    /// GPT-2's `Conv1D`: a linear layer with a bias, whose weight is `[inputs, outputs]`.
    pub(crate) fn conv1d(&mut self, name: &str, x: Value, outputs: usize) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[self.g.ty(x)?.row_len(), outputs])?;
        let is_transposed = self.network.parameters.is_transposed(&format!("{name}.weight"));
        let product = if is_transposed {
            self.multiply_transposed(x, weight)?
        } else {
            self.g.matmul(x, weight)?
        };
        let y = self.add_bias(name, product)?;
        self.adapt(name, x, y)
    }

    /// Adds the adapter's part to the output `y` of a linear layer, in the contract's order.
    fn adapt(&mut self, name: &str, x: Value, y: Value) -> Result<Value> {
        let Some(adapter) = &self.network.adapter else { return Ok(y) };
        let Some(&LowRank { rank, scale }) = adapter.layers.get(name) else { return Ok(y) };
        let g = &mut *self.g;
        let [a, b] = matrix_names(name);
        let a = adapter.parameters.value(g, &a, &[rank, g.ty(x)?.row_len()])?;
        let b = adapter.parameters.value(g, &b, &[g.ty(y)?.row_len(), rank])?;
        let down = g.linear(x, a)?;
        let scaled = expression!(g, mul(down, [scale]));
        let up = g.linear(scaled, b)?;
        g.add(y, up)
    }

    fn multiply_transposed(&mut self, x: Value, weight: Value) -> Result<Value> {
        let is_quantised = self.g.ty(weight)?.dtype().is_block();
        match self.network.activations {
            Activations::Int8 if is_quantised => self.g.linear_int8(x, weight),
            Activations::Int8 | Activations::F32 => self.g.linear(x, weight),
        }
    }

    fn add_bias(&mut self, name: &str, x: Value) -> Result<Value> {
        let bias = self.tensor(name, "bias", &[self.g.ty(x)?.row_len()])?;
        self.g.add(x, bias)
    }

    pub(crate) fn rms_norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[self.g.ty(x)?.row_len()])?;
        self.g.rms_norm(x, weight, self.network.config.eps)
    }

    pub(crate) fn layer_norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let row = [self.g.ty(x)?.row_len()];
        let weight = self.tensor(name, "weight", &row)?;
        let bias = self.tensor(name, "bias", &row)?;
        self.g.layer_norm(x, weight, bias, self.network.config.eps)
    }
}
