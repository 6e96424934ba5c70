//! Each layout of a training record, and what is scored in it.

use isobit::Result;
use isobit::models::{Message, Model, Receipt, Verdict};
use isobit::train::{Checkpoint, Dataset, TrainOptions, Trainer};
use serde_json::{Value, json};

use crate::assert_error;
use crate::letters::{self, TEMPLATE, spelt, with_template};

fn dataset(model: &Model, records: &[Value]) -> Result<Dataset> {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    std::fs::write(&file, records.iter().map(|record| format!("{record}\n")).collect::<String>())
        .unwrap();
    Dataset::read_whole(&file, model)
}

/// Each sequence as text, with what is scored between « and ».
fn shown(data: &Dataset) -> Vec<String> {
    let show = |(&id, &is_scored): (&u32, &bool)| {
        if is_scored { format!("«{}»", spelt(&[id])) } else { spelt(&[id]) }
    };
    let sequences = data.sequences().iter();
    let texts = sequences.map(|s| {
        s.tokens().iter().zip([false].iter().chain(s.mask())).map(show).collect::<String>()
    });
    texts.map(|text| text.replace("»«", "")).collect()
}

fn read(template: &str, record: Value) -> Result<Vec<String>> {
    Ok(shown(&dataset(&with_template(template), &[record])?))
}

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn exchange(reply: Value) -> Value {
    json!({ "messages": [turn("user", "q"), reply] })
}

#[test]
fn every_layout_of_a_chat_gives_the_same_tokens() -> Result<()> {
    let [system, user, reply] =
        [turn("system", "be"), turn("user", "q\n\ni"), turn("assistant", "r")];
    let said = |from, value| json!({ "from": from, "value": value, "weight": 1 });
    for record in [
        json!({ "messages": [system, user, reply] }),
        json!({ "system": "be", "messages": [turn("User", "q\n\ni"), turn("Assistant", "r")] }),
        json!({ "prompt": [system, user], "completion": [reply] }),
        json!({ "prompt": [system, user], "completion": "r" }),
        json!({ "system": "be", "instruction": "q", "input": "i", "output": "r" }),
        json!({ "conversations": [said("system", "be"), said("human", "q\n\ni"), said("gpt", "r")] }),
    ] {
        assert_eq!(
            read(TEMPLATE, record.clone())?,
            ["s:be(<|end|>)u:q\n\ni(<|end|>)a:«r(<|end|>)»"],
            "{record}"
        );
    }
    let earlier = json!({ "prompt": [user, reply, user], "completion": [reply] });
    assert_eq!(
        read(TEMPLATE, earlier)?[0].matches('«').count(),
        1,
        "a reply in the prompt is only read"
    );
    let base = letters::folder().load(json!({}))?;
    assert_eq!(
        shown(&dataset(&base, &[json!({ "instruction": "q", "output": "r" })])?),
        ["q\n\n«r(</s>)»"]
    );
    Ok(())
}

