//! Through the emulated driver, which stands in for `libcuda.so`.

use std::process::Command;

use tempfile::TempDir;

use crate::{devices, expect_error, isobit, json};

const GENERATE: &str = "generate hi --model random:tiny --backend cuda --max-tokens";

pub(crate) struct Driver(TempDir);

impl Driver {
    /// Cargo builds the emulator beside this test. Under its own name it never hides a real driver.
    pub(crate) fn emulated() -> Self {
        Self::from(std::env::current_exe().unwrap().with_file_name("libisobit_cuda_emulator.so"))
    }

    fn from(library: std::path::PathBuf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        assert!(library.exists(), "{library:?}");
        std::os::unix::fs::symlink(library, folder.path().join("libcuda.so")).unwrap();
        Self(folder)
    }

    /// The folder that the loader is told to search.
    pub(crate) fn folder(&self) -> &std::path::Path {
        self.0.path()
    }

    pub(crate) fn isobit(&self, line: &str) -> Command {
        let mut command = isobit(line);
        command.env("LD_LIBRARY_PATH", self.0.path());
        command.envs([("VK_ICD_FILENAMES", "/dev/null"), ("VK_DRIVER_FILES", "/dev/null")]);
        command
    }

    /// The driver calls of a command, but for those that switch contexts.
    fn calls(&self, line: &str) -> Vec<String> {
        let log = tempfile::NamedTempFile::new().unwrap();
        json(self.isobit(line).env("ISOBIT_EMULATOR_LOG", log.path()), 0);
        let log = std::fs::read_to_string(log.path()).unwrap();
        log.lines().filter(|call| !call.ends_with("Current")).map(str::to_string).collect()
    }
}

#[test]
fn cuda_gives_the_committed_model_hashes() {
    let driver = Driver::emulated();
    crate::expect_model_hashes(|line| driver.isobit(line), "cuda");
}

#[test]
fn seeded_models_of_any_type_give_the_hashes_of_cpu_with_and_without_tensor_cores() {
    let driver = Driver::emulated();
    // The prompt has more rows than the GEMV takes.
    let prompt = "x".repeat(130);
    for flags in ["f16", "q5_1", "Q4_0 --activations int8"] {
        let line = format!("generate {prompt} --max-tokens 2 --model random:tiny:{flags}");
        let expected = json(&mut isobit(&line), 0);
        for capability in ["75", "90"] {
            let mut command = driver.isobit(&format!("{line} --backend cuda"));
            let answer = json(command.env("ISOBIT_EMULATOR_CAPABILITY", capability), 0);
            assert_eq!(answer["hash"], expected["hash"], "{flags} on sm_{capability}");
        }
    }
    let receipt = driver.folder().join("receipt.json");
    for [made, named] in [["tiny:Q4_0", "tiny:q4_0"], ["tiny:bf16", "tiny"]] {
        json(
            isobit(&format!("generate x --max-tokens 1 --model random:{made} --receipt"))
                .arg(&receipt),
            0,
        );
        json(isobit(&format!("verify --model random:{named}")).arg(&receipt), 0);
    }
    expect_error(
        &mut isobit("generate x --model random:tiny:q4_k"),
        "do not divide this model's width",
    );
    expect_error(
        &mut isobit("generate x --model random:8b:Q4_K_M"),
        "is one of f32, f16, bf16, q8_0",
    );
}

#[test]
fn cuda_verifies_the_committed_receipts_and_decodes_prompts_together() {
    let driver = Driver::emulated();
    crate::expect_receipts_and_batches(|line| driver.isobit(line), "cuda");
}

#[test]
fn a_training_step_is_a_graph_launch_for_each_group_and_two_more() {
    let (driver, folder) = (Driver::emulated(), tempfile::tempdir().unwrap());
    let train = "train --model random:tiny --data ../conformance/released/v1/training.jsonl --backend cuda --batch 2 --group 1 --seq 2 --clip auto";
    let [few, more] = [1, 3].map(|steps| {
        driver.calls(&format!("{train} --overwrite -o {} --steps {steps}", folder.path().display()))
    });
    let launches = |calls: &[String]| calls.iter().filter(|call| call.contains("Launch")).count();
    assert_eq!((launches(&more) - launches(&few), more.len() - few.len()), (2 * 4, 2 * 8));
}

#[test]
fn a_decode_step_is_one_graph_launch_and_one_wait_and_so_is_a_draw() {
    let driver = Driver::emulated();
    for (flags, programs) in [
        ("--no-hash", 1),
        ("--repetition-penalty 1.1", 1),
        ("--temperature 0.8 --top-k 9 --top-p 0.9", 2),
    ] {
        let [few, more] =
            [3, 8].map(|tokens| driver.calls(&format!("{GENERATE} {tokens} {flags}")));
        let same = few.iter().zip(&more).take_while(|(a, b)| a == b).count();
        assert_eq!(more.len() - few.len(), 10 * programs, "{flags}");
        assert_eq!(
            more[same..][..10 * programs],
            ["cuGraphLaunch", "cuStreamSynchronize"].repeat(5 * programs),
            "{flags}"
        );
    }
}

