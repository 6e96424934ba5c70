//! `conform --export` and `--judge`, for kernels that are no plug-in at all.

use std::path::PathBuf;

use isobit::Tensor;
use isobit::formats::npy;
use serde_json::Value;

use crate::{Folder, rows};

/// A folder `v` of vectors, answered with the expected outputs.
struct Vectors {
    folder: Folder,
    cases: Vec<Value>,
}

impl Vectors {
    fn new(selection: &str) -> Self {
        let folder = Folder::new();
        let (code, _, stderr) = folder.run(&format!("conform --export v {selection}"));
        assert_eq!(code, 0, "{stderr}");
        let text = std::fs::read_to_string(folder.0.path().join("v/manifest.json")).unwrap();
        let cases =
            serde_json::from_str::<Value>(&text).unwrap()["cases"].as_array().unwrap().clone();
        let vectors = Self { folder, cases };
        for output in vectors.cases.iter().flat_map(|case| case["outputs"].as_array().unwrap()) {
            std::fs::copy(vectors.path(&output["expected"]), vectors.path(&output["file"]))
                .unwrap();
        }
        vectors
    }

    fn path(&self, name: &Value) -> PathBuf {
        self.folder.0.path().join("v").join(name.as_str().unwrap())
    }

    fn output(&self, case: usize) -> PathBuf {
        self.path(&self.cases[case]["outputs"][0]["file"])
    }

    fn change_output(&self, case: usize, change: fn(f32) -> f32) {
        let tensor = npy::read(self.output(case)).unwrap();
        let values: Vec<f32> = tensor.values().unwrap().iter().copied().map(change).collect();
        npy::write(self.output(case), &Tensor::new(tensor.shape(), &values).unwrap()).unwrap();
    }

    #[track_caller]
    fn judge(&self, flags: &str, expected: i32) -> Value {
        let (code, stdout, stderr) =
            self.folder.run(format!("conform --judge v --json {flags}").trim());
        assert_eq!(code, expected, "{stdout}{stderr}");
        serde_json::from_str(&stdout).unwrap()
    }
}

#[test]
fn every_type_and_attribute_survives_the_files() {
    let ops = ["attention", "cast", "gather", "top_k", "transpose", "chain", "rms_norm", "adamw"];
    let vectors = Vectors::new(&format!("--sample --op {}", ops.join(" --op ")));
    let report = vectors.judge("", 0);
    assert_eq!(report["passed"], ops.len());
    let judged: u64 = ops.iter().map(|op| rows(&report, op)[0]["cases"].as_u64().unwrap()).sum();
    assert_eq!(judged as usize, vectors.cases.len());
}

#[test]
fn an_answer_is_graded_as_exact_or_within_its_precision() {
    let vectors = Vectors::new(
        "--op matmul --shape 140x300 --shape 270x300:bf16:constant --set transpose_b=true",
    );
    vectors.change_output(0, f32::next_up);
    let exact = vectors.judge("", 1);
    let failure = &rows(&exact, "matmul")[0]["failure"];
    assert!(failure["detail"].as_str().unwrap().ends_with("1 ULP apart"), "{failure}");
    assert_eq!(
        vectors.folder.run(failure["replay"].as_str().unwrap().strip_prefix("isobit ").unwrap()).0,
        1
    );
    assert_eq!(rows(&vectors.judge("--precision f32", 0), "matmul")[0]["precision"], "f32,f32,f32");

    vectors.change_output(0, |value| value + 0.5);
    assert_eq!(
        rows(&vectors.judge("--precision f32", 1), "matmul")[0]["failure"]["check"],
        "bound"
    );
    vectors.judge("--precision bf16,bf16,f32,flush --case matmul/call/0/ordinary", 0);
}

#[test]
fn a_small_value_that_is_wrong_is_not_hidden_by_the_rounding_of_large_ones() {
    let vectors = Vectors::new("--op matmul --shape 300x128 --shape 128x300:constant --thorough");
    let rows_case =
        vectors.cases.iter().position(|case| case["name"] == "matmul/call/0/rows").unwrap();
    vectors.change_output(rows_case, |value| match value.abs() {
        1e15..1e30 => value.next_up(),
        1e-30..1e-15 => 1000.0,
        _ => value,
    });
    let report = vectors.judge("--precision f32 --case matmul/call/0/rows", 1);
    assert_eq!(rows(&report, "matmul")[0]["failure"]["check"], "bound");
}

