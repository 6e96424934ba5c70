//! One node, as a mapping reads it.

use std::collections::HashMap;

use isobit_core::{Error, Result, ensure};

use super::{Builder, OnnxValue, Operand};
use crate::file::Attribute;
use crate::{ElementType, quote};

#[derive(Clone)]
pub(crate) struct Node<'a> {
    /// An optional input that was left out is `None`.
    pub(crate) inputs: Vec<Option<OnnxValue>>,
    pub(crate) attributes: HashMap<&'a str, &'a Attribute>,
    pub(crate) outputs: &'a [String],
    pub(crate) opset: i64,
}

/// Methods that give an attribute of one kind, if it is there.
macro_rules! optional_attributes {
    ($($method:ident: $ty:ty, $kind:literal, $pattern:pat => $value:expr;)*) => {$(
        pub(crate) fn $method(&self, name: &str) -> Result<Option<$ty>> {
            match self.attributes.get(name).copied() {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(_) => Err(Error::invalid(format!("`{name}` must be {}", $kind))),
            }
        }
    )*};
}

impl<'a> Node<'a> {
    /// An input, if it is there and is a tensor. Most mappings are given no other kind.
    pub(crate) fn optional(&self, input: usize) -> Option<&Operand> {
        self.inputs.get(input)?.as_ref()?.tensor().ok()
    }

    pub(crate) fn any_input(&self, input: usize) -> Result<&OnnxValue> {
        let value = self.inputs.get(input).and_then(Option::as_ref);
        value.ok_or_else(|| Error::invalid(format!("it lacks its input number {}", input + 1)))
    }

    pub(crate) fn input(&self, input: usize) -> Result<&Operand> {
        self.any_input(input)?.tensor()
    }

    /// An input, which must be a float.
    pub(crate) fn float_input(&self, input: usize) -> Result<&Operand> {
        let operand = self.input(input)?;
        if !operand.element.is_float() {
            return Err(Error::unsupported(format!(
                "it supports floats, and not {}",
                operand.element
            )));
        }
        Ok(operand)
    }

    /// All the inputs, of which there must be at least one, and which must have one type.
    pub(crate) fn alike_inputs(&self) -> Result<Vec<&Operand>> {
        let inputs = (0..self.inputs.len().max(1))
            .map(|input| self.input(input))
            .collect::<Result<Vec<_>>>()?;
        inputs.iter().try_for_each(|input| Self::expect_alike(inputs[0], input))?;
        Ok(inputs)
    }

    pub(crate) fn expect_alike(a: &Operand, b: &Operand) -> Result<()> {
        ensure!(
            a.element == b.element,
            "its inputs are {} and {}, and must have one type",
            a.element,
            b.element
        );
        Ok(())
    }

    /// Whether the model names an optional output.
    pub(crate) fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    optional_attributes! {
        optional_int: i64, "an integer", &Attribute::Int(value) => value;
        optional_float: f32, "a float", &Attribute::Float(value) => value;
        optional_text: &'a str, "a string", Attribute::Text(text) => text;
        ints: &'a [i64], "a list of integers", Attribute::Ints(values) => values;
        floats: &'a [f32], "a list of floats", Attribute::Floats(values) => values;
        texts: &'a [String], "a list of strings", Attribute::Texts(values) => values;
        tensor: &'a OnnxValue, "a tensor", Attribute::Tensor(tensor) => tensor;
    }

    pub(crate) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub(crate) fn required_int(&self, name: &str) -> Result<i64> {
        self.optional_int(name)?.ok_or_else(|| Self::missing(name))
    }

    /// A required integer from 1 to 2^31 - 1.
    pub(crate) fn count(&self, name: &str) -> Result<usize> {
        let value = self.required_int(name)?;
        ensure!((1..=i32::MAX.into()).contains(&value), "`{name}` cannot be {value}");
        Ok(value as usize)
    }

    /// Runtimes disagree on what any other number than 0 or 1 means.
    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        let value = self.int(name, default.into())?;
        ensure!(matches!(value, 0 | 1), "`{name}` must be 0 or 1, not {value}");
        Ok(value == 1)
    }

    pub(crate) fn float(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    /// A string that must be one of `choices`, of which the first is the default.
    pub(crate) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.optional_text(name)?.unwrap_or(choices[0]);
        choices.iter().copied().find(|&choice| choice == given).ok_or_else(|| {
            Error::unsupported(format!(
                "`{name}` is {}, and these are supported: {}",
                quote(given),
                choices.join(", ")
            ))
        })
    }

    /// The type that an attribute names, or else `default`.
    pub(crate) fn element_type(
        &self,
        name: &str,
        default: Option<ElementType>,
    ) -> Result<ElementType> {
        let Some(code) = self.optional_int(name)? else {
            return default.ok_or_else(|| Self::missing(name));
        };
        ElementType::from_code(code).map_err(|error| {
            error.map_message(|what| format!("`{name}` is {what}, which is not supported"))
        })
    }

    /// A list of integers that is an attribute in earlier opsets, and an input in later ones.
    pub(crate) fn list(
        &self,
        g: &mut Builder<'_>,
        name: &str,
        input: usize,
    ) -> Result<Option<Vec<i64>>> {
        self.expect_given_once(name, input)?;
        match self.optional(input) {
            Some(operand) => g.integers(operand).map(Some),
            None => Ok(self.ints(name)?.map(Into::into)),
        }
    }

    pub(crate) fn expect_given_once(&self, name: &str, input: usize) -> Result<()> {
        let is_twice = self.attributes.contains_key(name) && self.optional(input).is_some();
        ensure!(!is_twice, "`{name}` is both an attribute and an input");
        Ok(())
    }

    pub(crate) fn required_list(
        &self,
        g: &mut Builder<'_>,
        name: &str,
        input: usize,
    ) -> Result<Vec<i64>> {
        self.list(g, name, input)?.ok_or_else(|| Self::missing(name))
    }

    pub(crate) fn missing(name: &str) -> Error {
        Error::invalid(format!("`{name}` is required"))
    }
}