#[test]
fn everything_that_a_run_takes_from_the_driver_is_given_back() {
    let calls = Driver::emulated().calls(&format!("{GENERATE} 2"));
    let count = |name: &str| calls.iter().filter(|call| call.starts_with(name)).count();
    for (take, give) in [
        ("cuMemAlloc", "cuMemFree_v2"),
        ("cuMemHostAlloc", "cuMemFreeHost"),
        ("cuModuleLoad", "cuModuleUnload"),
        ("cuStreamCreate", "cuStreamDestroy"),
        ("cuStreamEndCapture", "cuGraphDestroy"),
        ("cuGraphInstantiate", "cuGraphExecDestroy"),
        ("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease"),
    ] {
        assert!(count(take) > 0 && count(take) == count(give), "{take}");
    }
}

#[test]
fn the_emulator_is_named_in_devices_and_in_every_report() {
    let driver = Driver::emulated();
    let rows = devices(driver.isobit("devices").env("ISOBIT_EMULATOR_DEVICES", "2"), "cuda");
    assert!(
        rows.len() == 2
            && rows.iter().all(|row| row["description"].as_str().unwrap().contains("emulator"))
    );
    assert_eq!(rows.iter().map(|row| &row["default"]).collect::<Vec<_>>(), [true, false]);

    let conform = "conform --backend cuda --op relu --junit r.xml --html r.html";
    let table = driver.isobit(conform).current_dir(driver.0.path()).output().unwrap().stdout;
    let object = json(driver.isobit(conform).current_dir(driver.0.path()), 0);
    let [junit, html] = ["r.xml", "r.html"]
        .map(|name| std::fs::read_to_string(driver.0.path().join(name)).unwrap());
    for report in [String::from_utf8(table).unwrap(), object.to_string(), junit, html] {
        assert!(report.contains("emulator"), "{report}");
    }
}

#[test]
fn what_is_wrong_with_a_driver_or_a_gpu_is_a_clear_error() {
    let (driver, line) = (Driver::emulated(), format!("{GENERATE} 1"));
    for (knob, value, words) in [
        ("DRIVER_VERSION", "11080", "for CUDA 11.8, and 12.0 is needed"),
        ("CAPABILITY", "70", "sm_70 is too old"),
        ("DEVICES", "0", "CUDA_ERROR_NO_DEVICE"),
        ("JIT_ERROR", "line 7: no such thing", "its log says: line 7: no such thing"),
        ("MEMORY", "600000", "CUDA_ERROR_OUT_OF_MEMORY"),
    ] {
        expect_error(driver.isobit(&line).env(format!("ISOBIT_EMULATOR_{knob}"), value), words);
    }
    expect_error(
        driver.isobit(&line).args(["--device", "1"]),
        "there is no device 1; the last is 0",
    );
    json(driver.isobit(&line).args(["--device", "1"]).env("ISOBIT_EMULATOR_DEVICES", "2"), 0);
}

#[test]
fn without_a_driver_cuda_says_why_and_the_rest_works() {
    // A library with none of the driver's functions hides any real one.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let other = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let driver = Driver::from(other.into());
    let rows = devices(&mut driver.isobit("devices"), "cuda");
    assert!(rows[0]["reason"].as_str().unwrap().contains("is not NVIDIA's driver"), "{rows:?}");
    expect_error(&mut driver.isobit("conform --backend cuda"), "is not NVIDIA's driver");
    assert_eq!(json(&mut driver.isobit("conform --op neg"), 0)["failed"], 0);
}

#[test]
fn bench_times_an_op_in_turn_with_its_peers() {
    let driver = Driver::emulated();
    let line = "bench --backend cuda --op matmul --shape 1x64 --shape 64x32:bf16:constant --copies 2 --against";
    let results = json(driver.isobit(line).arg("memcpy"), 0)["results"].take();
    assert_eq!((&results[0]["name"], &results[1]["name"]), (&"exact".into(), &"memcpy".into()));
    let flops = results[0]["gflop_s"].as_f64().unwrap() * results[0]["seconds"].as_f64().unwrap();
    assert!((flops * 1e9 - 4096.0).abs() < 0.1);
    expect_error(driver.isobit(line).arg("relaxed"), "has no bounded kernel");
}

#[test]
fn nvml_meters_the_gpu_in_use_unless_it_has_no_counter() {
    let driver = Driver::emulated();
    let parts = |settings: &[(&str, &str)]| {
        let mut bench =
            driver.isobit("bench --backend cuda --device 1 --op neg --shape 8 --seconds 1");
        bench
            .env("ISOBIT_NVML", driver.0.path().join("libcuda.so"))
            .env("ISOBIT_POWERCAP", driver.0.path());
        let energy = json(
            bench.env("ISOBIT_EMULATOR_DEVICES", "2").envs(settings.iter().copied()),
            0,
        )["results"][0]["energy"]
            .take();
        // The host has no meter.
        assert_eq!(energy["total"]["source"], "estimated");
        (energy["parts"][1].clone(), energy["seconds"].as_f64().unwrap())
    };
    // The emulator's counter fails for good if it is ever polled twice within 10 ms.
    let (gpu, seconds) = parts(&[]);
    let watts = gpu["joules"].as_f64().unwrap() / seconds;
    assert!(gpu["source"] == "measured" && (watts - 200.0).abs() < 20.0, "{gpu} in {seconds} s");
    for (setting, words) in [
        (("ISOBIT_EMULATOR_WATTS", "0"), "NVML has no energy counter for this GPU"),
        (("ISOBIT_NVML", "absent.so"), "absent.so does not start as NVML"),
    ] {
        let (gpu, _) = parts(&[setting]);
        assert!(gpu["unavailable"].as_str().unwrap().contains(words), "{gpu}");
        assert!(gpu["source"] == "estimated" && gpu["joules"].as_f64() > Some(0.0), "{gpu}");
    }
}
