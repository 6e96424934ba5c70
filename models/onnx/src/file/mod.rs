//! An ONNX file's messages, as `onnx.proto` defines them. What does not affect a result, such as documentation and
//! the shapes of intermediate values, is skipped.

mod metadata;
mod storage;
mod tensor;
mod wire;

pub use self::metadata::Metadata;
use std::collections::{HashMap, HashSet};

use isobit_core::{Error, Result, ensure};

pub(crate) use self::storage::Storage;
use self::wire::{Budget, Field, for_each_field};
use crate::translate::OnnxValue;
use crate::{Dimension, ElementType, quote};

/// The most levels of graphs within graphs.
const MAX_NESTING: usize = 32;
/// The most axes of a tensor.
pub(crate) const MAX_RANK: usize = 16;

/// The version of each domain that a model or a function imports. The standard domain is the empty one.
pub(crate) type Opsets = HashMap<String, i64>;

pub(crate) struct ModelDef {
    pub(crate) opsets: Opsets,
    pub(crate) graph: GraphDef,
    pub(crate) functions: HashMap<OpId, FunctionDef>,
    pub(crate) metadata: Metadata,
}

/// What a node calls.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct OpId {
    pub(crate) domain: String,
    pub(crate) name: String,
    pub(crate) overload: String,
}

#[derive(Default)]
pub(crate) struct GraphDef {
    pub(crate) nodes: Vec<NodeDef>,
    pub(crate) initializers: Vec<(String, Supported<OnnxValue>)>,
    pub(crate) inputs: Vec<ValueDef>,
    pub(crate) outputs: Vec<ValueDef>,
}

/// A part of a file, or a phrase that names what in it is not supported. Those are reported together.
pub(crate) type Supported<T> = std::result::Result<T, String>;

pub(crate) struct ValueDef {
    pub(crate) name: String,
    /// `None` if no type is declared.
    pub(crate) element: Option<Supported<ElementType>>,
    pub(crate) shape: Option<Vec<Dimension>>,
}

#[derive(Default)]
pub(crate) struct NodeDef {
    pub(crate) op: OpId,
    pub(crate) name: String,
    /// An optional one that is left out has an empty name.
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) attributes: Vec<(String, Attribute)>,
}

pub(crate) enum Attribute {
    Float(f32),
    Int(i64),
    Text(String),
    Tensor(OnnxValue),
    Graph(GraphDef),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Texts(Vec<String>),
    /// In a function's body, the function's attribute of this name.
    Reference(String),
    /// A phrase that says what it is.
    Unsupported(String),
}

impl Attribute {
    /// The bytes that a mapping may read or copy each time that it meets the attribute.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Reference(text) => text.len(),
            Self::Floats(values) => size_of_val(&values[..]),
            Self::Ints(values) => size_of_val(&values[..]),
            Self::Texts(texts) => size_of_val(&texts[..]),
            Self::Float(_)
            | Self::Int(_)
            | Self::Tensor(_)
            | Self::Graph(_)
            | Self::Unsupported(_) => 0,
        }
    }
}

#[derive(Default)]
pub(crate) struct FunctionDef {
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    /// The attributes that have no default.
    pub(crate) attributes: HashSet<String>,
    pub(crate) defaults: Vec<(String, Attribute)>,
    pub(crate) nodes: Vec<NodeDef>,
    pub(crate) opsets: Opsets,
}

/// Parses a file's `bytes`. Large tensors are left in `storage`, to be read when a device packs them.
pub(crate) fn parse(bytes: &[u8], storage: &Storage) -> Result<ModelDef> {
    Parser { bytes, storage, budget: Budget::default() }.model()
}

struct Parser<'a> {
    bytes: &'a [u8],
    storage: &'a Storage,
    budget: Budget,
}

/// Sets apart the errors that say that something is not supported.
fn supported<T>(result: Result<T>) -> Result<Supported<T>> {
    match result {
        Err(error) if error.kind() == isobit_core::ErrorKind::Unsupported => {
            Ok(Err(error.to_string()))
        }
        result => result.map(Ok),
    }
}

