//! Which files are fetched, and when a cached model counts as whole.

use isobit_formats::folder::{
    ADAPTER_CONFIG, ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, MERGES, SPECIAL_TOKENS,
    TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE, VOCAB, WEIGHTS, WEIGHTS_INDEX,
};
use serde_json::json;

use super::*;

const BARE_MINIMUM: [&str; 3] = [CONFIG, TOKENIZER, WEIGHTS];
const ALL: [&str; 5] = [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS];

fn is_marked_absent(user: &User, file: &str) -> bool {
    user.cached(&format!(".no_exist/{COMMIT}/{file}")).exists()
}

/// A mirror that gives no reason for a 404, and lists the files `listed` if there are any.
fn terse_mirror(listed: Vec<&'static str>) -> Server {
    Server::changing(move |request, response| {
        if request.path.starts_with("/api/") && !listed.is_empty() {
            let siblings: Vec<_> = listed.iter().map(|file| json!({"rfilename": file})).collect();
            let listing = json!({"sha": COMMIT, "siblings": siblings});
            *response = Response::new(200).body(listing.to_string().as_bytes());
        } else if response.status == 404 {
            *response = Response::new(404);
        }
    })
}

#[test]
fn a_download_fills_the_standard_cache_and_then_needs_no_network() {
    let server = Server::with_files(model());
    let user = User::of(&server);
    let located = user.fetch("main").unwrap();
    assert_eq!(located.folder.path(""), user.cached(&format!("snapshots/{COMMIT}")));
    assert_eq!(std::fs::read_to_string(user.cached("refs/main")).unwrap(), COMMIT);
    assert!(is_marked_absent(&user, GENERATION_CONFIG) && is_marked_absent(&user, TOOL_TEMPLATE));
    server.requests();
    assert_eq!(user.read(WEIGHTS), weights());
    assert!(server.requests().is_empty());
}

#[test]
fn a_half_filled_cache_is_completed_at_its_own_commit() {
    let server = Server::with_files(model());
    let user = User::of(&server);
    user.cache(&model(), &BARE_MINIMUM, &[]);
    assert_eq!(user.read(CHAT_TEMPLATE), b"a template");
    let requests = server.requests();
    assert!(requests.iter().all(|request| request.path.contains(COMMIT)), "{requests:?}");
    assert!(requests.iter().all(|request| request.file() != WEIGHTS), "{requests:?}");
}

#[test]
fn without_the_hub_an_unknown_file_is_an_error_that_names_it() {
    let server = Server::new(|_| Response::new(0));
    let user = User::of(&server);
    user.cache(&model(), &BARE_MINIMUM, &[]);
    assert!(user.expect_error("cannot reach the hub").contains(CHAT_TEMPLATE));
    server.requests();
    assert!(user.offline().expect_error("HF_HUB_OFFLINE").contains(CHAT_TEMPLATE));
    User::of(&server).offline().expect_error("not in the cache, and HF_HUB_OFFLINE is set");
    assert!(server.requests().is_empty());
}

#[test]
fn a_cached_list_of_files_says_what_is_absent_and_what_is_lacking() {
    let server = Server::new(|_| Response::new(0));
    let user = User::of(&server).offline();
    let tree = |version: u32| {
        let files: BTreeMap<_, _> = ALL.map(|file| (file, json!({"size": 1}))).into();
        let tree = json!({"format_version": version, "files": files});
        put(&user.cached(&format!("trees/{COMMIT}.json")), tree.to_string());
    };
    tree(1);
    user.cache(&model(), &[CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS], &[]);
    user.expect_error("may have: chat_template.jinja, and");
    user.cache(&model(), &ALL, &[]);
    assert_eq!(user.read(WEIGHTS), weights());
    tree(2);
    user.expect_error(GENERATION_CONFIG);
}

#[test]
fn a_cache_from_transformers_works_without_the_hub_and_is_confirmed_with_it() {
    let absent = [GENERATION_CONFIG];
    let silent = Server::new(|_| Response::new(0));
    let user = User::of(&silent);
    user.cache(&model(), &ALL, &absent);
    assert_eq!(user.read(WEIGHTS), weights());
    assert_eq!(silent.requests().len(), 1);
    let user = user.offline();
    assert_eq!(user.read(WEIGHTS), weights());

    let mut files = model();
    files.insert(TOOL_TEMPLATE, "tools".into());
    let user = User::of(&Server::with_files(files));
    user.cache(&model(), &ALL, &absent);
    assert_eq!(user.read(TOOL_TEMPLATE), b"tools");
}

