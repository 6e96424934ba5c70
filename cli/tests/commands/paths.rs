//! Paths for output that could lose something.

use crate::train::{TINY, expect_exit, folder};
use crate::{command, json};

#[test]
fn an_output_may_not_replace_the_model_or_the_checkpoint_and_a_refused_run_keeps_its_log() {
    let folder = folder();
    json(folder.path(), &format!("{TINY} --steps 1 -o m --stats log"));
    std::fs::rename(folder.path().join("m/checkpoint.isobit"), folder.path().join("saved"))
        .unwrap();
    for (line, words) in [
        ("generate hi --model m --trace m/config.json".into(), "is part of --model"),
        ("logits hi --model m -o ./m/model.safetensors".into(), "is part of --model"),
        (
            format!("{TINY} --steps 2 -o n --resume saved --trace saved"),
            "both --resume and --trace",
        ),
        (format!("{TINY} --steps 2 -o n --stats log --overwrite --trace no/t"), "does not exist"),
    ] {
        expect_exit(folder.path(), &line, 2, words);
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("log")).unwrap().lines().count(), 1);
    json(folder.path(), "logits hi --model m -o m/logits.npy");
}

#[test]
#[cfg(target_os = "linux")]
fn a_link_is_followed_and_stdout_is_added_to_even_when_it_is_a_file() {
    let (folder, line) =
        (folder(), "generate hi --model random:tiny --max-tokens 1 --json --receipt");
    let at = |name| folder.path().join(name);
    std::os::unix::fs::symlink("new", at("link")).unwrap();
    assert!(crate::run(folder.path(), &format!("{line} link")).status.success());
    assert!(at("link").is_symlink());

    std::fs::write(at("log"), "before\n").unwrap();
    let log = std::fs::File::options().append(true).open(at("log")).unwrap();
    assert!(
        command(folder.path(), &format!("{line} /dev/stdout"))
            .stdout(log)
            .status()
            .unwrap()
            .success()
    );
    let [receipt, log] = ["new", "log"].map(|name| std::fs::read_to_string(at(name)).unwrap());
    assert!(log.starts_with(&format!("before\n{receipt}{{")), "{log}");
}

#[test]
fn processes_that_write_one_path_do_not_disturb_each_other() {
    let folder = folder();
    std::fs::write(folder.path().join("x.npy"), crate::matrix()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope
                .spawn(|| (0..50).for_each(|_| drop(json(folder.path(), "op neg x.npy -o y.npy"))));
        }
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
#[cfg(unix)]
fn no_output_replaces_a_checkpoint_or_a_models_file_by_any_name_or_link() {
    let folder = folder();
    let at = |name: &str| folder.path().join(name);
    json(folder.path(), &format!("{TINY} --steps 1 -o m"));
    std::fs::write(at("x.npy"), crate::matrix()).unwrap();
    std::fs::write(at("small.bin"), b"GGUF\x03\0\0\0").unwrap();
    std::fs::copy(at("m/checkpoint.isobit"), at("backup")).unwrap();
    std::fs::copy(at("m/model.safetensors"), at("weights")).unwrap();
    std::fs::create_dir(at("m/additional_chat_templates")).unwrap();
    std::fs::rename(at("m/tokenizer.json"), at("blob")).unwrap();
    for (target, link) in
        [("backup", "link"), ("m/config.json", "c"), ("../blob", "m/tokenizer.json")]
    {
        std::os::unix::fs::symlink(target, at(link)).unwrap();
    }
    let before = crate::endings::tree(folder.path());
    let train = format!("{TINY} --steps 1 -o new --overwrite");
    for line in [
        "op neg x.npy -o",
        "logits hi --model random:tiny -o",
        "generate hi --model random:tiny --trace",
        "generate hi --model random:tiny --receipt",
        "bench --model random:tiny --trace",
        "bench --op neg --shape 4 --trace",
        "conform --backend cpu --op neg --junit",
        "conform --backend cpu --op neg --html",
        "energy --fit",
        &format!("{train} --stats"),
        &format!("{train} --trace"),
        &format!("{train} --receipt"),
    ] {
        for (path, words) in [
            ("m/checkpoint.isobit", "is a checkpoint"),
            ("backup", "is a checkpoint"),
            ("link", "is a checkpoint"),
            ("weights", "a model's weights"),
            ("small.bin", "a GGUF model"),
            ("c", "a model"),
            ("m/tokenizer.json", "a model"),
            ("m/merges.txt", "a model"),
            ("m/additional_chat_templates/tool_use.jinja", "a model"),
        ] {
            expect_exit(folder.path(), &format!("{line} {path}"), 2, words);
        }
    }
    expect_exit(folder.path(), "logits hi --model m -o blob", 2, "is part of --model");
    assert!(crate::endings::tree(folder.path()) == before);
    json(folder.path(), "op neg x.npy -o config.json");

    std::fs::hard_link(at("m/config.json"), at("log")).unwrap();
    json(folder.path(), &format!("{train} --stats log"));
    assert!(std::fs::read(at("m/config.json")).ok() == before[&at("m/config.json")]);
}
