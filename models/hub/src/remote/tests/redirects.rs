//! Mirrors, storage on other origins, and where the token goes.

use isobit_formats::folder::{CHAT_TEMPLATE, WEIGHTS};

use super::*;
use crate::remote::url::Url;

fn tokens(server: &Server) -> Vec<Option<String>> {
    let requests = server.requests().into_iter();
    let mut tokens: Vec<_> =
        requests.map(|mut request| request.headers.remove("authorization")).collect();
    tokens.dedup();
    tokens
}

/// The hub's redirect for a large file, which describes it.
fn to_storage(response: &Response, location: &str) -> Response {
    Response::new(302)
        .with("location", location)
        .with("x-repo-commit", COMMIT)
        .with("x-linked-etag", &response.headers["etag"])
        .with("x-linked-size", weights().len())
}

#[test]
fn a_redirect_within_the_hub_keeps_the_token() {
    for form in ["http://HOST/new", "//HOST/new", "/new", "../../../../new"] {
        let server = Server::changing(move |request, response| {
            if let Some(rest) = request.path.strip_prefix("/owner") {
                let up =
                    if request.file().contains('/') && form.starts_with('.') { "../" } else { "" };
                let start = form.replace("HOST", &request.headers["host"]);
                *response = Response::new(307).with("location", format!("{up}{start}{rest}"));
            }
        });
        assert_eq!(User::of(&server).with("HF_TOKEN", "t").read(WEIGHTS), weights());
        assert_eq!(tokens(&server), [Some("Bearer t".into())]);
    }
}

#[test]
fn a_redirect_may_describe_the_file_and_be_relative() {
    let user = User::of(&Server::changing(|request, response| {
        if request.path == "/store/blob" {
            *response = Response::new(200).body(&weights());
        } else if request.file() == WEIGHTS {
            *response = to_storage(response, "/store/blob");
        }
    }));
    assert_eq!(user.read(WEIGHTS), weights());
}

#[test]
fn another_port_of_the_same_host_never_gets_the_token() {
    let storage = Server::new(|_| Response::new(200).body(&weights()));
    let location = format!("{}/blob?signature=1", storage.origin);
    let server = Server::changing(move |request, response| {
        if request.file() == WEIGHTS {
            *response = to_storage(response, &location);
        }
    });
    assert_eq!(User::of(&server).with("HF_TOKEN", "t").read(WEIGHTS), weights());
    assert_eq!(tokens(&storage), [None]);

    let other = Server::with_files(model());
    let origin = other.origin.clone();
    let mirror = Server::new(move |request| {
        Response::new(308).with("location", format!("{origin}{}", request.path))
    });
    assert_eq!(User::of(&mirror).with("HF_TOKEN", "t").read(WEIGHTS), weights());
    assert_eq!(tokens(&mirror), [Some("Bearer t".into())]);
    assert_eq!(tokens(&other), [None]);
}

#[test]
fn a_404_from_storage_does_not_mean_that_the_file_is_absent() {
    let user = User::of(&Server::changing(|request, response| {
        if request.path == "/store" {
            *response = Response::new(404);
        } else if request.file() == CHAT_TEMPLATE {
            *response = Response::new(302).with("location", "/store").with("x-repo-commit", COMMIT);
        }
    }));
    user.expect_error("404 Not Found for chat_template.jinja");
}

#[test]
fn a_loop_or_a_redirect_to_nowhere_is_an_error() {
    for (location, words) in [("/again", "more than 20 times"), ("file:///x", "no valid address")] {
        let server = Server::new(move |_| Response::new(302).with("location", location));
        User::of(&server).expect_error(words);
    }
}

#[test]
fn an_origin_is_a_scheme_a_host_and_a_port() {
    let origin = |text| Url::parse(text).unwrap().origin;
    assert!(origin("https://hub.test") == origin("HTTPS://me@Hub.Test:443/a"));
    for other in ["http://hub.test:443", "https://hub.test:444", "https://hub.test@a.test"] {
        assert!(origin("https://hub.test") != origin(other), "{other}");
    }
    assert!(Url::parse("https://hub.test:99999").is_none());
}

#[test]
fn a_location_is_resolved_against_its_request() {
    let base = Url::parse("https://hub.test/a/b/c?old").unwrap();
    for (location, expected) in [
        ("d?u=http://e/../f#g", "https://hub.test/a/b/d?u=http://e/../f"),
        ("../../../d e", "https://hub.test/d%20e"),
        ("?new", "https://hub.test/a/b/c?new"),
        ("//store.test/d", "https://store.test/d"),
    ] {
        assert_eq!(base.join(location.as_bytes()).unwrap().uri.to_string(), expected);
    }
}
