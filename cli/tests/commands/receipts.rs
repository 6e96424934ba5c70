use std::path::Path;

use serde_json::Value;

use crate::train::{TINY, expect_exit, folder};
use crate::{json, run};

/// The exit code, the cause and the step, after one field of a receipt is changed.
fn verify_changed(folder: &Path, field: &str, value: Value) -> Value {
    let mut receipt: Value =
        serde_json::from_slice(&std::fs::read(folder.join("r.json")).unwrap()).unwrap();
    *receipt.pointer_mut(field).unwrap() = value;
    std::fs::write(
        folder.join("changed.json"),
        format!("\u{feff}{receipt:#}").replace('\n', "\r\n"),
    )
    .unwrap();
    let output = run(folder, "verify changed.json --json");
    let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
    json!([output.status.code(), verdict["cause"], verdict["step"]])
}

#[test]
fn a_generation_verifies_until_it_is_changed() {
    let folder = folder();
    let generated =
        json(folder.path(), "generate hi --model random:tiny --max-tokens 9 --receipt r.json");
    let verify = |field, value| verify_changed(folder.path(), field, value);
    assert_eq!(verify("/generation/hash", generated["hash"].clone()), json!([0, null, null]));
    assert_eq!(verify("/generation/tokens/4", 0.into()), json!([1, "output", 5]));
    assert_eq!(verify("/generation/settings/seed", "7".into()), json!([1, "input", null]));
    assert_eq!(verify("/bounded_kernels", json!(["wgpu/matmul-relaxed"])), json!([1, null, null]));
    expect_exit(
        folder.path(),
        "generate hi --model random:tiny --receipt training.jsonl",
        2,
        "exists and is not a receipt",
    );
    expect_exit(folder.path(), "verify training.jsonl", 2, "is not a receipt");
    expect_exit(
        folder.path(),
        "generate hi --model random:tiny --receipt no/r.json",
        2,
        "its folder does not exist",
    );
}

#[test]
fn a_resumed_training_run_has_one_receipt_from_its_first_step() {
    let folder = folder();
    json(folder.path(), &format!("{TINY} --steps 2 -o out --clip auto --backend reference"));
    let trained = json(
        folder.path(),
        "train --data training.jsonl --steps 5 -o out --resume --receipt r.json",
    );
    assert_eq!(json(&folder.path().join("out"), "verify ../r.json")["holds"], true);
    let verify = |field, value| verify_changed(folder.path(), field, value);
    assert_eq!(verify("/training/hash", trained["hash"].clone()), json!([0, null, null]));
    assert_eq!(verify("/training/losses/1", 0.5.into()), json!([1, "output", 2]));
    assert_eq!(verify("/training/hash", "0".into()), json!([1, "output", null]));
    assert_eq!(verify("/training/settings/optimizer/rate", 0.5.into()), json!([1, "input", 2]));
    std::fs::write(folder.path().join("other.txt"), "some other words").unwrap();
    assert_eq!(verify("/training/data", "other.txt".into()), json!([1, "input", 1]));
}
