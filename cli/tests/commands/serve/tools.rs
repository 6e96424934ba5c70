//! Calls to tools. The model has a token that is a whole call, which a bias makes it say.

use serde_json::{Value, json};

use super::{CHAT, Server, chat, joined, with};

const CALL_TOKEN: &str = "255";

fn server(markers: &str, call: &str) -> (Server, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let source = crate::released::v1().join("model");
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors"))
        .unwrap();
    let rewrite = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut json = std::fs::read_to_string(source.join(name)).unwrap().parse().unwrap();
        change(&mut json);
        std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    };
    rewrite("config.json", &|config| config["max_position_embeddings"] = 1024.into());
    rewrite("tokenizer.json", &|tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.remove("ÿ").unwrap();
        vocabulary.insert(call.into(), id);
    });
    let template = format!(
        "{{# {markers} #}}{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m | tojson }}}}{{% endfor %}}"
    );
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    (Server::start(folder.path(), "--model ."), folder)
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({ "type": "function", "function": { "name": name, "parameters": parameters } })
}

#[test]
fn qwens_and_llamas_calls_come_back_as_tool_calls() {
    for (markers, call) in [
        ("<tool_call>", r#"<tool_call>{"name":"f","arguments":{"x":1}}</tool_call>"#),
        ("<|start_header_id|>ipython", r#"{"name":"f","parameters":{"x":1}};"#),
    ] {
        let (server, folder) = server(markers, call);
        let request = chat(
            "hi",
            json!({ "tools": [tool("f", json!({}))], "logit_bias": { CALL_TOKEN: 100 }, "max_tokens": 2 }),
        );
        let message = server.post(CHAT, &request)["choices"][0]["message"].clone();
        assert_eq!(
            message["tool_calls"][1]["function"],
            json!({ "name": "f", "arguments": "{\"x\":1}" })
        );
        assert!(message["content"].is_null());

        std::fs::write(folder.path().join("line"), request.to_string()).unwrap();
        let generated = crate::json(folder.path(), "generate --model . --prompts line");
        assert_eq!(generated["tool_calls"][1], message["tool_calls"][1]["function"]);

        let chunks = server.stream(CHAT, &with(&request, json!({ "parallel_tool_calls": false })));
        assert_eq!(
            joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"),
            "{\"x\":1}"
        );
        assert_eq!(joined(&chunks, "/choices/0/delta/content"), "");

        let without = server.post(CHAT, &with(&request, json!({ "tool_choice": "none" })));
        assert_eq!(without["choices"][0]["message"]["content"], call.repeat(2));
        let result = json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "2" });
        server.post(
            CHAT,
            &with(&request, json!({ "messages": [request["messages"][0], message, result] })),
        );
    }
}

#[test]
fn a_required_call_follows_its_tools_schema() {
    let (server, _folder) = server("", "unused");
    let parameters = |value: u32| {
        json!({
            "properties": { "x": { "$ref": "#/$defs/x" } }, "required": ["x"],
            "$defs": { "x": { "const": value } },
        })
    };
    let request = chat(
        "hi",
        json!({ "tools": [tool("f", parameters(1)), tool("g", parameters(2))], "max_tokens": 99, "n": 16, "seed": 1, "temperature": 100 }),
    );
    let named = json!({ "type": "function", "function": { "name": "g" } });
    for (choice, expected) in
        [(json!("required"), &["f{\"x\":1}", "g{\"x\":2}"][..]), (named, &["g{\"x\":2}"])]
    {
        let mut calls = std::collections::BTreeSet::new();
        for choice in
            server.post(CHAT, &with(&request, json!({ "tool_choice": choice })))["choices"]
                .as_array()
                .unwrap()
        {
            assert_eq!(choice["finish_reason"], "tool_calls");
            let function = &choice["message"]["tool_calls"][0]["function"];
            calls.insert(
                ["name", "arguments"].map(|field| function[field].as_str().unwrap()).concat(),
            );
        }
        assert!(calls.iter().eq(expected), "{calls:?}");
    }
    server.expect_error(CHAT, &request.to_string(), 400, "Qwen's or Llama 3's form");
    server.expect_error(
        CHAT,
        &chat("hi", json!({ "tool_choice": "required" })).to_string(),
        400,
        "`tools` does not have",
    );
}

#[test]
fn openais_own_forms_of_a_message_give_the_plain_forms_prompt() {
    let (server, _folder) = server("", "unused");
    let tokens = |messages: Value| {
        server.post("/tokenize", &json!({ "messages": messages }))["tokens"].clone()
    };
    assert_eq!(
        tokens(
            json!([{ "role": "developer", "content": "s" }, { "role": "assistant", "content": "7", "parsed": 7, "refusal": null }])
        ),
        tokens(
            json!([{ "role": "system", "content": "s" }, { "role": "assistant", "content": "7" }])
        )
    );
}
