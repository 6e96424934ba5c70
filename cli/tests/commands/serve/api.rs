//! Each endpoint, with one client.

use std::path::Path;

use base64::Engine;
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, chat, joined, with};

#[test]
fn a_chat_has_generates_hash_whole_or_streamed_and_reports_its_seed() {
    let server = Server::tiny("");
    let whole =
        server.post(CHAT, &chat("hi", json!({ "n": 2, "logprobs": true, "top_logprobs": 3 })));
    let choice = &whole["choices"][1];
    let seed = &choice["isobit"]["seed"];
    let line = format!(
        "generate hi --model random:tiny --max-tokens 6 --temperature 1 --seed {seed} --choice 1"
    );
    let expected = crate::json(Path::new("."), &line);
    assert_eq!(
        (&choice["isobit"]["hash"], &choice["message"]["content"]),
        (&expected["hash"], &expected["text"])
    );
    let last = &choice["logprobs"]["content"][5];
    assert_eq!(
        (&last["logprob"], &last["bytes"][0]),
        (&expected["logprobs"][5], &expected["tokens"][5])
    );
    assert_eq!(last["top_logprobs"].as_array().unwrap().len(), 3);
    assert_eq!(
        (&whole["usage"]["total_tokens"], &choice["finish_reason"]),
        (&json!(14), &json!("length"))
    );
    assert_ne!(server.post(CHAT, &chat("hi", json!({})))["choices"][0]["isobit"]["seed"], *seed);

    let again = chat(
        "hi",
        json!({ "seed": seed, "choice": 1, "stream_options": { "include_usage": true } }),
    );
    let chunks = server.stream(CHAT, &again);
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), expected["text"]);
    assert_eq!(joined(&chunks, "/choices/0/isobit/hash"), expected["hash"]);
    assert_eq!(chunks.last().unwrap()["usage"]["completion_tokens"], 6);
    assert!(server.metric("energy_joules_total") > 0.0);
}

#[test]
fn echo_scores_texts_and_lists_of_ids_as_score_does() {
    let server = Server::tiny("");
    let tokens = server.post("/tokenize", &json!({ "prompt": "héllo" }))["tokens"].clone();
    assert_eq!(server.post("/detokenize", &json!({ "tokens": tokens }))["prompt"], "héllo");
    let expected = crate::json(Path::new("."), "score héllo --model random:tiny");
    let request =
        json!({ "prompt": ["héllo", tokens], "echo": true, "logprobs": 1, "max_tokens": 0 });
    for choice in server.post(COMPLETIONS, &request)["choices"].as_array().unwrap() {
        let lists = &choice["logprobs"];
        let logprobs = lists["token_logprobs"].as_array().unwrap();
        assert!(logprobs[0].is_null() && lists["top_logprobs"][0].is_null());
        assert_eq!(Value::from(&logprobs[1..]), expected["logprobs"]);
        assert_eq!(lists["top_logprobs"][5]["o"], logprobs[5]);
        assert_eq!(
            (&choice["text"], &lists["tokens"][1]),
            (&json!("héllo"), &json!("bytes:\\xc3"))
        );
        assert_eq!(choice["isobit"]["prompt_logprobs_hash"], expected["hash"]);
        assert!(choice["isobit"]["hash"].is_null());
        assert_eq!(lists["text_offset"], json!([0, 1, 2, 2, 3, 4]));
    }
    let request = json!({ "prompt": "ab", "echo": true, "seed": 1 });
    let whole = server.post(COMPLETIONS, &request);
    assert_eq!(
        joined(&server.stream(COMPLETIONS, &request), "/choices/0/text"),
        whole["choices"][0]["text"]
    );
    assert_eq!(whole["usage"]["completion_tokens"], 16);
}

