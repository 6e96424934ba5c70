//! Saving a run, and going on with it.

use std::path::Path;

use isobit::models::ModelOptions;
use isobit::train::{Checkpoint, Clip, Optimizer, TrainOptions, Trainer};
use isobit::{Device, Random, Result};
use serde_json::json;

use crate::folders::Folder;
use crate::training::batch;
use crate::{assert_error, cpu};

fn advance(trainer: &mut Trainer, to: u32) -> Result<()> {
    for step in trainer.losses().len() as u32..to {
        trainer.step(&batch(trainer.model(), step, &[9, 4]))?;
    }
    Ok(())
}

fn saved(path: &Path) -> Result<Trainer> {
    let optimizer = Optimizer::adamw(0.013).clip(Clip::Auto).warmup(2).cosine(9, 0.1);
    let options = TrainOptions::new().batch(2).tokens(8).optimizer(optimizer);
    let mut trainer = Trainer::new(&Folder::new().load(json!({}))?, &options)?;
    advance(&mut trainer, 4)?;
    trainer.save_checkpoint(path, &[("place", "page 4")])?;
    Ok(trainer)
}

fn resume(path: &Path, device: &Device) -> Result<Trainer> {
    let checkpoint = Checkpoint::open(path)?;
    Trainer::resume(&checkpoint, device, &ModelOptions::new(), &checkpoint.options().group(1))
}

#[test]
fn a_run_on_a_config_that_the_first_release_misread_resumes_only_if_it_is_a_later_one() -> Result<()>
{
    let rope =
        json!({ "rope_scaling": { "type": "default" }, "rope_parameters": { "rope_theta": 50 } });
    let folder = Folder::new();
    let path = folder.root.path().join("c");
    let options = TrainOptions::new().tokens(4);
    Trainer::new(&folder.load(rope)?, &options)?.save_checkpoint(&path, &[])?;
    let resume =
        || Trainer::resume(&Checkpoint::open(&path)?, &cpu(), &Default::default(), &options);
    resume()?;

    // The first release wrote the same file without this note. Its header starts with the hash of the rest.
    let mut bytes = std::fs::read(&path).unwrap();
    let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header = String::from_utf8(bytes[8..end].to_vec())
        .unwrap()
        .replace("isobit.config", "isobit.xxxxxx");
    let parsed: serde_json::Value = serde_json::from_str(&header).unwrap();
    let (hash, text) =
        parsed["__metadata__"]["isobit.checkpoint"].as_str().unwrap().split_once(' ').unwrap();
    bytes[8..end].copy_from_slice(
        header.replace(hash, &blake3::hash(text.as_bytes()).to_string()).as_bytes(),
    );
    std::fs::write(&path, bytes).unwrap();
    assert_error(resume(), "misread the model: it took `rope_theta`");
    Ok(())
}

#[test]
fn a_run_resumes_on_another_backend_without_its_model_folder() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let mut whole = saved(&path)?;
    let mut resumed = resume(&path, &Device::open("reference")?)?;
    advance(&mut whole, 12)?;
    advance(&mut resumed, 12)?;
    assert_eq!((whole.hash()?, whole.losses()), (resumed.hash()?, resumed.losses()));

    let checkpoint = Checkpoint::open(&path)?;
    assert_eq!(checkpoint.note("place"), Some("page 4"));
    let options = checkpoint.options();
    let with = |options| Trainer::resume(&checkpoint, &cpu(), &ModelOptions::new(), &options);
    assert_error(
        with(options.clone().batch(3)),
        "the run has `batch` 2, so it cannot resume with 3",
    );
    assert_error(
        with(options.clone().optimizer(options.get_optimizer().clone().rate(0.5))),
        "`rate` 0.013",
    );
    assert_error(with(options.loss(|_, forward| Ok(forward.logprobs))), "`custom_loss` false");
    Ok(())
}

#[test]
fn a_damaged_checkpoint_is_refused_or_the_damage_does_not_matter() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut random = Random::new(3, 0);
    let path = folder.path().join("run");
    let hash = saved(&path)?.hash()?;
    let whole = std::fs::read(&path).unwrap();
    let mut refused = 0;
    for round in 0..200 {
        let mut bytes = whole.clone();
        let place = random.below(whole.len());
        if round % 10 == 0 {
            bytes.truncate(place)
        } else {
            bytes[place] ^= 1 << random.below(8)
        }
        std::fs::write(&path, bytes).unwrap();
        match resume(&path, &cpu()) {
            Ok(trainer) => assert_eq!(trainer.hash()?, hash),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 190);
    Ok(())
}

#[test]
fn a_model_file_is_not_taken_for_a_checkpoint_and_abandoned_staged_files_are_removed() -> Result<()>
{
    let folder = tempfile::tempdir().unwrap();
    let staged = folder.path().join(".run.abc123.partial");
    std::fs::write(&staged, "half").unwrap();
    saved(&folder.path().join("run"))?.model().save(folder.path())?;
    assert!(!staged.exists());
    assert_error(
        Checkpoint::open(folder.path().join("model.safetensors")),
        "is not an isobit checkpoint",
    );
    Ok(())
}

#[test]
fn a_checkpoint_opens_with_the_header_of_a_run_of_millions_of_steps() -> Result<()> {
    const HEADER: usize = 100_000_008;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let hash = saved(&path)?.hash()?;
    let whole = std::fs::read(&path).unwrap();
    let len = u64::from_le_bytes(whole[..8].try_into().unwrap()) as usize;
    let (header, data) = whole[8..].split_at(len);
    let padding = vec![b' '; HEADER - len];
    std::fs::write(&path, [&(HEADER as u64).to_le_bytes(), header, &padding, data].concat())
        .unwrap();
    assert_eq!(resume(&path, &cpu())?.hash()?, hash);
    Ok(())
}

#[test]
fn a_policy_gradients_clip_range_is_kept_and_compared() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.isobit");
    let options = TrainOptions::new().tokens(4).clipped_policy_gradient(0.2, f32::INFINITY)?;
    Trainer::new(&isobit::models::Model::load("random:tiny", &cpu())?, &options)?
        .save_checkpoint(&path, &[])?;
    let checkpoint = Checkpoint::open(&path)?;
    let resume = |options| Trainer::resume(&checkpoint, &cpu(), &ModelOptions::new(), &options);
    assert!(resume(checkpoint.options())?.options().has_custom_loss());
    assert_error(resume(options.clipped_policy_gradient(0.2, 0.3)?), "`clip_range` \"0.2 inf\"");
    Ok(())
}

#[test]
fn a_checkpoint_replaces_only_another_and_is_found_by_its_folder() -> Result<()> {
    let folder = Folder::new();
    let root = folder.root.path();
    folder.write("notes.txt", "mine");
    folder.write("checkpoint.isobit", "");
    let mut trainer = saved(&root.join("checkpoint.isobit"))?;
    for name in ["model.safetensors", "tokenizer.json", "notes.txt"] {
        assert_error(
            trainer.save_checkpoint(root.join(name), &[]),
            "exists and is not a checkpoint",
        );
    }
    assert_error(trainer.save_checkpoint(root.join("chat_template.jinja"), &[]), "part of a model");

    trainer.save_checkpoint(root.join("step4.safetensors"), &[])?;

    advance(&mut trainer, 5)?;
    let hash = trainer.save_checkpoint(root.join("checkpoint.isobit"), &[])?;
    assert_eq!(resume(root, &cpu())?.hash()?, hash);
    Ok(())
}
