//! Distances in ULPs.

use isobit_core::{FloatFormat, Tensor};

use crate::oracle::{format_of, numbers, ulps};

const BUCKETS: usize = 14;

/// How far finite results were from what they were compared with, in ULPs of the output's format.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Errors {
    #[serde(with = "super::wire::bits")]
    worst: f64,
    counts: [u64; BUCKETS],
}

impl Errors {
    pub(crate) fn between(
        format: FloatFormat,
        got: &[Tensor],
        expected: impl Iterator<Item = Vec<f64>>,
    ) -> Self {
        let mut errors = Self::default();
        for (got, expected) in got.iter().zip(expected) {
            let Some(stored) = format_of(got.dtype()) else { continue };
            let format = if stored == FloatFormat::F32 { format } else { stored };
            for error in numbers(got)
                .into_iter()
                .zip(expected)
                .filter_map(|(got, expected)| ulps(format, got, expected))
            {
                errors.worst = errors.worst.max(error);
                errors.counts
                    [(0..BUCKETS - 1).take_while(|&bucket| error > Self::limit(bucket)).count()] +=
                    1;
            }
        }
        errors
    }

    pub(super) fn limit(bucket: usize) -> f64 {
        f64::from((1 << bucket) / 2) / 2.0
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.worst = self.worst.max(other.worst);
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
    }

    /// How many elements were compared.
    pub fn elements(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The largest distance.
    pub fn worst_ulps(&self) -> f64 {
        self.worst
    }

    /// How many distances were 0, then up to ½, 1, 2, 4 and so on, and last how many were larger.
    pub fn histogram(&self) -> &[u64] {
        &self.counts
    }
}

/// A distance in a few characters.
pub(super) fn short(ulps: f64) -> String {
    match ulps {
        ..10.0 => format!("{ulps:.2}"),
        ..1e5 => format!("{ulps:.0}"),
        _ => format!("{ulps:.1e}"),
    }
}
