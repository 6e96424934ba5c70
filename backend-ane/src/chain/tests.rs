//! The pipeline, on an engine that only records what it is given.

use std::path::PathBuf;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::*;
use crate::engine::PredictionStats;

/// A shard's file name, how many times its session has run, and the addresses of its inputs and its outputs.
type Calls = Arc<Mutex<Vec<(String, usize, Vec<usize>, Vec<usize>)>>>;

#[derive(Clone, Default)]
struct Recorder {
    calls: Calls,
    path: PathBuf,
    runs: usize,
}

impl Engine for Recorder {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("a recorder")
    }

    fn load(&self, path: &Path, _: bool) -> Result<Arc<dyn LoadedModel>> {
        Ok(Arc::new(Self { path: path.into(), ..self.clone() }))
    }
}

impl LoadedModel for Recorder {
    fn session(self: Arc<Self>) -> Result<Box<dyn Session>> {
        Ok(Box::new(Self::clone(&self)))
    }

    fn placements(&self) -> Result<Vec<Placement>> {
        Ok(Vec::new())
    }
}

/// Each output is the hidden state's first value, plus one, but -7 overflows.
impl Session for Recorder {
    fn predict(
        &mut self,
        inputs: &[&Array],
        outputs: &mut [&mut Array],
    ) -> Result<PredictionStats> {
        assert!(inputs[0].name == HIDDEN_IN && outputs[0].name != HIDDEN_IN);
        let next = Some(inputs[0].halves()[0])
            .filter(|first| first.to_f32() != -7.0)
            .map_or(f16::INFINITY, |first| first + f16::ONE);
        outputs.iter_mut().for_each(|output| output.halves_mut().fill(next));
        let address = |array: &Array| array.halves().as_ptr().addr();
        let name = self.path.file_name().unwrap().to_string_lossy().into();
        let read = inputs.iter().map(|array| address(array)).collect();
        self.calls.lock().unwrap().push((
            name,
            self.runs,
            read,
            outputs.iter().map(|array| address(array)).collect(),
        ));
        self.runs += 1;
        Ok(PredictionStats::default())
    }
}

/// Three shards of layers and two of the head. Token t embeds as 10·t.
fn open(change: impl FnOnce(&mut Value)) -> Result<(Chain, Calls)> {
    let tables = [0.0, 10.0, 20.0, 30.0].map(f16::from_f32);
    let hash = |bytes| isobit_core::Hasher::default().bytes(bytes).finish().to_string();
    let shard = |name: &str, layers: usize, logits: &[usize]| json!({ "name": name, "hash": hash(&[]), "layers": layers, "logits": logits });
    let mut manifest = json!({
        "version": 1, "tables_hash": hash(bytemuck::cast_slice(&tables)), "width": 1, "context": 3,
        "embedding": [{ "by_token": true, "start": 0, "rows": 4 }],
        "shared": [{ "name": "slot", "shape": [3], "source": "slot" }],
        "shards": [shard("layer_00", 2, &[]), shard("layer_01", 2, &[]), shard("layer_02", 1, &[]), shard("head_00", 0, &[2, 1]), shard("head_01", 0, &[1])],
    });
    change(&mut manifest);
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::default();
    std::fs::write(folder.path().join("chain.json"), manifest.to_string()).unwrap();
    std::fs::write(folder.path().join("tables.bin"), bytemuck::cast_slice(&tables)).unwrap();
    for name in [
        "layer_00.mlpackage",
        "layer_01.mlpackage",
        "layer_01.mlmodelc",
        "layer_02.mlmodelc",
        "head_00.mlpackage",
        "head_01.mlpackage",
    ] {
        std::fs::create_dir_all(folder.path().join(name).join("Data")).unwrap();
    }
    Ok((Chain::open_on(folder.path(), || Ok(Arc::new(recorder.clone())))?, recorder.calls))
}

