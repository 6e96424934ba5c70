use std::process::{self, Command};
use std::{env, fs, thread};

use crate::gpu::{Gpu, assert_fails, call, kernel};

/// Runs the calling test again, alone in a process with these `ISOBIT_EMULATOR_*` variables.
pub(crate) fn in_fresh_process(variables: &[(&str, &str)], test: impl FnOnce()) {
    const MARKER: &str = "EMULATOR_TEST_IS_CHILD";
    if env::var_os(MARKER).is_some() {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(MARKER, "1")
        .envs(variables.iter().map(|(name, value)| (format!("ISOBIT_EMULATOR_{name}"), value)))
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

#[test]
fn only_the_version_is_available_before_initialisation() {
    in_fresh_process(&[], || {
        assert_fails(call!(cuDeviceGetCount(_)), "NOT_INITIALIZED");
        assert_fails(call!(cuMemAlloc_v2(_, 4)), "NOT_INITIALIZED");
        assert_eq!(call!(cuDriverGetVersion(_)), Ok(12040));
    });
}

#[test]
fn initialisation_fails_with_no_devices() {
    in_fresh_process(&[("DEVICES", "0")], || assert_fails(call!(cuInit(0)), "NO_DEVICE"));
}

#[test]
fn memory_runs_out_and_comes_back() {
    in_fresh_process(&[("MEMORY", "1000")], || {
        let _gpu = Gpu::new();
        assert_eq!(call!(cuDeviceTotalMem_v2(_, 0)), Ok(1000));
        let buffer = call!(cuMemAlloc_v2(_, 600)).unwrap();
        assert_fails(call!(cuMemAlloc_v2(_, 600)), "OUT_OF_MEMORY");
        call!(cuMemFree_v2(buffer)).unwrap();
        call!(cuMemAlloc_v2(_, 1000)).unwrap();
    });
}

#[test]
fn the_driver_version_and_the_capability_decide_what_loads() {
    in_fresh_process(&[("DRIVER_VERSION", "11000"), ("CAPABILITY", "80")], || {
        let gpu = Gpu::new();
        gpu.load(&kernel("").replace("sm_75", "sm_80")).unwrap();
        assert_fails(gpu.load(&kernel("").replace("7.0", "7.1")), "UNSUPPORTED_PTX_VERSION");
    });
}

#[test]
fn every_load_can_be_made_to_fail() {
    in_fresh_process(&[("JIT_ERROR", "out of order")], || {
        assert_fails(Gpu::new().load(&kernel("")), "INVALID_PTX: out of order");
    });
}

#[test]
fn the_log_names_every_call() {
    let path = format!("{}/calls-{}.log", env!("CARGO_TARGET_TMPDIR"), process::id());
    in_fresh_process(&[("LOG", &path)], || {
        call!(cuInit(0)).unwrap();
        call!(cuDeviceGetCount(_)).unwrap();
        let path = env::var("ISOBIT_EMULATOR_LOG").unwrap();
        let log = fs::read_to_string(&path).unwrap();
        fs::remove_file(path).unwrap();
        assert_eq!(log, "cuInit\ncuDeviceGetCount\n");
    });
}

#[test]
fn the_counts_have_each_requests_distinct_bytes_and_sectors() {
    let path = format!("{}/counts-{}.jsonl", env!("CARGO_TARGET_TMPDIR"), process::id());
    in_fresh_process(&[("COUNTS", &path)], || {
        let gpu = Gpu::new();
        // For each warp: a broadcast, 32 words of a sector each, and 32 consecutive vectors. One thread stores.
        let body = "ld.global.nc.u32 %r1, [%rd0];
            mad.wide.u32 %rd2, %r0, 32, %rd0; ld.global.nc.u32 %r1, [%rd2];
            mad.wide.u32 %rd2, %r0, 16, %rd0; ld.global.nc.v4.u32 {%r1, %r2, %r3, %r4}, [%rd2];
            mov.u32 %r2, %ctaid.x; or.b32 %r2, %r2, %r0; setp.eq.u32 %p0, %r2, 0;
            @%p0 st.global.u32 [%rd0+4000], %r1;";
        gpu.run_on(body, 3, 64, gpu.upload(&[0; 1024])).unwrap();
        let path = env::var("ISOBIT_EMULATOR_COUNTS").unwrap();
        let counts = fs::read_to_string(&path).unwrap();
        fs::remove_file(path).unwrap();
        let [bytes, vector_bytes, sectors] = [4 + 128 + 512, 512, 1 + 32 + 16].map(|each| 6 * each);
        let loads =
            format!(r#"{{"bytes":{bytes},"vector_bytes":{vector_bytes},"sectors":{sectors}}}"#);
        let stores = r#"{"bytes":4,"vector_bytes":0,"sectors":1}"#;
        let buffer = format!(r#"{{"size":4096,"loads":{loads},"stores":{stores}}}"#);
        let launch = format!(r#"{{"kernel":"k","blocks":3,"threads":64,"buffers":[{buffer}]}}"#);
        assert_eq!(counts, launch + "\n");
    });
}
