//! The layers that an architecture is written in. Hidden states are `[sequences × tokens, width]`.

use std::sync::{Arc, OnceLock};

use isobit_core::{Attrs, Constant, DType, Error, Graph, Result, TensorType, Value, ensure};
use isobit_ops::Ops;
use isobit_ops::host::RopeTable;

use crate::attention::{Attention, Span};
use crate::config::Config;
use crate::parameters::Parameters;

/// A model's settings and tensors.
pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) context: usize,
    pub(crate) parameters: Parameters,
    /// RoPE's cosines and sines.
    angles: Option<[Constant; 2]>,
}

/// They are computed when first compiled, by when the tensors have shown that the config's sizes are real.
fn lazy_angles(rope: &RopeTable, context: usize) -> Result<[Constant; 2]> {
    let (ty, tables) = (
        TensorType::new(DType::F32, [context, rope.frequencies().len()])?,
        Arc::new(OnceLock::new()),
    );
    Ok([0, 1].map(|which| {
        let (rope, tables) = (rope.clone(), tables.clone());
        Constant::lazy(ty.clone(), move || {
            let (cos, sin) = tables.get_or_init(|| rope.cos_sin(context)).clone()?;
            Ok(if which == 0 { cos } else { sin })
        })
    }))
}

impl Network {
    pub(crate) fn new(config: Config, parameters: Parameters, context: usize) -> Result<Self> {
        let angles = config.rope.as_ref().map(|rope| lazy_angles(rope, context)).transpose()?;
        Ok(Self { config, context, parameters, angles })
    }

    /// From ids to the hidden states that are wanted, adding to the KV caches if there are any.
    pub(crate) fn hidden(&self, g: &mut Graph, tokens: Value, span: Span) -> Result<Value> {
        g.set_label("embedding");
        let attention = Attention::new(g, span, self.angles.as_ref())?;
        let hidden = (self.config.architecture.hidden)(
            &mut Layers { g, network: self },
            tokens,
            &attention,
        )?;
        g.set_label("head");
        Ok(hidden)
    }

    /// From hidden states to logits.
    pub(crate) fn logits(&self, g: &mut Graph, hidden: Value) -> Result<Value> {
        (self.config.architecture.logits)(&mut Layers { g, network: self }, hidden)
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
        let (tokens, positions) = (g.flatten(tokens)?, g.flatten(positions)?);
        let hidden =
            self.hidden(g, tokens, Span { sequences, wanted: len, positions, caches: Vec::new() })?;
        let logits = self.logits(g, hidden)?;
        g.reshape(logits, &[sequences, len, self.config.vocabulary])
    }

    pub(crate) fn check_length(&self, len: usize) -> Result<()> {
        ensure!(
            len <= self.context,
            "sequences of {len} tokens do not fit the context of {}",
            self.context
        );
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
        let table = self.tensor(name, "weight", &[rows, self.config().width])?;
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
        let product = self.g.linear(x, weight)?;
        if biased { self.add_bias(name, product) } else { Ok(product) }
    }

    /// A linear layer with a bias, whose weight is `[inputs, outputs]`.
    pub(crate) fn conv1d(&mut self, name: &str, x: Value, outputs: usize) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[self.g.ty(x)?.row_len(), outputs])?;
        let turned = self.network.parameters.is_turned(&format!("{name}.weight"));
        let product =
            self.g.op("matmul", &[x, weight], &Attrs::new().with("transpose_b", turned))?;
        self.add_bias(name, product)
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
        let (weight, bias) = (self.tensor(name, "weight", &row)?, self.tensor(name, "bias", &row)?);
        self.g.layer_norm(x, weight, bias, self.network.config.eps)
    }
}
