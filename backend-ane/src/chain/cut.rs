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
use crate::lower::{Feed, Lowerer, Operand, Rule};
use crate::mil::{Element, Var, hash_package};

/// The most channels that the Neural Engine is known to take in one convolution.
const MOST_LOGITS: usize = 16384;

/// The graph of one token through a model.
///
/// Its inputs are `tokens`, `positions`, `visible` and `start`. The nodes before the layers look up rows, and those after
/// them end in a product with a constant `[vocabulary, width]`.
#[doc(hidden)]
pub struct DecodeGraph {
    pub graph: Graph,
    /// Each layer's nodes.
    pub layers: Vec<Range<usize>>,
    pub context: usize,
}

/// A shard as it is built.
struct Piece {
    lowerer: Lowerer,
    operands: HashMap<Value, Operand>,
    states: HashMap<Value, Var>,
    /// The shared inputs that it has from tables.
    tables: Vec<Shared>,
}

/// The values that the host looks up, each as rows to add.
type Lookups = HashMap<Value, Vec<Lookup>>;

impl DecodeGraph {
    /// Below the gigabyte at which the Neural Engine is reported to refuse a model.
    pub const SHARD_BYTES: usize = 900 << 20;

    /// The ids of the kernels that it uses. An op with no lowering is an error that names it.
    pub fn kernels(&self) -> Result<Vec<String>> {
        let nodes =
            self.graph.nodes().iter().skip(self.layers.first().map_or(0, |layer| layer.start));
        nodes
            .filter(|node| !is_view(node))
            .map(|node| Ok((Rule::of(node.call())? as &dyn Kernel).id()))
            .collect()
    }

