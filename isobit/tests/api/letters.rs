//! A model whose tokens are ASCII characters and a few tags, so that tests can read its ids.

use isobit::models::Model;
use serde_json::{Value, json};

use crate::folders::{Folder, safetensors};
use crate::uniform;

/// The ids from 128 on. The first three are special.
pub(crate) const TAGS: [&str; 5] = ["<s>", "</s>", "<|end|>", "<think>", "</think>"];
pub(crate) const VOCABULARY: usize = 140;

/// Prints every field of a message, and ends its turn.
pub(crate) const TEMPLATE: &str = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
    {{ m.role[0] }}{{ m.name }}{{ m.tool_call_id }}:{{ m.reasoning_content }}{{ m.content }}\
    {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\
    {% endfor %}{% if add_generation_prompt %}a:{% endif %}";

pub(crate) fn tokenizer() -> Value {
    let vocab: serde_json::Map<_, _> =
        (0..128u8).map(|id| (char::from(id).into(), id.into())).collect();
    let added = TAGS.iter().zip(128..).map(|(tag, id)| {
        json!({
            "id": id, "content": tag, "special": id < 131,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    json!({
        "added_tokens": added.collect::<Value>(),
        "decoder": { "type": "Fuse" },
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}

pub(crate) fn folder() -> Folder {
    let mut folder = Folder::new();
    folder.tensors.insert("model.embed_tokens.weight".into(), uniform(70, &[VOCABULARY, 12], 1.0));
    folder.config["vocab_size"] = VOCABULARY.into();
    folder.config["eos_token_id"] = 129.into();
    folder.write("model.safetensors", safetensors(folder.tensors.iter(), 0));
    folder.write("tokenizer.json", tokenizer().to_string());
    folder.write(
        "tokenizer_config.json",
        json!({ "bos_token": "<s>", "eos_token": "</s>" }).to_string(),
    );
    folder
}

pub(crate) fn with_template(template: &str) -> Model {
    let folder = folder();
    folder.write("chat_template.jinja", template);
    folder.load(json!({})).unwrap()
}

/// Ids as text, with each tag's own token in round brackets.
pub(crate) fn spelt(ids: &[u32]) -> String {
    let spell = |&id: &u32| match id.checked_sub(128).map(|tag| TAGS.get(tag as usize)) {
        Some(Some(tag)) => format!("({tag})"),
        Some(None) => format!("({id})"),
        None => char::from(id as u8).into(),
    };
    ids.iter().map(spell).collect()
}
