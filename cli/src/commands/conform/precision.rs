//! `conform --precision`.

use isobit::extend::Precision;

/// A precision, and how it was typed.
#[derive(Clone)]
pub(super) struct DeclaredPrecision {
    pub(super) precision: Precision,
    pub(super) text: String,
}

pub(super) fn parse(text: &str) -> isobit::Result<DeclaredPrecision> {
    Ok(DeclaredPrecision { precision: text.parse()?, text: text.into() })
}
