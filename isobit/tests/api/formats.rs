//! Tensors in safetensors and `.npy` files.

use std::collections::BTreeMap;

use isobit::formats::npy;
use isobit::formats::safetensors::{self, SafetensorsFile};
use isobit::{DType, Graph, Ops, Reason, Result, State, Tensor, TensorType};

use crate::{assert_error, cpu, mutations, uniform};

/// A tensor of each type that both formats hold, with a scalar and an empty one.
fn samples() -> Result<BTreeMap<String, Tensor>> {
    let tensors = [
        ("a.bool", Tensor::new([3], &[true, false, true])?),
        ("b.f16", uniform(0, &[3, 1], 9.0).to_dtype(DType::F16)?),
        ("c.f32", Tensor::new([2, 2], &[-0.0, f32::INFINITY, f32::NAN, 1e-45])?),
        ("d.i32", Tensor::scalar(i32::MIN)),
        ("e.empty", Tensor::zeros(TensorType::new(DType::F32, [0, 4])?)?),
    ];
    Ok(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
}

fn npy_file(header: &str, data: &[u8]) -> Vec<u8> {
    let len = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &len[..], header.as_bytes(), data].concat()
}

#[test]
fn every_type_comes_back_with_its_bits() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensors");
    let mut tensors = samples()?;
    for tensor in tensors.values() {
        npy::write(&path, tensor)?;
        assert_eq!(npy::read(&path)?, *tensor);
    }
    let bf16 = uniform(1, &[5], 1.0).to_dtype(DType::BF16)?;
    npy::write(&path, &bf16)?;
    assert_eq!(npy::read(&path)?, bf16.to_dtype(DType::F32)?);

    tensors.insert("f.bf16".into(), bf16);
    safetensors::write(&path, &tensors)?;
    assert_eq!(safetensors::read(&path)?, tensors);
    // Wide types come first, so each tensor is aligned.
    assert_eq!(SafetensorsFile::open(&path)?.names().last().unwrap(), "a.bool");
    Ok(())
}

#[test]
fn a_graph_goes_on_from_saved_state() -> Result<()> {
    let mut g = Graph::new();
    let total = g.state("total", DType::F32, [4])?;
    let step = g.constant(uniform(0, &[4], 1.0));
    let next = g.add(total, step)?;
    g.assign(total, next)?;
    let device = cpu();
    let program = device.compile(&g)?;
    let mut first = program.instance()?;
    first.step()?;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    safetensors::write(&path, [("total", &first.state().get("total")?)])?;
    let state = State::new(&device);
    for (name, tensor) in safetensors::read(&path)? {
        state.insert(&name, &tensor)?;
    }
    program.bind(&state)?.step()?;
    first.step()?;
    assert_eq!(state.get("total")?, first.state().get("total")?);
    Ok(())
}

#[test]
fn what_safetensors_cannot_hold_is_refused_and_the_old_file_stays() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.safetensors");
    let x = uniform(0, &[1, 32], 1.0);
    safetensors::write(&path, [("x", &x)])?;
    let blocks = Tensor::zeros(TensorType::new(DType::Q8_0, [1, 32])?)?;
    assert_error(safetensors::write(&path, [("w", &blocks)]), "`w` is q8_0");
    assert_error(safetensors::write(&path, [("x", &x), ("x", &x)]), "two tensors are named `x`");
    assert_error(safetensors::write(&path, [("__metadata__", &x)]), "reserves the name");
    assert_eq!(safetensors::read(&path)?["x"], x);

    std::fs::write(&path, [std::fs::read(&path).unwrap(), vec![0]].concat()).unwrap();
    assert_error(safetensors::read(&path), "goes on after its last tensor");
    Ok(())
}

#[test]
fn float64_is_rounded_only_on_request() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = "{'descr': '<f8', 'fortran_order': False, 'shape': (2,)}";
    std::fs::write(&file, npy_file(header, [0.5, 0.1].map(f64::to_le_bytes).as_flattened()))
        .unwrap();
    assert_error(npy::read(&file), "1 of its float64 values are not exact");
    assert_eq!(npy::read_rounding(&file)?, (Tensor::new([2], &[0.5, 0.1])?, 1));
    Ok(())
}

#[test]
fn fortran_order_is_read_at_any_rank() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3, 2)}";
    std::fs::write(&file, npy_file(header, &Vec::from_iter(0..12))).unwrap();
    assert_eq!(npy::read(&file)?, Tensor::new([2, 3, 2], &[0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11])?);
    Ok(())
}

#[test]
fn a_damaged_file_is_read_or_named_and_never_panics() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensors");
    let expect_named = |result: Result<()>| match result {
        Err(error) if error.kind() != isobit::ErrorKind::Unsupported => {
            assert!(matches!(error.reason(), Some(Reason::BadFile { .. })), "{error:?}");
            assert!(error.to_string().starts_with(path.to_str().unwrap()), "{error}");
        }
        _ => {}
    };
    safetensors::write(&path, &samples()?)?;
    for bytes in mutations(&std::fs::read(&path).unwrap(), 400).take(300) {
        std::fs::write(&path, bytes).unwrap();
        expect_named(safetensors::read(&path).map(drop));
    }
    npy::write(&path, &uniform(0, &[2, 3, 4], 1.0))?;
    for bytes in mutations(&std::fs::read(&path).unwrap(), 80).take(300) {
        std::fs::write(&path, bytes).unwrap();
        expect_named(npy::read(&path).map(drop));
    }
    Ok(())
}
