//! Files that the second release wrote. Its runs start from the first one's model and data.

use std::path::PathBuf;

use serde_json::Value;

use super::v1;
use crate::{command, json};

fn v2() -> PathBuf {
    v1().with_file_name("v2")
}

fn hashes() -> Value {
    std::fs::read_to_string(v2().join("hashes.json")).unwrap().parse().unwrap()
}

#[test]
fn the_receipts_hold_with_their_results() {
    for arguments in [
        "adapter-receipt.json",
        "int8-receipt.json",
        #[cfg(feature = "server")]
        "schema-receipt.json",
        "onnx/receipt.json --data onnx/inputs.npz --result onnx/outputs.npz",
        "tuned/receipt.json --result tuned",
        "adapter/receipt.json --result adapter",
        "adapter/receipt.json --from adapter/checkpoint-2.isobit --result adapter",
    ] {
        for backend in ["cpu", "reference"] {
            let verdict = json(&v2(), &format!("verify {arguments} --backend {backend}"));
            assert_eq!(verdict["holds"], true, "{arguments}");
        }
    }
}

#[test]
fn the_checkpoints_go_on_to_the_bits_of_runs_that_never_stopped() {
    for (checkpoint, hash) in [
        ("adapter/checkpoint-2.isobit", "adapter_after_8_steps"),
        ("adapter", "adapter_after_8_steps"),
        ("tuned", "tuned_after_8_steps"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let line =
            format!("train --data ../v1/training.jsonl --steps 8 --resume {checkpoint} --json -o");
        let output = command(&v2(), &line).arg(folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(summary["hash"], hashes()[hash], "{checkpoint}");
    }
}

#[test]
fn the_statistics_go_on_with_their_run() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("stats.jsonl");
    let stored = std::fs::read_to_string(v2().join("adapter/stats.jsonl")).unwrap();
    std::fs::write(&log, &stored).unwrap();
    let mut train =
        command(&v2(), "train --data ../v1/training.jsonl --steps 5 --resume adapter -o");
    let output = train.arg(folder.path()).arg("--stats").arg(&log).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let longer = std::fs::read_to_string(log).unwrap();
    assert_eq!(longer.strip_prefix(&stored).map(|added| added.lines().count()), Some(1));
}

#[test]
fn the_bf16_model_loads() {
    let reply = json(&v2(), "generate hello --model tuned --max-tokens 8");
    assert_eq!(reply["hash"], hashes()["tuned_generate_hello_8"]);
}

#[test]
fn the_test_vectors_are_judged() {
    assert_eq!(json(&v2(), "conform --judge vectors --precision f32")["passed"], 1);
}
