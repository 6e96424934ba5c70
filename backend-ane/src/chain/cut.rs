//! Cutting a model's decode step into shards, and writing them.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use half::f16;
use isobit_core::{
    Constant, Error, Graph, Hasher, Kernel, Node, OpKind, Result, Source, Value, ensure,
};

use super::manifest::{
    HIDDEN_IN, HIDDEN_OUT, Lookup, MANIFEST, Manifest, Shard, Shared, SharedSource, TABLES, VERSION,
};
use crate::lower::{HostInputKind, LoweredValue, Lowerer, OpLowering};
use crate::mil::{Element, Var, hash_package};

/// The most channels that the Neural Engine is known to take in one convolution.
const MAX_LOGITS_PER_OUTPUT: usize = 16384;

/// The graph of one token through a model.
///
/// Its inputs are `tokens`, `positions`, `visible` and `start`. The nodes before the layers look up rows, and those
/// after them end in a product with a constant `[vocabulary, width]`.
#[doc(hidden)]
pub struct DecodeGraph {
    pub graph: Graph,
    /// Each layer's nodes.
    pub layers: Vec<Range<usize>>,
    pub context: usize,
}

/// A shard as it is built.
struct ShardBuilder {
    lowerer: Lowerer,
    values: HashMap<Value, LoweredValue>,
    states: HashMap<Value, Var>,
    /// The shard's shared inputs that are rows of tables, such as RoPE's angles.
    tables: Vec<Shared>,
}

/// The values that the host looks up, each as rows to add.
type Lookups = HashMap<Value, Vec<Lookup>>;

impl DecodeGraph {
    /// Below the gigabyte at which the Neural Engine is reported to refuse a model.
    pub const SHARD_BYTES: usize = 900 << 20;

    /// The ids of the kernels that the layers and the head use. An op with no lowering is an error that names it.
    pub fn kernels(&self) -> Result<Vec<String>> {
        let nodes =
            self.graph.nodes().iter().skip(self.layers.first().map_or(0, |layer| layer.start));
        nodes
            .filter(|node| !is_view(node))
            .map(|node| Ok((OpLowering::of(node.call())? as &dyn Kernel).id()))
            .collect()
    }

    /// Writes shards of up to `limit` bytes of weights into an empty folder. A shard holds at least one layer, or 32
    /// logits.
    pub fn write(&self, folder: &Path, limit: usize) -> Result<()> {
        let (Some(first), Some(last)) = (self.layers.first(), self.layers.last()) else {
            return Err(Error::invalid("the model has no layers"));
        };
        let (lookups, tables) = self.plan_lookups(&self.graph.nodes()[..first.start])?;
        let mut used = self.graph.nodes()[first.clone()].iter().flat_map(Node::inputs);
        let embedded = used.find(|value| {
            lookups.get(value).is_some_and(|rows| rows.iter().any(|lookup| lookup.by_token))
        });
        let mut hidden = *embedded
            .ok_or_else(|| Error::unsupported("the first layer does not read an embedding"))?;
        let width = self.graph.ty(hidden)?.len();
        let embedding = lookups[&hidden].clone();
        let mut manifest = Manifest {
            version: VERSION,
            width,
            context: self.context,
            embedding,
            shared: Vec::new(),
            shards: Vec::new(),
            tables_hash: Hasher::default()
                .bytes(bytemuck::cast_slice(&tables))
                .finish()
                .to_string(),
        };

        let head = last.end..self.graph.nodes().len() - 1;
        let weights = self.head_weights()?;
        let is_single_shard = self.weight_bytes(first.start..head.end + 1) <= limit;
        for (number, layers) in self.group_layers(limit).into_iter().enumerate() {
            let mut shard = self.start_shard(hidden, width);
            let nodes = layers[0].start..layers[layers.len() - 1].end;
            self.lower(&mut shard, nodes.clone(), &lookups)?;
            hidden = self.graph.nodes()[nodes.end - 1].outputs()[0];
            let result = shard.lowerer.channels_first(&shard.values[&hidden])?;
            shard.lowerer.mil.output(HIDDEN_OUT, &result);
            let logits = if is_single_shard {
                self.add_head(&mut shard, head.clone(), &weights)?
            } else {
                Vec::new()
            };
            let masks = shard.lowerer.host_inputs.iter().map(|input| Shared {
                name: input.var.name.clone(),
                shape: input.var.shape.clone(),
                source: if input.kind == HostInputKind::OneHot {
                    SharedSource::Slot
                } else {
                    SharedSource::Seen
                },
            });
            manifest.shared = shard.tables.drain(..).chain(masks).collect();
            manifest.shards.push(shard.write(
                folder,
                format!("layer_{number:02}"),
                layers.len(),
                logits,
            )?);
        }
        let rows = (limit / (2 * width) / 32).max(1) * 32;
        for (number, weights) in
            weights.chunks(rows * width).enumerate().filter(|_| !is_single_shard)
        {
            let mut shard = self.start_shard(hidden, width);
            let logits = self.add_head(&mut shard, head.clone(), weights)?;
            manifest.shards.push(shard.write(folder, format!("head_{number:02}"), 0, logits)?);
        }
        std::fs::write(folder.join(TABLES), bytemuck::cast_slice(&tables))
            .and_then(|()| {
                std::fs::write(
                    folder.join(MANIFEST),
                    serde_json::to_string_pretty(&manifest)? + "\n",
                )
            })
            .map_err(|error| Error::file(folder, error))
    }

