//! Outcomes as they pass between two processes of one program. This is no file format.

use isobit_core::{DType, FloatFormat, Grade, Precision, Tensor, TensorType};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Declines, Errors, Failure, Outcome, Status};

/// The public types implement no trait of `serde`, so that this encoding is free to change.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sent(#[serde(with = "SentOutcome")] pub(crate) Outcome);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outcome")]
struct SentOutcome {
    device: String,
    name: String,
    op: Option<String>,
    #[serde(with = "grade")]
    grade: Grade,
    #[serde(with = "SentStatus")]
    status: Status,
    cases: usize,
    declined: usize,
    declines: Declines,
    errors: Option<Errors>,
    optional: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Status")]
enum SentStatus {
    Passed,
    Skipped(String),
    Failed(
        #[serde(serialize_with = "SentFailure::serialize", deserialize_with = "boxed")]
        Box<Failure>,
    ),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Failure")]
struct SentFailure {
    case: String,
    call: Option<String>,
    check: String,
    detail: String,
    replay: String,
    #[serde(with = "tensors")]
    inputs: Vec<Tensor>,
    #[serde(with = "tensors")]
    expected: Vec<Tensor>,
}

fn boxed<'a, D: Deserializer<'a>>(from: D) -> Result<Box<Failure>, D::Error> {
    SentFailure::deserialize(from).map(Box::new)
}

pub(crate) mod grade {
    use super::*;

    const FORMATS: [FloatFormat; 4] =
        [FloatFormat::F32, FloatFormat::TF32, FloatFormat::F16, FloatFormat::BF16];

    pub(crate) fn serialize<S: Serializer>(grade: &Grade, to: S) -> Result<S::Ok, S::Error> {
        let place = |format| FORMATS.iter().take_while(|&&known| known != format).count();
        match *grade {
            Grade::Bounded(p) => Some(([p.input, p.accumulator, p.output].map(place), p.flushes)),
            _ => None,
        }
        .serialize(to)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Grade, D::Error> {
        let Some((places, flushes)) = Option::<([usize; 3], bool)>::deserialize(from)? else {
            return Ok(Grade::Exact);
        };
        let [input, accumulator, output] = places
            .map(|place| FORMATS.get(place).copied().ok_or(D::Error::custom("no such format")));
        let precision = Precision::new(input?, accumulator?, output?);
        Ok(Grade::Bounded(if flushes { precision.flushing() } else { precision }))
    }
}

pub(crate) mod tensors {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(tensors: &[Tensor], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(
            tensors.iter().map(|tensor| (tensor.dtype().name(), tensor.shape(), tensor.bytes())),
        )
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<Tensor>, D::Error> {
        let tensor = |(dtype, shape, bytes): (String, Vec<usize>, Vec<u8>)| {
            Tensor::from_bytes(TensorType::new(dtype.parse::<DType>()?, shape)?, &bytes)
        };
        Vec::deserialize(from)?
            .into_iter()
            .map(tensor)
            .collect::<Result<_, _>>()
            .map_err(D::Error::custom)
    }
}

/// JSON has no infinity.
pub(crate) mod bits {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        value.to_bits().serialize(to)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<f64, D::Error> {
        u64::deserialize(from).map(f64::from_bits)
    }
}