    /// Writes shards of up to `limit` bytes of weights into an empty folder. A shard holds at least one layer, or 32 logits.
    pub fn write(&self, folder: &Path, limit: usize) -> Result<()> {
        let (Some(first), Some(last)) = (self.layers.first(), self.layers.last()) else {
            return Err(Error::invalid("the model has no layers"));
        };
        let (lookups, tables) = self.look_up(&self.graph.nodes()[..first.start])?;
        let mut used = self.graph.nodes()[first.clone()].iter().flat_map(Node::inputs);
        let embedded = used.find(|value| {
            lookups.get(value).is_some_and(|rows| rows.iter().any(|lookup| lookup.by_token))
        });
        let mut hidden = *embedded
            .ok_or_else(|| Error::unsupported("the first layer does not read an embedding"))?;
        let (width, embedding) = (self.graph.ty(hidden)?.len(), lookups[&hidden].clone());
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
        let is_whole = self.bytes(first.start..head.end + 1) <= limit;
        for (number, layers) in self.groups(limit).into_iter().enumerate() {
            let (mut piece, nodes) =
                (self.piece(hidden, width), layers[0].start..layers[layers.len() - 1].end);
            self.lower(&mut piece, nodes.clone(), &lookups)?;
            hidden = self.graph.nodes()[nodes.end - 1].outputs()[0];
            let result = piece.lowerer.channels(&piece.operands[&hidden])?;
            piece.lowerer.mil.output(HIDDEN_OUT, &result);
            let logits = if is_whole {
                self.add_head(&mut piece, head.clone(), &weights)?
            } else {
                Vec::new()
            };
            let masks = piece.lowerer.feeds.iter().map(|(_, feed, var)| Shared {
                name: var.name.clone(),
                shape: var.shape.clone(),
                source: if *feed == Feed::OneHot { SharedSource::Slot } else { SharedSource::Seen },
            });
            manifest.shared = piece.tables.drain(..).chain(masks).collect();
            manifest.shards.push(piece.write(
                folder,
                format!("layer_{number:02}"),
                layers.len(),
                logits,
            )?);
        }
        let rows = (limit / (2 * width) / 32).max(1) * 32;
        for (number, weights) in weights.chunks(rows * width).enumerate().filter(|_| !is_whole) {
            let mut piece = self.piece(hidden, width);
            let logits = self.add_head(&mut piece, head.clone(), weights)?;
            manifest.shards.push(piece.write(folder, format!("head_{number:02}"), 0, logits)?);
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

    /// Those of some nodes' weights, in fp16.
    fn bytes(&self, nodes: Range<usize>) -> usize {
        let inputs = self.graph.nodes()[nodes].iter().flat_map(Node::inputs);
        inputs
            .filter_map(|&input| self.constant(input))
            .map(|constant| 2 * constant.ty().len())
            .sum()
    }

    fn groups(&self, limit: usize) -> Vec<&[Range<usize>]> {
        let (mut groups, mut rest) = (Vec::new(), &self.layers[..]);
        while let Some(first) = rest.first() {
            let count =
                rest.iter().take_while(|layer| self.bytes(first.start..layer.end) <= limit).count();
            groups.extend(rest.split_off(..count.max(1)));
        }
        groups
    }

    fn look_up(&self, nodes: &[Node]) -> Result<(Lookups, Vec<f16>)> {
        let (mut lookups, mut tables, lowerer) = (Lookups::new(), Vec::new(), strict());
        for node in nodes {
            let rows = match (node.call().op().name(), node.inputs()) {
                ("gather", &[table, index]) => self.constant(table).map(|table| {
                    let by_token = matches!(self.graph.source(index), Ok(Source::Input(name)) if name == "tokens");
                    let lookup = Lookup { by_token, start: tables.len(), rows: table.ty().shape()[0] };
                    lowerer.weights(table).map(|values| tables.extend(values)).map(|()| vec![lookup])
                }),
                ("add" | "reshape", parts) => parts.iter().map(|part| lookups.get(part).cloned()).collect::<Option<Vec<_>>>().map(|rows| Ok(rows.concat())),
                _ => None,
            };
            let cannot = || {
                Error::unsupported(format!(
                    "ane needs constant weights, and cannot look up {}",
                    node.call()
                ))
            };
            lookups.insert(node.outputs()[0], rows.ok_or_else(cannot)??);
        }
        Ok((lookups, tables))
    }

    fn piece(&self, hidden: Value, width: usize) -> Piece {
        let mut lowerer = strict();
        let input =
            Operand::channels(lowerer.mil.input(HIDDEN_IN, Element::Half, &[1, width, 1, 1]));
        Piece {
            lowerer,
            operands: [(hidden, input)].into(),
            states: HashMap::new(),
            tables: Vec::new(),
        }
    }

    fn lower(&self, piece: &mut Piece, nodes: Range<usize>, lookups: &Lookups) -> Result<()> {
        for node in &self.graph.nodes()[nodes] {
            let inputs = node
                .inputs()
                .iter()
                .map(|&input| self.operand(piece, input, lookups))
                .collect::<Result<Vec<_>>>()?;
            let (call, output, lowerer) = (node.call(), node.outputs()[0], &mut piece.lowerer);
            let mut result = if is_view(node) {
                lowerer.view(&inputs[0], call.outputs()[0].shape())
            } else {
                Rule::of(call)?.apply(lowerer, call, &inputs)?
            };
            let assigned = self.graph.assignments().iter().find(|&&(_, next)| next == output);
            if let Some(state) = assigned.and_then(|(state, _)| piece.states.get(state)) {
                let next = lowerer.plain(&result)?;
                result = Operand::plain(lowerer.mil.write_state(state, &next));
            }
            piece.operands.insert(output, result);
        }
        Ok(())
    }

    fn operand(&self, piece: &mut Piece, value: Value, lookups: &Lookups) -> Result<Operand> {
        if let Some(operand) = piece.operands.get(&value) {
            return Ok(operand.clone());
        }
        let (shape, mil) = (self.graph.ty(value)?.shape(), &mut piece.lowerer.mil);
        let operand = match (self.graph.source(value)?, lookups.get(&value).map(Vec::as_slice)) {
            (Source::Constant(constant), _) => Operand::constant(constant),
            (Source::Input(_), _) => Operand::host(value.index(), shape),
            (Source::State(name), _) => {
                let state = mil.state(&name.replace('.', "_"), shape);
                Operand::plain(mil.read_state(piece.states.entry(value).or_insert(state)))
            }
            (_, Some([lookup])) => {
                let name = format!("angles_{}", piece.tables.len());
                piece.tables.push(Shared {
                    name: name.clone(),
                    shape: shape.into(),
                    source: SharedSource::Table(lookup.clone()),
                });
                Operand::plain(mil.input(&name, Element::Half, shape))
            }
            _ => {
                return Err(Error::unsupported(
                    "a layer reads more of earlier ones than the hidden state",
                ));
            }
        };
        Ok(piece.operands.entry(value).or_insert(operand).clone())
    }

    fn head_weights(&self) -> Result<Vec<f16>> {
        let last =
            self.graph.nodes().last().filter(|node| node.call().attr("transpose_b") == Ok(true));
        let weights = last.and_then(|node| self.constant(node.inputs()[1]));
        strict().weights(
            weights.ok_or_else(|| {
                Error::unsupported("the head is not a product with constant weights")
            })?,
        )
    }

    /// Adds the nodes before the last product, and that product with some of its rows. Gives the sizes of the outputs.
    fn add_head(
        &self,
        piece: &mut Piece,
        nodes: Range<usize>,
        weights: &[f16],
    ) -> Result<Vec<usize>> {
        self.lower(piece, nodes.clone(), &Lookups::new())?;
        let normed =
            self.operand(piece, self.graph.nodes()[nodes.end].inputs()[0], &Lookups::new())?;
        let x = piece.lowerer.channels(&normed)?;
        ensure!(weights.len().is_multiple_of(x.len()), "the head is not as wide as the layers");
        let part = |(number, weights)| {
            let logits = piece.lowerer.convolve(&x, weights);
            piece.lowerer.mil.output(&format!("logits_{number}"), &logits);
            logits.len()
        };
        Ok(weights.chunks(MOST_LOGITS * x.len()).enumerate().map(part).collect())
    }
}

impl Piece {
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

fn strict() -> Lowerer {
    Lowerer { is_finite: true, ..Lowerer::default() }
}

fn is_view(node: &Node) -> bool {
    node.call().op().kind() == OpKind::View
}
