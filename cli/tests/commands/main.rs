//! The command as a script sees it.

mod adapters;
#[path = "../../../isobit/tests/api/encoder_folder.rs"]
mod encoder_folder;
mod endings;
mod energy;
mod help;
mod kills;
mod limits;
mod onnx;
#[path = "../../../isobit/tests/api/onnx_file.rs"]
mod onnx_file;
mod paths;
mod prompts;
mod receipts;
mod released;
mod runs;
#[cfg(feature = "server")]
mod schemas;
#[cfg(feature = "server")]
mod serve;
mod stale;
mod texts;
mod train;

use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_isobit"));
    command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", folder);
    command.args(line.split(' ').map(|word| word.trim_matches('"')));
    command
}

fn run(folder: &Path, line: &str) -> Output {
    command(folder, line).output().unwrap()
}

fn json(folder: &Path, line: &str) -> Value {
    let output = run(folder, &format!("{line} --json"));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn npy(descr: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!(
        "{{'descr': '{descr}', 'fortran_order': {}, 'shape': ({shape}), }}\n",
        if fortran { "True" } else { "False" }
    );
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn matrix() -> Vec<u8> {
    npy("<f4", false, "2, 3", [1f32, 2.0, 3.0, 4.0, 5.0, 6.0].map(f32::to_le_bytes).as_flattened())
}

#[test]
fn both_backends_give_the_committed_model_hashes() {
    let folder = tempfile::tempdir().unwrap();
    for (hash, line) in include_str!("../../../conformance/released/v1/model-hashes.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_once(' ').unwrap())
    {
        for device in ["--backend reference", "--isa scalar --threads 3", "--backend cpu"] {
            assert_eq!(
                json(folder.path(), &format!("{line} {device}"))["hash"],
                hash,
                "{line} {device}"
            );
        }
    }
}

#[test]
fn generate_streams_text_to_stdout_and_speed_and_hash_to_stderr() {
    let (folder, line) =
        (tempfile::tempdir().unwrap(), "generate hi --model random:tiny --max-tokens 9");
    let (object, output) = (json(folder.path(), line), run(folder.path(), line));
    assert_eq!(
        (&object["prompt_tokens"], object["tokens"].as_array().unwrap().len()),
        (&json!([104, 105]), 9)
    );
    assert_eq!(object["logprobs"].as_array().unwrap().len(), 9);
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("{}\n", object["text"].as_str().unwrap())
    );
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        stderr.contains("tokens/s") && stderr.contains(object["hash"].as_str().unwrap()),
        "{stderr}"
    );
    assert_eq!(json(folder.path(), &format!("{line} --no-hash"))["hash"], Value::Null);
}

#[test]
fn a_closed_pipe_ends_generation_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(Path::new("."), "generate hi --model random:tiny")
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}

#[test]
fn op_reads_any_order_endianness_and_width_alike() {
    let folder = tempfile::tempdir().unwrap();
    let sum = |file: Vec<u8>| {
        std::fs::write(folder.path().join("x.npy"), file).unwrap();
        json(folder.path(), "op sum x.npy --set axis=0 -o y.npy");
        let written = std::fs::read(folder.path().join("y.npy")).unwrap();
        written[written.len() - 12..].to_vec()
    };
    let expected = [5f32, 7.0, 9.0].map(f32::to_le_bytes);
    assert_eq!(sum(matrix()), expected.as_flattened());
    assert_eq!(
        sum(npy(
            ">f8",
            true,
            "2, 3",
            [1f64, 4.0, 2.0, 5.0, 3.0, 6.0].map(f64::to_be_bytes).as_flattened()
        )),
        expected.as_flattened()
    );
    let integers =
        npy("<i8", false, "2, 3", [1i64, 2, 3, 4, 5, 6].map(i64::to_le_bytes).as_flattened());
    assert_eq!(sum(integers), [5i32, 7, 9].map(i32::to_le_bytes).as_flattened());
    assert_eq!(json(folder.path(), "op cumsum y.npy -o y.npy")["outputs"][0]["shape"], json!([3]));
}

