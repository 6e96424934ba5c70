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
