//! Adapters, validation and epochs, from the command line.

use std::path::Path;

use crate::{json, run};

const TRAIN: &str = "train --data data.txt --seq 8 --batch 3 --lr 0.01";

fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("data.txt"), "The quick brown fox jumps over the lazy dog.")
        .unwrap();
    folder
}

#[track_caller]
fn assert_fails(folder: &Path, line: &str, code: i32, words: &str) {
    let output = run(folder, line);
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(code) && text.contains(words), "{line}: {text}");
}

#[test]
fn an_adapter_is_trained_resumed_audited_used_and_merged() {
    let folder = folder();
    let folder = folder.path();
    let start = format!(
        "{TRAIN} --model random:tiny:q8_0 --lora 2 --lora-alpha 3 --lora-targets q_proj,up_proj --seed 5"
    );
    let expected = json(folder, &format!("{start} --steps 4 -o whole"));
    json(folder, &format!("{start} --steps 2 -o tuned --keep-checkpoints"));
    assert_fails(
        folder,
        &format!("{TRAIN} --steps 4 -o tuned --resume --lora 3"),
        2,
        "`lora` 2, so it cannot resume with 3",
    );
    assert_fails(
        folder,
        &format!("{TRAIN} --steps 4 -o tuned --resume --model random:tiny"),
        2,
        "another model",
    );
    let rest = "--steps 4 -o tuned --resume --recompute --keep-checkpoints --save-dtype bf16 --receipt run.json";
    assert_eq!(json(folder, &format!("{TRAIN} {rest}"))["hash"], expected["hash"]);
    assert_eq!(
        json(folder, "verify run.json --result tuned --from tuned/checkpoint-2.isobit")["holds"],
        true
    );
    assert_fails(folder, "verify run.json --result whole", 1, "adapter_model.safetensors");

    let generate =
        |model: &str| json(folder, &format!("generate hi --max-tokens 4 {model}"))["hash"].clone();
    let hash = generate("--model random:tiny:q8_0 --lora-adapter whole --receipt answer.json");
    assert_eq!(
        [generate("--lora-adapter whole"), generate("--model whole")],
        [hash.clone(), hash.clone()]
    );
    assert_ne!(generate("--model random:tiny:q8_0"), hash);
    assert_eq!(
        json(folder, "verify answer.json --backend reference")["checked"]["model"]["adapter"]["name"],
        "whole"
    );
    assert_fails(folder, "verify answer.json --lora-adapter tuned", 1, "the adapter differs");
    assert_fails(folder, "verify answer.json --model random:tiny:q8_0", 1, "this one has none");
    assert_fails(folder, "verify answer.json --model whole", 2, "is an adapter");
    let pinned = json(folder, "verify answer.json --model random:tiny:q8_0 --lora-adapter whole");
    assert!(pinned["holds"] == true && pinned["not_checked"]["adapter"].is_null());
    assert_fails(folder, "generate hi --adapter whole", 2, "--lora-adapter");
    generate("--model random:tiny:q8_0 --receipt base.json");
    assert_fails(folder, "verify base.json --lora-adapter whole", 1, "has an adapter");

    json(
        folder,
        &format!("{TRAIN} --lora-adapter whole --steps 1 -o further --receipt further.json"),
    );
    json(
        folder,
        &format!(
            "{TRAIN} --lora-adapter whole --steps 2 -o further --resume --receipt further.json"
        ),
    );
    assert_eq!(json(folder, "verify further.json --result further")["holds"], true);
    assert_fails(
        folder,
        &format!("{TRAIN} --lora-adapter whole --lora 2 --steps 1 -o x"),
        2,
        "has an adapter already",
    );

    assert!(run(folder, "merge --lora-adapter whole -o merged --save-dtype bf16").status.success());
    assert_fails(folder, "merge --lora-adapter whole -o merged", 2, "is in the way");
    assert_fails(folder, "merge --model merged -o again", 2, "no adapter to merge");
    assert_fails(
        folder,
        &format!("{start} --steps 1 -o merged --overwrite"),
        2,
        "save in another folder",
    );
    assert_fails(folder, "generate hi --lora-adapter merged", 2, "no PEFT adapter");
}

