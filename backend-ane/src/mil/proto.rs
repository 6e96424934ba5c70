//! The parts of Core ML's protobuf schemas that we write. A `oneof` is declared as optional fields, which encode alike.

use std::collections::BTreeMap;

macro_rules! messages {
    ($($name:ident { $(#[$how:meta] $field:ident: $ty:ty),* $(,)? })*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        pub(crate) struct $name { $(#[$how] pub(crate) $field: $ty),* }
    )*};
}

messages! {
    Model {
        #[prost(int32, tag = "1")] specification: i32,
        #[prost(message, required, tag = "2")] description: Description,
        #[prost(message, required, tag = "502")] program: Program,
    }
    Description {
        #[prost(message, repeated, tag = "1")] inputs: Vec<Feature>,
        #[prost(message, repeated, tag = "10")] outputs: Vec<Feature>,
        #[prost(message, repeated, tag = "13")] states: Vec<Feature>,
    }
    Feature {
        #[prost(string, tag = "1")] name: String,
        #[prost(message, required, tag = "3")] ty: FeatureType,
    }
    FeatureType {
        #[prost(message, optional, tag = "5")] array: Option<ArrayType>,
        #[prost(message, optional, tag = "8")] state: Option<StateFeatureType>,
    }
    StateFeatureType { #[prost(message, required, tag = "1")] array: ArrayType }
    ArrayType {
        #[prost(int64, repeated, tag = "1")] shape: Vec<i64>,
        #[prost(int32, tag = "2")] data_type: i32,
    }

    Program {
        #[prost(int64, tag = "1")] version: i64,
        #[prost(btree_map = "string, message", tag = "2")] functions: BTreeMap<String, Function>,
    }
    Function {
        #[prost(message, repeated, tag = "1")] inputs: Vec<Named>,
        #[prost(string, tag = "2")] opset: String,
        #[prost(btree_map = "string, message", tag = "3")] blocks: BTreeMap<String, Block>,
    }
    Block {
        #[prost(string, repeated, tag = "2")] outputs: Vec<String>,
        #[prost(message, repeated, tag = "3")] operations: Vec<Operation>,
    }
    Operation {
        #[prost(string, tag = "1")] kind: String,
        #[prost(btree_map = "string, message", tag = "2")] inputs: BTreeMap<String, Argument>,
        #[prost(message, repeated, tag = "3")] outputs: Vec<Named>,
        #[prost(btree_map = "string, message", tag = "5")] attributes: BTreeMap<String, Value>,
    }
    Argument { #[prost(message, repeated, tag = "1")] bindings: Vec<Binding> }
    Binding { #[prost(string, tag = "1")] name: String }
    Named {
        #[prost(string, tag = "1")] name: String,
        #[prost(message, required, tag = "2")] ty: ValueType,
    }
    ValueType {
        #[prost(message, optional, tag = "1")] tensor: Option<TensorType>,
        #[prost(message, optional, boxed, tag = "5")] state: Option<Box<StateType>>,
    }
    StateType { #[prost(message, required, tag = "1")] wrapped: ValueType }
    TensorType {
        #[prost(int32, tag = "1")] data_type: i32,
        #[prost(int64, tag = "2")] rank: i64,
        #[prost(message, repeated, tag = "3")] dimensions: Vec<Dimension>,
    }
    Dimension { #[prost(message, required, tag = "1")] constant: Size }
    Size { #[prost(uint64, tag = "1")] size: u64 }
    Value {
        #[prost(message, required, tag = "2")] ty: ValueType,
        #[prost(message, optional, tag = "3")] immediate: Option<Immediate>,
        #[prost(message, optional, tag = "5")] blob: Option<Blob>,
    }
    Blob {
        #[prost(string, tag = "1")] file: String,
        #[prost(uint64, tag = "2")] offset: u64,
    }
    Immediate { #[prost(message, required, tag = "1")] tensor: Elements }
    Elements {
        #[prost(message, optional, tag = "2")] ints: Option<Ints>,
        #[prost(message, optional, tag = "3")] bools: Option<Bools>,
        #[prost(message, optional, tag = "4")] strings: Option<Strings>,
        #[prost(message, optional, tag = "7")] bytes: Option<Bytes>,
    }
    Ints { #[prost(int32, repeated, tag = "1")] values: Vec<i32> }
    Bools { #[prost(bool, repeated, tag = "1")] values: Vec<bool> }
    Strings { #[prost(string, repeated, tag = "1")] values: Vec<String> }
    Bytes { #[prost(bytes = "vec", tag = "1")] values: Vec<u8> }
}
