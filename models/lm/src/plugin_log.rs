//! The plug-ins that took part in a run. Receipts and checkpoints store this.

use isobit_runtime::{Device, Plan};
use serde::{Deserialize, Serialize};

/// One plug-in. The field names are part of the receipt and checkpoint formats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginUse {
    /// The library's file name.
    pub name: String,
    /// The BLAKE3 hash of the file.
    pub hash: String,
    /// The ids of its kernels that were in a compiled program, sorted.
    pub kernels: Vec<String>,
}

/// Every plug-in that was loaded. One whose kernels never ran counts too, since it is native code in the process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PluginLog(pub Vec<PluginUse>);

impl PluginLog {
    /// Adds the plug-ins of another log, with their kernels.
    pub fn merge(&mut self, other: &Self) {
        for plugin in &other.0 {
            match self.0.iter_mut().find(|known| known.hash == plugin.hash) {
                Some(known) => {
                    known.kernels.extend_from_slice(&plugin.kernels);
                    known.kernels.sort();
                    known.kernels.dedup();
                }
                None => self.0.push(plugin.clone()),
            }
        }
    }

    /// Adds a device's plug-ins, with their kernels that are in a plan.
    pub fn add(&mut self, device: &Device, plan: &Plan) {
        for plugin in device.plugins() {
            let hash = plugin.hash.to_string();
            let index = self.0.iter().position(|known| known.hash == hash).unwrap_or(self.0.len());
            if index == self.0.len() {
                let name = plugin.path.file_name().unwrap_or_default().to_string_lossy().into();
                self.0.push(PluginUse { name, hash, kernels: Vec::new() });
            }
            let kernels = &mut self.0[index].kernels;
            kernels.extend(plan.kernels().filter(|id| plugin.kernels.contains(id)));
            kernels.sort();
            kernels.dedup();
        }
    }
}
