//! The reference on one case.

use isobit_core::{FloatFormat, Precision};

use super::{Miss, Trial, Verdict, expect_within};
use crate::Errors;
use crate::oracle::truth;

/// The f64 computation is slow, and size adds nothing that it could find in plain loops.
const LARGEST: usize = 1 << 13;

/// The reference's result and the true one both lie within the op's own bound for f32. So they agree
/// as closely as rounding allows, with no tolerance to choose, and the bound is checked as well.
pub(crate) fn check(trial: &Trial<'_>) -> Verdict<Errors> {
    if trial.size() > LARGEST {
        return Err(Miss::Declined("the case is too large for f64".into()));
    }
    let (got, example) = (trial.expected()?, &trial.example);
    let enclosures = trial.enclosures(Precision::uniform(FloatFormat::F32))?;
    expect_within(got, got, &enclosures)?;
    let truths = truth(trial.op.name(), &example.inputs, &example.attrs, got)
        .filter(|_| got.iter().any(|output| !output.ty().is_empty()));
    let truths =
        truths.ok_or_else(|| Miss::Declined("f64 gives no answer to compare with".into()))?;
    for (output, (truth, enclosure)) in truths.iter().zip(enclosures.iter()).enumerate() {
        if let Some(index) =
            truth.iter().zip(enclosure).position(|(&value, allowed)| !allowed.contains(value))
        {
            let (value, allowed) = (truth[index], enclosure[index]);
            return Err(Miss::Failed(
                "f64",
                format!(
                    "element {index} of output {output} is {value:e} in f64, but the bound allows {allowed}"
                ),
            ));
        }
    }
    Ok(Errors::between(FloatFormat::F32, got, truths.into_iter()))
}
