//! Linux's RAPL zones, under powercap.
//!
//! `core` and `uncore` are inside their package, `dram` is beside it, `psys` holds them all, and an MMIO zone
//! mirrors the zone that has its name.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use isobit_core::{EnergyCounter, Result};

use crate::gauge::{Gauge, Kind};
use crate::unavailable;
use crate::zone::{Role, Zone};

pub(super) const SYSTEM: &str = "/sys/class/powercap";

struct Counter {
    name: String,
    file: PathBuf,
    range: Option<u64>,
}

fn number(file: &Path) -> Result<u64> {
    let text = crate::small_file::read(file).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => {
                "; run as root, or have root make the energy_uj files readable"
            }
            _ => "",
        };
        unavailable(format!("{}: {}{remedy}", file.display(), error.kind()))
    })?;
    text.trim().parse().map_err(|_| unavailable(format!("{} holds no number", file.display())))
}

impl EnergyCounter for Counter {
    fn name(&self) -> &str {
        &self.name
    }

    fn read(&self) -> Result<u64> {
        number(&self.file)
    }

    fn range(&self) -> Option<u64> {
        self.range
    }
}

/// Zones' folders by their ids, such as `intel-rapl:0:1`. They lie flat in `/sys/class`, and nested in `/sys/devices`.
fn find(folder: &Path, depth: usize, found: &mut BTreeMap<String, PathBuf>) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let id = entry.file_name().to_string_lossy().into_owned();
        if id.starts_with("intel-rapl") && depth > 0 {
            found.entry(id).or_insert(entry.path());
            find(&entry.path(), depth - 1, found);
        }
    }
}

pub(super) fn open(root: &Path) -> Result<Gauge> {
    if !root.is_dir() && root != Path::new(SYSTEM) {
        return Err(unavailable(format!(
            "{} is not a folder; check ISOBIT_POWERCAP",
            root.display()
        )));
    }
    let mut folders = BTreeMap::new();
    find(root, 3, &mut folders);
    let name_of = |id: &str| {
        Some(crate::small_file::read(&folders.get(id)?.join("name")).ok()?.trim().to_string())
    };
    // MMIO zones sort first, so that those which they mirror replace them.
    let mut counters = BTreeMap::new();
    for (id, folder) in &folders {
        let parent = id.rsplit_once(':').and_then(|(parent, _)| name_of(parent));
        let name = match (name_of(id), parent) {
            (Some(name), None)
                if name.starts_with("package") || name == "psys" || name == "dram" =>
            {
                name
            }
            (Some(name), Some(parent)) if name == "dram" => format!("{parent}/dram"),
            (None, _) if id.contains(':') => {
                return Err(unavailable(format!(
                    "{} cannot be read, so a package may be missing from the total; make it readable",
                    folder.join("name").display()
                )));
            }
            _ => continue,
        };
        let range = number(&folder.join("max_energy_range_uj")).ok().filter(|&range| range > 0);
        counters.insert(name.clone(), Counter { name, file: folder.join("energy_uj"), range });
    }

    let has_package = counters.keys().any(|name| name.starts_with("package"));
    let mut zones = Vec::new();
    for (name, counter) in counters {
        let role = match name.as_str() {
            "psys" if has_package => Role::Apart,
            _ if !name.ends_with("dram") => Role::Needed,
            _ if has_package => Role::Optional,
            _ => continue,
        };
        match Zone::new(Arc::new(counter), role) {
            Err(_) if role == Role::Apart => {}
            zone => zones.push(zone?),
        }
    }
    if zones.is_empty() {
        return Err(unavailable(format!(
            "{} has no RAPL zone; load the intel_rapl_msr module, or leave the virtual machine or container",
            root.display()
        )));
    }
    zones.sort_by_key(|zone| zone.role != Role::Needed);
    let if_stuck = "a virtual machine may hide it, so run on the host";
    Gauge::new(Kind { name: "RAPL", patience: Duration::from_millis(500), if_stuck }, zones)
}