#[test]
fn whatever_is_not_used_is_refused_by_name() {
    let server = Server::tiny("--context 64 --served-model-name a/b");
    assert_eq!(server.ok("GET /v1/models/a/b", "").parse::<Value>().unwrap()["max_model_len"], 64);
    for (more, status, words) in [
        (json!({ "model": "gpt-4" }), 404, "\"a/b\", not \"gpt-4\""),
        (json!({ "reasoning_effort": "low" }), 400, "`reasoning_effort` is not supported"),
        (json!({ "temperature": "hot" }), 400, "`temperature` is wrong"),
        (json!({ "n": 0 }), 400, "`n` must be"),
        (json!({ "n": 2, "choice": 1 }), 400, "either `n` or `choice`"),
        (json!({ "max_completion_tokens": 7 }), 400, "differs from `max_tokens`"),
        (json!({ "top_logprobs": 2 }), 400, "needs `logprobs`"),
        (json!({ "store": true }), 400, "`store` is supported only as false"),
        (json!({ "stream": true, "stream_options": { "x": 1 } }), 400, "`stream_options.x`"),
        (json!({ "stream_options": {} }), 400, "needs `stream`"),
        (json!({ "response_format": { "type": "xml" } }), 400, "`response_format.type`"),
        (json!({ "messages": null }), 400, "`messages` is required"),
        (chat(&"a".repeat(65), json!({})), 400, "the context holds 64"),
    ] {
        server.expect_error(CHAT, &chat("hi", more).to_string(), status, words);
    }
    for (body, words) in [
        (r#"{"prompt": [[1], [256]]}"#, "prompt 1: token id 256"),
        (r#"{"prompt": []}"#, "the prompt is empty"),
        (r#"{"prompt": {}}"#, "`prompt` must be"),
        (r#"{"prompt": "a", "suffix": "b"}"#, "`suffix`"),
        (r#"{"prompt": "a", "prompt": "b"}"#, "duplicate key"),
        ("[", "must be a JSON object"),
    ] {
        server.expect_error(COMPLETIONS, body, 400, words);
    }
    server.expect_error("/v1/embeddings", r#"{"input": "a"}"#, 404, "--embedding-model");
    server.expect_error("/chat/completions", "{}", 404, "there are /v1/chat/completions");
    server.expect_error("/health", "", 405, "does not take POST");
    server.post(
        CHAT,
        &chat("hi", json!({ "model": "a/b", "user": "u", "audio": null, "store": false })),
    );
}

#[test]
fn embeddings_have_the_commands_bits_as_floats_or_base64() {
    let folder = tempfile::tempdir().unwrap();
    crate::encoder_folder::write(&folder.path().join("encoder"));
    let expected = crate::json(folder.path(), "embed abc --model encoder -o v.npy");
    let file = std::fs::read(folder.path().join("v.npy")).unwrap();
    let bytes = &file[file.len() - 4 * expected["shape"][1].as_u64().unwrap() as usize..];

    let server = Server::start(folder.path(), "--embedding-model encoder");
    let mut texts = vec!["a"; 70];
    texts.push("abc");
    let request = json!({ "input": texts, "model": "encoder" });
    let floats = server.post("/v1/embeddings", &request)["data"][70]["embedding"].clone();
    let floats =
        floats.as_array().unwrap().iter().flat_map(|x| (x.as_f64().unwrap() as f32).to_le_bytes());
    assert_eq!(Vec::from_iter(floats), bytes);
    let encoded =
        server.post("/v1/embeddings", &with(&request, json!({ "encoding_format": "base64" })));
    assert_eq!(
        encoded["data"][70]["embedding"],
        base64::engine::general_purpose::STANDARD.encode(bytes)
    );

    let long = json!({ "input": "a ".repeat(900) });
    server.expect_error("/v1/embeddings", &long.to_string(), 400, "\"truncate\": true");
    server.post("/v1/embeddings", &with(&long, json!({ "truncate": true })));
    server.expect_error("/v1/embeddings", r#"{"input": [[1, 2]]}"#, 400, "not token ids");
    server.expect_error(CHAT, "{}", 404, "no language model");
}

#[test]
fn a_choice_says_which_message_the_template_left_out() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        std::fs::copy(crate::released::v1().join("model").join(name), folder.path().join(name))
            .unwrap();
    }
    std::fs::write(folder.path().join("chat_template.jinja"), "{{ messages[-1].content }}")
        .unwrap();
    let server = Server::start(folder.path(), "--model .");
    let evidence = |request| server.post(CHAT, &request)["choices"][0]["isobit"].clone();

    let whole = evidence(chat("hi", json!({ "max_tokens": 1 })));
    assert_eq!((whole.get("note"), &whole["activations"]), (None, &json!("f32")));
    let messages =
        json!([{ "role": "system", "content": "s" }, { "role": "user", "content": "hi" }]);
    let cut = evidence(json!({ "messages": messages, "max_tokens": 1 }));
    assert!(cut["note"].as_str().unwrap().contains("system"), "{cut}");
}
