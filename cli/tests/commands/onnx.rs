//! The commands on an ONNX model.

use std::path::Path;

use tempfile::TempDir;

use crate::train::expect_exit;
use crate::{json, npy, onnx_file, run};

/// Writes `model.onnx`, and two images for it as `x.npy`.
pub(crate) fn put_classifier(folder: &Path) {
    let pixels: Vec<u8> = (0..36).flat_map(|i| (i as f32 / 7.0 - 2.0).to_le_bytes()).collect();
    std::fs::write(folder.join("model.onnx"), onnx_file::classifier()).unwrap();
    std::fs::write(folder.join("x.npy"), npy("<f4", false, "2, 2, 3, 3", &pixels)).unwrap();
}

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    put_classifier(folder.path());
    folder
}

#[test]
fn run_writes_outputs_that_its_receipt_covers() {
    let folder = folder();
    let root = folder.path();
    let ran = json(root, "run model.onnx x.npy -o out.npz --receipt r.json");
    assert_eq!(ran["outputs"][0]["shape"], json!([2, 3]));
    assert_eq!(ran["outputs"][1]["type"], "int64");
    assert_eq!(json(root, "run model.onnx x=x.npy --backend reference")["hash"], ran["hash"]);

    assert!(json(root, "verify r.json --backend reference")["not_checked"]["result"].is_string());
    assert!(json(root, "verify r.json --result out.npz")["not_checked"]["result"].is_null());
    std::fs::write(root.join("zeros.npy"), npy("<f4", false, "2, 2, 3, 3", &[0; 144])).unwrap();
    json(root, "run model.onnx zeros.npy -o other.npz");
    assert_eq!(run(root, "verify r.json --result other.npz").status.code(), Some(1));

    assert!(json(root, "verify r.json --data x.npy")["not_checked"]["inputs"].is_null());
    assert_eq!(run(root, "verify r.json --data zeros.npy").status.code(), Some(1));

    std::fs::rename(root.join("model.onnx"), root.join("moved.onnx")).unwrap();
    assert_eq!(run(root, "verify r.json").status.code(), Some(2));
    assert_eq!(json(root, "verify r.json --model moved.onnx")["holds"], true);
}

#[test]
fn diff_bench_and_conform_take_an_onnx_model() {
    let folder = folder();
    let root = folder.path();
    let model = "--model model.onnx --input x=1x2x5x6";
    assert_eq!(json(root, &format!("diff {model} --against reference"))["same"], true);
    let bench = json(root, &format!("bench {model} --no-energy"));
    assert_eq!(bench["inputs"], json!({ "x": [1, 2, 5, 6] }));
    assert!(bench["run_ms"].as_f64().unwrap() > 0.0);

    let report = json(root, "conform --backend cpu --isa scalar --model model.onnx --input x.npy");
    assert_eq!(report["failed"], 0);
    let results = report["results"].as_array().unwrap();
    assert!(results.iter().any(|result| result["name"] == "conv_chain-packed"), "{report}");
}

#[test]
fn a_mistake_is_named_and_nothing_is_written() {
    let folder = folder();
    let root = folder.path();
    std::fs::write(root.join("pointer.onnx"), "version https://git-lfs.github.com/spec/v1\n")
        .unwrap();
    for (line, message) in [
        ("run model.onnx -o out.npz", "these inputs were not given: `x`"),
        ("run model.onnx y=x.npy -o out.npz", "the model has no input `y`"),
        ("run model.onnx x=1x2x3x3 -o out.npz", "needs a file of values"),
        ("run model.onnx x.npy -o out.npy", "the model has 2 outputs"),
        ("run model.onnx x.npy --receipt model.onnx", "the model"),
        ("run pointer.onnx x.npy -o out.npz", "Git LFS"),
        ("run owner/name x.npy", "is a local file"),
        ("run x.npy x.npy -o out.npz", "ONNX"),
        ("bench --model model.onnx", "has no fixed shape"),
        ("bench --model model.onnx --input x.npy --prefill 3", "--prefill does not apply"),
        ("bench --model random:tiny --input x.npy", "--input goes with"),
        ("generate hi --model model.onnx", "isobit run"),
    ] {
        expect_exit(root, line, 2, message);
    }
    assert_eq!(std::fs::read_dir(root).unwrap().count(), 3);
}

#[test]
fn the_manual_has_todays_table_of_ops() {
    let table = String::from_utf8(run(Path::new("."), "devices --onnx-ops").stdout).unwrap();
    assert!(table.lines().count() > 100);
    let page = include_str!("../../../docs/onnx-ops.md");
    assert!(page.trim_end().ends_with(table.trim_end()), "run `isobit devices --onnx-ops`");
}