    fn constant(&self, value: Value) -> Option<&Constant> {
        if let Ok(Source::Constant(constant)) = self.graph.source(value) {
            Some(constant)
        } else {
            None
        }
    }

    /// The size of some nodes' weights in fp16.
    fn weight_bytes(&self, nodes: Range<usize>) -> usize {
        let inputs = self.graph.nodes()[nodes].iter().flat_map(Node::inputs);
        inputs
            .filter_map(|&input| self.constant(input))
            .map(|constant| 2 * constant.ty().len())
            .sum()
    }

    /// Groups consecutive layers into shards of up to `limit` bytes, with at least one layer in each.
    fn group_layers(&self, limit: usize) -> Vec<&[Range<usize>]> {
        let mut groups = Vec::new();
        let mut rest = &self.layers[..];
        while let Some(first) = rest.first() {
            let count = rest
                .iter()
                .take_while(|layer| self.weight_bytes(first.start..layer.end) <= limit)
                .count();
            groups.extend(rest.split_off(..count.max(1)));
        }
        groups
    }

    /// Turns the nodes before the layers into rows that the host looks up. Returns those, and their tables end to end.
    fn plan_lookups(&self, nodes: &[Node]) -> Result<(Lookups, Vec<f16>)> {
        let lowerer = shard_lowerer();
        let mut lookups = Lookups::new();
        let mut tables = Vec::new();
        for node in nodes {
            let unsupported = || {
                Error::unsupported(format!(
                    "ane needs constant weights, and cannot look up {}",
                    node.call()
                ))
            };
            let mut rows = Vec::new();
            match (node.call().op().name(), node.inputs()) {
                ("gather", &[table, index]) => {
                    let table = self.constant(table).ok_or_else(unsupported)?;
                    let by_token = matches!(self.graph.source(index), Ok(Source::Input(name)) if name == "tokens");
                    rows.push(Lookup {
                        by_token,
                        start: tables.len(),
                        rows: table.ty().shape()[0],
                    });
                    tables.extend(lowerer.weights(table)?);
                }
                ("add" | "reshape", parts) => {
                    for part in parts {
                        rows.extend_from_slice(lookups.get(part).ok_or_else(unsupported)?);
                    }
                }
                _ => return Err(unsupported()),
            }
            lookups.insert(node.outputs()[0], rows);
        }
        Ok((lookups, tables))
    }

    fn start_shard(&self, hidden: Value, width: usize) -> ShardBuilder {
        let mut lowerer = shard_lowerer();
        let input = LoweredValue::channels_first(lowerer.mil.input(
            HIDDEN_IN,
            Element::Half,
            &[1, width, 1, 1],
        ));
        ShardBuilder {
            lowerer,
            values: [(hidden, input)].into(),
            states: HashMap::new(),
            tables: Vec::new(),
        }
    }

