use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;

use crate::{command, json, run};

pub(crate) const TINY: &str = "train --model random:tiny --data training.jsonl --batch 2 --seq 8";

pub(crate) fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("training.jsonl"),
        include_str!("../../../conformance/released/v1/training.jsonl"),
    )
    .unwrap();
    folder
}

#[track_caller]
pub(crate) fn expect_exit(folder: &Path, line: &str, code: i32, words: &str) {
    let output = run(folder, line);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && stderr.contains(words), "{line}: {stderr}");
}

#[test]
fn a_hundred_steps_give_the_committed_hash_with_or_without_a_change_of_backend() {
    let (hash, line) = include_str!("../../../conformance/released/v1/training-hash.txt")
        .lines()
        .last()
        .unwrap()
        .split_once(' ')
        .unwrap();
    let folder = folder();
    let train = |flags: &str| json(folder.path(), &format!("{line} {flags}"));
    let whole = train("--steps 100 -o whole");
    let losses: Vec<f64> = serde_json::from_value(whole["losses"].clone()).unwrap();
    assert_eq!(whole["hash"], hash);
    assert!(losses.len() == 100 && losses[99] < losses[0] / 4.0, "{losses:?}");

    train("--steps 50 -o halves --backend reference");
    let rest = "train --data training.jsonl --steps 100 -o halves --resume --threads 3 --group 1";
    let resumed = json(folder.path(), rest);
    assert_eq!((&resumed["hash"], &resumed["losses"]), (&whole["hash"], &whole["losses"]));
    for file in ["model.safetensors", "checkpoint.isobit"] {
        let [a, b] = ["whole", "halves"]
            .map(|run| std::fs::read(folder.path().join(run).join(file)).unwrap());
        assert!(a == b, "{file}");
    }
    let text =
        json(folder.path(), "generate Stop --raw --model whole --max-tokens 8")["text"].take();
    assert_eq!(text, " on one ");
}

#[test]
fn a_kill_at_any_moment_leaves_a_checkpoint_that_goes_on_to_the_same_hash_and_log() {
    let folder = folder();
    let expected = json(folder.path(), &format!("{TINY} --steps 30 -o whole --stats whole.log"));
    let line = format!("{TINY} --steps 30 -o killed --stats killed.log --checkpoint-every 1");
    json(folder.path(), &line.replace("--steps 30", "--steps 1"));
    let (line, checkpoint) =
        (format!("{line} --resume"), folder.path().join("killed/checkpoint.isobit"));
    for delay in [0, 3, 7, 12, 19, 31] {
        let written = || checkpoint.metadata().unwrap().modified().unwrap();
        let before = written();
        let mut child = command(folder.path(), &line)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while written() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        std::thread::sleep(std::time::Duration::from_millis(delay));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert_eq!(json(folder.path(), &line)["hash"], expected["hash"]);
    let [whole, killed] = ["whole.log", "killed.log"]
        .map(|log| std::fs::read_to_string(folder.path().join(log)).unwrap());
    assert_eq!(whole, killed);
    let count = |run| std::fs::read_dir(folder.path().join(run)).unwrap().count();
    assert_eq!(count("killed"), count("whole"));

    let last: Value = serde_json::from_str(whole.lines().last().unwrap()).unwrap();
    assert_eq!((&last["step"], &last["loss"]), (&30.into(), &expected["losses"][29]));
    let attention = last["groups"]["attention"].as_object().unwrap();
    assert!(attention.len() == 5 && attention.values().all(|value| value.as_f64().unwrap() > 0.0));
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_at_its_step_and_keeps_the_checkpoint() {
    let folder = folder();
    let line = format!("{TINY} --optimizer sgd --lr 1e38 --checkpoint-every 1 -o out");
    expect_exit(folder.path(), &format!("{line} --steps 9"), 1, "step 2: the loss is NaN");
    assert!(!folder.path().join("out/model.safetensors").exists());
    assert_eq!(
        json(folder.path(), &format!("{line} --steps 1 --resume"))["losses"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn weights_that_overflow_are_not_saved_and_another_runs_log_is_kept() {
    let folder = folder();
    expect_exit(
        folder.path(),
        &format!("{TINY} --lr 3e38 --steps 1 -o out --stats log"),
        1,
        "is not finite",
    );
    assert!(!folder.path().join("out").exists());
    expect_exit(folder.path(), &format!("{TINY} --steps 1 -o out --stats log"), 2, "--overwrite");
    expect_exit(
        folder.path(),
        &format!("{TINY} --steps 3 --cosine 2 -o out"),
        0,
        "rate is 0 from step 3",
    );
}

#[test]
fn bad_requests_are_refused_before_anything_is_lost() {
    let folder = folder();
    let output = run(folder.path(), &format!("{TINY} --steps 3 -o out"));
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(stdout.contains("steps 1 to 3") && stdout.contains("\nhash "), "{stdout}");
    let saved = || std::fs::read(folder.path().join("out/checkpoint.isobit")).unwrap();
    let before = saved();
    std::fs::write(folder.path().join("other.txt"), "other words").unwrap();
    std::fs::create_dir(folder.path().join("model")).unwrap();
    std::fs::write(folder.path().join("model/config.json"), "{}").unwrap();
    for (flags, words) in [
        ("--steps 5 -o out", "--resume"),
        ("--steps 5 -o model", "config.json: is in the way"),
        ("--steps 5 -o other.txt", "is a file"),
        ("--steps 5 -o new --resume", "no checkpoint to resume"),
        ("--steps 2 -o out --resume", "is at step 3"),
        ("--steps 5 -o out --resume --lr 0.5", "`rate` 0.0001"),
        ("--steps 5 -o out --resume --seed 2", "the run has --seed 0"),
        ("--steps 5 -o out --resume --optimizer sgd", "the run has --optimizer adamw"),
        ("--steps 5 -o new --lr -1", "learning rate"),
        ("--steps 5 -o new --clip lots", "`auto`"),
        ("--steps 5 -o new --group 0", "a group"),
        ("--steps 5 -o new --stats training.jsonl", "is the training data"),
        ("--steps 5 -o new --stats other.txt", "is not the log of a run"),
    ] {
        expect_exit(folder.path(), &format!("{TINY} {flags}"), 2, words);
    }
    expect_exit(
        folder.path(),
        "train --data other.txt --steps 5 -o out --resume",
        2,
        "is not the data of the run",
    );
    assert!(saved() == before);
}
