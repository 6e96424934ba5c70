//! Ctrl-C, a closed pipe, a full disk and a folder that cannot be written.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

use crate::train::TINY;
use crate::{command, json, npy};

/// Each way to write files, into the folder `out`.
fn writers() -> Vec<String> {
    let model = "--model random:tiny";
    let mut lines = vec![
        format!("logits hello {model} -o out/logits.npy"),
        format!("generate hi {model} --max-tokens 60 --receipt out/receipt.json"),
        format!("generate hi {model} --max-tokens 2 --trace out/trace.json"),
        "op top_k wide.npy --set k=2000 -o out/values.npy -o out/indices.npy".into(),
        "conform --backend cpu --op relu --html out/report.html".into(),
        "export header -o out/new/folder".into(),
        format!("{TINY} --steps 1 -o out/tuned"),
    ];
    lines.extend(cfg!(feature = "cuda").then(|| format!("export ptx {model} -o out")));
    lines.extend(cfg!(feature = "ane").then(|| format!("export coreml {model} -o out/shards")));
    lines
}

fn folder() -> TempDir {
    let folder = crate::train::folder();
    std::fs::write(folder.path().join("wide.npy"), npy("<f4", false, "2000,", &[0; 8000])).unwrap();
    std::fs::create_dir(folder.path().join("out")).unwrap();
    for old in ["logits.npy", "values.npy", "report.html"] {
        std::fs::write(folder.path().join("out").join(old), "kept").unwrap();
    }
    folder
}

/// Every path below a folder, with the bytes of those that are files.
pub(crate) fn tree(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let with_children = |path: PathBuf| {
        let bytes = std::fs::read(&path).ok();
        tree(&path).into_iter().chain([(path, bytes)])
    };
    paths.flat_map(with_children).collect()
}

#[track_caller]
fn expect_error(line: &str, output: &Output, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    let last = stderr.lines().last().unwrap_or_default();
    assert!(
        output.status.code() == Some(2) && last.starts_with("error: ") && last.contains(words),
        "{line}: {}: {stderr}",
        output.status
    );
}

/// Writes fail past this size, as they do when a disk fills.
fn with_room_for(bytes: libc::rlim_t, mut command: Command) -> Output {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the hook makes one system call.
    unsafe {
        command.pre_exec(move || {
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
            Ok(())
        })
    };
    command.output().unwrap()
}

#[test]
fn a_full_disk_is_an_error_that_leaves_every_file_as_it_was() {
    let folder = folder();
    let before = tree(folder.path());
    for line in writers() {
        expect_error(&line, &with_room_for(1000, command(folder.path(), &line)), "too large");
        assert!(tree(folder.path()) == before, "{line}: {:?}", tree(folder.path()).keys());
    }
}

#[test]
fn a_full_disk_keeps_the_last_checkpoint_and_whole_lines_of_the_log() {
    let (folder, line) = (folder(), format!("{TINY} -o tuned --stats log"));
    json(folder.path(), &format!("{line} --steps 1"));
    let before = tree(&folder.path().join("tuned"));
    let resume = format!("{line} --steps 50 --resume");
    expect_error(&line, &with_room_for(4000, command(folder.path(), &resume)), "log: ");
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap();
    assert!(log.lines().count() > 1 && log.ends_with("}\n"), "{log}");
    expect_error(&line, &with_room_for(1 << 20, command(folder.path(), &resume)), "checkpoint");
    assert!(tree(&folder.path().join("tuned")) == before);
}

#[test]
fn a_folder_that_cannot_be_written_is_an_error_before_any_result() {
    const NOBODY: u32 = 65534;
    let folder = folder();
    let mode = |name, mode| {
        std::fs::set_permissions(folder.path().join(name), PermissionsExt::from_mode(mode)).unwrap()
    };
    // Root may write anywhere, so another user runs the command, from a place that they can reach.
    let is_root = folder.path().metadata().unwrap().uid() == 0;
    let program = folder.path().join("isobit");
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_isobit"))
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    for (name, bits) in [
        ("", 0o755),
        ("isobit", 0o755),
        ("wide.npy", 0o644),
        ("training.jsonl", 0o644),
        ("out", 0o555),
    ] {
        mode(name, bits);
    }
    let before = tree(&folder.path().join("out"));
    for line in writers() {
        let mut command = Command::new(&program);
        command.current_dir(folder.path()).args(line.split(' '));
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.output().unwrap();
        expect_error(&line, &output, "Permission denied");
        assert!(output.stdout.is_empty() && tree(&folder.path().join("out")) == before, "{line}");
    }
    mode("out", 0o755);
}