#[test]
fn hidden_state_passes_between_two_buffers_and_masks_are_shared() -> Result<()> {
    let (mut chain, calls) = open(|_| ())?;
    let first = chain.step(ChainInput::Token(2))?;
    assert_eq!((first.hidden, first.logits, first.submissions), (vec![23.0], vec![24.0; 4], 5));
    assert_eq!(chain.step(ChainInput::Hidden(&[0.5]))?.logits, [4.5; 4]);

    let calls = calls.lock().unwrap();
    let names: Vec<_> = calls[..3].iter().map(|call| call.0.as_str()).collect();
    assert_eq!(names, ["layer_00.mlpackage", "layer_01.mlpackage", "layer_02.mlmodelc"]);
    let distinct = |addresses: Vec<usize>| {
        addresses.into_iter().collect::<std::collections::BTreeSet<_>>().len()
    };
    let layers = || calls.iter().filter(|call| call.0.starts_with("layer"));
    assert_eq!(distinct(layers().flat_map(|call| [call.2[0], call.3[0]]).collect()), 2);
    assert_eq!(distinct(layers().map(|call| call.2[1]).collect()), 1);
    Ok(())
}

#[test]
fn the_first_layers_run_alone_and_a_reset_starts_new_state() -> Result<()> {
    let (mut chain, calls) = open(|_| ())?;
    let step = chain.step_layers(ChainInput::Token(1), 4)?;
    assert_eq!((step.hidden, step.logits.len(), step.submissions), (vec![12.0], 0, 2));
    let mut error = |input, layers| chain.step_layers(input, layers).unwrap_err().to_string();
    assert!(error(ChainInput::Token(1), 3).contains("they end after [2, 4, 5]"));
    assert!(error(ChainInput::Token(1), 5).contains("ran only 4 layers"));
    assert!(error(ChainInput::Token(4), 2).contains("out of range 0 to 3"));
    assert!(error(ChainInput::Hidden(&[1.0, 2.0]), 2).contains("has 2 values, not 1"));
    assert!(error(ChainInput::Hidden(&[1e9]), 2).contains("not finite in fp16"));
    assert_eq!(chain.position(), 1);

    chain.reset()?;
    (0..3).try_for_each(|_| chain.step(ChainInput::Token(0)).map(drop))?;
    assert!(
        chain.step(ChainInput::Token(0)).unwrap_err().to_string().contains("3 positions is full")
    );
    let runs: Vec<_> = calls
        .lock()
        .unwrap()
        .iter()
        .filter(|call| call.0.starts_with("layer_00"))
        .map(|call| call.1)
        .collect();
    assert_eq!(runs, [0, 0, 1, 2]);

    chain.reset()?;
    assert_eq!(chain.step(ChainInput::Hidden(&[-7.0]))?.hidden, [f32::INFINITY]);
    assert!(
        chain
            .step(ChainInput::Token(0))
            .unwrap_err()
            .to_string()
            .contains("overflowed fp16; reset")
    );
    Ok(())
}

#[test]
fn a_damaged_manifest_is_an_error_and_never_a_panic() {
    for (pointer, value, words) in [
        ("/version", json!(2), "its version is 2"),
        ("/shards/1/name", json!("layer_09"), "the shard layer_09 is missing"),
        ("/shards/1/name", json!("../x"), "not a shard's name"),
        ("/shards/1/layers", json!(0), "out of place"),
        ("/embedding/0/start", json!(1), "not all in tables.bin"),
        ("/tables_hash", json!("0"), "tables.bin is damaged"),
        ("/shards/1/hash", json!("0"), "layer_01.mlpackage is damaged"),
        ("/shared/0/shape", json!([2]), "not a table or a mask"),
    ] {
        let error = open(|manifest| *manifest.pointer_mut(pointer).unwrap() = value)
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(words), "{pointer}: {error}");
    }
    let numbers = [
        "/width",
        "/context",
        "/embedding/0/rows",
        "/embedding/0/start",
        "/shared/0/shape/0",
        "/shards/0/layers",
        "/shards/3/logits/0",
    ];
    for (pointer, value) in numbers
        .into_iter()
        .flat_map(|pointer| [0, 1, 5, 1 << 40, u64::MAX].map(|value| (pointer, value)))
    {
        if let Ok((mut chain, _)) =
            open(|manifest| *manifest.pointer_mut(pointer).unwrap() = value.into())
        {
            assert!(chain.step(ChainInput::Token(2)).is_ok(), "{pointer} = {value}");
        }
    }
}
