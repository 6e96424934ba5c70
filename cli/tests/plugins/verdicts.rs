//! Admission, and the full run in worker processes.

use crate::{FAULTY, Folder, NEG, rows};

const CONFORM: &str = "conform --backend cpu --isa scalar --op neg --op abs";

#[test]
fn the_tutorials_kernel_passes_and_runs_and_its_first_attempt_is_refused() {
    let (source, tutorial) = (
        include_str!("../../../examples/c-kernels/relu.c"),
        include_str!("../../../docs/plugin-tutorial.md"),
    );
    let first = source.replace("x[i] <= 0 ? 0 : x[i]", "x[i] > 0 ? x[i] : 0");
    assert!(first != source && tutorial.contains(&first));
    // It is built against the released header, and its first attempt against today's.
    let folder = Folder::with("../examples/c-kernels/relu.c", &["-I../conformance/released/v1"]);
    let report = folder.json("conform --kernel cpu/my-relu --backend cpu", 0);
    assert!(
        rows(&report, "my-relu")
            .iter()
            .all(|row| row["status"] == "passed" && row["cases"].as_u64() > Some(100))
    );
    assert_eq!(folder.run("bench --op relu --shape 99 --plugin plugin.so --trace t.json").0, 0);
    assert!(
        std::fs::read_to_string(folder.0.path().join("t.json")).unwrap().contains("cpu/my-relu")
    );

    std::fs::write(folder.0.path().join("first.c"), first).unwrap();
    let words = "its kernel cpu/my-relu claims to be exact, and fails";
    Folder::with(folder.0.path().join("first.c"), &[])
        .expect_error("generate hi --model random:tiny --plugin plugin.so", words);
}

#[test]
fn a_refusal_gives_a_case_that_replays_and_can_be_saved() {
    let folder = Folder::with(FAULTY, &["-DON_RUN=if (n > 40) y[40] ^= 1"]);
    let refusal = folder
        .expect_error(&format!("{NEG} 8 --isa scalar --plugin plugin.so"), "case: neg/f32/41/");
    let replay = refusal.split_once("replay: isobit ").unwrap().1.trim();
    let (code, report, _) = folder.run(&format!("{replay} --save saved"));
    assert!(code == 1 && report.contains("bits: output 0 at [40]"), "{report}");
    assert!(folder.0.path().join("saved/0-cpu-scalar-my-neg/input0.npy").exists());
    // Other backends are not held up.
    folder.json(&format!("{NEG} 8 --backend reference"), 0);
}

#[test]
fn a_kernel_is_held_to_the_grade_that_it_claims() {
    let bounded = "-DON_LOAD=static IsobitPrecision p = {sizeof p, 4, 4, 4}; neg.bounded = &p";
    let rounds =
        "-DON_RUN=for (size_t i = 0; i < n; i++) if (y[i] << 1 <= 0xff000000u) y[i] &= 0xffff0000u";
    let folder = Folder::with(FAULTY, &[bounded, rounds]);
    assert_eq!(rows(&folder.json(CONFORM, 0), "my-neg")[0]["grade"], "bounded");
    let used = |flags| folder.json(&format!("{NEG} 8{flags}"), 0)["results"][0]["name"].take();
    assert_eq!((used(""), used(" --allow-bounded")), ("exact".into(), "bounded".into()));
    let words = "claims to be bounded, and fails";
    Folder::with(FAULTY, &[bounded, "-DON_RUN=y[0] = 0"])
        .expect_error(&format!("{NEG} 8 --plugin plugin.so"), words);
}

#[test]
fn admission_reaches_large_sizes_and_packed_constants() {
    let packs_nothing = "-DON_LOWER=static IsobitLayout l = {sizeof l, 0, \"k\", 1 << 20, pack_nothing}; \
        static const IsobitLayout *all = &l; lowering->layouts = &all, lowering->layout_count = site->call->inputs[0]->is_constant";
    for fault in ["-DON_RUN=if (n > 60000) y[60000] = 0", packs_nothing] {
        Folder::with(FAULTY, &[fault])
            .expect_error(&format!("{NEG} 8 --plugin plugin.so"), "claims to be exact, and fails");
    }
}

