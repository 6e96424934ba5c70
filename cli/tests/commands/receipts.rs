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
fn a_hub_receipt_holds_after_the_branch_has_moved() {
    let folder = folder();
    let repository = folder.path().join("models--owner--name");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/released/v1/model");
    let put = |path: String, bytes: &[u8]| {
        let path = repository.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    };
    let old = "a".repeat(40);
    let new = "b".repeat(40);
    for commit in [&old, &new] {
        let mut files = serde_json::Map::new();
        for entry in source.read_dir().unwrap() {
            let file = entry.unwrap().file_name().into_string().unwrap();
            put(format!("snapshots/{commit}/{file}"), &std::fs::read(source.join(&file)).unwrap());
            files.insert(file, json!({}));
        }
        let tree = json!({"format_version": 1, "files": files});
        put(format!("trees/{commit}.json"), tree.to_string().as_bytes());
    }
    put(format!("snapshots/{new}/chat_template.jinja"), b"another template");
    put("refs/v1".into(), old.as_bytes());
    put("refs/main".into(), new.as_bytes());

    json(folder.path(), "generate hi --model owner/name@v1 --max-tokens 2 --receipt r.json");
    let path = folder.path().join("r.json");
    let receipt: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert_eq!(receipt["model"]["name"], "owner/name");
    assert_eq!(receipt["model"]["revision"], old);
    assert_eq!(isobit::models::Receipt::read(&path).unwrap().model(), format!("owner/name@{old}"));
    assert_eq!(json(folder.path(), "verify r.json")["holds"], true);
    assert_eq!(json(folder.path(), "verify r.json --model owner/name")["holds"], true);
    expect_exit(folder.path(), "verify r.json --model owner/name@main", 1, "");

    // A copy at the path that the id spells is used without the hub.
    std::fs::create_dir(folder.path().join("owner")).unwrap();
    let copy = folder.path().join("owner/name");
    std::fs::rename(repository.join("snapshots").join(&old), copy).unwrap();
    assert_eq!(json(folder.path(), "verify r.json")["holds"], true);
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
