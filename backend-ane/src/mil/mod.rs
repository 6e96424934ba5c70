//! Building an ML Program in MIL, Core ML's IR, with common-subexpression and dead-code elimination.

mod package;
pub(crate) mod proto;

use std::collections::{HashMap, HashSet};

use half::f16;
use package::Weights;
#[cfg(any(target_os = "macos", test))]
pub(crate) use package::files;
pub(crate) use package::{Package, hash_package};
use proto::{Elements, Named, Operation, ValueType};

/// The first version of the format that has state. It needs macOS 15.
const SPECIFICATION: i32 = 9;
const OPSET: &str = "CoreML8";

/// An element type, by its number in the schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Bool = 1,
    Text = 2,
    Half = 10,
    Int = 23,
}

/// A value of the program.
#[derive(Clone, Debug)]
pub(crate) struct Var {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    element: Element,
}

/// An operation's argument. All but variables become constants.
#[derive(Clone, Copy)]
pub(crate) enum Arg<'a> {
    Var(&'a Var),
    Vars(&'a [Var]),
    Number(f32),
    Int(usize),
    Ints(&'a [usize]),
    Bool(bool),
    Bools(&'a [bool]),
    Text(&'a str),
}

#[derive(Default)]
pub(crate) struct Builder {
    /// Each input, with whether it is state.
    inputs: Vec<(Var, bool)>,
    outputs: Vec<Var>,
    operations: Vec<Operation>,
    /// The result of each operation, by the operation's encoding before it was named.
    results: HashMap<Vec<u8>, Var>,
    /// The variable that each reshape started from, so that a chain of reshapes becomes one.
    reshaped: HashMap<String, Var>,
    weights: Weights,
}

fn value_type(element: Element, shape: &[usize]) -> ValueType {
    let dimensions = shape
        .iter()
        .map(|&size| proto::Dimension { constant: proto::Size { size: size as u64 } })
        .collect();
    ValueType {
        tensor: Some(proto::TensorType {
            data_type: element as i32,
            rank: shape.len() as i64,
            dimensions,
        }),
        state: None,
    }
}

fn immediate(element: Element, shape: &[usize], tensor: Elements) -> proto::Value {
    proto::Value {
        ty: value_type(element, shape),
        immediate: Some(proto::Immediate { tensor }),
        blob: None,
    }
}

fn text(text: &str) -> proto::Value {
    immediate(
        Element::Text,
        &[],
        Elements {
            strings: Some(proto::Strings { values: vec![text.into()] }),
            ..Elements::default()
        },
    )
}

impl Var {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn named(&self) -> Named {
        Named { name: self.name.clone(), ty: value_type(self.element, &self.shape) }
    }

    fn feature(&self, is_state: bool) -> proto::Feature {
        let data_type = if self.element == Element::Int { 0x20020 } else { 0x10010 };
        let array = proto::ArrayType {
            shape: self.shape.iter().map(|&size| size as i64).collect(),
            data_type,
        };
        let state = is_state.then(|| proto::StateFeatureType { array: array.clone() });
        proto::Feature {
            name: self.name.clone(),
            ty: proto::FeatureType { array: (!is_state).then_some(array), state },
        }
    }
}

impl Builder {
    pub(crate) fn input(&mut self, name: &str, element: Element, shape: &[usize]) -> Var {
        let var = Var { name: name.into(), shape: shape.into(), element };
        self.inputs.push((var.clone(), false));
        var
    }

    pub(crate) fn state(&mut self, name: &str, shape: &[usize]) -> Var {
        let var = Var { name: name.into(), shape: shape.into(), element: Element::Half };
        self.inputs.push((var.clone(), true));
        var
    }

    pub(crate) fn read_state(&mut self, state: &Var) -> Var {
        let operation = self.operation("read_state", &[("input", Arg::Var(state))]);
        self.push(operation, None, Element::Half, &state.shape)
    }

    /// Writes `value` to the state, and returns the state's new value.
    pub(crate) fn write_state(&mut self, state: &Var, value: &Var) -> Var {
        let mut operation =
            self.operation("write_state", &[("input", Arg::Var(state)), ("data", Arg::Var(value))]);
        operation
            .attributes
            .insert("name".into(), text(&format!("write_{}", self.operations.len())));
        self.operations.push(operation);
        self.read_state(state)
    }

    pub(crate) fn output(&mut self, name: &str, value: &Var) {
        let operation = self.operation("identity", &[("x", Arg::Var(value))]);
        let var = self.push(operation, Some(name), value.element, &value.shape);
        self.outputs.push(var);
    }

    /// An operation whose result is fp16. Core ML has no defaults, so `args` has every parameter.
    pub(crate) fn op(&mut self, kind: &str, args: &[(&str, Arg<'_>)], shape: &[usize]) -> Var {
        self.typed(kind, args, Element::Half, shape)
    }

    pub(crate) fn typed(
        &mut self,
        kind: &str,
        args: &[(&str, Arg<'_>)],
        element: Element,
        shape: &[usize],
    ) -> Var {
        let operation = self.operation(kind, args);
        self.push_unique(operation, element, shape)
    }

    pub(crate) fn reshape(&mut self, x: &Var, shape: &[usize]) -> Var {
        let start = self.reshaped.get(&x.name).unwrap_or(x).clone();
        if start.shape == shape {
            return start;
        }
        let var = self.typed(
            "reshape",
            &[("x", Arg::Var(&start)), ("shape", Arg::Ints(shape))],
            x.element,
            shape,
        );
        self.reshaped.insert(var.name.clone(), start);
        var
    }

    pub(crate) fn constant(&mut self, values: &[f16], shape: &[usize]) -> Var {
        /// Larger constants go in the weights' file.
        const MAX_INLINE_VALUES: usize = 9;
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let value = if values.len() > MAX_INLINE_VALUES {
            proto::Value {
                ty: value_type(Element::Half, shape),
                immediate: None,
                blob: Some(self.weights.add(bytes)),
            }
        } else {
            immediate(
                Element::Half,
                shape,
                Elements {
                    bytes: Some(proto::Bytes { values: bytes.into() }),
                    ..Elements::default()
                },
            )
        };
        self.declare(value, Element::Half, shape)
    }

    fn declare(&mut self, value: proto::Value, element: Element, shape: &[usize]) -> Var {
        let operation = Operation {
            kind: "const".into(),
            attributes: [("val".into(), value)].into(),
            ..Operation::default()
        };
        self.push_unique(operation, element, shape)
    }

    fn argument(&mut self, arg: Arg<'_>) -> Vec<Var> {
        let ints = |values: &[usize]| Elements {
            ints: Some(proto::Ints { values: values.iter().map(|&n| n as i32).collect() }),
            ..Elements::default()
        };
        let bools = |values: &[bool]| Elements {
            bools: Some(proto::Bools { values: values.into() }),
            ..Elements::default()
        };
        let (element, shape, elements): (_, &[usize], _) = match arg {
            Arg::Var(var) => return vec![var.clone()],
            Arg::Vars(vars) => return vars.into(),
            Arg::Number(number) => return vec![self.constant(&[f16::from_f32(number)], &[])],
            Arg::Text(word) => return vec![self.declare(text(word), Element::Text, &[])],
            Arg::Int(value) => (Element::Int, &[], ints(&[value])),
            Arg::Ints(values) => (Element::Int, &[values.len()], ints(values)),
            Arg::Bool(value) => (Element::Bool, &[], bools(&[value])),
            Arg::Bools(values) => (Element::Bool, &[values.len()], bools(values)),
        };
        vec![self.declare(immediate(element, shape, elements), element, shape)]
    }

    fn operation(&mut self, kind: &str, args: &[(&str, Arg<'_>)]) -> Operation {
        let mut bind = |arg| proto::Argument {
            bindings: self
                .argument(arg)
                .into_iter()
                .map(|var| proto::Binding { name: var.name })
                .collect(),
        };
        Operation {
            kind: kind.into(),
            inputs: args.iter().map(|&(name, arg)| (name.into(), bind(arg))).collect(),
            ..Operation::default()
        }
    }

    /// Adds an operation, unless an equal one is already there.
    fn push_unique(&mut self, operation: Operation, element: Element, shape: &[usize]) -> Var {
        let key = prost::Message::encode_to_vec(&operation);
        let var = self
            .results
            .get(&key)
            .cloned()
            .unwrap_or_else(|| self.push(operation, None, element, shape));
        self.results.entry(key).or_insert(var).clone()
    }

    fn push(
        &mut self,
        mut operation: Operation,
        name: Option<&str>,
        element: Element,
        shape: &[usize],
    ) -> Var {
        let name = name
            .map_or_else(|| format!("{}_{}", operation.kind, self.operations.len()), String::from);
        let var = Var { name, shape: shape.into(), element };
        operation.attributes.insert("name".into(), text(&var.name));
        operation.outputs.push(var.named());
        self.operations.push(operation);
        var
    }

    pub(crate) fn finish(mut self) -> Package {
        let outputs: Vec<String> = self.outputs.iter().map(|var| var.name.clone()).collect();
        let mut needed: HashSet<String> = outputs.iter().cloned().collect();
        self.operations.reverse();
        self.operations.retain(|operation| {
            let is_live = operation.outputs.iter().all(|output| needed.contains(&output.name));
            let used = operation
                .inputs
                .values()
                .flat_map(|argument| &argument.bindings)
                .filter(|_| is_live);
            needed.extend(used.map(|binding| binding.name.clone()));
            is_live
        });
        self.operations.reverse();
        self.inputs.retain(|(var, _)| needed.contains(&var.name));

        let features = |state: bool| {
            self.inputs
                .iter()
                .filter(|input| input.1 == state)
                .map(|(var, _)| var.feature(state))
                .collect()
        };
        let description = proto::Description {
            inputs: features(false),
            states: features(true),
            outputs: self.outputs.iter().map(|var| var.feature(false)).collect(),
        };
        let declare = |(var, is_state): &(Var, bool)| {
            let Named { name, ty } = var.named();
            Named {
                name,
                ty: if *is_state {
                    ValueType {
                        tensor: None,
                        state: Some(Box::new(proto::StateType { wrapped: ty })),
                    }
                } else {
                    ty
                },
            }
        };
        let block = proto::Block { outputs, operations: self.operations };
        let main = proto::Function {
            inputs: self.inputs.iter().map(declare).collect(),
            opset: OPSET.into(),
            blocks: [(OPSET.into(), block)].into(),
        };
        let program = proto::Program { version: 1, functions: [("main".into(), main)].into() };
        Package {
            model: proto::Model { specification: SPECIFICATION, description, program },
            weights: self.weights,
        }
    }
}
