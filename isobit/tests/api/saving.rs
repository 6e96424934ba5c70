//! Saving a model over another, and weights that change under a loaded one.

use std::collections::BTreeSet;
use std::path::Path;

use isobit::Result;
use isobit::models::Model;
use serde_json::json;

use crate::folders::{Folder, safetensors};
use crate::{assert_error, cpu};

fn names(folder: &Path) -> BTreeSet<String> {
    let entries = folder.read_dir().unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn saving_over_a_sharded_model_removes_its_shards_and_no_other_file() -> Result<()> {
    let folder = Folder::new();
    let root = folder.root.path();
    std::fs::rename(root.join("model.safetensors"), root.join("1.safetensors")).unwrap();
    let shards: serde_json::Map<_, _> =
        folder.tensors.keys().map(|name| (name.clone(), "1.safetensors".into())).collect();
    folder.write("model.safetensors.index.json", json!({ "weight_map": shards }).to_string());
    folder.write("2.safetensors", "mine");
    folder.write("notes.txt", "mine");
    let expected =
        ["2.safetensors", "config.json", "model.safetensors", "notes.txt", "tokenizer.json"];

    let model = folder.load(json!({}))?;
    model.save(root)?;
    assert_eq!(Vec::from_iter(names(root)), expected);
    assert_eq!(Model::load(root, &cpu())?.logits(&[1, 2], 2)?, model.logits(&[1, 2], 2)?);

    let index = json!({ "weight_map": { "a": "notes.txt", "b": "model.safetensors" } });
    folder.write("model.safetensors.index.json", index.to_string());
    model.save(root)?;
    assert_eq!(Vec::from_iter(names(root)), expected);
    Ok(())
}

#[test]
#[cfg(unix)]
fn weights_that_are_written_into_are_an_error_and_those_that_are_replaced_are_not() -> Result<()> {
    let folder = Folder::new();
    let weights = folder.root.path().join("model.safetensors");
    let aside = folder.root.path().join("aside");
    let whole = safetensors(folder.tensors.iter(), 0);
    let mut other = whole.clone();
    other[whole.len() - 2] ^= 1;
    let load = || {
        folder.write("model.safetensors", &whole);
        // File times may move only once in a tick of the system's clock.
        std::thread::sleep(std::time::Duration::from_millis(30));
        folder.load(json!({}))
    };
    let expected = load()?.logits(&[1, 2], 2)?;

    let model = load()?;
    let modified = weights.metadata().unwrap().modified().unwrap();
    folder.write("model.safetensors", &other);
    std::fs::File::open(&weights).unwrap().set_modified(modified).unwrap();
    assert_error(model.trainable(), "the file changed");
    assert_error(model.save(folder.root.path()), "the file changed");

    let model = load()?;
    std::fs::rename(&weights, &aside).unwrap();
    folder.write("model.safetensors", &other);
    assert_eq!(model.trainable()?.logits(&[1, 2], 2)?, expected);
    std::fs::remove_file(&aside).unwrap();
    assert_eq!(model.trainable()?.logits(&[1, 2], 2)?, expected);
    Ok(())
}