#[test]
fn the_expected_files_are_not_trusted_and_changed_inputs_are_refused() {
    let vectors = Vectors::new("--op exp --case exp/f32/9/ordinary");
    vectors.change_output(0, |_| 1.0);
    std::fs::copy(vectors.output(0), vectors.path(&vectors.cases[0]["outputs"][0]["expected"]))
        .unwrap();
    vectors.judge("", 1);
    npy::write(
        vectors.path(&vectors.cases[0]["inputs"][0]["file"]),
        &Tensor::new([9], &[0.0; 9]).unwrap(),
    )
    .unwrap();
    vectors
        .folder
        .expect_error("conform --judge v", "input0.npy: has changed since it was exported");
}

#[test]
fn an_unanswered_case_fails_unless_it_is_declined_and_no_answers_are_no_pass() {
    let vectors =
        Vectors::new("--case exp/f32/9/ordinary --case exp/f32/10/wide --case neg/f32/9/ordinary");
    std::fs::remove_file(vectors.output(2)).unwrap();
    assert_eq!(rows(&vectors.judge("", 0), "neg")[0]["status"], "skipped");
    assert_eq!(
        rows(&vectors.judge("--op neg --op exp", 1), "neg")[0]["failure"]["check"],
        "missing"
    );
    assert_eq!(vectors.judge("", 0)["selection"]["cases"].as_array().unwrap().len(), 3);

    std::fs::remove_file(vectors.output(1)).unwrap();
    assert_eq!(rows(&vectors.judge("", 1), "exp")[0]["failure"]["check"], "missing");
    std::fs::write(vectors.path(&vectors.cases[1]["declined"]), "too wide\r\n").unwrap();
    assert_eq!(rows(&vectors.judge("", 0), "exp")[0]["declined_for"][0]["reason"], "too wide");

    npy::write(vectors.output(0), &Tensor::new([3, 3], &[0.0; 9]).unwrap()).unwrap();
    let wrong_shape = vectors.judge("", 1);
    assert_eq!(
        rows(&wrong_shape, "exp")[0]["failure"]["detail"],
        "output 0 is f32[3, 3], not f32[9]"
    );
    std::fs::write(vectors.output(0), "1.5 2.5").unwrap();
    assert_eq!(rows(&vectors.judge("", 1), "exp")[0]["failure"]["check"], "output");
}

#[test]
fn what_cannot_be_used_is_refused_by_name() {
    let vectors = Vectors::new("--case exp/f32/9/ordinary");
    let folder = &vectors.folder;
    folder.expect_error("conform --export v --op exp", "v: is in the way");
    folder.expect_error("conform --export w --op exp --backend cpu", "cannot be used with");
    folder.expect_error("conform --judge v --html v/manifest.json", "both --judge and --html");
    folder.expect_error(
        "conform --backend cpu --model random:tiny --op cumsum",
        "no device gets a call of `cumsum`",
    );
    folder.expect_error("conform --judge v --op log", "has no case of `log`");
    folder.expect_error("conform --judge v --precision f64", "give one of f32");
    folder.expect_error("conform --op relu --sample --precision f32", "--judge");
    folder.expect_error("conform --op relu --sample --context 5", "--model");
    folder.expect_error("conform --op sum --set axis=0", "--set goes with --op and --shape");
    folder.expect_error("conform --op exp --op log --shape 4", "one --op");

    let manifest = folder.0.path().join("v/manifest.json");
    let text = std::fs::read_to_string(&manifest).unwrap();
    for (old, new, words) in [
        ("\"version\": 1", "\"version\": 2", "it has version 2"),
        ("exp/00000/output0.npy", "../output0.npy", "outside its folder"),
        ("\"cases\"", "\"others\"", "is no manifest of test vectors"),
    ] {
        std::fs::write(&manifest, text.replace(old, new)).unwrap();
        folder.expect_error("conform --judge v", words);
    }
}
