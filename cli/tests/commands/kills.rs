//! `SIGKILL` before each rename and removal of a run that overwrites another.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::path::Path;
use std::process::Command;

use crate::train::folder;
use crate::{command, json, run};

const MODEL_FILES: [&str; 4] =
    ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"];

fn shell(folder: &Path, line: &str) {
    let status = Command::new("sh").args(["-c", line]).current_dir(folder).status().unwrap();
    assert!(status.success(), "{line}");
}

fn model(folder: &Path) -> [Option<Vec<u8>>; 4] {
    MODEL_FILES.map(|file| std::fs::read(folder.join(file)).ok())
}

#[test]
fn a_kill_between_any_two_renames_mixes_no_model_no_run_and_no_log() {
    let folder = folder();
    let at = folder.path();
    let root = env!("CARGO_MANIFEST_DIR");
    shell(at, &format!("cc -shared -fPIC -o kill_at.so '{root}/tests/commands/kill_at.c'"));
    shell(at, &format!("cp -R '{root}/../conformance/released/v1/model' base"));
    let train = "train --data training.jsonl --batch 2 --seq 8 --no-energy";
    json(at, &format!("{train} --model random:tiny --steps 1 -o old --stats old/log"));
    let new = json(at, &format!("{train} --model base --steps 2 -o new --stats new/log"));
    let log = |run: &str| std::fs::read_to_string(at.join(run).join("log")).unwrap();

    let mut refused_folders = 0;
    for moment in 1.. {
        shell(at, "rm -rf out && cp -R old out");
        let line = format!("{train} --steps 2 -o out --stats out/log");
        let mut killed = command(at, &format!("{line} --model base --overwrite"));
        killed.env("LD_PRELOAD", at.join("kill_at.so")).env("KILL_AT", moment.to_string());
        let status = killed.output().unwrap().status;
        if status.success() {
            break;
        }
        assert_eq!(status.code(), None, "{moment}");

        let found = model(&at.join("out"));
        if found != model(&at.join("old")) && found != model(&at.join("new")) {
            let said = run(at, "logits --tokens 1 --model out -o x.npy").stderr;
            assert!(String::from_utf8_lossy(&said).contains("was cut short"), "{moment}");
            // Other programs stop at a config that is not JSON.
            let config = found[0].as_ref().unwrap();
            assert!(serde_json::from_slice::<serde_json::Value>(config).is_err(), "{moment}");
            refused_folders += 1;
        }

        let checkpoint = |run: &str| std::fs::read(at.join(run).join("checkpoint.isobit")).unwrap();
        if checkpoint("out") == checkpoint("old") {
            assert_eq!(log("out"), log("old"), "{moment}");
        } else {
            let resumed = json(at, &format!("{line} --resume out/checkpoint.isobit"));
            assert_eq!(resumed["hash"], new["hash"], "{moment}");
            assert_eq!(log("out"), log("new"), "{moment}");
            assert!(model(&at.join("out")) == model(&at.join("new")), "{moment}");
        }
    }
    assert!(refused_folders >= 3);
}
