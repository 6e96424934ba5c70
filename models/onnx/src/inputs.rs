//! A caller's tensors, checked against the inputs that a model declares.

use std::collections::{HashMap, HashSet};

use isobit_core::{DType, Error, Result, Tensor, TensorType, ensure};
use isobit_ops::optim::Init;
use isobit_ops::shape::integers;

use crate::file::MAX_RANK;
use crate::{Dimension, TensorInfo, quote};

/// The most inputs that an error lists.
const MAX_LISTED: usize = 20;

fn list<'a>(inputs: impl Iterator<Item = &'a TensorInfo>) -> String {
    let mut shown: Vec<String> = inputs.take(MAX_LISTED + 1).map(TensorInfo::to_string).collect();
    if let Some(last) = shown.get_mut(MAX_LISTED) {
        *last = "and more".into();
    }
    shown.join(", ")
}

pub(crate) fn unknown(declared: &[TensorInfo], name: &str) -> Error {
    let required = list(declared.iter().filter(|input| !input.is_optional));
    let required = if required.is_empty() { "none" } else { &required };
    Error::invalid(format!("the model has no input {}; it needs {required}", quote(name)))
}

/// Indexes what was given by name, and refuses a name that is unknown or repeated.
fn by_name<'a, T>(
    declared: &[TensorInfo],
    given: impl Iterator<Item = (&'a str, T)>,
) -> Result<HashMap<&'a str, T>> {
    let names: HashSet<&str> = declared.iter().map(|input| &*input.name).collect();
    let mut found = HashMap::new();
    for (name, value) in given {
        if !names.contains(name) {
            return Err(unknown(declared, name));
        }
        ensure!(found.insert(name, value).is_none(), "input {} is given twice", quote(name));
    }
    Ok(found)
}

pub(crate) fn check(
    declared: &[TensorInfo],
    given: &[(&str, &Tensor)],
) -> Result<Vec<(String, Tensor)>> {
    let given = by_name(declared, given.iter().copied())?;
    let is_missing =
        |input: &&TensorInfo| !input.is_optional && !given.contains_key(input.name.as_str());
    let missing = list(declared.iter().filter(is_missing));
    ensure!(missing.is_empty(), "these inputs were not given: {missing}");

    let mut checked = Vec::new();
    for input in declared {
        if let Some(tensor) = given.get(input.name.as_str()) {
            let tensor = convert(input, tensor)
                .map_err(|error| error.about(format_args!("input {input}")))?;
            checked.push((input.name.clone(), tensor));
        }
    }
    Ok(checked)
}

/// The tensor in the input's own type. A float of another width is taken if no value changes.
fn convert(input: &TensorInfo, tensor: &Tensor) -> Result<Tensor> {
    let shape = tensor.shape();
    let fits_axis = |(declared, &size): (&Dimension, &usize)| !matches!(*declared, Dimension::Fixed(fixed) if fixed != size);
    let fits = |declared: &Vec<Dimension>| {
        declared.len() == shape.len() && declared.iter().zip(shape).all(fits_axis)
    };
    ensure!(
        input.shape.as_ref().is_none_or(fits) && shape.len() <= MAX_RANK,
        "it was given the shape {shape:?}"
    );

    let element = input.element;
    let given = tensor.dtype();
    if element.is_float() && given != element.dtype() && given.widened() == DType::F32 {
        let converted = tensor.to_dtype(element.dtype())?;
        let is_exact = converted.to_dtype(DType::F32)? == tensor.to_dtype(DType::F32)?;
        ensure!(
            is_exact,
            "it was given {given} values that are not exact in {element}; round them first"
        );
        return Ok(converted);
    }
    let kind = match given {
        DType::I32 => "integer",
        DType::Bool => "bool",
        _ => "float",
    };
    ensure!(
        given == element.dtype(),
        "it was given {kind} values; convert them to {element} first"
    );
    if element.is_integer()
        && let Some(value) =
            tensor.values::<i32>()?.iter().find(|value| !element.range().contains(value))
    {
        return Err(Error::invalid(format!("it was given {value}, which is not a {element}")));
    }
    Ok(tensor.clone())
}

