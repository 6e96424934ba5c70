//! The conformance kit, on a Python function.

use std::collections::BTreeMap;

use isobit::extend::Grade;
use isobit::internal::Answer;
use isobit::internal::function::{CaseSelection, FunctionCheck, Interface, Visibility};
use isobit::{Attr, Attrs, Error, Result, Tensor};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{to_arrays, to_tensor};
use crate::calls::{call_back, detached};
use crate::graph::to_attrs;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    op: String,
    grade: String,
    precision: String,
    dtype: String,
    parameters: Vec<String>,
    attributes: BTreeMap<String, String>,
    visibility: String,
    level: String,
    case: Option<String>,
    shapes: Option<Vec<Vec<usize>>>,
    finite: bool,
    seed: u64,
}

impl Settings {
    fn into_check(self) -> Result<FunctionCheck> {
        let unknown =
            |name, value, known| Error::invalid(format!("`{name}` is {known}, not {value:?}"));
        let grade = match self.grade.as_str() {
            "exact" => Some(Grade::Exact),
            "bounded" => Some(Grade::Bounded(
                self.precision.parse().map_err(|error: Error| error.about("`precision`"))?,
            )),
            "invariant" => None,
            other => return Err(unknown("grade", other, "exact, bounded or invariant")),
        };
        let selection = match (self.shapes, self.case, self.level.as_str()) {
            (Some(shapes), ..) => CaseSelection::Shapes(shapes),
            (_, Some(name), _) => CaseSelection::Named(name),
            (.., "sample") => CaseSelection::Sample,
            (.., "quick") => CaseSelection::Quick,
            (.., "thorough") => CaseSelection::Thorough,
            (.., other) => return Err(unknown("level", other, "sample, quick or thorough")),
        };
        let visibility = match self.visibility.as_str() {
            "visible" => Visibility::Counts,
            "mask" | "attn_mask" => Visibility::Mask,
            "causal" => Visibility::CausalFromEnd,
            "is_causal" => Visibility::CausalFromStart,
            _ => Visibility::All,
        };
        let fixed = to_attrs(&self.attributes);
        let interface = Interface {
            attributes: self.parameters,
            fixed,
            dtype: self.dtype.parse()?,
            visibility,
        };
        Ok(FunctionCheck {
            op: self.op,
            grade,
            interface,
            selection,
            is_finite: self.finite,
            seed: self.seed,
        })
    }
}

fn to_dict<'py>(py: Python<'py>, attrs: &Attrs) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, value) in attrs.iter() {
        match value {
            Attr::Bool(value) => dict.set_item(name, value),
            Attr::Int(value) => dict.set_item(name, value),
            Attr::Float(value) => dict.set_item(name, value),
            Attr::Ints(values) if values.len() == 1 && name == "axis" => {
                dict.set_item(name, values[0])
            }
            Attr::Ints(values) => dict.set_item(name, pyo3::types::PyTuple::new(py, values)?),
            text => dict.set_item(name, text.to_string()),
        }?;
    }
    Ok(dict)
}

/// `function` gives `("outputs", arrays)`, or `declined`, `running` or `output` with a sentence.
fn ask(function: &Bound<'_, PyAny>, inputs: &[Tensor], attrs: &Attrs) -> PyResult<Answer> {
    let py = function.py();
    let reply = function.call1((to_arrays(py, inputs)?, to_dict(py, attrs)?))?;
    let (kind, content): (String, Bound<'_, PyAny>) = reply.extract()?;
    Ok(match kind.as_str() {
        "outputs" => match content.try_iter()?.map(|output| to_tensor(&output?, false)).collect() {
            Ok(outputs) => Answer::Outputs(outputs),
            Err(error) if error.is_instance_of::<PyException>(py) => {
                Answer::Unreadable(error.value(py).to_string())
            }
            Err(error) => return Err(error),
        },
        "declined" => Answer::Declined(content.extract()?),
        "output" => Answer::Unreadable(content.extract()?),
        _ => Answer::Missing(content.extract()?),
    })
}

type Arrays<'py> = Vec<Bound<'py, PyAny>>;
/// The case, the check, what it saw, the inputs, the attributes and the reference's outputs.
type Failure<'py> = (String, String, String, Arrays<'py>, Bound<'py, PyDict>, Arrays<'py>);

/// Gives the count of cases that passed, the reasons for those that were declined, and any failure.
#[pyfunction]
pub(crate) fn check_function<'py>(
    py: Python<'py>,
    function: Py<PyAny>,
    settings: Settings,
) -> PyResult<(usize, Vec<String>, Option<Failure<'py>>)> {
    let findings = detached(py, || {
        settings
            .into_check()?
            .run(&|inputs, attrs| call_back(|py| ask(function.bind(py), inputs, attrs)))
    })?;
    let mut found = None;
    if let Some((failure, attrs)) = findings.failure {
        let inputs = to_arrays(py, &failure.inputs)?;
        let expected = to_arrays(py, &failure.expected)?;
        found = Some((
            failure.case,
            failure.check,
            failure.detail,
            inputs,
            to_dict(py, &attrs)?,
            expected,
        ));
    }
    Ok((findings.cases, findings.declined, found))
}
