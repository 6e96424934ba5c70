//! What a forger can do to a receipt's JSON, written from `docs/receipt-format.md`. The command's tests use it too.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

/// The contract's byte layouts.
struct Layout(blake3::Hasher);

impl Layout {
    fn number(&mut self, number: u64) {
        self.0.update(&number.to_le_bytes());
    }

    /// A whole number or a bool, or 0 for null.
    fn whole(&mut self, value: &Value) {
        self.number(value.as_u64().unwrap_or(u64::from(value == true)));
    }

    fn float(&mut self, value: &Value) {
        self.number((value.as_f64().unwrap_or_default() as f32).to_bits().into());
    }

    /// A text, or an empty one for null.
    fn text(&mut self, value: &Value) {
        let text = value.as_str().unwrap_or_default();
        self.number(text.len() as u64);
        self.0.update(text.as_bytes());
    }

    fn optional_text(&mut self, value: &Value) {
        self.number(value.is_string().into());
        self.text(value);
    }

    fn optional(&mut self, value: &Value, write: fn(&mut Self, &Value)) {
        self.number((!value.is_null()).into());
        if !value.is_null() {
            write(self, value);
        }
    }

    fn list(&mut self, value: &Value, write: fn(&mut Self, &Value)) {
        let items = value.as_array().map_or(&[][..], Vec::as_slice);
        self.number(items.len() as u64);
        for item in items {
            write(self, item);
        }
    }

    fn generation(&mut self, generation: &Value) {
        let settings = &generation["settings"];
        self.optional_text(&generation["prompt"]);
        self.list(&generation["prompt_tokens"], Self::whole);
        self.float(&settings["temperature"]);
        self.whole(&settings["top_k"]);
        self.float(&settings["top_p"]);
        self.text(&settings["seed"]);
        self.whole(&settings["stream"]);
        self.optional(&settings["max_tokens"], Self::whole);
        self.whole(&settings["context"]);
        self.whole(&settings["ignore_stops"]);
        self.list(&settings["stop_tokens"], Self::whole);
    }

    fn training(&mut self, training: &Value) {
        let settings = &training["settings"];
        let optimizer = &settings["optimizer"];
        self.text(&training["data_hash"]);
        self.whole(&settings["batch"]);
        self.whole(&settings["tokens"]);
        self.text(&settings["seed"]);
        self.text(&optimizer["rule"]);
        self.text(&optimizer["name"]);
        self.whole(&optimizer["warmup"]);
        self.whole(&optimizer["cosine"][0]);
        self.whole(&optimizer["clip_auto"]);
        for field in [
            "/rate",
            "/weight_decay",
            "/momentum",
            "/betas/0",
            "/betas/1",
            "/eps",
            "/cosine/1",
            "/clip_norm",
        ] {
            self.optional(optimizer.pointer(field).unwrap_or(&Value::Null), Self::float);
        }
    }

    fn onnx_input(&mut self, input: &Value) {
        let mut tensor = Self(blake3::Hasher::new());
        tensor.text(&input["dtype"]);
        tensor.list(&input["shape"], Self::whole);
        tensor.0.update(
            &STANDARD.decode(input["data"].as_str().unwrap_or_default()).unwrap_or_default(),
        );
        self.text(&input["name"]);
        self.0.update(tensor.0.finalize().as_bytes());
    }

    fn onnx(&mut self, onnx: &Value) {
        self.whole(&onnx["mapping"]);
        self.list(&onnx["inputs"], Self::onnx_input);
    }

    fn plugin(&mut self, plugin: &Value) {
        self.text(&plugin["name"]);
        self.text(&plugin["hash"]);
        self.list(&plugin["kernels"], Self::text);
    }

    fn format_2(&mut self, receipt: &Value) {
        self.text(&receipt["release"]);
        self.text(&receipt["model"]["name"]);
        self.text(&receipt["model"]["revision"]);
        self.list(&receipt["plugins"], Self::plugin);
        if let Some(adapter) = receipt.pointer("/model/adapter") {
            self.text(&"adapter".into());
            self.text(&adapter["name"]);
        }
        if let Some(request) = receipt.pointer("/generation/request") {
            self.text(&"request".into());
            for field in ["id", "prompt", "messages", "tools", "chat_template_kwargs"] {
                self.optional_text(&request[field]);
            }
            self.whole(&request["raw"]);
            if request["continue_final_message"] == true {
                self.text(&"continue_final_message".into());
            }
        }
        if let Some(activations) = receipt.pointer("/generation/activations") {
            self.text(&"activations".into());
            self.text(activations);
        }
        if let Some(strings) = receipt.pointer("/generation/settings/stop_strings") {
            self.text(&"stop_strings".into());
            self.list(strings, Self::text);
        }
        if let Some(set) = receipt.pointer("/generation/settings/adjustments") {
            self.text(&"adjustments".into());
            for name in ["repetition_penalty", "frequency_penalty", "presence_penalty", "min_p"] {
                self.float(&set[name]);
            }
            self.list(&set["logit_bias"], |layout, pair| {
                layout.whole(&pair[0]);
                layout.float(&pair[1]);
            });
        }
        if let Some(schema) = receipt.pointer("/generation/settings/json_schema") {
            self.text(&"json_schema".into());
            self.text(schema);
        }
        if let Some(masks) = receipt.pointer("/generation/masks") {
            self.text(&"masks".into());
            self.list(masks, Self::text);
        }
        if let Some(training) = receipt.get("training") {
            self.text(&training["data"]);
            self.text(&training["data_file_hash"]);
            if let Some(lora) = training.pointer("/settings/lora") {
                self.text(&"lora".into());
                self.whole(&lora["rank"]);
                self.float(&lora["alpha"]);
                self.number(lora["seed"].as_str().and_then(|seed| seed.parse().ok()).unwrap_or(0));
                self.list(&lora["targets"], Self::text);
            }
            if let Some(dtype) = training.get("result_dtype") {
                self.text(dtype);
            }
        }
    }
}

/// Recomputes every hash that needs no model: the input's, and that of a generation's steps.
pub(crate) fn reseal(receipt: &mut Value) {
    let mut layout = Layout(blake3::Hasher::new());
    let kind = ["training", "onnx"].into_iter().find(|kind| receipt.get(kind).is_some());
    let kind = kind.unwrap_or("generation");
    match kind {
        "onnx" => layout.onnx(&receipt[kind]),
        "training" => layout.training(&receipt[kind]),
        _ => layout.generation(&receipt[kind]),
    }
    if receipt["format"] == 2 {
        layout.format_2(receipt);
    }
    receipt[kind]["input_hash"] = layout.0.finalize().to_hex().as_str().into();

    if let Some(steps) = receipt["generation"]["steps"].as_array() {
        let mut hasher = blake3::Hasher::new();
        for step in steps {
            if let Ok(hash) = blake3::Hash::from_hex(step.as_str().unwrap_or_default()) {
                hasher.update(hash.as_bytes());
            }
        }
        receipt["generation"]["hash"] = hasher.finalize().to_hex().as_str().into();
    }
}

/// Rewrites a receipt as the first release would have written it.
pub(crate) fn downgrade(receipt: &mut Value) {
    for (parent, fields) in [
        ("", &["release", "plugins"][..]),
        ("/model", &["origin"]),
        ("/generation", &["request"]),
        ("/training", &["data_file_hash", "checkpoints", "result"]),
    ] {
        if let Some(Value::Object(object)) = receipt.pointer_mut(parent) {
            object.retain(|name, _| !fields.contains(&name.as_str()));
        }
    }
    receipt["format"] = 1.into();
    reseal(receipt);
}
