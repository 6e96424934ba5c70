//! Who may call, and what a careless client can cost.

use std::io::{Read, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, chat, expect_error, response, with};

#[test]
fn an_address_that_others_reach_needs_a_key() {
    let here = Path::new(".");
    crate::train::expect_exit(here, "serve --host 0.0.0.0 --model random:tiny", 2, "needs a key");
    crate::train::expect_exit(
        here,
        "serve --api-key= --model random:tiny",
        2,
        "an API key must be",
    );
}

#[test]
fn a_web_page_cannot_call() {
    let server = Server::tiny("");
    for (headers, words) in [
        ("Origin: http://localhost:3000\r\n", "a web page"),
        ("Origin: null\r\n", "a web page"),
        ("Sec-Fetch-Site: cross-site\r\n", "a web page"),
        ("Host: localhost.example:8080\r\n", "`Host`"),
    ] {
        for target in ["GET /v1/models", "OPTIONS /v1/completions", "POST /v1/completions"] {
            expect_error(server.call(target, headers, ""), 403, words);
        }
    }
    for headers in ["Host: localhost:1\r\n", "Host: [::1]:1\r\nSec-Fetch-Site: none\r\n"] {
        assert_eq!(server.call("GET /v1/models", headers, "").0, 200);
    }
}

#[test]
fn keys_are_checked_and_share_no_cached_prefix() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("keys"), "\u{feff}one\r\n\r\ntwo \r\n").unwrap();
    let server = Server::start(folder.path(), "--model random:tiny --api-key-file keys");
    server.ok("GET /health", "");
    for headers in ["", "Authorization: Bearer \r\n", "Authorization: Bearer on\r\n"] {
        expect_error(server.call("GET /metrics", headers, ""), 401, "API key");
    }
    let cached = |key: &str| {
        let body = chat(&"secret ".repeat(30), json!({})).to_string();
        let (_, text) = server.call(
            &format!("POST {CHAT}"),
            &format!("Authorization: Bearer {key}\r\n"),
            &body,
        );
        text.parse::<Value>().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    assert_eq!(["one", "two", "one"].map(cached), [0, 0, 209]);
}

#[test]
fn the_cache_confirms_no_guess_at_part_of_a_prompt() {
    let server = Server::tiny("");
    let cached = |prompt: &str, more: Value| {
        let body = with(
            &json!({ "prompt": prompt, "max_tokens": 6, "ignore_eos": true, "seed": 1 }),
            more,
        );
        server.post(COMPLETIONS, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    for (start, whole_pages) in [(String::new(), 0), ("x".repeat(150), 128)] {
        let secret = format!("{start}PIN 4821 ok");
        cached(&secret, json!({}));
        let reused = server.metric("tokens_reused_total");
        for guess in ["PIN 9999 ok", "PIN 4000 ok", "PIN 4820 ok", "PIN 48"] {
            assert_eq!(cached(&format!("{start}{guess}"), json!({})), whole_pages, "{guess}");
        }
        assert_eq!(server.metric("tokens_reused_total") - reused, f64::from(4 * whole_pages));
        assert_eq!(cached(&secret, json!({})), secret.len() - 1);
        assert_eq!(cached(&format!("{secret} and more"), json!({})), secret.len() - 1);
        assert_eq!(cached(&secret, json!({ "cache_salt": "mine" })), 0);
    }
}

#[test]
fn bodies_queues_and_slow_clients_have_limits() {
    let server = Server::tiny("--client-timeout 1");
    let partial = |text: &str| {
        let mut socket = server.connect();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    };
    let head =
        |len: usize| format!("POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len}\r\n\r\n{{");
    let chunked = format!("POST {COMPLETIONS} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    let _unsent = [0; 70].map(|_| partial(&chunked));
    server.post(COMPLETIONS, &json!({ "prompt": "a" }));
    let mut silent = partial("POST /v1");
    expect_error(response(partial(&head(5 << 20))), 413, "over 4 MiB");
    expect_error(response(partial(&head(9))), 408, "too long");
    silent.read_to_end(&mut Vec::new()).unwrap();

    let many = |prompts: usize, more: Value| {
        super::with(&json!({ "prompt": vec!["a"; prompts], "n": 128, "max_tokens": 8000 }), more)
            .to_string()
    };
    let long_list = json!({ "stop_tokens": vec![1; 90_000] });
    for (prompts, more) in [
        (17, json!({})),
        (1, json!({ "logprobs": 5 })),
        (2, json!({ "receipt": true })),
        (1, long_list),
    ] {
        server.expect_error(COMPLETIONS, &many(prompts, more), 400, "too much at once");
    }
    let schema = json!({ "type": "json_schema", "json_schema": { "schema": { "title": "a".repeat(300_000) } } });
    server.expect_error(
        CHAT,
        &chat("hi", json!({ "response_format": schema })).to_string(),
        400,
        "over 256 KiB",
    );

    let clients =
        [0; 8].map(|_| server.send(&format!("POST {COMPLETIONS}"), "", &many(16, json!({}))));
    server.wait_for("answers_waiting", 16384.0 - 32.0);
    server.expect_error(COMPLETIONS, r#"{"prompt": "a"}"#, 429, "queue is full");
    drop(clients);
    server.wait_for("answers_cancelled_total", 16384.0);
    server.wait_for("cache_pages_in_use", 0.0);
    server.post(COMPLETIONS, &json!({ "prompt": "a" }));
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_running_answer_end_and_no_prompt_is_logged() {
    let mut server = Server::tiny("");
    let _idle = server.connect();
    let body = chat("my secret", json!({ "max_tokens": 3000 })).to_string();
    let client = server.send(&format!("POST {CHAT}"), "", &body);
    server.wait_for("first_tokens_total", 1.0);
    // SAFETY: the process is this test's child, which has not been waited for.
    unsafe { libc::kill(server.child.id() as i32, libc::SIGTERM) };
    let (status, text) = response(client);
    assert!(status == 200 && text.contains("\"completion_tokens\":3000"), "{text}");
    assert!(server.child.wait().unwrap().success());
    let mut log = String::new();
    server.stderr.read_to_string(&mut log).unwrap();
    assert!(log.contains("finishing") && !log.contains("secret"), "{log}");
}

#[test]
fn a_served_name_takes_the_place_of_every_path_in_a_receipt() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    std::fs::write(folder.join("notes.txt"), "some words ".repeat(9)).unwrap();
    crate::json(
        folder,
        "train --model random:tiny --data notes.txt --steps 1 --seq 8 -o secret-base",
    );
    let base = "--model secret-base";
    crate::json(
        folder,
        &format!("train {base} --data notes.txt --steps 1 --seq 8 --lora 2 -o secret-lora"),
    );

    for model in [base.into(), format!("{base} --lora-adapter secret-lora")] {
        let server = Server::start(folder, &format!("{model} --served-model-name public"));
        let answer = server.post(CHAT, &chat("hi", json!({ "receipt": true, "max_tokens": 2 })));
        assert!(!answer.to_string().contains("secret"), "{answer}");
        let receipt = &answer["choices"][0]["isobit"]["receipt"];
        std::fs::write(folder.join("r.json"), receipt.to_string()).unwrap();
        assert_eq!(crate::json(folder, &format!("verify r.json {model}"))["holds"], true);
    }
    let refused = crate::run(folder, "verify r.json --allow-bounded");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("leave out --allow-bounded"));
}
