//! `conform --precision`.

use isobit::extend::{FloatFormat, Precision};

const USAGE: &str = "give one of f32, tf32, f16 and bf16, or three as INPUT,ACCUMULATOR,OUTPUT, \
    and then `,flush` if subnormals may become zero";

/// A precision, and how it was typed.
#[derive(Clone)]
pub(super) struct DeclaredPrecision {
    pub(super) precision: Precision,
    pub(super) text: String,
}

pub(super) fn parse(text: &str) -> Result<DeclaredPrecision, &'static str> {
    let lowercase = text.to_lowercase();
    let mut words: Vec<&str> = lowercase.split(',').map(str::trim).collect();
    let flushes = words.pop_if(|word| *word == "flush").is_some();
    let precision = match words[..] {
        [all] => Precision::uniform(format(all)?),
        [input, accumulator, output] => {
            Precision::new(format(input)?, format(accumulator)?, format(output)?)
        }
        _ => return Err(USAGE),
    };
    let precision = if flushes { precision.flushing() } else { precision };
    Ok(DeclaredPrecision { precision, text: text.into() })
}

fn format(word: &str) -> Result<FloatFormat, &'static str> {
    match word {
        "f32" => Ok(FloatFormat::F32),
        "tf32" => Ok(FloatFormat::TF32),
        "f16" => Ok(FloatFormat::F16),
        "bf16" => Ok(FloatFormat::BF16),
        _ => Err(USAGE),
    }
}
