//! Emulated GPUs that compute wrong bits, or drop work, and report no error.

use std::process::Command;

use isobit::extend::Registry;
use isobit::models::{GenerateOptions, Model};
use isobit::{
    Attrs, DType, Device, DeviceOptions, Error, ErrorKind, Graph, Ops, Random, Reason, Result,
    Tensor,
};

/// Runs the calling test again in a process of its own, once for each list of `ISOBIT_EMULATOR_*` settings.
///
/// `test` is given the first setting's value.
pub(crate) fn on_emulator(runs: &[&[(&str, &str)]], test: impl FnOnce(&str) -> Result<()>) {
    const CHILD: &str = "GPU_TEST_SETTING";
    if let Ok(value) = std::env::var(CHILD) {
        return test(&value).unwrap();
    }
    let program = std::env::current_exe().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let emulator = program.with_file_name("libisobit_cuda_emulator.so");
    std::os::unix::fs::symlink(emulator, folder.path().join("libcuda.so")).unwrap();
    for settings in runs {
        let output = Command::new(&program)
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(CHILD, settings.first().map_or("", |(_, value)| value))
            .env("LD_LIBRARY_PATH", folder.path())
            .envs(settings.iter().map(|(name, value)| (format!("ISOBIT_EMULATOR_{name}"), value)))
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{settings:?}: {report}");
    }
}

