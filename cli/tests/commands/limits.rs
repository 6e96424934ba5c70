//! Input that is too large, never ends, or does not fit.

use crate::train::{expect_exit, folder};
use crate::{json, matrix, npy};

#[test]
fn an_npy_file_is_used_whole_or_refused() {
    let folder = folder();
    let float64 = |value: f64| npy("<f8", false, "1,", &value.to_le_bytes());
    for (file, code, words) in [
        (float64(1e300), 2, "1e300 does not fit in f32"),
        (float64(-3.5e38), 2, "does not fit in f32"),
        (float64(3.4028235e38), 0, "1 of 1 float64 values were rounded"),
        ([matrix(), matrix()].concat(), 2, "goes on after the 24 bytes"),
        (npy("<f8", false, "2000000000,", &[]), 2, "is cut off: it has 0 of"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), 2, "the limit is 65536"),
    ] {
        std::fs::write(folder.path().join("x.npy"), file).unwrap();
        expect_exit(folder.path(), "op copy x.npy -o y.npy", code, words);
    }
    std::fs::write(folder.path().join("x.npy"), float64(f64::NEG_INFINITY)).unwrap();
    json(folder.path(), "op copy x.npy -o y.npy");
    let written = std::fs::read(folder.path().join("y.npy")).unwrap();
    assert!(written.ends_with(&f32::NEG_INFINITY.to_le_bytes()));
}

#[cfg(target_os = "linux")]
mod endless {
    use std::path::Path;
    use std::process::Command;

    use super::*;
    use crate::train::TINY;

    /// Runs a shell line, in which `$0` is the command, with 2 GiB of address space.
    #[track_caller]
    fn expect_refusal(folder: &Path, line: &str, words: &str) {
        let script = format!("ulimit -v 2097152; {line}");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_isobit")]).current_dir(folder);
        let output = shell.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(words), "{line}: {stderr}");
    }

    #[test]
    fn each_reader_stops_at_its_limit() {
        let folder = folder();
        std::fs::write(folder.path().join("x.npy"), matrix()).unwrap();
        std::fs::File::create(folder.path().join("huge")).unwrap().set_len(8 << 30).unwrap();
        let train = format!("\"$0\" {TINY} --threads 1 --steps 1 -o out --stats huge");
        for (line, words) in [
            ("\"$0\" op neg /dev/zero -o y.npy", "is not an .npy file"),
            ("cat x.npy /dev/zero | \"$0\" op neg /dev/stdin -o y.npy", "goes on after"),
            ("head -c 80 x.npy | \"$0\" op neg /dev/stdin -o y.npy", "is cut off"),
            ("\"$0\" verify /dev/zero", "the limit for a receipt"),
            ("\"$0\" verify huge", "the limit for a receipt"),
            ("ISOBIT_ENERGY_MODEL=/dev/zero \"$0\" energy --threads 1", "which is the limit"),
            (&train, "is not the log"),
        ] {
            expect_refusal(folder.path(), line, words);
        }
    }

    #[test]
    #[cfg(feature = "ane")]
    fn each_file_of_a_core_ml_folder_has_a_limit() {
        let shards =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/released/v1/shards");
        for (change, words) in [
            ("ln -sf /dev/zero chain.json", "no such regular file"),
            ("truncate -s 8G chain.json", "the limit for a manifest"),
            ("ln -sf /dev/zero tables.bin", "is not a regular file"),
            ("truncate -s 8G tables.bin", "chain.json lists only"),
            ("mkfifo layer_00.mlpackage/Data/pipe", "is not a regular file"),
            ("truncate -s 17G layer_00.mlpackage/Data/huge", "the limit for a file of a package"),
            ("(cd layer_00.mlpackage/Data && ln -s . a && ln -s . b)", "more than 4096 files"),
        ] {
            let copy = format!("cp -R '{}' shards && cd shards", shards.display());
            let line = format!("{copy} && {change} && \"$0\" chain . --tokens 1");
            expect_refusal(folder().path(), &line, words);
        }
    }
}
