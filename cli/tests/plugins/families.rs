//! Faults that one run of one case cannot show.

use crate::{FAULTY, Folder, NEG, rows};

const CONFORM: &str = "conform --backend cpu --isa scalar --kernel cpu/my-neg";

/// The fault must fail by this check and with these words, and the command that the failure gives must fail too.
#[track_caller]
fn assert_fails(fault: &[&str], check: &str, words: &str) -> Folder {
    let folder = Folder::with(FAULTY, fault);
    let report = folder.json(CONFORM, 1);
    let failure = &rows(&report, "my-neg")[0]["failure"];
    assert!(
        failure["check"] == check && failure["detail"].as_str().unwrap().contains(words),
        "{fault:?}: {failure}"
    );
    let replay = failure["replay"].as_str().unwrap().strip_prefix("isobit ").unwrap();
    let (code, stdout, _) = folder.run(replay);
    assert!(code == 1 && stdout.contains("FAILED my-neg"), "{replay}: {stdout}");
    folder
}

#[track_caller]
fn assert_refused(folder: &Folder) {
    folder.expect_error(
        &format!("{NEG} 8 --plugin plugin.so"),
        "cpu/my-neg claims to be exact, and fails",
    );
}

#[test]
fn a_kernel_that_leaves_the_float_mode_changed_fails_by_name_and_spoils_no_other() {
    for fault in ["-DON_RUN=fesetround(FE_UPWARD)", "-DON_LOWER=fesetround(FE_UPWARD)"] {
        let folder = assert_fails(
            &[fault],
            "running",
            "cpu/my-neg: it left the floating-point mode changed",
        );
        assert_refused(&folder);
        // The decomposition of `sigmoid` has a `neg`, so the kernel runs in the same process as the built-in one.
        let report =
            folder.json("conform --backend cpu --isa scalar --op sigmoid --op neg --sample", 1);
        assert_eq!(rows(&report, "sigmoid")[0]["status"], "passed");
        for failure in report["results"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|row| row["failure"].get("detail"))
        {
            assert!(failure.as_str().unwrap().contains("cpu/my-neg"), "{failure}");
        }
    }
    let packs = ["-DON_LOWER=ask_for_copy(site, lowering, 0)", "-DON_PACK=fesetround(FE_UPWARD)"];
    assert_fails(&packs, "running", "cpu/my-neg: it left the floating-point mode changed");
}

#[test]
fn a_mode_that_is_changed_while_loading_changes_no_result() {
    let folder = Folder::with(FAULTY, &["-DON_LOAD=fesetround(FE_UPWARD)"]);
    let line = "generate hi --model random:tiny --max-tokens 4 --temperature 0.7 --no-energy";
    let clean: serde_json::Value =
        serde_json::from_str(&folder.run(&format!("{line} --json")).1).unwrap();
    assert_eq!(folder.json(line, 0)["hash"], clean["hash"]);
}

#[test]
fn a_kernel_that_is_wrong_only_later_or_with_more_threads_fails() {
    let from_call = |call: usize| format!("-DON_RUN=if (++node->calls >= {call}) y[0] ^= 1");
    assert_refused(&assert_fails(&[&from_call(100)], "together", "at step 100"));
    assert_fails(&[&from_call(1025)], "together", "at step 1025");
    assert_refused(&assert_fails(
        &["-DON_RUN=if (node->threads == 4) y[0] ^= 1"],
        "threads",
        "4 threads",
    ));
    assert_fails(&["-DON_RUN=if (node->threads > 16) y[0] ^= 1"], "threads", "threads)");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux has fences")]
fn a_read_outside_an_input_fails_even_if_it_is_unused() {
    let read = |index: &str| format!("-DON_RUN=(void)((volatile const uint32_t *)x)[{index}]");
    assert_refused(&assert_fails(
        &[&read("n + 62")],
        "running",
        "read or wrote past the end of input",
    ));
    assert_fails(&[&read("n")], "running", "read or wrote past the end of input");
    assert_fails(&[&read("-1")], "running", "read or wrote before the start of input");
    Folder::with(FAULTY, &["-DON_RUN=__builtin_prefetch(x + n + 64)"])
        .json(&format!("{CONFORM} --sample"), 0);
}

#[test]
fn a_kernel_may_assume_no_order_of_tasks_and_nothing_of_scratch_memory_or_nans() {
    // Each task writes the whole output, and the second mends what the first gets wrong.
    let two_tasks = "-DON_LOWER=lowering->tasks = site->threads == 1 ? 2 : 1";
    let relies_on_order = "-DON_RUN=if (node->threads == 1 && task->index == 0) y[0] ^= 1";
    assert_fails(&[two_tasks, relies_on_order], "threads", "1 thread)");
    let keeps_scratch =
        "-DON_RUN=int *kept = task->scratch; if (node->calls++ && *kept != 7) y[0] ^= 1; *kept = 7";
    assert_fails(
        &["-DON_LOWER=lowering->scratch_bytes = 4", keeps_scratch],
        "bits",
        "output 0 at [0]",
    );
    let trusts_scratch =
        "-DON_RUN=void **tag = task->scratch; if (*tag == node) y[0] ^= 1; *tag = node";
    assert_fails(
        &["-DON_LOWER=lowering->scratch_bytes = 8", trusts_scratch],
        "repeat",
        "after a step on similar inputs",
    );
    let keeps_address = "-DON_RUN=if (!node->calls) node->calls = (size_t)y; if (node->calls != (size_t)y) y[0] ^= 1";
    assert_fails(&[keeps_address], "repeat", "in other buffers");
    let one_nan = "-DON_RUN=for (size_t i = 0; i < n; i++) if (x[i] > 0xff800000u) y[i] = 0";
    assert_fails(&[one_nan], "repeat", "other NaNs");
}

#[test]
fn nodes_may_share_no_state() {
    assert_fails(
        &["-DON_LOWER=shared[0] = n", "-DON_RUN=if (shared[0] != n) y[0] ^= 1"],
        "together",
        "beside other nodes",
    );
    let ring = "-DON_LOWER=node->calls = lowered++ % 256; shared[node->calls] = n";
    assert_fails(
        &[ring, "-DON_RUN=if (shared[node->calls] != n) y[0] ^= 1"],
        "together",
        "beside other nodes",
    );
}

#[test]
fn packing_stays_inside_its_bytes_and_equal_keys_pack_alike() {
    let overruns =
        ["-DON_LOWER=ask_for_copy(site, lowering, 0)", "-DON_PACK=((uint32_t *)packed)[n] = 0"];
    assert_fails(&overruns, "running", "wrote outside a constant as it packed it");
    let differs = [
        "-DON_LOWER=ask_for_copy(site, lowering, 4)",
        "-DON_PACK=((uint32_t *)packed)[n] = lowered++",
    ];
    assert_fails(&differs, "layout", "under the same key");
}