#[track_caller]
fn assert_error(error: Error, kind: ErrorKind, reason: Reason, words: &str) {
    assert_eq!((error.kind(), error.reason()), (kind, Some(&reason)), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn uniform(shape: &[usize]) -> Result<Tensor> {
    let mut random = Random::new(shape.len() as u64, 0);
    Tensor::new(shape, &(0..shape.iter().product()).map(|_| random.uniform()).collect::<Vec<f32>>())
}

fn open_untested() -> Result<Device> {
    Device::open_untested(Registry::linked()?, "cuda", &DeviceOptions::new())
}

#[test]
fn a_gpu_that_fails_as_it_opens_is_told_from_a_good_one_and_from_an_absent_one() {
    let defect = |name, value| [(name, value), ("DEVICES", "2"), ("DEFECTIVE_DEVICE", "0")];
    let runs: [&[_]; 5] = [
        &defect("UNFUSED", "isobit_matmul_gemv"),
        &defect("ABORT", "isobit_rms_norm"),
        &defect("ABORT", "upload"),
        &defect("ABORT", "download"),
        &defect("ABORT", "fill"),
    ];
    on_emulator(&runs, |defect| {
        let open = |index| Device::open_with("cuda", &DeviceOptions::new().with("device", index));
        let words = match defect {
            "isobit_matmul_gemv" => "does not give the reference's bits",
            _ => "stopped work before its end",
        };
        assert_error(open(0).unwrap_err(), ErrorKind::Unavailable, Reason::WrongResults, words);
        open_untested()?;
        assert!(open(1)?.info().description().contains("driver for CUDA 12.4"));
        let absent = open(2).unwrap_err();
        assert_eq!((absent.kind(), absent.reason()), (ErrorKind::Unavailable, None));
        Ok(())
    });
}

#[test]
fn a_kernel_with_a_split_fma_is_refused_before_its_first_use() {
    let runs: [&[_]; 7] = [
        &[("UNFUSED", "isobit_linear_int8_gemv"), ("UNFUSED_INDEX", "20")],
        &[("UNFUSED", "isobit_linear_int8_tiled"), ("UNFUSED_INDEX", "40"), ("CAPABILITY", "80")],
        &[("UNFUSED", "isobit_exp"), ("UNFUSED_INDEX", "3")],
        &[("UNFUSED", "isobit_tanh")],
        &[("UNFUSED", "isobit_softmax"), ("UNFUSED_INDEX", "4")],
        &[("UNFUSED", "isobit_adamw"), ("UNFUSED_INDEX", "1")],
        &[("UNFUSED", "isobit_matmul_blocks_tiled"), ("UNFUSED_INDEX", "300")],
    ];
    on_emulator(&runs, |entry| {
        let x = uniform(&[16, 32])?;
        let blocks = Tensor::zeros(isobit::TensorType::new(DType::Q4_0, [16, 32])?)?;
        let mut attrs = Attrs::new();
        let (op, inputs) = match entry {
            "isobit_adamw" => {
                let settings = [Tensor::new([4], &[1.0; 4])?, Tensor::scalar(true)];
                ("adamw", [&vec![x.clone(); 4][..], &settings].concat())
            }
            "isobit_matmul_blocks_tiled" => {
                attrs = attrs.with("transpose_b", true);
                ("matmul", vec![uniform(&[130, 32])?, blocks])
            }
            "isobit_linear_int8_gemv" => ("linear_int8", vec![x.clone(), blocks]),
            "isobit_linear_int8_tiled" => ("linear_int8", vec![uniform(&[130, 32])?, blocks]),
            _ => (&entry["isobit_".len()..], vec![x.clone()]),
        };
        let device = Device::open("cuda")?;
        for _ in 0..2 {
            let error = device.eval(op, &inputs, &attrs).unwrap_err();
            assert_error(error, ErrorKind::Device, Reason::WrongResults, &format!("kernel `{op}`"));
        }
        // Other kernels still run, and the conformance suite can run the wrong one.
        device.eval("log", &[x], &Attrs::new())?;
        open_untested()?.eval(op, &inputs, &attrs).map(drop)
    });
}

#[test]
fn a_model_is_refused_for_an_fma_that_the_opening_self_test_never_runs() {
    let runs: [&[_]; 3] = [
        &[("UNFUSED", "isobit_paged_attention_scores"), ("UNFUSED_INDEX", "61")],
        // This is in the masked loop, and the next is in SiLU's polynomial.
        &[("UNFUSED", "isobit_paged_attention_values"), ("UNFUSED_INDEX", "38")],
        &[("UNFUSED", "isobit_linear_chain_gemv"), ("UNFUSED_INDEX", "260")],
    ];
    on_emulator(&runs, |entry| {
        let device = Device::open("cuda")?;
        let generate = || {
            let mut conversation = Model::load("random:tiny", &device)?.conversation();
            let options = GenerateOptions::new().max_tokens(1);
            conversation.complete(&[1, 2], &options)?.try_for_each(|token| token.map(drop))
        };
        let error = generate().unwrap_err();
        let (op, _) = entry["isobit_".len()..].rsplit_once('_').unwrap();
        assert_error(error, ErrorKind::Device, Reason::WrongResults, &format!("kernel `{op}`"));
        Ok(())
    });
}

#[test]
fn a_step_that_silently_stops_is_an_error_and_loses_the_device() {
    on_emulator(&[&[("ABORT", "isobit_neg")]], |_| {
        let mut g = Graph::new();
        let x = g.constant(uniform(&[4])?);
        let y = g.neg(x)?;
        g.output("y", y)?;
        for is_traced in [false, true] {
            let device = Device::open("cuda")?;
            let mut instance = device.compile(&g)?.instance()?;
            let outcome =
                if is_traced { instance.step_traced().map(drop) } else { instance.step() };
            let later = device.eval("abs", &[uniform(&[4])?], &Attrs::new());
            for error in [outcome.unwrap_err(), later.unwrap_err()] {
                assert_error(error, ErrorKind::Device, Reason::DeviceLost, "before its end");
            }
            assert!(instance.get("y").is_err());
        }
        Ok(())
    });
}

#[test]
fn conform_fails_a_gpu_that_gives_wrong_bits_and_goes_on_to_name_the_kernel() {
    let driver = crate::cuda::Driver::emulated();
    let conform = |spoiled: &str, selection: &str| {
        let mut command = driver.isobit(&format!("conform --backend cuda {selection}"));
        command.envs([
            ("ISOBIT_EMULATOR_DEVICES", "2"),
            ("ISOBIT_EMULATOR_DEFECTIVE_DEVICE", "0"),
            ("ISOBIT_EMULATOR_UNFUSED", spoiled),
        ]);
        let report = crate::json(&mut command, 1);
        let rows = report["results"].as_array().unwrap().iter();
        let row = |row: &serde_json::Value| {
            format!("{} {} {}", row["device"], row["name"], row["status"])
        };
        rows.map(row).collect::<Vec<_>>().join("; ").replace('"', "")
    };
    let relu = "--case relu/f32/9/ordinary";
    assert_eq!(
        conform("isobit_matmul_gemv", relu),
        "cuda 0 self-test failed; cuda 0 relu passed; cuda 0 relu (decomposed) passed; cuda 1 relu passed; \
         cuda 1 relu (decomposed) passed"
    );
    assert_eq!(
        conform(
            "isobit_matmul_gemv",
            "--device 0 --kernel cuda/matmul --case matmul/f32/1x131x83/ordinary"
        ),
        "cuda 0 self-test failed; cuda 0 matmul failed"
    );
    // This kernel is tested at its first use, and not as the device opens.
    assert_eq!(
        conform("isobit_exp", "--kernel cuda/exp --case exp/f32/9/sparse"),
        "cuda 0 exp failed; cuda 1 exp passed"
    );
}
