//! Libraries that are refused before any kernel is called.

use crate::{FAULTY, Folder, NEG};

fn expect_refusal(on_load: &str, words: &str) {
    let folder = Folder::with(FAULTY, &[&format!("-DON_LOAD={on_load}"), "-DON_LOWER=abort()"]);
    folder.expect_error(&format!("{NEG} 8 --plugin plugin.so"), words);
    folder.expect_error("conform --op neg --plugin plugin.so", words);
}

#[test]
fn another_abi_is_refused_with_both_versions_before_any_other_call() {
    const OURS: &str = "and this isobit loads plug-ins of ABI version 1";
    let short =
        "it claims ABI version 1, but an IsobitPlugin has size 24, and in ABI version 1 it has 56";
    for (on_load, found) in [
        ("plugin.abi_version = 0", "it was built for ABI version 0"),
        ("plugin.abi_version = 2", "it was built for the later ABI version 2"),
        ("plugin.size = 24", short),
        ("plugin.size = 0", "its table is NULL or has no size, so it has no ABI version"),
        ("return NULL", "its table is NULL or has no size, so it has no ABI version"),
    ] {
        expect_refusal(on_load, &format!("plugin.so: {found}, {OURS}"));
    }
    let words = format!("it has no symbol `isobit_plugin`, so it has no ABI version, {OURS}");
    Folder::with(FAULTY, &["-Disobit_plugin=other"])
        .expect_error("devices --plugin plugin.so", &words);
}

#[test]
fn tables_that_have_grown_still_load() {
    Folder::with(FAULTY, &["-DON_LOAD=plugin.size += 64, neg.size += 64"])
        .json(&format!("{NEG} 8"), 0);
}

#[test]
fn a_wrong_table_is_refused_by_name() {
    for (on_load, words) in [
        ("neg.size = 16", "an IsobitKernel has size 16"),
        ("kernels[1] = NULL", "an IsobitKernel is NULL"),
        ("plugin.kernels = NULL", "a list of 2 is NULL"),
        ("plugin.kernel_count = 0", "the plug-in has no kernels"),
        ("plugin.error = \"no licence\"", "the plug-in could not start: no licence"),
        ("neg.lower = NULL", "kernel `my-neg`: `lower` is NULL"),
        ("neg.name = NULL", "a kernel's name is NULL"),
        ("neg.name = \"../x\"", "a kernel's name must be"),
        ("neg.name = \"my-abs\"", "two kernels are named `cpu/my-abs`"),
        ("neg.name = \"matmul\"", "two kernels are named `cpu/matmul`"),
        ("neg.backend = \"reference\"", "not `reference`"),
        ("neg.op = \"negate\"", "there is no op `negate`"),
        ("neg.op = \"reshape\"", "no kernel ever sees it"),
        (
            "static IsobitPrecision p = {sizeof p, 9}; neg.bounded = &p",
            "there is no float format number 9",
        ),
    ] {
        expect_refusal(on_load, words);
    }
    Folder::with(FAULTY, &[])
        .expect_error("devices --plugin plugin.so --plugin ./plugin.so", "two kernels are named");
    Folder::with("tests/plugins/later.c", &["-DNAME=\"cpu\""])
        .expect_error("devices --plugin plugin.so", "two backends are named `cpu`");
}

#[test]
fn only_the_very_file_is_loaded_and_it_must_be_a_library() {
    let folder = Folder::new();
    std::fs::write(folder.0.path().join("empty.so"), "").unwrap();
    for (path, words) in [
        ("isobit_plugin.h", "isobit_plugin.h: cannot be loaded as a shared library: "),
        ("empty.so", "empty.so: cannot be loaded as a shared library: "),
        (".", "is not a file"),
        ("libm.so.6", "libm.so.6: No such file"),
    ] {
        folder.expect_error(&format!("devices --plugin {path}"), words);
    }
    #[cfg(target_os = "linux")]
    Folder::with(FAULTY, &["-DON_RUN=void absent(void); absent()"])
        .expect_error("devices --plugin plugin.so", "undefined symbol: absent");
}
