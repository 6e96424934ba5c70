//! Files that the first release wrote.

use std::path::Path;

use super::v1;
use crate::{command, json};

#[test]
fn the_receipts_hold() {
    for receipt in ["generation-receipt.json", "training-receipt.json", "tuned/receipt.json"] {
        for backend in ["cpu", "reference"] {
            let verdict = json(&v1(), &format!("verify {receipt} --backend {backend}"));
            assert_eq!(verdict["finished"], true, "{receipt}");
            assert!(verdict["not_checked"]["format"].is_string(), "{verdict}");
        }
    }
    assert_eq!(
        json(&v1(), "verify tuned/receipt.json --result tuned")["checked"]["result"]["folder"],
        "tuned"
    );
}

#[test]
fn the_checkpoint_goes_on_to_the_bits_of_a_run_that_never_stopped() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["training.jsonl", "tuned/checkpoint.isobit"] {
        let name = Path::new(file).file_name().unwrap();
        std::fs::copy(v1().join(file), folder.path().join(name)).unwrap();
    }
    let line = "train --data training.jsonl --steps 8 --resume checkpoint.isobit -o on \
        --receipt r.json --keep-checkpoints";
    let resumed = json(folder.path(), line);
    let expected = std::fs::read_to_string(v1().join("tuned-hashes.json")).unwrap();
    let expected: serde_json::Value = serde_json::from_str(&expected).unwrap();
    assert_eq!(resumed["hash"], expected["after_8_steps"]);
    assert_eq!(resumed["losses"].as_array().unwrap().len(), 8);

    // That trains again from the first step, against the history that the checkpoint kept.
    for line in
        ["verify r.json --model", "verify r.json --from checkpoint.isobit --result on --model"]
    {
        let output = command(folder.path(), line).arg(v1().join("model")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    let reply = json(&v1(), "generate hello --model tuned --max-tokens 8");
    assert_eq!(reply["hash"], expected["generate_hello_8"]);
}

#[test]
fn the_energy_model_is_read() {
    let model = isobit::energy::EnergyModel::read(v1().join("energy-model.json")).unwrap();
    let cpu = model.get(isobit::energy::Processor::Cpu);
    assert_eq!([cpu.idle_watts, cpu.busy_watts, cpu.picojoules_per_byte], [6.5, 3.0, 100.0]);
}
