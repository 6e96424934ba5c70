//! What a program can learn from an error without reading its message.

use std::error::Error as _;
use std::io;

use isobit::models::{GenerateOptions, Model, ModelOptions, Receipt};
use isobit::train::{Checkpoint, Run, RunOptions};
use isobit::{Device, Error, ErrorKind, Reason, Result};

use crate::{cpu, prompt};

#[test]
fn a_long_prompt_and_a_bad_id_give_their_numbers_and_keep_their_kind() -> Result<()> {
    let model = Model::load_with("random:tiny", &cpu(), &ModelOptions::new().context(8))?;
    let error = model.conversation().complete(&prompt(9), &GenerateOptions::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(matches!(error.reason(), Some(Reason::ContextTooLong { tokens: 9, context: 8, .. })));

    let error = model.score(&[1, 300]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(matches!(error.reason(), Some(Reason::IndexOutOfRange { index: 300, .. })));
    Ok(())
}

#[test]
fn a_missing_file_and_a_damaged_one_are_told_apart() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    Model::load("random:tiny", &cpu())?.save(&model)?;
    let load = || Model::load(&model, &cpu()).unwrap_err();
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let file = model.join(name);
        let whole = std::fs::read(&file).unwrap();
        std::fs::write(&file, &whole[..whole.len() / 2]).unwrap();
        assert!(
            matches!(load().reason(), Some(Reason::BadFile { path, .. }) if *path == file),
            "{name}"
        );
        std::fs::remove_file(&file).unwrap();
        assert!(
            matches!(load().reason(), Some(Reason::FileNotFound { path, .. }) if *path == file),
            "{name}"
        );
        std::fs::write(&file, whole).unwrap();
    }

    let absent = folder.path().join("absent");
    for error in [Receipt::read(&absent).unwrap_err(), Checkpoint::open(&absent).unwrap_err()] {
        assert!(matches!(error.reason(), Some(Reason::FileNotFound { .. })), "{error}");
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound));
    }
    Ok(())
}

#[test]
fn a_run_says_that_its_folder_is_taken_or_that_it_is_not_the_checkpoints() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data.txt");
    std::fs::write(&data, "some words to learn").unwrap();
    let options = RunOptions::new(&data, folder.path().join("out"), 1)
        .model("random:tiny")
        .batch(1)
        .tokens(4);
    Run::train(&options, &cpu())?;

    let reason = |options: &RunOptions| Run::open(options, &cpu()).unwrap_err().reason().cloned();
    assert!(matches!(reason(&options), Some(Reason::AlreadyExists { .. })));
    assert_eq!(reason(&options.clone().resume().batch(2)), Some(Reason::CheckpointMismatch));
    std::fs::write(&data, "other words to learn").unwrap();
    assert_eq!(reason(&options.resume()), Some(Reason::CheckpointMismatch));
    Ok(())
}

#[test]
fn added_context_keeps_the_reason_and_the_source() {
    let error = Error::out_of_memory(8).with_source(io::Error::other("cause"));
    let error = error.about("step 3").with_remedy("use a smaller batch").in_file("x".as_ref());
    assert_eq!(
        error.to_string(),
        "x: step 3: out of memory: cannot allocate 8 bytes; use a smaller batch"
    );
    assert_eq!(error.kind(), ErrorKind::Device);
    assert_eq!(error.reason(), Some(&Reason::OutOfMemory));
    assert_eq!(error.source().unwrap().to_string(), "cause");
}

#[test]
fn the_list_of_devices_says_why_one_is_unavailable() -> Result<()> {
    let devices: Vec<_> =
        Device::list()?.into_iter().filter(|device| device.backend == "cpu").collect();
    assert_eq!(devices.iter().filter(|device| device.is_default).count(), 1);
    // No processor has both AVX2 and NEON.
    assert!(devices.iter().any(|device| device.info.is_err()));
    for device in devices {
        assert!(device.is_exact);
        match device.info {
            Ok(_) => drop(Device::open_with("cpu", &device.options)?),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable),
        }
    }
    Ok(())
}