    fn lower(
        &self,
        shard: &mut ShardBuilder,
        nodes: Range<usize>,
        lookups: &Lookups,
    ) -> Result<()> {
        for node in &self.graph.nodes()[nodes] {
            let inputs = node
                .inputs()
                .iter()
                .map(|&input| self.lower_value(shard, input, lookups))
                .collect::<Result<Vec<_>>>()?;
            let call = node.call();
            let output = node.outputs()[0];
            let lowerer = &mut shard.lowerer;
            let mut result = if is_view(node) {
                lowerer.view(&inputs[0], call.outputs()[0].shape())
            } else {
                OpLowering::of(call)?.apply(lowerer, call, &inputs)?
            };
            let assigned = self.graph.assignments().iter().find(|&&(_, next)| next == output);
            if let Some(state) = assigned.and_then(|(state, _)| shard.states.get(state)) {
                let next = lowerer.row_major(&result)?;
                result = LoweredValue::row_major(lowerer.mil.write_state(state, &next));
            }
            shard.values.insert(output, result);
        }
        Ok(())
    }

    fn lower_value(
        &self,
        shard: &mut ShardBuilder,
        value: Value,
        lookups: &Lookups,
    ) -> Result<LoweredValue> {
        if let Some(lowered) = shard.values.get(&value) {
            return Ok(lowered.clone());
        }
        let shape = self.graph.ty(value)?.shape();
        let mil = &mut shard.lowerer.mil;
        let lowered = match (self.graph.source(value)?, lookups.get(&value).map(Vec::as_slice)) {
            (Source::Constant(constant), _) => LoweredValue::constant(constant),
            (Source::Input(_), _) => LoweredValue::host(value.index(), shape),
            (Source::State(name), _) => {
                let state = mil.state(&name.replace('.', "_"), shape);
                LoweredValue::row_major(mil.read_state(shard.states.entry(value).or_insert(state)))
            }
            (_, Some([lookup])) => {
                let name = format!("angles_{}", shard.tables.len());
                shard.tables.push(Shared {
                    name: name.clone(),
                    shape: shape.into(),
                    source: SharedSource::Table(lookup.clone()),
                });
                LoweredValue::row_major(mil.input(&name, Element::Half, shape))
            }
            _ => {
                return Err(Error::unsupported(
                    "a layer reads more of earlier ones than the hidden state",
                ));
            }
        };
        Ok(shard.values.entry(value).or_insert(lowered).clone())
    }

    fn head_weights(&self) -> Result<Vec<f16>> {
        let last =
            self.graph.nodes().last().filter(|node| node.call().attr("transpose_b") == Ok(true));
        let weights = last.and_then(|node| self.constant(node.inputs()[1]));
        shard_lowerer().weights(
            weights.ok_or_else(|| {
                Error::unsupported("the head is not a product with constant weights")
            })?,
        )
    }

    /// Adds the nodes before the last product, and that product with some of its rows. Gives the sizes of the outputs.
    fn add_head(
        &self,
        shard: &mut ShardBuilder,
        nodes: Range<usize>,
        weights: &[f16],
    ) -> Result<Vec<usize>> {
        self.lower(shard, nodes.clone(), &Lookups::new())?;
        let normed =
            self.lower_value(shard, self.graph.nodes()[nodes.end].inputs()[0], &Lookups::new())?;
        let x = shard.lowerer.channels_first(&normed)?;
        ensure!(weights.len().is_multiple_of(x.len()), "the head is not as wide as the layers");
        let part = |(number, weights)| {
            let logits = shard.lowerer.convolve(&x, weights);
            shard.lowerer.mil.output(&format!("logits_{number}"), &logits);
            logits.len()
        };
        Ok(weights.chunks(MAX_LOGITS_PER_OUTPUT * x.len()).enumerate().map(part).collect())
    }
}

impl ShardBuilder {
    fn write(
        self,
        folder: &Path,
        name: String,
        layers: usize,
        logits: Vec<usize>,
    ) -> Result<Shard> {
        let path = folder.join(format!("{name}.mlpackage"));
        self.lowerer.mil.finish().write(&path)?;
        Ok(Shard { name, hash: hash_package(&path)?.to_string(), layers, logits })
    }
}

fn shard_lowerer() -> Lowerer {
    Lowerer { assumes_finite: true, ..Lowerer::default() }
}

fn is_view(node: &Node) -> bool {
    node.call().op().kind() == OpKind::View
}
