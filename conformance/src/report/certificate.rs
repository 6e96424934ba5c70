//! What a report is a report of: enough for a stranger to know what was checked, and to check it again.

use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use isobit_core::{CONTRACT_VERSION, Hash, Registry};
use isobit_runtime::Device;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Names the file that holds this code, where that is a shared library and not the executable.
pub fn set_program(path: PathBuf) {
    PROGRAM.get_or_init(|| path);
}

/// The hash of the file that holds this code. It tells apart builds with one version number, and covers kernels that are linked in.
static PROGRAM_HASH: LazyLock<Option<String>> = LazyLock::new(|| {
    let program = PROGRAM.get().cloned().or_else(|| std::env::current_exe().ok())?;
    let hash = Hash::of_file(&program).ok()?;
    Some(hash.to_string())
});

#[derive(Clone, Debug)]
pub(crate) struct Certificate {
    pub(crate) level: String,
    pub(crate) seed: u64,
    pub(crate) selection: Selection,
    pub(crate) plugins: Vec<PluginEntry>,
}

/// The names that a run was limited to. An empty list limits nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub(crate) backends: Vec<String>,
    pub(crate) ops: Vec<String>,
    pub(crate) kernels: Vec<String>,
    pub(crate) cases: Vec<String>,
    /// Where the calls or the outputs came from, if not from the built-in cases.
    pub(crate) source: Option<String>,
}

impl Selection {
    /// The selection of an export, from the manifest that `source` names, of which only these were judged.
    #[must_use]
    pub fn judged(self, source: &str, ops: &[String], cases: &[String]) -> Self {
        let narrower = |exported: Vec<String>, judged: &[String]| {
            if judged.is_empty() { exported } else { judged.into() }
        };
        let source = match self.source {
            Some(calls) => format!("{calls}, in {source}"),
            None => source.into(),
        };
        Self {
            ops: narrower(self.ops, ops),
            cases: narrower(self.cases, cases),
            source: Some(source),
            ..self
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PluginEntry {
    path: String,
    blake3: String,
    pub(crate) kernels: Vec<String>,
}

impl PluginEntry {
    pub(crate) fn all(registry: &Registry) -> Vec<Self> {
        let plugins = registry.plugins().iter();
        plugins
            .map(|plugin| Self {
                path: plugin.path.display().to_string(),
                blake3: plugin.hash.to_string(),
                kernels: plugin.kernels.clone(),
            })
            .collect()
    }
}

/// A device that opened. Its description has its driver's version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceEntry {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) details: Vec<String>,
}

impl DeviceEntry {
    pub(crate) fn of(name: &str, device: &Device) -> Self {
        let info = device.info();
        Self {
            name: name.into(),
            description: info.description().into(),
            details: info.details().into(),
        }
    }
}

impl Certificate {
    /// A JSON object.
    pub(super) fn json(&self) -> Value {
        json!({
            "release": env!("CARGO_PKG_VERSION"),
            "program_blake3": *PROGRAM_HASH,
            "contract": CONTRACT_VERSION,
            "level": self.level,
            "seed": self.seed,
            "selection": self.selection,
            "processor": processor(),
            "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "plugins": self.plugins,
        })
    }
}

/// The brand string, which CPUID gives in 3 leaves of 16 bytes.
#[cfg(target_arch = "x86_64")]
fn processor() -> Option<String> {
    use std::arch::x86_64::__cpuid;

    if __cpuid(0x8000_0000).eax < 0x8000_0004 {
        return None;
    }
    let leaves = (0x8000_0002..=0x8000_0004).map(__cpuid);
    let words = leaves.flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).collect();
    Some(String::from_utf8_lossy(&bytes).trim().into())
}

#[cfg(all(not(target_arch = "x86_64"), target_os = "macos"))]
fn processor() -> Option<String> {
    let mut sysctl = std::process::Command::new("/usr/sbin/sysctl");
    let output = sysctl.args(["-n", "machdep.cpu.brand_string"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Linux gives an Arm core no name, only its maker's and its part's numbers.
#[cfg(not(any(target_arch = "x86_64", target_os = "macos")))]
fn processor() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let first_core = info.lines().take_while(|line| !line.is_empty());
    let fields: Vec<String> = first_core
        .filter_map(|line| line.split_once(':'))
        .filter(|(name, _)| ["model name", "CPU implementer", "CPU part"].contains(&name.trim()))
        .map(|(name, value)| format!("{} {}", name.trim(), value.trim()))
        .collect();
    (!fields.is_empty()).then(|| fields.join(", "))
}
