//! The outputs of a step's head on the host, and the log-probabilities that follow from them.

use isobit_core::float::with_standard_mode;
use isobit_core::{Result, Tensor};
use isobit_runtime::Instance;

use crate::TopLogprob;

pub(crate) struct HeadOutputs {
    tokens: Tensor,
    logprobs: Tensor,
    logits: Option<Tensor>,
}

impl HeadOutputs {
    pub(crate) fn read(instance: &Instance, needs_values: bool) -> Result<Self> {
        Ok(Self {
            tokens: instance.get("token")?,
            logprobs: instance.get("logprobs")?,
            logits: needs_values.then(|| instance.get("logits")).transpose()?,
        })
    }

    pub(crate) fn row(&self, row: usize) -> Result<Logits<'_>> {
        let values = match &self.logits {
            Some(logits) => {
                &logits.values()?[row * logits.ty().row_len()..][..logits.ty().row_len()]
            }
            None => &[],
        };
        let greedy = self.tokens.values::<i32>()?[row] as u32;
        Ok(Logits { values, greedy, greedy_logprob: self.logprobs.values()?[row] })
    }
}

/// The logits after one token.
#[derive(Clone, Copy)]
pub(crate) struct Logits<'a> {
    /// Empty if they stayed on the device. Only the greedy token can then be asked about.
    pub(crate) values: &'a [f32],
    pub(crate) greedy: u32,
    greedy_logprob: f32,
}

impl Logits<'_> {
    /// Whether the largest is finite and none is NaN.
    pub(crate) fn is_finite(&self) -> bool {
        !self.greedy_logprob.is_nan()
    }

    /// A token's entry in `log_softmax`. That is `(x - max) - log(sum)`, and the greedy token's is `0 - log(sum)`.
    pub(crate) fn logprob(&self, id: u32) -> f32 {
        if id == self.greedy {
            return self.greedy_logprob;
        }
        let [logit, largest] = [id, self.greedy].map(|id| self.values[id as usize]);
        with_standard_mode(|| (logit - largest) + self.greedy_logprob)
    }

    pub(crate) fn top(&self, count: usize) -> Vec<TopLogprob> {
        let ids = likeliest(self.values, count).into_iter();
        ids.map(|id| TopLogprob { id, logprob: self.logprob(id) }).collect()
    }
}

/// The ids of the `count` largest logits, in rule 7's order.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = Vec::new();
    if count == 0 {
        return ids;
    }
    for (id, logit) in logits.iter().enumerate() {
        let stays_ahead = |&other: &u32| logits[other as usize].total_cmp(logit).is_ge();
        if ids.len() < count || !stays_ahead(&ids[count - 1]) {
            ids.insert(ids.partition_point(stays_ahead), id as u32);
            ids.truncate(count);
        }
    }
    ids
}
