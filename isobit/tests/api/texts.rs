//! Embedding and scoring texts, and stop strings. `scripts/check_texts.py` compares real models with their own libraries.

use isobit::models::{EmbedOptions, Embedder, GenerateOptions, Model, ModelOptions, Receipt, Stop};
use isobit::{Reason, Result};
use serde_json::json;
use tempfile::TempDir;

use crate::encoder_folder::{self, write_json};
use crate::{assert_error, bits, cpu, every_device, prompt};

fn encoder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    encoder_folder::write(folder.path());
    folder
}

fn words(count: usize) -> String {
    (0..count).map(|number| format!("{} ", char::from(b'a' + (number * 7 % 26) as u8))).collect()
}

#[test]
fn a_vector_is_the_same_alone_among_others_and_on_every_device() -> Result<()> {
    let folder = encoder();
    let modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"];
    write_json(folder.path(), "1/config.json", json!({ "pooling_mode": modes }));
    let texts = [0, 140, 5, 100, 6, 31, 125, 1].map(words);
    let options = EmbedOptions::new();
    let embedder = Embedder::load(folder.path(), &cpu())?;
    let together = embedder.embed(&texts, &options)?;
    assert_eq!(together.shape(), [8, 6 * 24]);
    for (text, vector) in texts.iter().zip(together.values::<f32>()?.chunks(6 * 24)) {
        assert_eq!(bits(embedder.embed(&[text], &options)?.values()?), bits(vector));
        assert!((vector.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-6);
    }
    for device in every_device() {
        assert_eq!(
            Embedder::load(folder.path(), &device)?.embed(&texts, &options)?,
            together,
            "{device}"
        );
    }
    assert_eq!(
        together.hash().to_string(),
        "57060ff6c68b61562eee572cc03324bce0927978d95ddb47ea40c5f26a1f0ea5"
    );
    Ok(())
}

#[test]
fn a_long_text_is_an_error_unless_it_may_be_cut() -> Result<()> {
    let folder = encoder();
    let embedder = Embedder::load(folder.path(), &cpu())?;
    let error = embedder.embed(&[words(1), words(149)], &EmbedOptions::new()).unwrap_err();
    assert!(matches!(error.reason(), Some(Reason::ContextTooLong { .. })));
    assert!(
        error.to_string().contains("text 2: it has 151 tokens, but the model reads 150"),
        "{error}"
    );
    let cut = embedder.embed(&[words(170)], &EmbedOptions::new().truncate(true))?;
    assert_eq!(cut, embedder.embed(&[words(148)], &EmbedOptions::new())?);

    let longer = Embedder::load_with(folder.path(), &cpu(), &ModelOptions::new().context(200))?;
    assert_eq!(longer.encode(&words(198), &EmbedOptions::new())?.tokens.len(), 200);
    assert_error(
        Embedder::load_with(folder.path(), &cpu(), &ModelOptions::new().context(201)),
        "the model's 200 tokens",
    );
    Ok(())
}

#[test]
fn prompts_and_the_tokenizers_config_apply() -> Result<()> {
    let folder = encoder();
    let tokens = |options: EmbedOptions| -> Result<Vec<u32>> {
        Ok(Embedder::load(folder.path(), &cpu())?.encode("A b", &options)?.tokens)
    };
    assert_eq!(tokens(EmbedOptions::new())?, [2, 4, 5, 3]);
    assert_eq!(tokens(EmbedOptions::new().prompt_name("query"))?, [2, 20, 4, 5, 3]);
    assert_error(tokens(EmbedOptions::new().prompt_name("passage")), r#"it has ["query"]"#);

    write_json(folder.path(), "tokenizer_config.json", json!({ "do_lower_case": false }));
    assert_eq!(tokens(EmbedOptions::new())?, [2, 1, 5, 3]);
    write_json(folder.path(), "sentence_bert_config.json", json!({ "do_lower_case": true }));
    let prompts = json!({ "prompts": { "query": "q " }, "default_prompt_name": "query" });
    write_json(folder.path(), "config_sentence_transformers.json", prompts);
    assert_eq!(tokens(EmbedOptions::new())?, [2, 20, 4, 5, 3]);
    Ok(())
}

#[test]
fn what_would_change_a_vector_and_is_not_supported_is_refused() {
    let module = |path: &str, class: &str| json!({ "path": path, "type": class });
    let [transformer, pooling] = [("", "Transformer"), ("1", "Pooling")]
        .map(|(path, class)| module(path, &format!("sentence_transformers.models.{class}")));
    for (file, contents, message) in [
        (
            "modules.json",
            json!([transformer, pooling, module("2", "sentence_transformers.models.Dense")]),
            "\"Dense\"",
        ),
        ("modules.json", json!([module("", "custom.Transformer"), pooling]), "custom.Transformer"),
        (
            "modules.json",
            json!([transformer, module("../1", "sentence_transformers.models.Pooling")]),
            "outside the folder",
        ),
        (
            "modules.json",
            json!([transformer, module("7", "sentence_transformers.models.Pooling")]),
            "is missing",
        ),
        ("1/config.json", json!({ "pooling_mode": "median" }), "\"median\""),
        (
            "sentence_bert_config.json",
            json!({ "model_args": { "dtype": "float16" } }),
            "\"model_args\"",
        ),
        (
            "config_sentence_transformers.json",
            json!({ "model_type": "SparseEncoder" }),
            "SparseEncoder",
        ),
        (
            "config.json",
            json!({ "model_type": "bert", "position_embedding_type": "alibi" }),
            "alibi",
        ),
        ("config.json", json!({ "model_type": "bert", "hidden_act": "relu" }), "relu"),
        ("config.json", json!({ "model_type": "llama" }), "can embed"),
    ] {
        let folder = encoder();
        write_json(folder.path(), file, contents);
        assert_error(Embedder::load(folder.path(), &cpu()), message);
    }
    assert_error(Model::load(encoder().path(), &cpu()), "it can only embed");
}

#[test]
#[ignore = "it downloads all-MiniLM-L6-v2"]
fn the_real_encoder_is_within_1e_5_of_sentence_transformers() -> Result<()> {
    let embedder = Embedder::load("sentence-transformers/all-MiniLM-L6-v2", &cpu())?;
    let vector = embedder.embed(&["A cat sits on the mat."], &EmbedOptions::new())?;
    // Every 64th element of what sentence-transformers 6.3.0 gives.
    let expected: [f32; 6] = [0.1265352, 0.0449634, -0.0746458, 0.0276508, -0.0171313, -0.1038844];
    for (found, expected) in vector.values::<f32>()?.iter().step_by(64).zip(expected) {
        assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
    }
    Ok(())
}

fn short_model(context: usize) -> Result<Model> {
    Model::load_with("random:tiny", &cpu(), &ModelOptions::new().context(context))
}

#[test]
fn each_token_is_scored_once_in_the_first_window_that_predicts_it() -> Result<()> {
    let model = short_model(21)?;
    let tokens = prompt(70);
    for stride in [1, 8, 21] {
        let in_its_window = |number: usize| -> Result<f32> {
            let start = (0..).step_by(stride).find(|start| number <= start + 21).unwrap();
            Ok(*model.score(&tokens[start..=number])?.last().unwrap())
        };
        let expected: Vec<f32> = (1..70).map(in_its_window).collect::<Result<_>>()?;
        let mut scorer = model.scorer().stride(stride)?;
        for first in [0, 1, 20, 21, 22, 45, 69, 70] {
            let score = scorer.tokens(tokens.clone(), first)?;
            assert_eq!(
                bits(&score.logprobs),
                bits(&expected[first.max(1) - 1..]),
                "stride {stride}, from {first}"
            );
        }
    }
    assert_error(model.scorer().stride(22), "from 1 to the context of 21");
    Ok(())
}

#[test]
#[allow(clippy::disallowed_methods, reason = "the platform's exp is the independent source")]
fn a_continuation_has_the_bits_of_the_whole_text_whatever_was_scored_before() -> Result<()> {
    let model = short_model(100)?;
    let mut scorer = model.scorer();
    for answer in [" yes", " no", " yes"] {
        let score = scorer.continuation("Is it so?", answer)?;
        let whole = model.score(&model.encode(&format!("Is it so?{answer}"))?)?;
        assert_eq!(bits(&score.logprobs), bits(&whole[8..]));
        let total = score.total();
        assert_eq!(total.logprob, whole[8..].iter().map(|&x| f64::from(x)).sum::<f64>());
        let perplexity = (-total.logprob / answer.len() as f64).exp();
        assert!((total.perplexity().unwrap() / perplexity - 1.0).abs() < 1e-14);
    }
    assert_eq!(scorer.text("a")?.total().perplexity(), None);
    Ok(())
}

#[test]
fn a_stop_string_ends_the_text_before_it_and_is_in_the_receipt() -> Result<()> {
    let model = short_model(300)?;
    let options = GenerateOptions::new()
        .max_tokens(200)
        .sampling(isobit::Sampling::temperature(1.0))
        .hash(true);
    let whole = model.conversation().complete(&prompt(3), &options)?.text()?;
    let pair =
        |start: &usize| whole.as_bytes().get(*start..start + 2).is_some_and(<[u8]>::is_ascii);
    let stop = (20..whole.len()).find(pair).map(|start| &whole[start..start + 2]).unwrap();

    let mut conversation = model.conversation();
    let mut reply =
        conversation.complete(&prompt(3), &options.clone().stop_strings([stop, "never this"]))?;
    assert_eq!(reply.text()?, whole[..whole.find(stop).unwrap()]);
    assert_eq!(reply.stop(), Some(Stop::StopString));
    let receipt = Receipt::from_json(&Receipt::of_generation(reply.completion(), None)?.to_json())?;
    let verdict = receipt.verify(&model, None)?;
    assert!(verdict.holds() && verdict.to_string().contains("`stop_strings`"), "{verdict}");

    assert_error(
        model.conversation().complete(&prompt(3), &options.stop_strings([""])),
        "from 1 to 1024 bytes",
    );
    Ok(())
}
