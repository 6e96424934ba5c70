//! Files that each release wrote.

mod first;
mod second;

use std::path::{Path, PathBuf};

pub(crate) fn v1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/released/v1")
}
