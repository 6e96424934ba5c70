//! Exporting into a folder that holds an earlier export.
#![cfg(all(unix, feature = "cuda", feature = "wgpu"))]

use std::path::{Path, PathBuf};

use crate::endings::tree;
use crate::run;

fn names(folder: &Path) -> Vec<PathBuf> {
    tree(folder).keys().map(|path| path.strip_prefix(folder).unwrap().into()).collect()
}

#[test]
fn an_export_removes_the_kernels_of_the_one_before_and_no_other_file() {
    let used = tempfile::tempdir().unwrap();
    for line in [
        "ptx --model random:tiny",
        "ptx --op neg --shape 4",
        "ptx --op exp --shape 4",
        "wgsl --op exp --shape 4",
    ] {
        let fresh = tempfile::tempdir().unwrap();
        for folder in [fresh.path(), used.path()] {
            for own in ["mine.wgsl", "neg-0123abcd.ptx", "notes.txt"] {
                std::fs::write(folder.join(own), "mine").unwrap();
            }
            assert!(run(folder, &format!("export {line} -o .")).status.success());
            assert!(run(folder, "export header -o .").status.success());
            assert_eq!(std::fs::read(folder.join("neg-0123abcd.ptx")).unwrap(), b"mine");
        }
        assert_eq!(names(used.path()), names(fresh.path()), "{line}");
        assert!(names(used.path()).len() >= 6, "{line}");
    }
}
