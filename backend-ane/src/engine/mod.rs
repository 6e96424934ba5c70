//! What runs a package. All that differs between platforms is behind these three traits.
//!
//! | Module | Holds |
//! |---|---|
//! | `array` | Inputs and outputs, and copying from padded rows |
//! | `coreml`, `cache` | Core ML on macOS, and keeping what it has compiled |
//! | `evaluator` | An emulator for tests, which computes with `coremltools` |

mod array;
#[cfg(any(target_os = "macos", test))]
mod cache;
#[cfg(target_os = "macos")]
mod coreml;
mod evaluator;

use std::path::Path;
use std::sync::Arc;

pub(crate) use array::Array;
use isobit_core::{DeviceInfo, DeviceOptions, Error, ErrorKind, Result};

pub(crate) trait Engine: Send + Sync {
    fn info(&self) -> DeviceInfo;

    /// Loads an `.mlpackage` or an `.mlmodelc`. The files of a package are not needed afterwards. `keep` asks for its
    /// compiled form to be cached.
    fn load(&self, path: &Path, keep: bool) -> Result<Arc<dyn LoadedModel>>;
}

pub(crate) trait LoadedModel: Send + Sync {
    /// Starts a session, which has state of its own. That state starts as zeros.
    fn session(self: Arc<Self>) -> Result<Box<dyn Session>>;

    /// Where each operation is expected to run. The caller fills in each placement's `shard`.
    fn placements(&self) -> Result<Vec<Placement>>;
}

pub(crate) trait Session: Send {
    /// Runs the program once.
    fn predict(&mut self, inputs: &[&Array], outputs: &mut [&mut Array])
    -> Result<PredictionStats>;
}

/// What an engine observed during one prediction.
#[derive(Default)]
pub(crate) struct PredictionStats {
    /// Outputs that were not written in place.
    pub(crate) copied: usize,
    /// The largest magnitude that any operation gave, if the engine can tell.
    pub(crate) peak: Option<f32>,
}

/// Where one operation of a shard is expected to run. Core ML has no way to insist on the Neural Engine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The shard's name.
    pub shard: String,
    /// The kind of operation, such as `conv`.
    pub operation: String,
    /// `Neural Engine`, `CPU`, `GPU` or `evaluator`.
    pub device: String,
}

impl Placement {
    fn new(operation: String, device: &str) -> Self {
        Self { shard: String::new(), operation, device: device.into() }
    }
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

fn failure(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, reason)
}

pub(crate) fn open(options: &DeviceOptions) -> Result<Arc<dyn Engine>> {
    options.expect_only(&["evaluator", "units"])?;
    let units = options.get("units").unwrap_or("ane");
    isobit_core::ensure!(["ane", "cpu"].contains(&units), "`units` is ane or cpu, not `{units}`");
    if let Some(python) = options.get("evaluator") {
        return Ok(Arc::new(evaluator::Evaluator::open(python)?));
    }
    #[cfg(target_os = "macos")]
    return Ok(Arc::new(coreml::CoreMl::open(units == "cpu")?));
    #[cfg(not(target_os = "macos"))]
    Err(unavailable(
        "the Neural Engine needs Core ML, on macOS 15 or later; elsewhere, packages can be exported, or checked with an evaluator",
    ))
}
