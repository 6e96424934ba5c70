use crate::{devices, expect_error, isobit, json};

const GENERATE: &str = "generate hi --model random:tiny --max-tokens 2 --backend wgpu";

#[test]
#[cfg(target_os = "linux")]
fn with_no_driver_wgpu_says_so_and_the_rest_works() {
    let without = |line| {
        let mut command = isobit(line);
        command.envs([("VK_ICD_FILENAMES", "/dev/null"), ("VK_DRIVER_FILES", "/dev/null")]);
        command
    };
    let rows = devices(&mut without("devices"), "wgpu");
    assert!(rows[0]["reason"].as_str().unwrap().contains("no Vulkan, Metal or DX12 adapter"));
    expect_error(&mut without(GENERATE), "install a GPU driver");
    expect_error(&mut without("conform --backend wgpu"), "install a GPU driver");
    let report = json(&mut without("conform --op neg --threads 2"), 0);
    let is_skip = |row: &serde_json::Value| row["device"] == "wgpu" && row["status"] == "skipped";
    assert!(report["results"].as_array().unwrap().iter().any(is_skip));
}

#[test]
#[ignore = "needs an adapter"]
fn wgpu_gives_the_committed_model_hashes() {
    crate::expect_model_hashes(isobit, "wgpu");
}

#[test]
#[ignore = "needs an adapter"]
fn wgpu_verifies_the_committed_receipts_and_a_relaxed_run_says_that_it_cannot_be() {
    crate::expect_receipts_and_batches(isobit, "wgpu");
    let receipt = tempfile::NamedTempFile::new().unwrap();
    json(isobit(GENERATE).args(["--allow-bounded", "--receipt"]).arg(receipt.path()), 0);
    assert_eq!(json(isobit("verify").arg(receipt.path()), 1)["verifiable"], false);
}

#[test]
#[ignore = "needs an adapter"]
fn an_adapter_is_chosen_by_index_or_by_name() {
    let row = devices(&mut isobit("devices"), "wgpu").remove(0);
    assert!(row["details"][0].as_str().unwrap().starts_with("arithmetic: "), "{row}");
    let name = row["description"].as_str().unwrap()[1..5].to_uppercase();
    let hash =
        |adapter: &str| json(isobit(GENERATE).args(["--adapter", adapter]), 0)["hash"].take();
    assert_eq!(hash("0"), hash(&name));
    for missing in ["99", "abacus"] {
        expect_error(
            isobit(GENERATE).args(["--adapter", missing]),
            &format!("no adapter `{missing}`; adapter 0 is "),
        );
    }
}

#[test]
#[ignore = "needs an adapter"]
fn diff_finds_where_relaxed_mode_departs_if_fma_is_unfused() {
    let line = "diff --model random:tiny --backend wgpu --against cpu";
    assert_eq!(json(&mut isobit(line), 0)["same"], true);
    if devices(&mut isobit("devices"), "wgpu")[0]["details"].to_string().contains("unfused fma") {
        let first = json(isobit(line).arg("--allow-bounded"), 1)["first"].take();
        assert_eq!(first["label"], "layer 0 attention");
        assert!(first["call"].as_str().unwrap().starts_with("matmul("), "{first}");
        expect_error(isobit(GENERATE).args(["--arithmetic", "guarded"]), "fma is not fused");
    }
}