/// A sentence on two axes of one name that were given different sizes. Some models mean that, so it is only a hint.
pub(crate) fn mismatched_axes(
    declared: &[TensorInfo],
    given: &[(String, Tensor)],
) -> Option<String> {
    let shapes: HashMap<&String, &[usize]> =
        given.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
    let mut first_uses = HashMap::new();
    for input in declared {
        let shape = shapes.get(&input.name).copied().unwrap_or_default();
        for (dimension, size) in input.shape.iter().flatten().zip(shape) {
            let Dimension::Variable(axis) = dimension else { continue };
            let (first, first_size) = *first_uses.entry(axis).or_insert((&input.name, size));
            if first_size != size && !axis.is_empty() {
                let [axis, first, other] = [axis, first, &input.name].map(|name| quote(name));
                return Some(format!(
                    "the axis {axis} is {first_size} in the input {first}, but {size} in {other}"
                ));
            }
        }
    }
    None
}

/// See [`OnnxModel::seeded_inputs`](crate::OnnxModel::seeded_inputs).
pub(crate) fn fill(
    declared: &[TensorInfo],
    mut given: Vec<(String, Tensor)>,
    shapes: &[(String, Vec<usize>)],
) -> Result<Vec<(String, Tensor)>> {
    let of_tensors = given.iter().map(|(name, tensor)| (name.as_str(), tensor.shape()));
    let known = by_name(
        declared,
        of_tensors.chain(shapes.iter().map(|(name, shape)| (name.as_str(), &shape[..]))),
    )?;
    let mut sizes = HashMap::new();
    let mut batch = None;
    for input in declared {
        let shape = known.get(input.name.as_str()).copied().unwrap_or_default();
        if let Some([Dimension::Variable(_), ..]) = input.shape.as_deref() {
            batch = batch.or(shape.first().copied());
        }
        for (dimension, &size) in input.shape.iter().flatten().zip(shape) {
            if let Dimension::Variable(name) = dimension
                && !name.is_empty()
            {
                sizes.entry(name).or_insert(size);
            }
        }
    }

    let has_values: HashSet<&String> = given.iter().map(|(name, _)| name).collect();
    let mut seeded = Vec::new();
    for (stream, input) in (0..).zip(declared) {
        let shape = match known.get(input.name.as_str()) {
            _ if has_values.contains(&input.name) => continue,
            Some(shape) => shape.to_vec(),
            None if input.is_optional => continue,
            None => implied_shape(input, &sizes, batch.unwrap_or(1)).ok_or_else(|| {
                let problem = format!("input {input} has no fixed shape");
                Error::invalid(problem)
                    .with_remedy("give one, as in --input NAME=1x128, or give its values")
            })?,
        };
        // Ones are valid as ids, as positions and as a mask that hides nothing.
        let tensor = match input.element.dtype() {
            DType::I32 => integers(TensorType::new(DType::I32, shape)?, |_| 1)?,
            DType::Bool => Tensor::filled_by(TensorType::new(DType::Bool, shape)?, |bytes| {
                bytes.fill(1);
                Ok(())
            })?,
            float => Init::Uniform(1.0).tensor(shape, 0, stream)?.to_dtype(float)?,
        };
        seeded.push((input.name.clone(), tensor));
    }
    given.extend(seeded);
    Ok(given)
}

fn implied_shape(
    input: &TensorInfo,
    sizes: &HashMap<&String, usize>,
    batch: usize,
) -> Option<Vec<usize>> {
    let size = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(size) => Some(*size),
        Dimension::Variable(name) => sizes.get(name).copied().or((axis == 0).then_some(batch)),
    };
    input.shape.as_ref()?.iter().enumerate().map(size).collect()
}
