//! The settings of a node that are fixed when the graph is built.

use std::collections::BTreeMap;
use std::fmt;

use crate::{DType, Error, Hasher, Result, ensure};

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attr {
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// A list of integers, such as a shape.
    Ints(Vec<i64>),
    /// A word. Text that is given for an attribute of another kind is parsed as that kind.
    Text(String),
}

/// The kind of value that an attribute takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttrKind {
    /// [`Attr::Bool`].
    Bool,
    /// [`Attr::Int`].
    Int,
    /// [`Attr::Float`].
    Float,
    /// [`Attr::Ints`].
    Ints,
    /// [`Attr::Text`].
    Text,
}

/// An attribute that an op accepts.
#[derive(Clone, Copy, Debug)]
pub struct AttrSpec {
    name: &'static str,
    kind: AttrKind,
    default: Option<&'static str>,
}

impl AttrSpec {
    /// An attribute with no default. Reading the attribute is an error if the caller gave no value.
    pub const fn new(name: &'static str, kind: AttrKind) -> Self {
        Self { name, kind, default: None }
    }

    /// Sets the default, spelled as on the command line.
    #[must_use]
    pub const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    /// The attribute's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Converts a value to this attribute's kind.
    fn coerce(&self, value: &Attr) -> Result<Attr> {
        let coerced = match (self.kind, value) {
            (AttrKind::Bool, Attr::Bool(_))
            | (AttrKind::Int, Attr::Int(_))
            | (AttrKind::Float, Attr::Float(_))
            | (AttrKind::Ints, Attr::Ints(_))
            | (AttrKind::Text, Attr::Text(_)) => Some(value.clone()),
            (AttrKind::Float, &Attr::Int(n)) => Some(Attr::Float(n as f32)),
            (AttrKind::Ints, &Attr::Int(n)) => Some(Attr::Ints(vec![n])),
            (kind, Attr::Text(text)) => parse(kind, text.trim()),
            _ => None,
        };
        let wanted = match self.kind {
            AttrKind::Bool => "true or false",
            AttrKind::Int => "an integer",
            AttrKind::Float => "a number",
            AttrKind::Ints => "integers separated by commas",
            AttrKind::Text => "a word",
        };
        coerced
            .ok_or_else(|| Error::invalid(format!("`{}` takes {wanted}, not `{value}`", self.name)))
    }
}

impl fmt::Display for AttrSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        if let Some(default) = self.default {
            write!(f, "={default}")?;
        }
        Ok(())
    }
}

fn parse(kind: AttrKind, text: &str) -> Option<Attr> {
    Some(match kind {
        AttrKind::Bool => match text.to_ascii_lowercase().as_str() {
            "true" | "1" => Attr::Bool(true),
            "false" | "0" => Attr::Bool(false),
            _ => return None,
        },
        AttrKind::Int => Attr::Int(text.parse().ok()?),
        AttrKind::Float => Attr::Float(text.parse().ok()?),
        AttrKind::Ints => {
            let items = text.trim_matches(['(', ')', '[', ']']).split_terminator(',');
            Attr::Ints(items.map(|item| item.trim().parse().ok()).collect::<Option<_>>()?)
        }
        AttrKind::Text => Attr::Text(text.into()),
    })
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Ints(values) => {
                f.write_str(&values.iter().map(i64::to_string).collect::<Vec<_>>().join(","))
            }
            Self::Text(value) => f.write_str(value),
        }
    }
}

macro_rules! attr_from {
    ($($ty:ty => |$value:ident| $attr:expr;)*) => {$(
        impl From<$ty> for Attr {
            fn from($value: $ty) -> Self {
                $attr
            }
        }
    )*};
}

attr_from! {
    bool => |value| Attr::Bool(value);
    i32 => |value| Attr::Int(value.into());
    i64 => |value| Attr::Int(value);
    usize => |value| Attr::Int(saturate(value));
    f32 => |value| Attr::Float(value);
    &[i64] => |values| Attr::Ints(values.to_vec());
    &[usize] => |values| Attr::Ints(values.iter().copied().map(saturate).collect());
    &str => |value| Attr::Text(value.into());
    DType => |value| Attr::Text(value.name().into());
}

fn saturate(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}

/// A Rust type that an attribute can be read as.
pub trait FromAttr<'a>: Sized {
    /// The value, if the attribute is of the right kind and in this type's range.
    fn from_attr(attr: &'a Attr) -> Option<Self>;
}

macro_rules! from_attr {
    ($($ty:ty: $pattern:pat => $value:expr;)*) => {$(
        impl<'a> FromAttr<'a> for $ty {
            fn from_attr(attr: &'a Attr) -> Option<Self> {
                if let $pattern = attr { $value } else { None }
            }
        }
    )*};
}

from_attr! {
    bool: Attr::Bool(value) => Some(*value);
    i64: Attr::Int(value) => Some(*value);
    usize: Attr::Int(value) => (*value).try_into().ok();
    f32: Attr::Float(value) => Some(*value);
    &'a [i64]: Attr::Ints(values) => Some(values);
    &'a str: Attr::Text(value) => Some(value);
}

/// Attributes by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attrs(BTreeMap<String, Attr>);

impl Attrs {
    /// No attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces an attribute.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    /// Whether an attribute is present.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Reads an attribute. It is an error if the attribute is absent or does not fit `T`.
    pub fn get<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        let Some(attr) = self.0.get(name) else {
            return Err(Error::invalid(format!("`{name}` is required")));
        };
        T::from_attr(attr).ok_or_else(|| Error::invalid(format!("`{name}` cannot be {attr}")))
    }

    /// Each name and value, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attr)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// Refuses unknown names, converts each value to its declared kind and fills in defaults.
    #[doc(hidden)]
    pub fn resolve(&self, specs: &[AttrSpec]) -> Result<Attrs> {
        for name in self.0.keys() {
            let known = || specs.iter().map(|spec| spec.name).collect::<Vec<_>>().join(", ");
            ensure!(!specs.is_empty(), "unknown attribute `{name}`; this op takes none");
            let is_known = specs.iter().any(|spec| spec.name == name);
            ensure!(is_known, "unknown attribute `{name}`; this op takes {}", known());
        }
        let mut resolved = BTreeMap::new();
        for spec in specs {
            let given = self.0.get(spec.name).cloned();
            if let Some(value) = given.or(spec.default.map(Attr::from)) {
                resolved.insert(spec.name.into(), spec.coerce(&value)?);
            }
        }
        Ok(Attrs(resolved))
    }

    /// Adds the attributes to a graph's hash.
    pub(crate) fn write_to(&self, hasher: &mut Hasher) {
        hasher.number(self.0.len() as u64);
        for (name, value) in self.iter() {
            hasher.text(name);
            match value {
                Attr::Bool(value) => hasher.number((*value).into()),
                Attr::Int(value) => hasher.number(*value as u64),
                Attr::Float(value) => hasher.number(crate::float::canonical_bits(*value).into()),
                Attr::Ints(values) => hasher.list(values.iter().map(|&value| value as u64)),
                Attr::Text(value) => hasher.text(value),
            };
        }
    }
}

impl fmt::Display for Attrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(" "))
    }
}
