//! Many clients at once, under a cache that is too small for them.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};

use isobit::models::{Model, ModelOptions, Request};
use isobit::{Device, Random};
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, with};

const REQUESTS: usize = 500;
const CLIENTS: usize = 32;
const CONTEXT: usize = 512;

/// One request: its endpoint, its body, and the line that asks `generate` for its first choice.
struct Case {
    path: &'static str,
    body: Value,
    line: Value,
}

fn case(number: usize) -> Case {
    let mut random = Random::new(24, number as u32);
    let opening =
        ["", "Be brief. ", "Answer in French, please. "][random.below(3)].repeat(random.below(12));
    let text = format!(
        "{opening}{}",
        String::from_iter((0..=random.below(90)).map(|_| ['a', 'b', ' '][random.below(3)]))
    );
    let base = json!({ "seed": random.below(4), "max_tokens": 1 + random.below(70), "temperature": random.below(3) as f32 / 2.0 });
    let settings = match random.below(6) {
        0 => json!({ "top_k": 20, "top_p": 0.9 }),
        1 => json!({ "min_p": 0.5, "repetition_penalty": 1.3 }),
        2 => json!({ "frequency_penalty": 0.5, "logit_bias": { "97": 3 }, "stop": "aa" }),
        _ => json!({}),
    };
    let settings = with(&base, settings);
    let schema = json!({ "type": "array", "items": { "type": "integer" } });
    let messages = json!({ "messages": [{ "role": "user", "content": text }] });
    let (path, body, line) = match random.below(6) {
        0 => (COMPLETIONS, json!({ "prompt": text }), json!({ "prompt": text, "raw": true })),
        1 => (
            COMPLETIONS,
            json!({ "prompt": text.as_bytes(), "echo": true, "logprobs": 1 }),
            json!({ "prompt_tokens": text.as_bytes() }),
        ),
        2 => (CHAT, with(&messages, json!({ "n": 2 })), messages),
        3 => {
            let format =
                json!({ "type": "json_schema", "json_schema": { "name": "s", "schema": schema } });
            (
                CHAT,
                with(&messages, json!({ "response_format": format })),
                with(&messages, json!({ "json_schema": schema })),
            )
        }
        _ => (CHAT, messages.clone(), messages),
    };
    Case {
        path,
        body: with(&with(&settings, body), json!({ "receipt": true })),
        line: with(&settings, line),
    }
}

/// The `isobit` field of the first choice. Some clients first leave a long answer to the same prompt.
fn ask(server: &Server, number: usize) -> Value {
    let Case { path, body, .. } = case(number);
    let can_stream = body.get("echo").is_none();
    if number.is_multiple_of(7) && can_stream {
        let long = with(&body, json!({ "stream": true, "max_tokens": CONTEXT }));
        server
            .send(&format!("POST {path}"), "", &long.to_string())
            .read_exact(&mut [0; 600])
            .unwrap();
    }
    let responses = if number.is_multiple_of(2) && can_stream {
        server.stream(path, &body)
    } else {
        vec![server.post(path, &body)]
    };
    let choices = responses.iter().map(|response| &response["choices"][0]);
    choices
        .filter(|choice| choice["index"] == 0)
        .find_map(|choice| choice.get("isobit"))
        .unwrap()
        .clone()
}

#[test]
fn every_answer_under_load_is_the_one_that_it_gets_alone() {
    // That is 12 pages.
    let server = Server::tiny(&format!("--context {CONTEXT} --cache-mb 1.5"));
    let compilations = server.metric("compilations_total");
    let next = AtomicUsize::new(0);
    let client = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers
            .take_while(|&number| number < REQUESTS)
            .map(|number| (number, ask(&server, number)))
            .collect::<Vec<_>>()
    };
    let answers: Vec<(usize, Value)> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(client)).collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    server.wait_for("cache_pages_in_use", 0.0);
    for name in [
        "cache_evictions_total",
        "preemptions_total",
        "answers_cancelled_total",
        "tokens_reused_total",
    ] {
        assert!(server.metric(name) > 0.0, "{name}");
    }
    assert_eq!(server.metric("compilations_total"), compilations);

    let folder = tempfile::tempdir().unwrap();
    let options = ModelOptions::new().context(CONTEXT);
    let model = Model::load_with("random:tiny", &Device::open("cpu").unwrap(), &options).unwrap();
    for (number, answer) in &answers {
        let alone =
            model.respond(&Request::from_json(&case(*number).line.to_string()).unwrap()).unwrap();
        assert_eq!(answer["hash"], alone.hash.unwrap().to_string(), "request {number}");
        assert_eq!(answer["tokens"], json!(alone.tokens), "request {number}");
        std::fs::write(folder.path().join(format!("{number}.json")), answer["receipt"].to_string())
            .unwrap();
    }
    let output = crate::run(folder.path(), "verify . --json");
    let verdicts = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success());
    assert_eq!(verdicts.matches("\"holds\":true").count(), REQUESTS);
}