#[test]
fn a_closed_pipe_changes_no_exit_code_and_no_file() {
    let (heard, unheard) = (folder(), folder());
    let others = ["--help", "devices", "completions bash", "generate hi --model random:tiny"];
    for line in writers().into_iter().chain(others.map(String::from)) {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut closed = command(unheard.path(), &line);
        let status = closed.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert!(status.success(), "{line}: {status}");
        assert!(crate::run(heard.path(), &line).status.success());
    }
    let files = |folder: &TempDir| {
        let mut files = tree(folder.path());
        // A timeline holds times.
        files.remove(&folder.path().join("out/trace.json")).unwrap();
        files.into_values().collect::<Vec<_>>()
    };
    assert!(files(&heard) == files(&unheard));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_stdout_is_an_error() {
    for line in ["--help", "devices", "completions zsh", "generate hi --model random:tiny"] {
        let full = std::fs::File::create("/dev/full").unwrap();
        let output = command(Path::new("."), line).stdout(full).output().unwrap();
        expect_error(line, &output, "stdout: No space left");
    }
}

pub(crate) fn start(folder: &Path, line: &str) -> Child {
    let mut command = command(folder, line);
    // SAFETY: the hook makes one system call. A shell starts background jobs, and so perhaps us, with Ctrl-C ignored.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Sends a signal once `is_time` holds, and expects that to be what ends the command. Gives its stderr.
pub(crate) fn interrupt(mut child: Child, signal: i32, is_time: impl Fn() -> bool) -> String {
    while !is_time() {
        assert!(child.try_wait().unwrap().is_none(), "it ended too soon");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, signal) };
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.signal(), Some(signal), "{stderr}");
    stderr
}

#[test]
fn a_signal_removes_a_file_that_is_written_but_not_yet_in_place() {
    let folder = folder();
    assert!(Command::new("mkfifo").arg(folder.path().join("pipe")).status().unwrap().success());
    let out = folder.path().join("out");
    let before = tree(&out);
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // The second output waits for a reader that never comes.
        let child = start(folder.path(), "op top_k wide.npy --set k=9 -o out/values.npy -o pipe");
        interrupt(child, signal, || tree(&out).values().flatten().any(|bytes| bytes.len() > 4));
        assert!(tree(&out) == before, "{:?}", tree(&out).keys());
    }
}

fn has_logged(folder: &Path) -> bool {
    folder.join("log").metadata().is_ok_and(|log| log.len() > 0)
}

#[test]
fn ctrl_c_saves_a_checkpoint_that_goes_on_to_the_same_hash() {
    let folder = folder();
    let line = format!("{TINY} --steps 99999 --checkpoint-every 99999 -o stopped --stats log");
    let said = interrupt(start(folder.path(), &line), libc::SIGINT, || has_logged(folder.path()));
    let done = std::fs::read_to_string(folder.path().join("log")).unwrap().lines().count();
    assert!(said.contains(&format!("saved step {done} ")), "{said}");
    assert_eq!(tree(&folder.path().join("stopped")).len(), 1);

    let hash =
        |flags| json(folder.path(), &format!("{TINY} --steps {} {flags}", done + 2))["hash"].take();
    assert_eq!(hash("-o stopped --resume"), hash("-o whole"));
}

#[test]
fn ctrl_c_does_not_overwrite_an_earlier_run() {
    let folder = folder();
    json(folder.path(), &format!("{TINY} --steps 1 -o tuned"));
    let before = tree(&folder.path().join("tuned"));
    let line =
        format!("{TINY} --steps 99999 --checkpoint-every 99999 -o tuned --overwrite --stats log");
    interrupt(start(folder.path(), &line), libc::SIGINT, || has_logged(folder.path()));
    assert!(tree(&folder.path().join("tuned")) == before);
}

#[test]
fn ctrl_c_does_not_cut_short_the_last_checkpoint() {
    let (folder, line) = (folder(), format!("{TINY} --steps 1 -o tuned --receipt pipe"));
    // The receipt waits for a reader, so the run cannot end first.
    assert!(Command::new("mkfifo").arg(folder.path().join("pipe")).status().unwrap().success());
    let tuned = folder.path().join("tuned");
    let is_writing = || {
        tuned
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .any(|file| file.metadata().is_ok_and(|file| file.len() > 0))
    };
    interrupt(start(folder.path(), &line), libc::SIGINT, is_writing);
    assert!(isobit::train::Checkpoint::open(tuned.join("checkpoint.isobit")).is_ok());
}
