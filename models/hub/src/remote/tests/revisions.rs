//! Branches, tags and commits, and the hub's reasons for a refusal.

use super::*;

#[test]
fn a_revision_is_encoded_in_the_address_and_recorded_in_the_cache() {
    let server = Server::with_files(model());
    let user = User::of(&server);
    for (revision, encoded) in [("refs/pr/1", "refs%2Fpr%2F1"), ("v1.0#2", "v1.0%232")] {
        let located = user.fetch(revision).unwrap();
        assert_eq!(located.name, ID);
        assert_eq!(located.commit.unwrap(), COMMIT);
        assert_eq!(server.requests()[0].path, format!("/{ID}/resolve/{encoded}/config.json"));
        let reference = user.cached(&format!("refs/{revision}"));
        assert_eq!(std::fs::read_to_string(reference).unwrap(), COMMIT);
    }
    user.fetch(COMMIT).unwrap();
    assert!(server.requests().is_empty() && !user.cached("refs/main").exists());
}

#[test]
fn a_file_from_another_commit_is_refused() {
    let user = User::of(&Server::with_files(model()));
    let error = user.fetch(&"d".repeat(40)).err().unwrap();
    assert!(error.to_string().contains("from a commit other than"), "{error}");
    assert!(!user.cached("").exists());
}

#[test]
fn a_commit_that_is_a_path_is_never_followed() {
    let user = User::of(&Server::with_files(model()));
    put(&user.cached("refs/main"), "../../elsewhere");
    assert_eq!(user.fetch("main").unwrap().commit.unwrap(), COMMIT);
    let server = Server::changing(|_, response| {
        response.headers.insert("x-repo-commit", "../x".into());
    });
    User::of(&server).expect_error("no valid X-Repo-Commit");
}

#[test]
fn an_overlong_reference_is_refused() {
    let user = User::of(&Server::with_files(model()));
    put(&user.cached("refs/main"), "c".repeat(2000));
    user.expect_error("longer than the limit of 1024 bytes; delete it");
}

#[test]
fn a_cached_commit_that_has_left_the_hub_names_the_reference_to_delete() {
    let server = Server::new(|_| Response::new(404).with("x-error-code", "RevisionNotFound"));
    let user = User::of(&server);
    user.cache(&model(), &[folder::CONFIG], &[]);
    user.expect_error(&format!("delete {}", user.cached("refs").join("main").display()));
    assert!(!user.cached(".no_exist").exists());
}

#[test]
fn each_refusal_names_its_cause_and_never_the_token() {
    let token = "hf_made_up";
    for (status, code, message, words) in [
        (401, "GatedRepo", token, "is gated"),
        (403, "GatedRepo", token, "the token in HF_TOKEN has access"),
        (404, "RepoNotFound", token, "no such model"),
        (401, "", token, "no such model or it is private"),
        (404, "", token, "no such model"),
        (404, "RevisionNotFound", token, "no revision main"),
        (404, "EntryNotFound", token, "no such model"),
        (429, "EgressLimitReached", token, "limit on downloads"),
        (401, "", "Invalid credentials in Authorization header", "token is invalid"),
        (403, "", "Access to this resource is disabled.", "has disabled this model"),
        (403, "", token, "403 Forbidden for config.json"),
    ] {
        let server = Server::new(move |_| {
            Response::new(status).with("x-error-code", code).with("x-error-message", message)
        });
        let error = User::of(&server).with("HF_TOKEN", token).expect_error(words);
        assert!(!error.contains(token), "{error}");
        assert!(server.requests().iter().all(|request| request.repeats == 0), "{error}");
    }
}
