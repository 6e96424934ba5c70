//! A verdict with all that it covers, as text and as JSON.

use std::fmt;
use std::path::PathBuf;

use isobit_core::Hash;
use isobit_lm::PluginLog;
use isobit_runtime::Device;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::escape::{clip, printable, quote_name, to_json};
use crate::provenance::{Provenance, describe_plugins};
use crate::scope::Scope;
use crate::{NotChecked, RELEASE, Receipt, Verdict};

/// The width of the column of labels.
const LABEL_CHARS: usize = 14;
/// The most characters that are shown of a line that no check limits.
const MAX_CLAIM_CHARS: usize = 2000;

/// A verdict, with what was checked and what was not. It prints as `isobit verify` shows it, and in JSON it is what
/// `isobit verify --json` prints.
#[derive(Clone, Debug)]
pub struct Verification {
    /// Whether the receipt holds, and if not why.
    pub verdict: Verdict,
    /// The time that recomputing took, without loading the model.
    pub seconds: f64,
    /// The receipt's file, and the hash of its bytes.
    pub(crate) file: Option<(PathBuf, Hash)>,
    format: u32,
    claimed: Provenance,
    /// `None` if the verdict needed no model.
    recomputer: Option<Recomputer>,
    /// Empty unless the receipt holds.
    scope: Scope,
}

/// What recomputed a receipt.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Recomputer {
    release: &'static str,
    backend: String,
    device: String,
    plugins: PluginLog,
}

impl Recomputer {
    pub(crate) fn new(device: &Device, plugins: PluginLog) -> Self {
        let description = device.info().description().into();
        Self { release: RELEASE, backend: device.backend().into(), device: description, plugins }
    }
}

impl Verification {
    pub(crate) fn new(
        receipt: &Receipt,
        verdict: Verdict,
        scope: Scope,
        recomputer: Option<Recomputer>,
        seconds: f64,
    ) -> Self {
        let claimed = receipt.provenance.clone();
        Self { verdict, seconds, file: None, format: receipt.format(), claimed, recomputer, scope }
    }

    /// What a receipt that holds still does not show.
    pub fn not_checked(&self) -> &[NotChecked] {
        &self.scope.not_checked
    }

    /// The verification as one line of JSON.
    pub fn to_json(&self) -> String {
        to_json(self)
    }
}

/// The verdict comes last, so that no text from the receipt can scroll it away or follow it.
impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |f: &mut fmt::Formatter<'_>, label: &str, line: &str| {
            writeln!(f, "  {label:LABEL_CHARS$}{}", printable(line))
        };
        if let Some((path, hash)) = &self.file {
            let name = quote_name(&path.to_string_lossy());
            writeln!(f, "{name}: format {}, hash {hash}", self.format)?;
        }
        if self.verdict.holds() {
            writeln!(f, "checked:")?;
        } else if let Some(maker) = self.claimed.describe_maker() {
            row(f, "it says", &clip(&maker, MAX_CLAIM_CHARS))?;
        }
        for (label, line) in &self.scope.rows {
            row(f, label, line)?;
        }
        if let Some(Recomputer { release, backend, device, plugins }) = &self.recomputer {
            let plugins = describe_plugins(plugins);
            row(
                f,
                "recomputed",
                &format!("by isobit {release} on {backend} ({device}), with {plugins}"),
            )?;
        }
        if self.verdict.holds() {
            writeln!(f, "not checked:")?;
        }
        for NotChecked { topic, detail } in self.not_checked() {
            row(f, topic, &clip(detail, MAX_CLAIM_CHARS))?;
        }
        write!(f, "{}", self.verdict)
    }
}

impl Serialize for Verification {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let verdict = &self.verdict;
        let cause = match verdict {
            Verdict::Differs { cause, .. } => Some(cause.to_string()),
            _ => None,
        };
        let mut not_checked = Map::new();
        for NotChecked { topic, detail } in self.not_checked() {
            not_checked.insert((*topic).into(), Value::from(detail.as_str()));
        }
        let object = json!({
            "receipt": self.file.as_ref().map(|(path, _)| path.to_string_lossy()),
            "receipt_hash": self.file.as_ref().map(|(_, hash)| hash.to_string()),
            "format": self.format,
            "holds": verdict.holds(),
            "verifiable": !matches!(verdict, Verdict::Unverifiable { .. } | Verdict::MaskNotReproduced { .. }),
            "finished": matches!(verdict, Verdict::Holds { finished: true, .. }),
            "cause": cause,
            "step": verdict.step(),
            "message": verdict.to_string(),
            "seconds": self.seconds,
            "claimed": self.claimed,
            "recomputed_by": self.recomputer,
            "checked": verdict.holds().then_some(&self.scope.fields),
            "not_checked": verdict.holds().then_some(not_checked),
        });
        object.serialize(serializer)
    }
}
