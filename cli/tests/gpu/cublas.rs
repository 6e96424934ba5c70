//! `bench --against cublas`, with `cublas.c` as the library.

use std::path::PathBuf;
use std::process::Command;

use crate::cuda::Driver;
use crate::{expect_error, json};

const SQUARE: &str = "--shape 8x8 --shape 8x8";

/// The emulated driver, and the stand-in in a file whose name the loader does not look for.
fn stand_in() -> (Driver, PathBuf) {
    let driver = Driver::emulated();
    let library = driver.folder().join("stand-in.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "tests/gpu/cublas.c", "-o"]).arg(&library);
    assert!(cc.arg("-L").arg(driver.folder()).arg("-lcuda").status().unwrap().success());
    (driver, library)
}

fn bench(driver: &Driver, operands: &str) -> Command {
    driver.isobit(&format!(
        "bench --backend cuda --op matmul --no-energy --repeat 1 --against cublas --against cublas-tf32 {operands}"
    ))
}

#[test]
fn cublas_computes_our_product_in_every_layout() {
    let (driver, library) = stand_in();
    for operands in [
        "--shape 3x4096 --shape 4096x5",
        "--shape 7x3 --shape 7x5:bf16:constant --set transpose_a=true --copies 2",
        "--shape 3x7:f16 --shape 5x7 --set transpose_b=true",
        "--shape 7 --shape 7x5",
        "--shape 3x0 --shape 0x5",
    ] {
        let results =
            json(bench(&driver, operands).env("ISOBIT_CUBLAS", &library), 0)["results"].take();
        let [plain, tf32] = [1, 2].map(|peer| {
            assert!(results[peer]["our_time_over_its"].is_f64(), "{operands}: {results}");
            results[peer]["comparison"]["difference"].as_f64().unwrap()
        });
        // Only the second peer was allowed TF32.
        assert!(plain < 3e-7 && (tf32 > 1e-6 || operands.contains("3x0")), "{operands}: {results}");
    }
}

#[test]
fn a_cublas_that_computes_something_else_fails_and_is_not_timed() {
    let (driver, library) = stand_in();
    let faulty = |fault: &str, operands: &str| {
        let mut command = bench(&driver, operands);
        command.env("ISOBIT_CUBLAS", &library).env("CUBLAS_FAULT", fault);
        command
    };
    for fault in ["transposed", "swapped", "idle", "last"] {
        let results = json(&mut faulty(fault, SQUARE), 1)["results"].take();
        for peer in [&results[1], &results[2]] {
            assert_eq!(peer["comparison"]["agrees"], false, "{fault}: {peer}");
            assert!(
                peer["our_time_over_its"].is_null() && peer["seconds"].is_null(),
                "{fault}: {peer}"
            );
        }
    }

    let output = faulty("tf32", "--shape 3x4096 --shape 4096x5").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    assert!(
        text.contains("\ncublas       FAILED, and was not timed: it differs from ours by"),
        "{text}"
    );
    let ratios: Vec<_> = text.lines().filter(|line| line.contains("ours takes")).collect();
    assert!(ratios.len() == 1 && ratios[0].starts_with("cublas-tf32"), "{text}");

    expect_error(&mut faulty("error", SQUARE), "cublasSgemm gave CUBLAS_STATUS_EXECUTION_FAILED");
    expect_error(&mut faulty("start", SQUARE), "cublasCreate gave CUBLAS_STATUS_NOT_INITIALIZED");
    expect_error(&mut faulty("", "--shape 2x3x4 --shape 2x4x5"), "with no batch axes");
    expect_error(faulty("", SQUARE).env("ISOBIT_CUBLAS", "absent.so"), "does not start (absent.so");
}

/// A real cuBLAS on this machine does not start on the emulator, so the search goes on past it.
#[test]
fn cublas_is_found_where_it_is_usually_installed() {
    let (driver, library) = stand_in();
    let root = driver.folder().canonicalize().unwrap();
    let toolkit = root.join("broken/lib64");
    std::fs::create_dir_all(&toolkit).unwrap();
    std::fs::write(toolkit.join("libcublas.so"), "not a library").unwrap();
    for (variable, value, file) in [
        ("LD_LIBRARY_PATH", "", "libcublas.so.12"),
        ("CUDA_HOME", "a", "a/lib64/libcublas.so"),
        ("CUDA_PATH", "b", "b/lib/libcublas.so.13"),
        ("PATH", "c/bin", "c/lib/python3.12/site-packages/nvidia/cu13/lib/libcublas.so.13"),
        ("HOME", "d", "d/.local/lib/python3.9/site-packages/nvidia/cublas/lib/libcublas.so.12"),
    ] {
        let path = root.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::copy(&library, &path).unwrap();
        let mut command = bench(&driver, SQUARE);
        command.env_remove("ISOBIT_CUBLAS").env("CUDA_HOME", root.join("broken"));
        let results = json(command.env(variable, root.join(value)), 0)["results"].take();
        let found = results[1]["comparison"]["library"].as_str().unwrap();
        assert!(found.ends_with(&format!("{file}, version 1")), "{variable}: {found}");
        std::fs::remove_file(path).unwrap();
    }
}
