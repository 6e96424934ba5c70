//! The GPU backends as a script sees them. The ignored tests need a wgpu adapter, and fail without one.

#[cfg(target_os = "linux")]
mod cublas;
#[cfg(target_os = "linux")]
mod cuda;
#[cfg(target_os = "linux")]
mod defects;
mod export;
#[cfg(target_os = "linux")]
mod lowerings;
mod wgpu;

use std::process::Command;

use serde_json::Value;

fn isobit(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_isobit"));
    command.args(line.split(' ').map(|word| word.trim_matches('"')));
    command
}

/// What a command prints with `--json`, when it exits with `code`.
fn json(command: &mut Command, code: i32) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(code),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

fn expect_error(command: &mut Command, words: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && stderr.contains(words), "{command:?}: {stderr}");
}

/// Runs the commands of the committed hashes: those of `random:tiny`, and those of a tiny model with int8 activations.
fn expect_model_hashes(isobit: impl Fn(&str) -> Command, backend: &str) {
    let released = include_str!("../../../conformance/released/v1/model-hashes.txt");
    let int8 = include_str!("../../../conformance/int8/model-hashes.txt");
    for line in released.lines().chain(int8.lines()).filter(|line| !line.starts_with('#')) {
        let (hash, line) = line.split_once(' ').unwrap();
        let mut command = isobit(&format!("{line} --backend {backend}"));
        assert_eq!(json(command.current_dir(".."), 0)["hash"], hash, "{line}");
    }
}

#[test]
fn the_reference_and_cpu_give_the_committed_model_hashes() {
    expect_model_hashes(isobit, "reference");
    expect_model_hashes(isobit, "cpu");
}

fn expect_receipts_and_batches(isobit: impl Fn(&str) -> Command, backend: &str) {
    for kind in ["generation", "training"] {
        json(
            isobit(&format!("verify {kind}-receipt.json --backend {backend}"))
                .current_dir("../conformance/released/v1"),
            0,
        );
    }
    let prompts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&prompts, "\"a\"\n{\"prompt\": \"bcd\", \"max_tokens\": 2}\n\"ef\"").unwrap();
    let [ours, theirs] = [backend, "cpu"].map(|backend| {
        let line = format!("generate --model random:tiny --max-tokens 4 --context 9 --batch 2 --backend {backend} --prompts");
        isobit(&line).arg(prompts.path()).output().unwrap().stdout
    });
    assert!(ours == theirs && ours.iter().filter(|&&byte| byte == b'\n').count() == 3);
}

/// A backend's rows in `devices`.
fn devices(command: &mut Command, backend: &str) -> Vec<Value> {
    let all = json(command, 0);
    all.as_array().unwrap().iter().filter(|row| row["backend"] == backend).cloned().collect()
}

#[test]
fn the_documented_support_table_is_the_registrys() {
    let tables = String::from_utf8(isobit("devices --ops").output().unwrap().stdout).unwrap();
    assert!(tables.contains("| `wgpu` |"), "{tables}");
    let page = include_str!("../../../docs/ops.md");
    assert!(page.ends_with(&tables), "docs/ops.md must end with:\n{tables}");
}
