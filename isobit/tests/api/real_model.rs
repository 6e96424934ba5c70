//! SmolLM2-135M-Instruct, which is downloaded on first use: `cargo test --workspace -- --ignored`.

use isobit::models::{GenerateOptions, Message, Model, Stop};
use isobit::{Device, Result};
use serde_json::Value;

use crate::cpu;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "downloads a model"]
fn the_answer_is_sensible_and_has_its_committed_hash() -> Result<()> {
    let mut conversation = Model::load(MODEL, &cpu())?.conversation();
    let mut answer = conversation
        .chat(&[Message::user("Why is the sky blue?")], &GenerateOptions::new().hash(true))?;
    assert!(
        answer
            .text()?
            .starts_with("The sky is blue because of a process called Rayleigh scattering.")
    );
    assert_eq!(answer.stop(), Some(Stop::StopToken));
    assert_eq!(
        answer.hash().unwrap().to_string(),
        "273fbdb19042f12d1d5564384c5128906a37d199d2a408b211c15e03c03ac587"
    );
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn the_reference_gives_the_same_logits() -> Result<()> {
    let (fast, slow) =
        (Model::load(MODEL, &cpu())?, Model::load(MODEL, &Device::open("reference")?)?);
    let tokens = fast.encode("Why is the sky blue?")?;
    let expected = slow.logits(&tokens, tokens.len())?;
    assert_eq!(
        [fast.logits(&tokens, 1)?, fast.logits(&tokens, tokens.len())?],
        [expected.clone(), expected]
    );
    Ok(())
}

/// `scripts/pytorch_fixture.py` made the fixture.
#[test]
#[ignore = "downloads a model"]
fn the_error_against_f64_is_no_more_than_pytorchs_in_f32() -> Result<()> {
    let fixture: Value =
        serde_json::from_str(include_str!("../fixtures/smollm2-f64.json")).unwrap();
    let truth: Vec<Vec<f64>> = serde_json::from_value(fixture["logits"].clone()).unwrap();
    let model = Model::load(MODEL, &cpu())?;
    let tokens = model.encode(fixture["text"].as_str().unwrap())?;
    assert_eq!((Value::from(&tokens[..]), tokens.len()), (fixture["tokens"].clone(), truth.len()));

    let (logits, stride) =
        (model.logits(&tokens, 64)?, fixture["stride"].as_u64().unwrap() as usize);
    let mut variance = 0.0;
    for (row, truth) in logits.values::<f32>()?.chunks(model.vocabulary()).zip(&truth) {
        let errors: Vec<f64> = row
            .iter()
            .step_by(stride)
            .zip(truth)
            .map(|(&ours, truth)| f64::from(ours) - truth)
            .collect();
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        variance += errors.iter().map(|error| (error - mean) * (error - mean)).sum::<f64>()
            / errors.len() as f64;
    }
    let (ours, pytorch) = (
        (variance / truth.len() as f64).sqrt(),
        fixture["pytorch_f32_rms_error"].as_f64().unwrap(),
    );
    assert!(ours <= pytorch, "RMS error {ours:e}, against PyTorch's {pytorch:e}");
    Ok(())
}