#[test]
fn whatever_a_kernel_does_it_fails_alone_and_the_run_goes_on() {
    for (fault, check, words) in [
        ("-DON_RUN=if (n == 77) *(volatile int *)0 = 1", "crash", "SIGSEGV"),
        ("-DON_RUN=printf(\"noise\"); if (n == 77) exit(0)", "crash", "exit status: 0"),
        ("-DON_LOWER=if (n == 77) abort()", "crash", "SIGABRT"),
        ("-DON_RUN=while (n == 77) pause()", "hang", "after 5s"),
        (
            "-DON_RUN=if (n == 77) return isobit_fail(ISOBIT_FAILED, error, \"too hot\")",
            "running",
            "too hot",
        ),
        ("-DON_RUN=if (n == 77) return -3", "running", "status -3 and no reason"),
        ("-DON_RUN=if (n == 77) y[n] = 1", "running", "wrote past the end"),
        ("-DON_LOWER=if (n == 77) lowering->run = NULL", "running", "`run` is NULL"),
    ] {
        let report = Folder::with(FAULTY, &[fault]).json(&format!("{CONFORM} --timeout 5"), 1);
        let failure = &rows(&report, "my-neg")[0]["failure"];
        assert!(
            failure["check"] == check && failure["detail"].as_str().unwrap().contains(words),
            "{fault}: {failure}"
        );
        assert!(failure["replay"].as_str().unwrap().contains("--plugin plugin.so --backend cpu --isa scalar --kernel cpu/my-neg --seed 0 --case neg/f32/77/"));
        assert_eq!(report["failed"], 1, "{fault}");
        for name in ["neg", "abs", "my-abs"] {
            assert_eq!(rows(&report, name)[0]["status"], "passed", "{fault}: {name}");
        }
    }
}

#[test]
fn a_crash_while_loading_or_in_a_whole_devices_check_is_reported() {
    let report = Folder::with(FAULTY, &["-DON_LOAD=abort()"]).json(CONFORM, 1);
    assert_eq!(report["results"][0]["failure"]["check"], "crash");
    let report = Folder::with(FAULTY, &["-DON_LOAD=atexit(abort)"]).json(CONFORM, 1);
    assert_eq!(report["results"][0]["failure"]["check"], "crash");
    let checks = "conform --backend cpu --isa scalar --case pinned-hashes --case chunked-cache";
    let report = Folder::with(FAULTY, &["-DON_RUN=abort()"]).json(checks, 1);
    assert_eq!(rows(&report, "pinned-hashes")[0]["failure"]["check"], "crash");
    assert_eq!(rows(&report, "chunked-cache")[0]["status"], "passed");
}

#[test]
fn workers_report_what_one_process_does_and_passing_kernels_are_timed() {
    let folder = Folder::with(FAULTY, &[]);
    let line = "conform --backend reference --backend cpu --isa scalar --op exp --op cumsum --case exp/f32/99/ordinary --case cumsum/i32/2x9/bits";
    let alone: serde_json::Value =
        serde_json::from_str(&folder.run(&format!("{line} --json")).1).unwrap();
    let mut results = folder.json(line, 1)["results"].as_array().unwrap().clone();
    assert!(
        results.pop().unwrap()["failure"]["detail"]
            .as_str()
            .unwrap()
            .starts_with("this run checks none of its kernels")
    );
    assert_eq!(results, *alone["results"].as_array().unwrap());
    let timed = folder.json("conform --backend cpu --isa scalar --kernel cpu/my-neg --energy", 0);
    assert_eq!(timed["energy"][0]["benchmarks"][0]["kernel"], "my-neg");
}
