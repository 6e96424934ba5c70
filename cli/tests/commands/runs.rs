//! Two runs, or a run and a kill, that meet in one folder or one log.
#![cfg(unix)]

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command};

use crate::endings::{interrupt, start, tree};
use crate::train::{TINY, expect_exit, folder};
use crate::{json, run};

/// A run that reaches no checkpoint of itself.
const ENDLESS: &str = "--steps 99999 --checkpoint-every 99999";

fn text(folder: &Path, file: &str) -> String {
    std::fs::read_to_string(folder.join(file)).unwrap_or_default()
}

/// Starts a run whose data is a pipe. It has loaded its model by the time that this returns.
fn start_on_pipe(folder: &Path, flags: &str) -> (Child, std::fs::File) {
    let pipe = folder.join("pipe.txt");
    let _ = std::fs::remove_file(&pipe);
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let child = start(folder, &format!("train --data pipe.txt --batch 2 --seq 8 {flags}"));
    (child, std::fs::File::options().write(true).open(pipe).unwrap())
}

/// Gives such a run its data, and waits for its exit code and its stderr.
fn finish((child, mut pipe): (Child, std::fs::File)) -> (Option<i32>, String) {
    pipe.write_all("abc ".repeat(20).as_bytes()).unwrap();
    drop(pipe);
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_folder_is_locked_from_before_a_run_reads_anything() {
    let folder = folder();
    for flags in ["--model random:tiny --steps 1", "--resume --steps 2"] {
        let slow = start_on_pipe(folder.path(), &format!("{flags} -o out"));
        let quick = format!("{TINY} --steps 3 -o out --overwrite");
        expect_exit(folder.path(), &quick, 2, "another run is writing here");
        assert_eq!(finish(slow).0, Some(0));
    }
}

#[test]
fn a_stopped_overwrite_keeps_the_earlier_run_and_resumes_it_only_by_name() {
    let folder = folder();
    let at = folder.path();
    let whole = json(at, &format!("{TINY} --steps 4 -o whole --stats whole.log"));
    for signal in [libc::SIGKILL, libc::SIGTERM] {
        json(at, &format!("{TINY} --steps 2 -o out --overwrite --stats log"));
        let before = tree(&at.join("out"));
        let line = format!("{TINY} {ENDLESS} --lr 0.01 -o out --overwrite --stats log");
        interrupt(start(at, &line), signal, || !text(at, ".log.next").is_empty());
        let after = tree(&at.join("out"));
        assert!(before.iter().all(|(path, bytes)| after[path] == *bytes));
        assert_eq!(text(at, "log").lines().count(), 2);

        let resume = "train --data training.jsonl --steps 4 --stats log --resume";
        expect_exit(at, &format!("{resume} -o out"), 2, "a run with --overwrite began here");
        expect_exit(at, &format!("{resume} out -o new"), 2, "a run with --overwrite began here");
        let resumed = json(at, &format!("{resume} out/checkpoint.isobit -o out"));
        assert_eq!(resumed["hash"], whole["hash"]);
        assert_eq!(text(at, "log"), text(at, "whole.log"));
        assert_eq!(tree(&at.join("out")).len(), before.len());
        assert!(!at.join(".log.next").exists());
    }
}

#[test]
fn an_overwrite_counts_from_while_it_loads_unless_it_is_refused() {
    let folder = folder();
    let at = folder.path();
    json(at, &format!("{TINY} --steps 1 -o out"));
    let resume = format!("{TINY} --steps 2 -o out --resume");
    expect_exit(at, &format!("{TINY} --steps 1 -o out --overwrite --group 0"), 2, "a group");
    json(at, &resume);

    let (child, _pipe) = start_on_pipe(at, "--model random:tiny --steps 1 -o out --overwrite");
    interrupt(child, libc::SIGKILL, || true);
    expect_exit(at, &resume, 2, "a run with --overwrite began here");
    json(at, &format!("{TINY} --steps 1 -o out --overwrite"));
    json(at, &resume);
}

#[test]
fn ctrl_c_under_overwrite_keeps_the_log_with_its_checkpoint() {
    let folder = folder();
    let at = folder.path();
    json(at, &format!("{TINY} --steps 2 -o out --stats log"));
    let before = tree(at);
    let line = format!("{TINY} {ENDLESS} --lr 0.01 -o out --overwrite --stats log");
    interrupt(start(at, &line), libc::SIGINT, || !text(at, ".log.next").is_empty());
    assert!(tree(at) == before, "{:?}", tree(at).keys());
}

#[test]
fn a_run_that_was_killed_before_its_first_checkpoint_starts_again_with_its_log() {
    let folder = folder();
    let at = folder.path();
    let line = format!("{TINY} {ENDLESS} -o out --stats log");
    interrupt(start(at, &line), libc::SIGKILL, || !text(at, "log").is_empty());
    json(at, &format!("{TINY} --steps 2 --lr 0.01 -o out --stats log"));
    json(at, &format!("{TINY} --steps 2 --lr 0.01 -o whole --stats whole.log"));
    assert_eq!(text(at, "log"), text(at, "whole.log"));
    expect_exit(at, &format!("{TINY} --steps 1 -o new --stats log"), 2, "is not the log");

    // The same holds for a log that began when the run was resumed.
    let line = format!("{TINY} {ENDLESS} -o out --resume --stats late.log");
    interrupt(start(at, &line), libc::SIGKILL, || !text(at, "late.log").is_empty());
    json(at, &format!("{TINY} --steps 3 -o out --resume --stats late.log"));
    assert_eq!(text(at, "late.log").lines().count(), 1);
}

#[test]
fn a_log_is_not_cut_where_it_stops_being_this_runs_or_shared_with_a_live_run() {
    let folder = folder();
    let at = folder.path();
    // Both runs have the same loss at their first step.
    json(at, &format!("{TINY} --steps 2 -o out --stats log"));
    json(at, &format!("{TINY} --steps 3 --lr 0.01 -o other --stats other.log"));
    std::fs::write(at.join("noted.log"), text(at, "log") + "my notes\n").unwrap();
    let before = tree(at);
    for log in ["other.log", "noted.log"] {
        let line = format!("{TINY} --steps 3 -o out --resume --stats {log}");
        expect_exit(at, &line, 2, "is not the log");
    }
    assert!(tree(at) == before);

    let live = start(at, &format!("{TINY} {ENDLESS} -o live --stats live.log"));
    let second = std::cell::OnceCell::new();
    interrupt(live, libc::SIGKILL, || {
        let line = format!("{TINY} --steps 1 -o second --stats live.log");
        !text(at, "live.log").is_empty() && second.set(run(at, &line)).is_ok()
    });
    let said = String::from_utf8_lossy(&second.get().unwrap().stderr).into_owned();
    assert!(said.contains("another run is writing this log"), "{said}");
}

#[test]
fn a_run_resumes_with_its_own_model_under_any_name_and_with_no_other() {
    let folder = folder();
    let at = folder.path();
    json(at, &format!("{TINY} --steps 1 -o first"));
    json(at, &format!("{TINY} --steps 2 -o second"));
    let train = "train --data training.jsonl --batch 2 --seq 8 -o out";
    json(at, &format!("{train} --steps 1 --model first"));
    std::fs::rename(at.join("first"), at.join("moved")).unwrap();
    for other in ["second", "out", "random:tiny"] {
        expect_exit(at, &format!("{train} --steps 2 --resume --model {other}"), 2, "another model");
    }
    json(at, &format!("{train} --steps 2 --resume --model moved"));
    json(at, &format!("{train} --steps 3 --resume"));
}

#[test]
fn weights_that_are_written_into_under_a_run_are_an_error_and_other_changes_are_not() {
    let folder = folder();
    let at = folder.path();
    json(at, &format!("{TINY} --steps 1 -o first"));
    json(at, &format!("{TINY} --steps 2 -o second"));
    let shell = |line: &str| {
        assert!(Command::new("sh").args(["-c", line]).current_dir(at).status().unwrap().success());
    };
    shell("touch -r first/model.safetensors second/model.safetensors");
    let train_during = |change: &str| {
        shell("rm -rf m out && cp -Rp first m");
        let running = start_on_pipe(at, "--model m --steps 1 -o out");
        shell(
            &change
                .replace("NEW", "second/model.safetensors")
                .replace("OLD", "m/model.safetensors"),
        );
        let (code, said) = finish(running);
        (code, said, std::fs::read(at.join("out/checkpoint.isobit")).ok())
    };
    let (_, _, expected) = train_during("true");
    for change in ["cp NEW OLD", "cp -p NEW OLD", "cp -p NEW OLD && rm OLD", ": > OLD"] {
        let (code, said, _) = train_during(change);
        assert!(code == Some(2) && said.contains("the file changed"), "{change}: {said}");
    }
    for change in ["cp NEW x && mv x OLD", "rm -r m", "mv OLD x", "chmod 600 OLD", "touch OLD"] {
        let (code, said, checkpoint) = train_during(change);
        assert!(code == Some(0) && checkpoint == expected, "{change}: {said}");
    }
    json(at, "train --data training.jsonl --seq 8 --steps 1 --model first -o first --overwrite");
}
