//! The `ane` backend. The ignored tests need Core ML, or elsewhere `ISOBIT_EVALUATOR`: a Python with coremltools.

use std::path::Path;
use std::process::Command;

use isobit::ane::{Chain, ChainInput};
use isobit::models::{GenerateOptions, Model, ModelOptions};
use isobit::{Attrs, CompileOptions, DType, Device, DeviceOptions, Graph, Result, Tensor};
use serde_json::Value;

const TOKENS: [u32; 16] = [72, 101, 108, 108, 111, 44, 32, 119, 111, 114, 108, 100, 33, 0, 255, 7];
/// Less than a layer of `random:tiny`, and a third of its head.
const SMALL_SHARDS: usize = 31_000;

fn options() -> DeviceOptions {
    std::env::var("ISOBIT_EVALUATOR")
        .iter()
        .fold(DeviceOptions::new(), |options, python| options.with("evaluator", python))
}

fn bounded() -> ModelOptions {
    ModelOptions::new().context(32).compile(CompileOptions::new().allow_bounded(true))
}

/// The exit code, and stdout and stderr together.
fn run(folder: &Path, line: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_isobit"))
        .current_dir(folder)
        .args(line.split_whitespace())
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn evaluator_flag() -> String {
    options().get("evaluator").map_or(String::new(), |python| format!("--evaluator {python}"))
}

fn relative_rms(got: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(got.len(), wanted.len());
    (got.iter().zip(wanted).map(|(a, b)| (a - b) * (a - b)).sum::<f32>()
        / wanted.iter().map(|b| b * b).sum::<f32>())
    .sqrt()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
#[ignore = "needs Core ML or ISOBIT_EVALUATOR"]
fn the_released_shards_give_their_models_logits() -> Result<()> {
    let v1 = Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/released/v1");
    let mut chain = Chain::open(v1.join("shards"), &options())?;
    let wanted = Model::load(v1.join("tuned"), &Device::open("cpu")?)?.logits(&TOKENS, 16)?;
    for (token, wanted) in TOKENS.into_iter().zip(wanted.values::<f32>()?.chunks(256)) {
        assert!(relative_rms(&chain.step(ChainInput::Token(token))?.logits, wanted) < 0.01);
    }
    Ok(())
}

#[test]
fn export_writes_whole_folders_of_shards_on_any_system() {
    let folder = tempfile::tempdir().unwrap();
    let export =
        |flags: &str| run(folder.path(), &format!("export coreml --model random:tiny {flags}"));
    assert_eq!((export("-o one").0, export("-o deep/many --shard-mb 0.05").0), (0, 0));
    assert_eq!(
        names(&folder.path().join("one")),
        ["chain.json", "layer_00.mlpackage", "tables.bin"]
    );
    let shards =
        ["head_00", "head_01", "layer_00", "layer_01"].map(|name| format!("{name}.mlpackage"));
    assert_eq!(names(&folder.path().join("deep/many"))[1..5], shards);
    for (flags, words) in [
        ("-o one", "is in the way"),
        ("-o x --shard-mb nan", "0 or more"),
        ("-o x --arithmetic integer", "only whole models"),
        ("-o x --context 0", "context must be"),
    ] {
        let (code, text) = export(flags);
        assert!(code == 2 && text.contains(words), "{flags}: {text}");
    }
    assert_eq!(names(folder.path()), ["deep", "one"]);
    assert!(
        run(folder.path(), "chain deep --tokens 1")
            .1
            .contains("give a folder that `export coreml` wrote")
    );
}

#[cfg(not(target_os = "macos"))]
#[test]
fn elsewhere_than_macos_it_says_why_it_is_unavailable() {
    let here = Path::new(".");
    assert!(
        run(here, "devices")
            .1
            .contains("unavailable  ane: the Neural Engine needs Core ML, on macOS 15")
    );
    for (python, words) in
        [("/absent", "cannot start /absent"), ("false", "is not a Python with coremltools")]
    {
        let (code, text) = run(here, &format!("conform --backend ane --evaluator {python}"));
        assert!(code == 2 && text.contains(words), "{text}");
    }
}

#[test]
#[ignore = "needs Core ML or ISOBIT_EVALUATOR"]
fn the_tiny_model_decodes_within_a_percent_as_one_shard_or_several_and_after_a_reset() -> Result<()>
{
    let wanted = Model::load("random:tiny", &Device::open("cpu")?)?.logits(&TOKENS, 1)?;
    for (limit, shards) in [(usize::MAX, 1), (SMALL_SHARDS, 5)] {
        let folder = tempfile::tempdir().unwrap();
        Model::export_coreml("random:tiny", &bounded().shard_bytes(limit), folder.path())?;
        let mut chain = Chain::open(folder.path(), &options())?;
        for _ in 0..2 {
            for (token, wanted) in TOKENS.into_iter().zip(wanted.values::<f32>()?.chunks(256)) {
                let step = chain.step(ChainInput::Token(token))?;
                let error = relative_rms(&step.logits, wanted);
                println!("{shards} shards, position {}: {error}", chain.position());
                assert!(error < 0.01 && step.submissions == shards, "{error} at {chain:?}");
            }
            chain.reset()?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs Core ML or ISOBIT_EVALUATOR"]
fn a_model_on_the_backend_generates_scores_rewinds_and_says_that_it_is_bounded() -> Result<()> {
    let (device, exact) =
        (Device::open_with("ane", &options())?, Model::load("random:tiny", &Device::open("cpu")?)?);
    assert!(
        Model::load("random:tiny", &device)
            .unwrap_err()
            .to_string()
            .contains("bounded, which was not allowed")
    );
    let model = Model::load_with("random:tiny", &device, &bounded().shard_bytes(SMALL_SHARDS))?;
    assert!(model.bounded_kernels().contains(&"ane/attention".into()));
    assert!(relative_rms(&model.score(&TOKENS[..6])?, &exact.score(&TOKENS[..6])?) < 0.01);
    assert!(model.trainable().unwrap_err().to_string().contains("constant weights"));

    let (mut conversation, few) = (model.conversation(), GenerateOptions::new().max_tokens(3));
    let mut generate =
        |prompt: &[u32]| conversation.complete(prompt, &few)?.collect::<Result<Vec<_>>>();
    let [first, other, again] = [generate(&[1, 2, 3])?, generate(&[1, 9])?, generate(&[1, 2, 3])?];
    assert!(first == again && first != other);
    let mut batch = model.batch(2)?;
    batch.add(&[1, 9], &few).and(batch.add(&[1, 2, 3], &few))?;
    assert_eq!(
        batch.finish()?[1].logprobs(),
        first.iter().map(|token| token.logprob).collect::<Vec<_>>()
    );
    Ok(())
}

#[test]
#[ignore = "needs Core ML or ISOBIT_EVALUATOR"]
fn a_norm_survives_large_activations_and_an_op_with_no_lowering_is_named() -> Result<()> {
    let device = Device::open_with("ane", &options())?;
    let run = |op: &str, constants: &[Tensor]| {
        let mut g = Graph::new();
        let mut inputs = vec![g.input("x", DType::F32, [2])?];
        inputs.extend(constants.iter().map(|tensor| g.constant(tensor.clone())));
        let y = g.apply_named(op, &inputs, &Attrs::new())?[0];
        g.output("y", y)?;
        device
            .compile_with(&g, &CompileOptions::new().allow_bounded(true))?
            .run(&[("x", &Tensor::new([2], &[30000.0, -30000.0])?)])
    };
    assert!(
        relative_rms(
            run("rms_norm", &[Tensor::new([2], &[1.0, 1.0])?])?[0].values()?,
            &[1.0, -1.0]
        ) < 0.002
    );
    assert!(run("argmax", &[]).unwrap_err().to_string().contains("has no kernel for argmax"));
    Ok(())
}

#[test]
#[ignore = "needs Core ML or ISOBIT_EVALUATOR"]
fn the_command_runs_the_first_layers_and_takes_hidden_states() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(
        run(
            folder.path(),
            "export coreml --model random:tiny --context 4 --shard-mb 0.1 -o shards"
        )
        .0,
        0
    );
    let chain = |flags: &str| {
        let (code, text) =
            run(folder.path(), &format!("chain shards --json {} {flags}", evaluator_flag()));
        assert_eq!(code, 0, "{text}");
        serde_json::from_str::<Value>(&text).unwrap()
    };
    let first = chain("--tokens 5,6 --layers 1 -o hidden.npy --placement");
    assert!(
        first["steps"][1]["submissions"] == 1
            && first["steps"][1]["top_token"].is_null()
            && first["placement"]["conv"].is_object()
    );
    let whole = chain("--hidden hidden.npy");
    assert!(
        whole["steps"][1]["submissions"] == 3
            && whole["steps"][1]["top_token"].is_u64()
            && whole["steps"][1]["seconds"].as_f64() > Some(0.0)
    );
}

#[test]
#[ignore = "slow; needs Core ML or ISOBIT_EVALUATOR, and downloads models"]
fn real_models_stay_in_range_and_agree_on_the_top_token() -> Result<()> {
    const TEXT: &str = "The lighthouse keeper climbed the stairs every evening at dusk, and when he reached the top he lit the great \
        lamp and watched the ships pass safely by the rocks until morning came again.";
    let top = |logits: &[f32]| (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    // The logits of GPT-2 are near -100, where fp16 steps by 1/16, so close ones tie.
    for (name, least) in
        [("HuggingFaceTB/SmolLM2-135M-Instruct", 30), ("openai-community/gpt2", 28)]
    {
        let (exact, folder) =
            (Model::load(name, &Device::open("cpu")?)?, tempfile::tempdir().unwrap());
        let tokens = &exact.encode(TEXT)?[..32];
        Model::export_coreml(name, &bounded().shard_bytes(100 << 20), folder.path())?;
        let (mut chain, mut agreed, mut peak) = (Chain::open(folder.path(), &options())?, 0, 0f32);
        for (&token, wanted) in
            tokens.iter().zip(exact.logits(tokens, 32)?.values::<f32>()?.chunks(exact.vocabulary()))
        {
            let step = chain.step(ChainInput::Token(token))?;
            peak = step.logits.iter().chain(&step.peak).fold(peak, |peak, value| {
                if value.is_nan() { f32::INFINITY } else { peak.max(value.abs()) }
            });
            agreed += usize::from(top(&step.logits) == top(wanted));
        }
        println!("{name}: the top token agrees at {agreed} of 32, and the largest value is {peak}");
        assert!(agreed >= least && peak.is_finite());
    }
    Ok(())
}