#[test]
fn an_adapter_finds_its_base_from_any_folder_and_takes_no_other_for_it() {
    let folder = folder();
    let folder = folder.path();
    let inner = folder.join("inner");
    std::fs::create_dir(&inner).unwrap();
    json(folder, &format!("{TRAIN} --model random:tiny --steps 1 -o base"));
    json(folder, &format!("{TRAIN} --model random:tiny --steps 2 -o inner/base"));
    json(folder, &format!("{TRAIN} --model base --lora 2 --steps 1 -o tuned --save-dtype bf16"));
    let expected = json(folder, "score hello --model base --lora-adapter tuned")["hash"].clone();
    assert_eq!(json(&inner, "score hello --model ../tuned")["hash"], expected);
    json(&inner, "train --data ../data.txt --steps 2 -o ../tuned --resume");
    let weights = std::fs::read(folder.join("tuned/adapter_model.safetensors")).unwrap();
    assert!(String::from_utf8_lossy(&weights).contains("BF16"));

    assert_fails(
        folder,
        "merge --lora-adapter tuned -o base --overwrite",
        2,
        "folder of a training run",
    );
    std::fs::remove_file(folder.join("base/checkpoint.isobit")).unwrap();
    assert_fails(
        folder,
        "merge --lora-adapter tuned -o base --overwrite",
        2,
        "holds the adapter's base",
    );
    std::fs::rename(folder.join("base"), folder.join("moved")).unwrap();
    assert_fails(
        &inner,
        "score hello --model ../tuned",
        2,
        "other weights than the adapter was trained on",
    );
    json(folder, &format!("{TRAIN} --steps 3 -o tuned --resume --model moved --receipt run.json"));
    assert_ne!(json(folder, "score hello --model tuned")["hash"], expected);
    assert_eq!(json(folder, "verify run.json --result tuned")["holds"], true);
}

#[test]
fn validation_is_the_mean_loss_of_its_file_and_changes_no_bit() {
    let folder = folder();
    let folder = folder.path();
    std::fs::write(folder.join("held.txt"), "lazy_fox").unwrap();
    let start = format!("{TRAIN} --model random:tiny");
    // The data has 6 sequences, so 2.5 epochs are 5 steps.
    let expected = json(folder, &format!("{start} --steps 5 --cosine -o plain"));
    let summary = json(
        folder,
        &format!("{start} --epochs 2.5 --cosine -o tuned --validation held.txt --stats log"),
    );
    assert_eq!(summary["hash"], expected["hash"]);
    let points = summary["validation"].as_array().unwrap();
    assert_eq!(points.iter().map(|point| point["step"].clone()).collect::<Vec<_>>(), [2, 4, 5]);

    let loss = points[2]["loss"].as_f64().unwrap();
    let logprob = json(folder, "score lazy_fox --model tuned")["logprob"].as_f64().unwrap();
    assert_eq!((-logprob / 7.0) as f32, loss as f32);
    let log = std::fs::read_to_string(folder.join("log")).unwrap();
    let logged: Vec<bool> = log.lines().map(|line| line.contains("validation_loss")).collect();
    assert_eq!(logged, [false, true, false, true, true]);

    let output = run(
        folder,
        &format!("{TRAIN} --epochs 2.5 --cosine -o tuned --resume --validation held.txt"),
    );
    assert_eq!(String::from_utf8(output.stdout).unwrap().matches('○').count(), 4);
    assert_fails(folder, &format!("{TRAIN} --epochs 1 -o tuned --resume"), 2, "past --epochs 1");
    assert_fails(folder, &format!("{start} --epochs 0 -o x"), 2, "--epochs must be above 0");
    assert_fails(
        folder,
        &format!("{start} --steps 1 -o x --validation held.txt --stats held.txt"),
        2,
        "both",
    );
}

#[test]
fn the_executable_refuses_to_be_one_of_several_workers() {
    let folder = folder();
    let mut command =
        crate::command(folder.path(), &format!("{TRAIN} --model random:tiny --steps 1 -o tuned"));
    let output = command.env("WORLD_SIZE", "2").env("RANK", "1").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("torchrun -m isobit train"));
    assert!(output.status.code() == Some(2) && !folder.path().join("tuned").exists());
}
