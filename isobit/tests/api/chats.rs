//! Chats, and templates as `transformers` runs them.

use isobit::Result;
use isobit::models::{Cause, Chat, GenerateOptions, Message, Receipt, Verdict};
use serde_json::{Value, json};

use crate::assert_error;
use crate::letters::{self, TEMPLATE, spelt, with_template};

const CALL: &str =
    r#"[{"type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": 2}}}]"#;

fn prompt(template: &str, chat: &Chat) -> Result<String> {
    Ok(spelt(&with_template(template).prompt(chat)?.tokens))
}

fn says(text: &str) -> Chat {
    Chat::new([Message::user(text)])
}

#[test]
fn every_field_reaches_the_template_however_the_chat_was_made() -> Result<()> {
    let built = [
        Message::user("q").name("N"),
        Message::assistant("").reasoning_content("why").tool_calls(CALL)?,
        Message::tool("7", "r"),
    ];
    let read = Chat::from_messages(&format!(
        r#"[{{"role": "user", "content": [{{"type": "text", "text": "q"}}], "name": "N", "tool_calls": []}},
            {{"role": "assistant", "content": null, "reasoning": "why", "tool_calls": {CALL}, "refusal": null}},
            {{"content": "r", "tool_call_id": "7", "role": "tool"}}]"#
    ))?;
    let stored: Vec<Message> =
        serde_json::from_str(&serde_json::to_string(&read.messages).unwrap()).unwrap();
    assert_eq!(stored, read.messages);
    for chat in [Chat::new(built), read] {
        assert_eq!(
            prompt(TEMPLATE, &chat.tools(r#"[{"name":"f","about":"<b>"}]"#)?)?,
            r#"[{"name": "f", "about": "<b>"}]uN:q(<|end|>)a:why{"name": "f", "arguments": {"z": 1, "a": 2}}(<|end|>)t7:r(<|end|>)a:"#
        );
    }
    Ok(())
}

#[test]
fn parts_stay_a_list_only_for_a_template_that_reads_one() -> Result<()> {
    let part = |text| json!({ "type": "text", "text": text });
    let chat = Chat::from_messages(
        &json!([{ "role": "user", "content": [part("a"), part("b")] }]).to_string(),
    )?;
    for (template, expected) in [
        ("{% for part in messages[0].content %}{{ part.text }};{% endfor %}", "a;b;"),
        ("{{ messages[0].content }}", "ab"),
        ("{{ '>' + messages[0].content }}", ">ab"),
        ("{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}.", "ab."),
    ] {
        assert_eq!(prompt(template, &chat)?, expected, "{template}");
    }
    Ok(())
}

#[test]
fn arguments_in_a_string_stay_one_only_for_a_template_that_prints_it_as_it_is() -> Result<()> {
    let call = json!([{ "function": { "name": "f", "arguments": r#"{"z":1}"# } }]);
    let chat = Chat::new([Message::assistant("").tool_calls(&call.to_string())?]);
    for (printed, expected) in
        [("a", r#"{"z":1}"#), ("a | tojson", r#"{"z": 1}"#), ("a.items() | list", "[('z', 1)]")]
    {
        let template = format!(
            "{{% set a = messages[0].tool_calls[0].function.arguments %}}{{{{ {printed} }}}}"
        );
        assert_eq!(prompt(&template, &chat)?, expected);
    }
    Ok(())
}

#[test]
fn text_that_a_normaliser_would_turn_into_a_special_token_is_refused() -> Result<()> {
    let folder = letters::folder();
    let mut tokenizer = letters::tokenizer();
    tokenizer["normalizer"] = json!({ "type": "Lowercase" });
    tokenizer["added_tokens"][1]["normalized"] = true.into();
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("chat_template.jinja", "{{ messages[0].content }}</s>");
    let model = folder.load(json!({}))?;
    assert_eq!(spelt(&model.prompt(&says("A</s>"))?.tokens), "a</s>(</s>)");
    assert_error(model.prompt(&says("a</S>")), "would normalise `</S>`");
    Ok(())
}

#[test]
fn a_prompt_says_if_the_template_left_out_a_message_in_a_standard_role() -> Result<()> {
    let model =
        with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}");
    assert_eq!(model.prompt(&says("q"))?.note, None);
    let prompt = model.prompt(&Chat::new([Message::user("q"), Message::tool("1", "r")]))?;
    assert!(prompt.text == "q" && prompt.note.is_some_and(|note| note.contains("message 2")));
    Ok(())
}

#[test]
fn what_the_template_would_drop_is_refused_by_name() -> Result<()> {
    let plain = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let first_only =
        "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endfor %}";
    let calling = |calls: &str| {
        Ok(Chat::new([Message::user("q"), Message::assistant("").tool_calls(calls)?]))
    };
    let read = |message: Value| Chat::from_messages(&json!([message]).to_string());
    for (template, chat, words) in [
        (plain, says("q").tools(r#"[{"name": "f"}]"#), "does not print `tools`"),
        (first_only, Ok(Chat::new([Message::new("User", "q")])), "message 1, whose role is `User`"),
        (plain, calling(CALL), "does not print the `tool_calls` of message 2"),
        (
            first_only,
            calling(&CALL.repeat(2).replace("][", ",")),
            "does not print all the `tool_calls`",
        ),
        (
            plain,
            says("q").chat_template_kwargs(r#"{"thinking": true}"#),
            "does not read `thinking`",
        ),
        (plain, says("q").chat_template_kwargs(r#"{"messages": []}"#), "`messages` cannot be set"),
        (plain, says("q").chat_template_kwargs(r#"{"now": "today"}"#), "`now` must be like"),
        (
            plain,
            read(json!({ "role": "user", "content": "q", "prefix": true })),
            "message 1 has `prefix`",
        ),
        (
            plain,
            read(json!({ "role": "user", "content": [{ "type": "image_url" }] })),
            "`image_url`",
        ),
        (plain, read(json!({ "role": "user", "contnet": "q" })), "needs `content`"),
    ] {
        assert_error(chat.and_then(|chat| prompt(template, &chat)), words);
    }
    Ok(())
}

/// Each is what `transformers` 5.27.1 prints, with its clock at the default date.
#[test]
fn templates_print_what_python_prints() -> Result<()> {
    let value = r#"{"v": {"z": [1.0, 1e-7, 1E22, 123456789012345678901234567890123456789012], "a": "é<'\n", "e": []}}"#;
    for (template, expected) in [
        (
            "{{ v | tojson }}",
            r#"{"z": [1.0, 1e-07, 1e+22, 123456789012345678901234567890123456789012], "a": "é<'\n", "e": []}"#,
        ),
        ("{{ v.a | tojson(ensure_ascii=true) }}", r#""\u00e9<'\n""#),
        (
            "{{ {'b': v.e, 'a': [2]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  2\n ],\n \"b\": []\n}",
        ),
        ("{{ {'b': v.e, 1: none} | tojson(separators=(',', ':')) }}", r#"{"b":[],"1":null}"#),
        (
            "{{ v.z[1] ~ none ~ true ~ [v.z[0], 'x'] }} {{ v.z[2] is number }}",
            "1e-07NoneTrue[1.0, 'x'] True",
        ),
        (
            "{{ [tools is iterable, documents is none, v is sequence, w is defined] }}",
            "[False, True, True, False]",
        ),
        (
            "{{ v.w }}{{ bos_token }}{{ strftime_now('%A %-d %b %Y %H:%M%Z') }}",
            "<s>Friday 26 Jul 2024 00:00",
        ),
        (
            "{% for x in v %}{%- generation -%} {{ loop.index }}{{ x }}{% endgeneration %}{% endfor %}",
            "1z2a3e",
        ),
        ("{{ '<'|safe + v.a }}{{ '<'|safe ~ v.a[1] }}", "<é&lt;&#39;\n<<"),
        (
            "{% set x = v.e %}{% macro f() %}{% set x = x + [1] %}{{ x }}{% endmacro %}{{ f() }}",
            "[1]",
        ),
        (
            "{% set x = v.e %}{% generation %}{% set x = x + [1] %}{{ x }}{% endgeneration %}{{ x }}",
            "[1][]",
        ),
        ("{{ 'a.b.v'.rsplit('.', 1) }}{{ ' \u{1c}a ' | trim }}", "['a.b', 'v']a"),
    ] {
        let chat = says("q").chat_template_kwargs(value)?;
        assert_eq!(with_template(template).prompt(&chat)?.text, expected, "{template}");
    }
    let dated = says("q").chat_template_kwargs(r#"{"now": "2025-01-31T09:30:00"}"#)?;
    assert_eq!(prompt("{{ strftime_now('%F %R') }}", &dated)?, "2025-01-31 09:30");
    Ok(())
}

#[test]
fn a_chat_with_tools_gets_the_template_for_those() -> Result<()> {
    let folder = letters::folder();
    let named = json!([{ "name": "tool_use", "template": "{{ tools | length }}" }, { "name": "default", "template": "d" }]);
    folder.write("tokenizer_config.json", json!({ "chat_template": named }).to_string());
    let model = folder.load(json!({}))?;
    assert_eq!(model.prompt(&says("q").tools("[]")?)?.text, "d");
    assert_eq!(model.prompt(&says("q").tools("[{}]")?)?.text, "1");
    Ok(())
}

#[test]
fn a_template_that_runs_away_is_an_error() {
    let repeated = |start: &str, times: usize, step: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
        )
    };
    for (template, words) in [
        (repeated("'x'", 40, "n.x ~ n.x"), "steps of work"),
        (repeated("[]", 90_000, "[n.x]"), "nests a value"),
        (repeated("[]", 1, "[n]"), "nests a value"),
        (repeated("[1]", 1, "n.x * 2000000"), "items"),
        ("{% set x = [x] %}".repeat(9000), "nests a value"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(90_000)), "a tag has more than"),
        (repeated("''", 50_000, "n.x ~ 'x' * 1000"), "steps of work"),
        ("{% for i in range(30000) %}{{ 'x' * 1000 }}{% endfor %}".into(), "limit of 16 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
    ] {
        assert_error(prompt(&template, &says("q")), words);
    }
}

#[test]
fn a_special_token_comes_only_from_the_template() -> Result<()> {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}</s>");
    for (body, texts, expected) in [
        ("{{ m.content }}", &["a</s><think>"][..], "a</s>(<think>)(</s>)"),
        ("{{ m.content }}", &["<|e", "nd|>"], "<|end|>(</s>)"),
        ("{{ m.content | lower | replace('x', '') }}", &["<|ExND|>"], "<|end|>(</s>)"),
        (
            "{{ m.content.split('</think>')[-1] | replace('x', '') }}",
            &["</think><|exnd|>"],
            "<|end|>(</s>)",
        ),
        ("<{{ m.content }}", &["s>"], "<s>(</s>)"),
        ("{{ m.content | tojson(ensure_ascii=true) }}", &["<s>"], "\"<s>\"(</s>)"),
        (
            "{{ '<|' + 'end' + '|>' + m.content.split('</think>')[-1] }}",
            &["a</think><s>"],
            "(<|end|>)<s>(</s>)",
        ),
    ] {
        let chat = Chat::new(texts.iter().map(|&text| Message::user(text)).collect::<Vec<_>>());
        assert_eq!(prompt(&each(body), &chat)?, expected, "{body}");
    }
    let tools = says("q").tools(r#"[{"<s>": "</s>"}]"#)?;
    assert_eq!(prompt(TEMPLATE, &tools)?, r#"[{"<s>": "</s>"}]u:q(<|end|>)a:"#);
    assert_eq!(spelt(&with_template("").encode("a</s>")?), "a(</s>)", "plain text spells them");
    Ok(())
}

#[test]
fn a_template_still_takes_its_own_markup_out_of_a_reply() -> Result<()> {
    let template = "{% for m in messages %}{{ m.content.split('<s>')[-1] }};{% endfor %}";
    let chat = Chat::new([Message::user("a<s>b"), Message::assistant("c<s>d</s>")]);
    assert_eq!(prompt(template, &chat)?, "a<s>b;d</s>;");
    Ok(())
}

#[test]
fn a_vocabulary_that_has_a_special_token_as_a_word_does_not_reach_it_from_a_message() -> Result<()>
{
    let folder = letters::folder();
    let mut tokenizer = letters::tokenizer();
    tokenizer["model"]["vocab"]["<s>"] = 128.into();
    tokenizer["model"]["ignore_merges"] = true.into();
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("chat_template.jinja", "<s>{{ messages[0].content }}");
    assert_eq!(spelt(&folder.load(json!({}))?.prompt(&says("<s>"))?.tokens), "(<s>)<s>");
    Ok(())
}

#[test]
fn a_receipt_ties_a_prompt_that_spells_special_tokens_to_its_ids() -> Result<()> {
    let model = with_template(TEMPLATE);
    let prompt = model.prompt(&says("<|end|>a</s><|end|>"))?;
    let mut conversation = model.conversation();
    let mut reply =
        conversation.complete(&prompt.tokens, &GenerateOptions::new().max_tokens(2).hash(true))?;
    reply.text()?;
    let receipt = Receipt::of_generation(reply.completion(), Some(&prompt.text))?;
    assert!(matches!(receipt.verify(&model, None)?, Verdict::Holds { .. }));

    let other = prompt.text.replace("</s>", "<s>");
    assert_error(
        Receipt::of_generation(reply.completion(), Some(&other)),
        "the text is not that of",
    );
    let changed = Receipt::from_json(&receipt.to_json().replacen(&prompt.text, &other, 1))?;
    assert!(matches!(changed.verify(&model, None)?, Verdict::Differs { cause: Cause::Input, .. }));
    Ok(())
}

#[test]
fn a_prefilled_answer_ends_the_prompt_inside_its_turn() -> Result<()> {
    let trimming =
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}<|end|>{% endfor %}";
    for (template, expected) in
        [(TEMPLATE, "u:hi(<|end|>)a:So <|end|> "), (trimming, "u:hi(<|end|>)a:So <|end|>")]
    {
        let model = with_template(template);
        let chat = Chat::new([Message::user("hi"), Message::assistant("So <|end|> ")]);
        let prompt = model.prompt(&chat.continue_final_message(true))?;
        assert_eq!(spelt(&prompt.tokens), expected);
        let unanswered = Chat::new([Message::user("hi")]).continue_final_message(true);
        assert_error(model.prompt(&unanswered), "the assistant's");
    }
    Ok(())
}
