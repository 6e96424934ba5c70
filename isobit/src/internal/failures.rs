//! Saving the cases that a conformance run failed, as NumPy files.

use std::path::{Path, PathBuf};

use isobit_formats::output::expect_replaceable;
use isobit_formats::{Transaction, npy};

use crate::Result;
use crate::conformance::{Failure, Report};

/// Writes a folder inside `root` for each failure that has inputs, and gives those folders.
pub fn save_failures(report: &Report, root: &Path) -> Result<Vec<PathBuf>> {
    let failures =
        report.outcomes().iter().filter_map(|outcome| Some((outcome, outcome.failure()?)));
    let mut folders = Vec::new();
    for (number, (outcome, failure)) in failures.enumerate() {
        if failure.inputs.is_empty() {
            continue;
        }
        // Names come from plug-ins, so they cannot be trusted as paths.
        let name = format!("{number}-{}-{}", outcome.device, outcome.name);
        let folder = root.join(name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        save(failure, &folder)?;
        folders.push(folder);
    }
    Ok(folders)
}

fn save(failure: &Failure, folder: &Path) -> Result<()> {
    let mut transaction = Transaction::default();
    transaction.folder(folder)?;
    for (role, tensors) in [("input", &failure.inputs), ("expected", &failure.expected)] {
        let path_of = |index: usize| folder.join(format!("{role}{index}.npy"));
        for (index, tensor) in tensors.iter().enumerate() {
            expect_replaceable(&path_of(index))?;
            npy::stage(&mut transaction, &path_of(index), tensor)?;
        }
        // An earlier failure of this op may have had more tensors.
        for stale in (tensors.len()..).map(path_of).take_while(|path| path.is_file()) {
            transaction.remove(&stale);
        }
    }
    transaction.file(&folder.join("failure.txt"), |file| writeln!(file, "{failure}"))?;
    transaction.commit()
}
