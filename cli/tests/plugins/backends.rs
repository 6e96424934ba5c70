//! Whole backends, in Rust and in C.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};

use crate::{Folder, NEG, rows};

/// Cargo builds the example beside this test.
fn vault() -> Folder {
    let (folder, name) = (Folder::new(), format!("{DLL_PREFIX}isobit_example_backend{DLL_SUFFIX}"));
    std::os::unix::fs::symlink(
        std::env::current_exe().unwrap().with_file_name(name),
        folder.0.path().join("plugin.so"),
    )
    .unwrap();
    folder
}

#[test]
fn the_rust_example_gives_cpus_hash() {
    let (folder, line) = (
        vault(),
        "generate hello --model random:tiny --temperature 0.8 --top-p 0.9 --max-tokens 12",
    );
    let [ours, theirs] = ["vault-demo --option memory=512", "cpu"]
        .map(|backend| folder.json(&format!("{line} --backend {backend}"), 0));
    assert!(ours["hash"].is_string() && ours["hash"] == theirs["hash"]);
    folder.expect_error(
        &format!("{line} --plugin plugin.so --backend vault-demo --option size=1"),
        "there is no option `size`",
    );
    for line in [line, "conform --backend cpu", "diff --model random:tiny --against reference"] {
        folder.expect_error(
            &format!("{line} --plugin plugin.so --option memory=512"),
            "--option memory is for a plug-in's backend",
        );
    }
    Folder::with(crate::FAULTY, &[]).expect_error(
        "conform --op neg --sample --plugin plugin.so --option memory=512",
        "--option memory is for a plug-in's backend",
    );
    folder
        .expect_error(&format!("{line} --backend vault-demo"), "there is no backend `vault-demo`");
}

#[test]
fn a_c_backend_has_devices_late_completion_errors_times_and_a_meter() {
    let folder = Folder::with("tests/plugins/later.c", &[]);
    let (_, listed, _) = folder.run("devices --plugin plugin.so");
    assert!(
        listed.contains("later --option fan=on exact        a card (default)")
            && listed.contains("with a fan"),
        "{listed}"
    );
    assert!(listed.contains("unavailable  later: no such card"), "{listed}");

    let report = folder.json("conform --backend later --kernel later/neg", 0);
    assert_eq!(
        (&rows(&report, "neg")[0]["status"], &report["skipped"]),
        (&"passed".into(), &1.into())
    );
    let failure = &folder.json("conform --backend later --kernel later/neg --option fan=off", 1)["results"]
        [0]["failure"];
    assert!(
        failure["detail"] == "the fan has stopped"
            && failure["replay"].as_str().unwrap().contains("--option fan=off"),
        "{failure}"
    );
    folder.expect_error(
        "bench --op abs --shape 8 --backend later --plugin plugin.so",
        "later (a card) has no kernel for abs",
    );

    let bench = folder.json(
        &NEG.replace(
            "--no-energy --shape",
            "--shape 8 --backend later --trace t.json --seconds 0.5",
        ),
        0,
    );
    let energy = &bench["results"][0]["energy"];
    let watts =
        energy["parts"][1]["joules"].as_f64().unwrap() / energy["seconds"].as_f64().unwrap();
    assert!(energy["parts"][1]["source"] == "measured" && (watts - 7.0).abs() < 0.7, "{energy}");
    assert!(
        std::fs::read_to_string(folder.0.path().join("t.json")).unwrap().contains("\"dur\":123.0")
    );
}