#[test]
fn a_link_whose_blob_is_gone_is_fetched_again() {
    let user = User::of(&Server::with_files(model()));
    user.fetch("main").unwrap();
    std::fs::remove_dir_all(user.cached("blobs")).unwrap();
    assert_eq!(user.read(CHAT_TEMPLATE), b"a template");
}

#[test]
fn a_bare_404_is_checked_against_the_list_of_files() {
    let user = User::of(&terse_mirror(ALL.into()));
    assert_eq!(user.read(WEIGHTS), weights());
    assert!(is_marked_absent(&user, GENERATION_CONFIG));

    let user = User::of(&terse_mirror([&ALL[..], &[GENERATION_CONFIG]].concat()));
    user.expect_error("404 for generation_config.json");
    assert!(!is_marked_absent(&user, GENERATION_CONFIG));
}

#[test]
fn a_bare_404_that_cannot_be_checked_serves_offline_but_is_asked_again() {
    let user = User::of(&terse_mirror(Vec::new()));
    user.fetch("main").unwrap();
    assert!(!user.cached(".no_exist").exists());
    let user = user.offline();
    assert_eq!(user.read(WEIGHTS), weights());

    let mut files = model();
    files.insert(GENERATION_CONFIG, "{}".into());
    let server = Server::with_files(files);
    let user = user.with("HF_HUB_OFFLINE", "0").with("HF_ENDPOINT", &server.origin);
    assert_eq!(user.read(GENERATION_CONFIG), b"{}");
}

#[test]
fn a_bare_404_is_not_believed_from_a_hub_that_gives_reasons() {
    let user = User::of(&Server::changing(|request, response| {
        if request.method == "HEAD" && request.file() == CHAT_TEMPLATE && request.repeats == 0 {
            *response = Response::new(404);
        }
    }));
    user.expect_error("404 for chat_template.jinja");
    assert_eq!(user.read(CHAT_TEMPLATE), b"a template");
}

#[test]
fn older_tokenizer_files_are_fetched_only_when_they_are_read() {
    let older = [SPECIAL_TOKENS, ADDED_TOKENS, VOCAB, MERGES];
    let mut files = model();
    files.extend(older.map(|file| (file, "{}".into())));
    let fetched = |files: &Files| {
        let user = User::of(&Server::with_files(files.clone()));
        let folder = user.fetch("main").unwrap().folder;
        older.map(|file| folder.has(file))
    };
    assert_eq!(fetched(&files), [false; 4]);
    files.insert(TOKENIZER_CONFIG, "{}".into());
    assert_eq!(fetched(&files), [true, true, false, false]);
    files.remove(TOKENIZER);
    assert_eq!(fetched(&files), [true; 4]);
    files.remove(MERGES);
    User::of(&Server::with_files(files)).expect_error("nor vocab.json with merges.txt");
}

#[test]
fn every_shard_is_fetched_and_required() {
    let mut files = model();
    files.remove(WEIGHTS);
    let index = json!({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}});
    files.insert(WEIGHTS_INDEX, index.to_string().into());
    files.insert("a.safetensors", "a".into());
    User::of(&Server::with_files(files.clone())).expect_error("has no b.safetensors");
    files.insert("b.safetensors", "b".into());
    let user = User::of(&Server::with_files(files));
    assert_eq!(user.read("b.safetensors"), b"b");
    std::fs::remove_file(user.cached(&format!("snapshots/{COMMIT}/b.safetensors"))).unwrap();
    user.offline().expect_error("b.safetensors");
}

#[test]
fn an_adapter_or_an_unknown_architecture_is_refused_before_the_weights() {
    let mut files = model();
    files.insert(CONFIG, r#"{"model_type": "mamba"}"#.into());
    let server = Server::with_files(files.clone());
    User::of(&server).expect_error("mamba");
    assert!(server.requests().iter().all(|request| request.file() != WEIGHTS));

    files.remove(CONFIG);
    files.insert(ADAPTER_CONFIG, "{}".into());
    let server = Server::with_files(files);
    User::of(&server).expect_error("it is an adapter");
    assert!(server.requests().iter().all(|request| request.file() != WEIGHTS));
}