#[test]
fn tools_calls_and_reasoning_are_trained_and_a_spelt_token_is_text() -> Result<()> {
    let function = json!({ "name": "f" });
    let reply = json!({ "role": "assistant", "reasoning_content": "</s>", "tool_calls": [{ "function": function }] });
    let mut record = exchange(reply);
    record["tools"] = json!([function]).to_string().into();
    assert_eq!(
        read(TEMPLATE, record)?,
        [r#"[{"name": "f"}]u:q(<|end|>)a:«</s>{"name": "f"}(<|end|>)»"#]
    );

    let said = |from, value| json!({ "from": from, "value": value });
    let turns = [
        said("human", "q"),
        said("function_call", r#"{"name":"f"}"#),
        said("observation", "1"),
        said("gpt", "r"),
    ];
    assert_eq!(
        read(TEMPLATE, json!({ "conversations": turns }))?,
        [r#"u:q(<|end|>)a:«{"name": "f"}(<|end|>)»t:1(<|end|>)a:«r(<|end|>)»"#]
    );
    Ok(())
}

#[test]
fn a_reply_is_found_in_every_style_of_template() -> Result<()> {
    let each = |body: &str, prompt: &str| {
        format!(
            "{{% for m in messages %}}{body}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
        )
    };
    let turns =
        [turn("user", "q"), turn("assistant", "<b>"), turn("user", "p"), turn("assistant", "s")];
    for (template, expected) in [
        (each("{{ m.role[0] }}{{ m.content }};", "a<think>"), &["uq;a«<b>;»up;a«s;»"][..]),
        (
            each(
                "{% if m.role == 'user' %}{{ m.content }}{% else %}[{% generation %}{{ m.content }}{% endgeneration %}]{% endif %}",
                "",
            ),
            &["q[«<b>»]p[«s»]"],
        ),
        // The prompt that generation gives has a mark that an answered chat lacks.
        (
            each(
                "{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}{{ '<s>' if m.role == 'user' }}",
                "",
            ),
            &["!q(<s>)«<b>»", "q(<s>)<b>!p(<s>)«s»"],
        ),
        // Only the last reply has its tag, so each is trained after its own prompt.
        (
            each("{{ '!' if loop.last and m.role != 'user' }}{{ m.content }};", ""),
            &["q;«!<b>;»", "q;<b>;p;«!s;»"],
        ),
    ] {
        assert_eq!(read(&template, json!({ "messages": turns }))?, expected, "{template}");
    }
    Ok(())
}

#[test]
fn a_long_chat_is_scored_as_a_short_one_even_if_the_template_counts_its_turns() -> Result<()> {
    let turns: Vec<Value> =
        (0..20).map(|i| turn(["user", "assistant"][i % 2], &i.to_string())).collect();
    for head in [
        "{{ m.content }}",
        "{{ m.content if loop.index0 == m.content[:2] | int(loop.index0) else '?' }}",
    ] {
        let template = format!("{{% for m in messages %}}{head};{{% endfor %}}");
        let expected: String = (0..10).map(|i| format!("{};«{};»", 2 * i, 2 * i + 1)).collect();
        assert_eq!(read(&template, json!({ "messages": turns }))?, [expected]);
    }
    Ok(())
}

#[test]
fn a_prompt_and_its_completion_are_tokenised_together() -> Result<()> {
    let model =
        crate::tokenizers::sentence_piece(json!({ "eos_token": "<|end|>" })).load(json!({}))?;
    for (prompt, completion) in [("a", " a"), ("a ", "a")] {
        let data = dataset(&model, &[json!({ "prompt": prompt, "completion": completion })])?;
        assert_eq!(shown(&data), ["(134)«(134)(<|end|>)»"]);
    }
    Ok(())
}

#[test]
fn every_kind_of_mask_is_honoured() -> Result<()> {
    for (name, mask) in [
        ("labels", json!([-100, -100, 99.0, -100])),
        ("completion_mask", json!([0, 0, 1, 0])),
        ("assistant_masks", json!([false, false, true, false])),
        ("loss_mask", json!([0.0, 0.0, 1.0, 0.0])),
    ] {
        let record = json!({ "input_ids": [97, 98, 99, 100], name: mask, "attention_mask": [0.0, 1.0, 1.0, 1.0] });
        assert_eq!(read("", record)?, ["b«c»d"], "{name}");
    }
    Ok(())
}

#[test]
fn a_field_that_could_change_what_is_learnt_is_refused_by_name() {
    let plain = "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}";
    let reply = |name: &str, value: Value| {
        exchange(json!({ "role": "assistant", "content": "r", name: value }))
    };
    for (record, words) in [
        (json!({ "text": "ab", "prompt": "c" }), "has `prompt`"),
        (json!({ "text": "ab", "sample_weight": 2 }), "has `sample_weight`"),
        (json!({ "prompt": "a", "completion": "b", "label": false }), "has `label`"),
        (json!({ "prompt": "a", "completion": "b", "tools": [{}] }), "has `tools`"),
        (json!({ "prompt": "a", "chosen": "b", "rejected": "c" }), "\"rejected\""),
        (json!({ "input_ids": [1, 2], "labels": [2, -100] }), "not shifted"),
        (json!({ "input_ids": [1, 2], "attention_mask": [1] }), "`attention_mask` has 1 entries"),
        (json!({ "input_ids": [1, 2], "loss_mask": [1, 0.5] }), "`loss_mask` must be 0 or 1"),
        (json!({ "input_ids": [1, 2], "position_ids": [0, 0] }), "has `position_ids`"),
        (json!({ "instruction": "a", "output": "b", "kto_tag": false }), "has `kto_tag`"),
        (json!({ "text": { "0": "ab" } }), "orient="),
        (reply("weight", json!(0.5)), "message 2: `weight` must be 0 or 1"),
        (reply("train", json!(false)), "message 2 has `train`"),
        (json!({ "prompt": "10+5", "completion": "15", "weight": "0" }), "has `weight`"),
        (json!({ "text": "ab", "lossMask": [0, 1] }), "has `lossMask`"),
        (reply("role", json!("critic")), "no turn with the role"),
        (reply("reasoning", json!([{ "text": "why" }])), "`reasoning` must be a string"),
        (reply("tool_calls", json!([{ "name": "f" }])), "does not print the `tool_calls`"),
        (reply("reasoning_content", json!("r")), "does not print the `reasoning_content`"),
        (reply("content", json!("<think>why</think>r")), "does not print the `<think>` block"),
    ] {
        assert_error(read(plain, record), words);
    }
}

#[test]
fn a_message_that_the_template_drops_is_refused_and_one_in_a_role_of_its_own_is_noted() -> Result<()>
{
    let known = "{% for m in messages if m.role != 'tool' %}{% generation %}\
        {{ m.tool_calls or m.content }}{% endgeneration %}{% endfor %}";
    let chat =
        |first: Value| json!({ "messages": [turn("user", "q"), first, turn("assistant", "r")] });
    let calling = json!({ "role": "assistant", "content": "c", "tool_calls": [{ "name": "f" }] });
    let thinking = json!({ "role": "assistant", "content": "c", "reasoning_content": "why" });
    for (first, name) in
        [(turn("tool", "1"), "content"), (calling, "content"), (thinking, "reasoning_content")]
    {
        assert_error(
            read(known, chat(first)),
            &format!("does not print the `{name}` of message 2"),
        );
    }
    let data = dataset(
        &with_template(TEMPLATE),
        &[chat(turn("narrator", "n")), json!({ "text": "ab", "label": 1 })],
    )?;
    assert_eq!(shown(&data), ["u:q(<|end|>)n:n(<|end|>)a:«r(<|end|>)»", "a«b(</s>)»"]);
    assert!(data.notes()[1].ends_with("read but not scored: `narrator`"), "{:?}", data.notes());
    Ok(())
}

#[test]
fn a_word_of_an_answer_does_not_become_a_stop_token() -> Result<()> {
    let model = with_template("{% for m in messages %}{{ m.content }} {% endfor %}");
    let data = dataset(&model, &[exchange(turn("assistant", "r<think>"))])?;
    let mut trainer = Trainer::new(&model, &TrainOptions::new().batch(1).tokens(9))?;
    trainer.step(data.sequences())?;
    assert_eq!(trainer.model().stop_tokens(), [129]);
    assert!(data.notes()[0].contains("will not learn to stop"), "{:?}", data.notes());
    Ok(())
}

#[test]
fn what_is_left_out_is_said_once() -> Result<()> {
    let good = json!({ "messages": [turn("user", "q"), turn("assistant", "r")], "prompt": "q", "id": 1, "source": "s" });
    let empty = [json!({ "text": null, "id": 2 }), json!({ "messages": [turn("user", "q")] })];
    let data = dataset(&with_template(TEMPLATE), &[&[good][..], &empty, &empty].concat())?;
    assert_eq!(
        data.notes(),
        [
            "4 records have nothing to score and are left out, the first on line 2",
            "these fields are not read: `id`, `prompt`, `source`"
        ]
    );
    Ok(())
}

#[test]
fn sequences_grow_until_each_answer_sees_its_prompt_or_the_context_is_full() -> Result<()> {
    let model = letters::folder().load(json!({ "max_position_embeddings": 300 }))?;
    let answer = |len| json!({ "prompt": "p".repeat(len), "completion": "c" });
    let text = json!({ "text": "t".repeat(999) });
    assert_eq!(dataset(&model, &[answer(9), text.clone()])?.sequence_tokens(), 128);
    let data = dataset(&model, &[answer(299), text])?;
    assert_eq!((data.sequence_tokens(), data.sequences()[0].tokens().len()), (300, 301));
    assert_error(
        dataset(&model, &[answer(9), answer(300)]),
        "line 2: needs a context of 301 tokens",
    );
    Ok(())
}

#[test]
fn a_model_tuned_on_chats_stops_where_their_turns_end_when_saved_or_resumed() -> Result<()> {
    let model = with_template(TEMPLATE);
    let data = dataset(&model, &[exchange(turn("assistant", "r"))])?;
    let options = TrainOptions::new().batch(1).tokens(9);
    let mut trainer = Trainer::new(&model, &options)?;
    trainer.step(data.sequences())?;

    let folder = tempfile::tempdir().unwrap();
    trainer.model().save(folder.path())?;
    trainer.save_checkpoint(folder.path().join("c"), &[])?;
    let checkpoint = Checkpoint::open(folder.path().join("c"))?;
    let resumed = Trainer::resume(&checkpoint, model.device(), &Default::default(), &options)?;
    let saved = Model::load(folder.path(), model.device())?;
    assert_eq!(model.stop_tokens(), [129]);
    for tuned in [trainer.model(), resumed.model(), &saved] {
        assert_eq!(tuned.stop_tokens(), [129, 130]);
        assert_eq!(tuned.render(&[Message::user("q")])?, "u:q<|end|>a:");
    }
    Ok(())
}

#[test]
fn a_receipt_whose_data_the_first_release_misread_says_how() -> Result<()> {
    let model = with_template(TEMPLATE);
    let data = dataset(&model, &[json!({ "input_ids": [1, 2, 3] })])?;
    let mut trainer = Trainer::new(&model, &TrainOptions::new().batch(1))?;
    trainer.step(data.sequences())?;
    let mut json = serde_json::from_str(&Receipt::of_training(&trainer, &data)?.to_json()).unwrap();
    crate::forger::downgrade(&mut json);
    let receipt = Receipt::from_json(&json.to_string())?;

    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    for (record, words) in [
        (
            json!({ "input_ids": [1, 2, 3], "completion_mask": [0, 0, 1] }),
            "it passed over `completion_mask` (line 1)",
        ),
        (json!({ "input_ids": [1, 2, 4] }), "is not the data that the receipt was made with"),
    ] {
        std::fs::write(&file, record.to_string()).unwrap();
        let verdict = receipt.verify(&model, Some(file.path()))?;
        assert!(
            matches!(verdict, Verdict::Differs { .. }) && verdict.to_string().contains(words),
            "{verdict}"
        );
    }
    Ok(())
}
