//! GGUF files that are named by a tag.

use serde_json::json;

use super::mock_hub::serve_file;
use super::*;

const NAMES: [&str; 12] = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m.bf16.gguf",
    "mmproj-m-f16.gguf",
    "m-Q4_0.gguf",
    "other-Q4_0.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "m-Q6_K-00001-of-00002.gguf",
    "../m-Q5_0.gguf",
];

/// A hub that lists [`NAMES`]. Each file holds its own name.
fn gguf_hub() -> Server {
    let files: Files = NAMES.into_iter().map(|name| (name, name.into())).collect();
    Server::new(move |request| {
        if !request.path.starts_with("/api/") {
            return serve_file(&files, request);
        }
        let siblings = NAMES.map(|name| json!({ "rfilename": name }));
        let listing = json!({ "sha": COMMIT, "siblings": siblings });
        Response::new(200).body(listing.to_string().as_bytes())
    })
}

fn fetch(user: &User, tag: &str) -> Result<Located> {
    user.hub().fetch_gguf(ID, tag, "main", None)
}

fn downloads(server: &Server) -> Vec<String> {
    let mut requests = server.requests();
    requests.retain(|request| request.method == "GET" && !request.file().is_empty());
    requests.iter().map(|request| request.file().into()).collect()
}

#[test]
fn a_tag_fetches_only_its_file_or_that_files_parts() {
    let server = gguf_hub();
    let user = User::of(&server);
    for (tag, files) in [
        ("Q4_K_M", &NAMES[1..2]),
        ("q2_k", &NAMES[2..3]),
        ("BF16", &NAMES[4..5]),
        ("other-Q4_0.gguf", &NAMES[7..8]),
        ("Q8_0", &NAMES[8..10]),
    ] {
        let located = fetch(&user, tag).unwrap();
        assert_eq!(downloads(&server), files);
        assert_eq!(std::fs::read_to_string(located.gguf.unwrap()).unwrap(), files[0]);
        assert_eq!(located.name, format!("{ID}:{tag}"));
        assert_eq!(located.commit.unwrap(), COMMIT);
    }
}

#[test]
fn a_tag_that_names_no_one_model_is_refused_before_any_download() {
    let server = gguf_hub();
    let user = User::of(&server);
    for (tag, words) in [
        ("Q4_0", "give one of m-Q4_0.gguf, other-Q4_0.gguf"),
        ("F16", "no GGUF model is named for F16; after the colon"),
        ("Q4_K", "no GGUF model is named for Q4_K;"),
        ("Q5_0", "no GGUF model is named for Q5_0;"),
        ("Q6_K", "lacks the part m-Q6_K-00002-of-00002.gguf"),
    ] {
        let error = fetch(&user, tag).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
    user.expect_error("no config.json; if it has GGUF files, name one by adding a tag");
    assert_eq!(downloads(&server), [""; 0]);
}

#[test]
fn a_cached_file_needs_no_request_and_changes_no_tags_meaning() {
    let server = gguf_hub();
    let user = User::of(&server);
    fetch(&user, "m-Q4_0.gguf").unwrap();
    let by_later_part = fetch(&user, NAMES[9]).unwrap();
    assert!(by_later_part.gguf.unwrap().ends_with(NAMES[8]));
    server.requests();
    fetch(&user, "Q8_0").unwrap();
    assert!(server.requests().is_empty());

    let user = user.offline();
    fetch(&user, "Q8_0").unwrap();
    std::fs::remove_file(user.cached(&format!("snapshots/{COMMIT}/{}", NAMES[9]))).unwrap();
    for (tag, words) in [
        ("Q4_0", "fits several files"),
        ("Q4_K_M", "m-Q4_K_M.gguf is not in the cache"),
        ("Q8_0", "00002-of-00002.gguf is not in the cache"),
    ] {
        let error = fetch(&user, tag).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_list_that_cannot_be_right_is_refused_and_not_kept() {
    let other_commit = "d".repeat(40);
    for (sha, names, words) in [
        (COMMIT, &[][..], "is empty"),
        (COMMIT, &["README.md"], "has no GGUF model"),
        (&other_commit, &["m-Q4_0.gguf"], "is of another commit"),
        (COMMIT, &["hf_secret-Q4_0.gguf"], "holds your token"),
    ] {
        let siblings: Vec<_> = names.iter().map(|name| json!({ "rfilename": name })).collect();
        let listing = json!({ "sha": sha, "siblings": siblings }).to_string();
        let mirror = Server::new(move |_| Response::new(200).body(listing.as_bytes()));
        let user = User::of(&mirror).with("HF_TOKEN", "hf_secret");
        put(&user.cached("refs/main"), COMMIT);
        let error = fetch(&user, "Q4_K_M").err().unwrap().to_string();
        assert!(error.contains(words) && !error.contains("hf_secret"), "{error}");

        let hub = gguf_hub();
        fetch(&user.with("HF_ENDPOINT", &hub.origin), "Q4_K_M").unwrap();
    }
}