fn domain(field: Field<'_>) -> Result<String> {
    let name = field.text()?;
    Ok(if name == "ai.onnx" { String::new() } else { name })
}

impl<'a> Parser<'a> {
    fn fields(
        &self,
        message: Field<'a>,
        mut visit: impl FnMut(u64, Field<'a>) -> Result<()>,
    ) -> Result<()> {
        for_each_field(message.bytes()?, |number, field| {
            self.budget.spend(1)?;
            visit(number, field)
        })
    }

    fn push_integers(&self, field: Field<'_>, list: &mut Vec<i64>) -> Result<()> {
        field.for_each_integer(|value| {
            list.push(value);
            self.budget.spend(1)
        })
    }

    fn model(&self) -> Result<ModelDef> {
        let mut opsets = Opsets::new();
        let mut graph = None;
        let mut functions = HashMap::new();
        let mut metadata = Metadata::default();
        self.fields(Field::Delimited(self.bytes), |number, field| {
            metadata.read(number, field, &self.budget)?;
            match number {
                7 => ensure!(graph.replace(self.graph(field, 0)?).is_none(), "has two graphs"),
                8 => self.opset(field, &mut opsets)?,
                25 => {
                    let (id, function) = self.function(field)?;
                    ensure!(
                        !functions.contains_key(&id),
                        "defines the function {} twice",
                        quote(&id.name)
                    );
                    functions.insert(id, function);
                }
                _ => {}
            }
            Ok(())
        })?;
        let graph = graph.ok_or_else(|| Error::invalid("is not an ONNX model: it has no graph"))?;
        ensure!(!opsets.is_empty(), "names no opset, so it may be cut off");
        Ok(ModelDef { opsets, graph, functions, metadata })
    }

    fn opset(&self, message: Field<'a>, opsets: &mut Opsets) -> Result<()> {
        let mut name = String::new();
        let mut version = 0;
        self.fields(message, |number, field| {
            match number {
                1 => name = domain(field)?,
                2 => version = field.integer()?,
                _ => {}
            }
            Ok(())
        })?;
        // ONNX binds a node to the highest version that is imported.
        let highest = opsets.entry(name).or_insert(version);
        *highest = version.max(*highest);
        Ok(())
    }

    fn function(&self, message: Field<'a>) -> Result<(OpId, FunctionDef)> {
        let mut id = OpId::default();
        let mut function = FunctionDef::default();
        self.fields(message, |number, field| {
            match number {
                1 => id.name = field.text()?,
                4 => function.inputs.push(field.text()?),
                5 => function.outputs.push(field.text()?),
                6 => drop(function.attributes.insert(field.text()?)),
                7 => function.nodes.push(self.node(field, 0)?),
                9 => self.opset(field, &mut function.opsets)?,
                10 => id.domain = domain(field)?,
                11 => function.defaults.push(self.attribute(field, 0)?),
                13 => id.overload = field.text()?,
                _ => {}
            }
            Ok(())
        })?;
        Ok((id, function))
    }

    fn graph(&self, message: Field<'a>, depth: usize) -> Result<GraphDef> {
        ensure!(
            depth <= MAX_NESTING,
            "nests graphs more than {MAX_NESTING} deep, which is the limit"
        );
        let mut graph = GraphDef::default();
        self.fields(message, |number, field| {
            match number {
                1 => graph.nodes.push(self.node(field, depth)?),
                5 => graph.initializers.push(self.tensor(field)?),
                11 => graph.inputs.push(self.value(field)?),
                12 => graph.outputs.push(self.value(field)?),
                15 => graph.initializers.push((String::new(), Err("sparse tensors".into()))),
                _ => {}
            }
            Ok(())
        })?;
        Ok(graph)
    }

    fn node(&self, message: Field<'a>, depth: usize) -> Result<NodeDef> {
        let mut node = NodeDef::default();
        self.fields(message, |number, field| {
            match number {
                1 => node.inputs.push(field.text()?),
                2 => node.outputs.push(field.text()?),
                3 => node.name = field.text()?,
                4 => node.op.name = field.text()?,
                5 => node.attributes.push(self.attribute(field, depth)?),
                7 => node.op.domain = domain(field)?,
                8 => node.op.overload = field.text()?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(node)
    }

    fn attribute(&self, message: Field<'a>, depth: usize) -> Result<(String, Attribute)> {
        let mut name = String::new();
        let mut reference = String::new();
        let mut kind = 0;
        // The single values, by field number. One that has its type's default may be absent.
        let mut single = [None; 7];
        let mut floats = Vec::new();
        let mut ints = Vec::new();
        let mut texts = Vec::new();
        self.fields(message, |number, field| {
            match number {
                1 => name = field.text()?,
                2..=6 => single[number as usize] = Some(field),
                7 => {
                    self.budget.spend(field.floats::<4>()?.len())?;
                    floats.extend(field.floats()?.iter().copied().map(f32::from_le_bytes));
                }
                8 => self.push_integers(field, &mut ints)?,
                9 => texts.push(field),
                20 => kind = field.integer()?,
                21 => reference = field.text()?,
                _ => {}
            }
            Ok(())
        })?;
        let delimited = |number: usize| single[number].unwrap_or(Field::Delimited(&[]));
        let attribute = match kind {
            _ if !reference.is_empty() => Attribute::Reference(reference),
            1 => {
                let bytes = single[2].map_or(Ok(&[][..]), Field::floats)?.last();
                Attribute::Float(bytes.copied().map_or(0.0, f32::from_le_bytes))
            }
            2 => Attribute::Int(single[3].map_or(Ok(0), Field::integer)?),
            3 => Attribute::Text(delimited(4).text()?),
            4 => {
                self.tensor(delimited(5))?.1.map_or_else(Attribute::Unsupported, Attribute::Tensor)
            }
            5 => Attribute::Graph(self.graph(delimited(6), depth + 1)?),
            6 => Attribute::Floats(floats),
            7 => Attribute::Ints(ints),
            8 => Attribute::Texts(texts.into_iter().map(Field::text).collect::<Result<_>>()?),
            _ => Attribute::Unsupported(format!("the kind of the attribute {}", quote(&name))),
        };
        Ok((name, attribute))
    }

    fn value(&self, message: Field<'a>) -> Result<ValueDef> {
        let mut value = ValueDef { name: String::new(), element: None, shape: None };
        self.fields(message, |number, field| {
            match number {
                1 => value.name = field.text()?,
                2 => self.fields(field, |kind, field| {
                    match kind {
                        1 => self.tensor_type(field, &mut value)?,
                        4 | 5 | 7 | 8 | 9 => {
                            value.element = Some(Err("values other than tensors".into()))
                        }
                        _ => {}
                    }
                    Ok(())
                })?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(value)
    }

    fn tensor_type(&self, message: Field<'a>, value: &mut ValueDef) -> Result<()> {
        self.fields(message, |number, field| {
            match number {
                1 if field.integer()? != 0 => {
                    value.element = Some(supported(ElementType::from_code(field.integer()?))?)
                }
                2 => {
                    let shape = value.shape.insert(Vec::new());
                    self.fields(field, |number, field| {
                        if number == 1 {
                            shape.push(self.dimension(field)?);
                        }
                        Ok(())
                    })?;
                    ensure!(
                        shape.len() <= MAX_RANK,
                        "a tensor has more than {MAX_RANK} axes, which is the limit"
                    );
                }
                _ => {}
            }
            Ok(())
        })
    }

    fn dimension(&self, message: Field<'a>) -> Result<Dimension> {
        let mut dimension = Dimension::Variable(String::new());
        self.fields(message, |number, field| {
            match number {
                // Some exporters write -1 for a size that varies.
                1 if field.integer()? >= 0 => {
                    dimension = Dimension::Fixed(field.integer()? as usize)
                }
                2 => dimension = Dimension::Variable(field.text()?),
                _ => {}
            }
            Ok(())
        })?;
        Ok(dimension)
    }
}
