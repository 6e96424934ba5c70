//! Receipts as their makers, their auditors and forgers use them.

mod fields;
#[path = "../../../../isobit/tests/api/forger.rs"]
mod forger;
mod generations;
mod kept;
mod origins;
mod runs;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run;

/// A template that prints tools and a variable, and leaves out a message with the role `tool`.
const TEMPLATE: &str = "{{ tools | tojson if tools }}{{ mood }}\
{% for m in messages if m.role != 'tool' %}{{ m.role[0] }}:{{ m.content }};{% endfor %}";

/// A temporary folder that holds `training.jsonl`. It is also the hub's cache.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(crate::train::folder())
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn read(&self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(name)).unwrap()
    }

    /// Runs a command that must succeed.
    fn make(&self, line: &str) -> Value {
        crate::json(self.root(), line)
    }

    /// Copies the first release's `model` or `tuned` into a folder, with [`TEMPLATE`], and gives its files' names.
    fn put_model(&self, released: &str, folder: &str) -> Vec<&'static str> {
        let source = crate::released::v1().join(released);
        let mut files =
            vec!["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
        for file in &files {
            self.write(&format!("{folder}/{file}"), std::fs::read(source.join(file)).unwrap());
        }
        self.write(&format!("{folder}/chat_template.jinja"), TEMPLATE);
        files.push("chat_template.jinja");
        files
    }

    fn put_int8_model(&self, name: &str) {
        self.write(name, include_bytes!("../../../../conformance/int8/tiny.gguf"));
    }

    /// Caches a model as a branch of `owner/NAME`, and gives the commit, which repeats `digit`.
    fn put_on_hub(&self, released: &str, name: &str, branch: &str, digit: char) -> String {
        let commit = digit.to_string().repeat(40);
        let repository = format!("models--owner--{name}");
        let files = self.put_model(released, &format!("{repository}/snapshots/{commit}"));
        let files: serde_json::Map<_, _> =
            files.into_iter().map(|file| (file.into(), json!({}))).collect();
        let tree = json!({ "format_version": 1, "files": files });
        self.write(&format!("{repository}/trees/{commit}.json"), tree.to_string());
        self.write(&format!("{repository}/refs/{branch}"), &commit);
        commit
    }

    /// Writes `r.json` with a change as `changed.json`, as an editor on Windows might save it.
    fn edit(&self, change: impl FnOnce(&mut Value)) {
        let mut receipt = self.read("r.json");
        change(&mut receipt);
        self.write("changed.json", format!("\u{feff}{receipt:#}").replace('\n', "\r\n"));
    }

    /// Like [`Self::edit`], and then recomputes the hashes that a forger could.
    fn forge(&self, change: impl FnOnce(&mut Value)) {
        self.edit(|receipt| {
            change(receipt);
            forger::reseal(receipt);
        });
    }

    /// The verdict in JSON, or null if there is none, with the exit code that it must have.
    #[track_caller]
    fn verify(&self, arguments: &str, code: i32) -> Value {
        let output = run(self.root(), &format!("verify {arguments} --json"));
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{arguments}: {stdout}{stderr}");
        serde_json::from_str(&stdout).unwrap_or_default()
    }

    /// Expects exit code 1, and gives the verdict.
    #[track_caller]
    fn expect_cause(&self, arguments: &str, cause: &str, words: &str) -> Value {
        let verdict = self.verify(arguments, 1);
        assert!(
            verdict["cause"] == cause && says(&verdict["message"], words),
            "{arguments}: {verdict}"
        );
        verdict
    }

    #[track_caller]
    fn expect_error(&self, line: &str, words: &str) {
        crate::train::expect_exit(self.root(), line, 2, words);
    }

    /// What `verify` prints for people on stdout.
    fn report(&self, arguments: &str) -> String {
        String::from_utf8(run(self.root(), &format!("verify {arguments}")).stdout).unwrap()
    }
}

fn says(sentence: &Value, words: &str) -> bool {
    sentence.as_str().is_some_and(|sentence| sentence.contains(words))
}

fn topics(verdict: &Value) -> Vec<&str> {
    let mut topics =
        Vec::from_iter(verdict["not_checked"].as_object().unwrap().keys().map(String::as_str));
    topics.sort();
    topics
}

fn truncate(list: &mut Value, len: usize) {
    list.as_array_mut().unwrap().truncate(len);
}