#[test]
fn bad_input_is_a_clear_error_with_exit_code_2_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("x.npy", matrix()),
        ("cut.npy", matrix()[..matrix().len() - 1].to_vec()),
        ("huge.npy", npy("<f4", false, "4294967296, 4294967296", &[])),
        ("ids.npy", npy("<i8", false, "1,", &2i64.to_le_bytes())),
        ("wide.npy", npy("<i8", false, "1,", &i64::MAX.to_le_bytes())),
        ("out.npy", b"kept".to_vec()),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    for (line, message) in [
        ("op matmul x.npy x.npy -o out.npy", "matmul: inner sizes differ, [2, 3] × [2, 3]"),
        ("op gather x.npy ids.npy -o out.npy", "index 2 is out of range -2 to 1"),
        ("op exp missing.npy -o out.npy", "missing.npy: "),
        ("op exp cut.npy -o out.npy", "cut.npy: is cut off"),
        ("op exp huge.npy -o out.npy", "is too large"),
        ("op neg wide.npy -o out.npy", "does not fit in i32"),
        ("op sum x.npy --set axis=last -o out.npy", "`axis` takes integers"),
        ("op top_k x.npy --set k=1 -o out.npy", "one -o for each output"),
        ("op expm1 x.npy -o out.npy", "there is no op `expm1`"),
        ("op exp x.npy -o nowhere/out.npy", "nowhere/out.npy: its folder does not exist"),
        ("op top_k x.npy --set k=1 -o out.npy -o out.npy", "is given for two outputs"),
        (
            "logits --model random:tiny --tokens 1,256 -o out.npy",
            "token id 256 is out of range 0 to 255",
        ),
        ("logits --model random:tiny --tokens -1 -o out.npy", "`-1` is not a token id"),
        ("logits --model random:tiny --tokens \"\" -o out.npy", "the prompt is empty"),
        ("generate \"\" --model random:tiny", "the prompt is empty"),
        (
            "generate abcde --model random:tiny --context 4",
            "the prompt has 5 tokens, but the context holds 4",
        ),
        ("generate a --model random:tiny --top-p 0", "top-p must be above 0"),
        ("generate a --model ./nowhere", "there is no such folder"),
        ("generate a --model .", "config.json: is missing"),
        ("generate a --model owner/name", "HF_HUB_OFFLINE"),
        ("generate a --backend tpu", "there is no backend `tpu`"),
        ("conform --backend tpu", "there is no backend `tpu`"),
        (
            if cfg!(target_arch = "aarch64") { "conform --isa avx2" } else { "conform --isa neon" },
            "this processor lacks",
        ),
        ("conform --op expm1", "there is no op `expm1`"),
        ("conform --case nothing", "there is no case `nothing`"),
        ("bench --model random:tiny --prefill 9000", "do not fit the context"),
        ("bench --model random:tiny --prefill 8 --depth 9000", "do not fit the context"),
        ("bench --model random:tiny --batch 0", "from 1 to 256 prompts"),
    ] {
        let output = run(folder.path(), line);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(message) && output.stdout.is_empty(),
            "{line}: {stderr}"
        );
    }
    assert_eq!(std::fs::read(folder.path().join("out.npy")).unwrap(), b"kept");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), files.len());
}

#[test]
fn no_damaged_npy_file_causes_a_panic() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), isobit::Random::new(0, 0));
    for _ in 0..200 {
        let mut file = matrix();
        let place = random.below(file.len() - 24);
        file[place] = b"0129,()'{}<>|fibUSO-\xff\x00"[random.below(22)];
        std::fs::write(folder.path().join("x.npy"), &file).unwrap();
        let code = run(folder.path(), "op copy x.npy -o y.npy").status.code();
        assert!(matches!(code, Some(0 | 2)), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn conform_diff_devices_and_bench_report_in_json() {
    let folder = tempfile::tempdir().unwrap();
    let report = json(
        folder.path(),
        "conform --backend cpu --isa scalar --op silu --junit r.xml --html r.html",
    );
    assert_eq!([&report["passed"], &report["failed"], &report["skipped"]], [2, 0, 0]);
    assert_eq!(
        (&report["results"][0]["name"], &report["results"][0]["device"]),
        (&json!("silu"), &json!("cpu scalar"))
    );
    assert!(
        ["r.xml", "r.html"].iter().all(|file| std::fs::read_to_string(folder.path().join(file))
            .unwrap()
            .contains("silu"))
    );
    assert_eq!(
        json(
            folder.path(),
            "conform --backend cpu --isa scalar --kernel cpu/sum --case sum/f32/2x77/tiny"
        )["results"][0]["cases"],
        1
    );

    assert_eq!(
        json(folder.path(), "diff --model random:tiny --backend cpu --against reference")["same"],
        true
    );
    let devices = json(folder.path(), "devices");
    assert!(
        devices
            .as_array()
            .unwrap()
            .iter()
            .all(|device| (device["available"] == true) == device["reason"].is_null())
    );
    let speeds = json(folder.path(), "bench --model random:tiny --prefill 8 --decode 4");
    assert!(
        ["prefill_tok_s", "decode_tok_s"].iter().all(|key| speeds[key].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn bench_times_only_the_tokens_after_its_depth_and_decodes_prompts_together() {
    let folder = tempfile::tempdir().unwrap();
    let line =
        "bench --model random:tiny --prefill 5 --decode 4 --depth 20 --batch 3 --trace t.json";
    assert!(json(folder.path(), line)["decode_tok_s"].as_f64().unwrap() > 0.0);
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let calls = events.filter(|event| event["args"]["label"] == "layer 0 feed-forward");
    let norms = calls.filter_map(|event| event["args"]["call"].as_str()?.strip_prefix("rms_norm"));
    let rows: Vec<_> = norms.map(|call| call.split(['[', ',']).nth(1).unwrap()).collect();
    assert_eq!(rows, ["5", "3", "3", "3", "3"]);
}
