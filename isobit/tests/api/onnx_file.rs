//! Writes ONNX files, with the field numbers of `onnx.proto`. The command's tests use it too.
#![allow(dead_code, reason = "each crate's tests use a part")]

pub(crate) const FLOAT: i64 = 1;
pub(crate) const INT64: i64 = 7;
pub(crate) const STRING: i64 = 8;
pub(crate) const DOUBLE: i64 = 11;

/// A message of protocol buffers.
#[derive(Clone, Default)]
pub(crate) struct Message(pub(crate) Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub(crate) fn integer(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub(crate) fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    fn integers(self, field: u64, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.integer(field, value))
    }

    fn each(self, field: u64, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    /// Gives a node an attribute.
    pub(crate) fn with(self, name: &str, value: Message) -> Self {
        self.bytes(5, value.bytes(1, name))
    }
}

pub(crate) fn int(value: i64) -> Message {
    Message::default().integer(20, 2).integer(3, value)
}

pub(crate) fn ints(values: &[i64]) -> Message {
    Message::default().integer(20, 7).integers(8, values)
}

pub(crate) fn text(value: &str) -> Message {
    Message::default().integer(20, 3).bytes(4, value)
}

pub(crate) fn subgraph(graph: Message) -> Message {
    Message::default().integer(20, 5).bytes(6, graph)
}

/// In a function's body, the function's own attribute of this name.
pub(crate) fn reference(name: &str) -> Message {
    Message::default().integer(20, 2).bytes(21, name)
}

/// A node from a text such as `y = Add x bias`. An op may have a domain, as in `local.Twice`.
pub(crate) fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let op = words.next().unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    Message::default().each(1, words).each(2, outputs.split(' ')).bytes(4, op).bytes(7, domain)
}

/// An input or an output. `shape` has sizes and names, as in `batch 4`, or is `?` if it is not declared.
pub(crate) fn value(name: &str, element: i64, shape: &str) -> Message {
    let dimension = |word: &str| match word.parse() {
        Ok(size) => Message::default().integer(1, size),
        Err(_) => Message::default().bytes(2, word),
    };
    let mut ty = Message::default().integer(1, element);
    if shape != "?" {
        ty = ty.bytes(2, Message::default().each(1, shape.split_whitespace().map(dimension)));
    }
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, ty))
}

pub(crate) fn tensor(name: &str, element: i64, shape: &[i64]) -> Message {
    Message::default().integers(1, shape).integer(2, element).bytes(8, name)
}

pub(crate) fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    let raw: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    tensor(name, FLOAT, shape).bytes(9, raw)
}

pub(crate) fn integers(name: &str, shape: &[i64], values: &[i64]) -> Message {
    tensor(name, INT64, shape).integers(7, values)
}

/// An entry of a tensor's `external_data`.
pub(crate) fn entry(key: &str, value: &str) -> Message {
    Message::default().bytes(1, key).bytes(2, value)
}

/// Floats in another file.
pub(crate) fn external(name: &str, shape: &[i64], location: &str, offset: usize) -> Message {
    let entries = [entry("location", location), entry("offset", &offset.to_string())];
    tensor(name, FLOAT, shape).each(13, entries).integer(14, 1)
}

pub(crate) fn graph(
    inputs: &[Message],
    initializers: &[Message],
    nodes: &[Message],
    outputs: &[Message],
) -> Message {
    Message::default().each(1, nodes).each(5, initializers).each(11, inputs).each(12, outputs)
}

fn opsets(version: i64) -> [Message; 2] {
    [Message::default().integer(2, version), Message::default().bytes(1, "local").integer(2, 1)]
}

/// A function of the domain `local`, from `x` to `y`, with the attribute `axis`.
pub(crate) fn function(name: &str, nodes: &[Message]) -> Message {
    let signature = Message::default().bytes(1, name).bytes(4, "x").bytes(5, "y").bytes(6, "axis");
    signature.each(7, nodes).each(9, opsets(18)).bytes(10, "local")
}

pub(crate) fn model(opset: i64, graph: Message, functions: &[Message]) -> Vec<u8> {
    Message::default().integer(1, 10).bytes(7, graph).each(8, opsets(opset)).each(25, functions).0
}

/// A small classifier of images `x: [batch, 2, height, width]`, with the outputs `scores: [batch, 3]` and `best`.
pub(crate) fn classifier() -> Vec<u8> {
    let weights = |name: &str, shape: &[i64]| {
        let values = (0..shape.iter().product()).map(|i: i64| (i * 37 % 101 - 50) as f32 / 171.0);
        floats(name, shape, &values.collect::<Vec<_>>())
    };
    let initializers = [
        weights("filters", &[16, 2, 3, 3]),
        weights("bias", &[16]),
        weights("head", &[3, 16]),
        integers("first", &[1], &[0]),
        integers("rest", &[2], &[16, -1]),
        integers("last", &[1], &[2]),
    ];
    let nodes = [
        node("features = Conv x filters bias").with("pads", ints(&[1; 4])),
        node("active = Relu features"),
        node("pooled = MaxPool active").with("kernel_shape", ints(&[2, 2])),
        node("shape = Shape pooled"),
        node("batch = Gather shape first"),
        node("target = Concat batch rest").with("axis", int(0)),
        node("rows = Reshape pooled target"),
        node("means = ReduceMean rows last").with("keepdims", int(0)),
        node("logits = Gemm means head").with("transB", int(1)),
        node("scores = local.Normalise logits").with("axis", int(1)),
        node("best = ArgMax scores").with("axis", int(1)).with("keepdims", int(0)),
    ];
    let inputs = [value("x", FLOAT, "batch 2 height width")];
    let outputs = [value("scores", FLOAT, "batch 3"), value("best", INT64, "batch")];
    let normalise = function("Normalise", &[node("y = Softmax x").with("axis", reference("axis"))]);
    model(18, graph(&inputs, &initializers, &nodes, &outputs), &[normalise])
}
