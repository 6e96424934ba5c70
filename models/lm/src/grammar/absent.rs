//! What stands in for `llguidance` in a build without it.

use isobit_core::{Error, Result};

use crate::{Model, RawJson};

pub(crate) enum Vocabulary {}

impl Vocabulary {
    pub(crate) fn new(_: &Model) -> Result<Self> {
        Err(Error::unsupported(
            "this build cannot follow one; turn on the cargo feature `json-schema`, or the command's `server`",
        ))
    }
}

#[derive(Clone)]
pub(super) enum Matcher {}

impl Matcher {
    pub(super) fn new(vocabulary: &Vocabulary, _: &RawJson) -> Result<Self> {
        match *vocabulary {}
    }

    pub(super) fn push(&mut self, _: u32) -> Result<bool> {
        match *self {}
    }

    pub(super) fn allowed(&mut self) -> Result<(Vec<u32>, bool)> {
        match *self {}
    }
}
