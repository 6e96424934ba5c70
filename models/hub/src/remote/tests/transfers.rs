//! Damaged, overlong and interrupted files, and retries.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use isobit_formats::folder::{CHAT_TEMPLATE, CONFIG, WEIGHTS};

use super::*;

fn blobs(user: &User) -> Vec<Vec<u8>> {
    let entries = user.cached("blobs").read_dir().unwrap();
    entries.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect()
}

#[test]
fn a_damaged_file_is_neither_used_nor_kept() {
    for file in [CONFIG, WEIGHTS] {
        let user = User::of(&Server::changing(move |request, response| {
            if request.gets(file) && request.repeats == 0 {
                response.body[0] ^= 1;
            }
        }));
        user.expect_error(&format!("{file} arrived damaged"));
        assert!(blobs(&user).iter().all(|blob| model().values().any(|body| body == blob)));
        assert_eq!(user.read(file), model()[file]);
    }
}

#[test]
fn damage_that_is_already_on_the_disk_is_replaced() {
    let etag = checksum::hex(ring::digest::digest(&ring::digest::SHA256, &weights()).as_ref());
    for (ending, len) in [("", 3500), (".incomplete", 10), (".incomplete", 4000)] {
        let user = User::of(&Server::with_files(model()));
        put(&user.cached(&format!("blobs/{etag}{ending}")), vec![7; len]);
        assert_eq!(user.read(WEIGHTS), weights());
    }
}

#[test]
fn files_whose_etags_are_no_hashes_are_kept_apart() {
    let user = User::of(&Server::changing(|_, response| {
        response.headers.insert("etag", "W/\"../same\"".into());
    }));
    for (file, body) in model() {
        assert_eq!(user.read(file), body);
    }
}

#[test]
fn a_body_stops_at_its_declared_size() {
    let user = User::of(&Server::changing(|request, response| {
        if request.gets(CONFIG) {
            response.headers.remove("content-length");
            response.body.resize(1 << 20, b' ');
        }
    }));
    user.expect_error("config.json goes on past its declared size");
    assert!(blobs(&user).is_empty());
}

#[test]
fn a_document_that_is_declared_too_large_is_not_fetched() {
    let server = Server::changing(|_, response| {
        response.headers.insert("x-linked-size", u64::MAX.to_string());
    });
    User::of(&server).expect_error("the limit is 268435456");
    assert!(server.requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn a_document_of_undeclared_size_is_fetched_up_to_a_limit() {
    let server = |len| {
        Server::changing(move |request, response| {
            response.headers.remove("content-length");
            if request.gets(CHAT_TEMPLATE)
                && let Some(len) = len
            {
                response.body = vec![0; len];
            }
        })
    };
    assert_eq!(User::of(&server(None)).read(WEIGHTS), weights());
    let user = User::of(&server(Some((256 << 20) + 1)));
    user.expect_error("the limit for a file of undeclared size");
    assert_eq!(blobs(&user).len(), 1);
}

#[test]
fn a_dropped_connection_resumes_where_it_stopped_for_as_long_as_it_advances() {
    let server = Server::changing(|_, response| response.body.truncate(300));
    let done = Arc::new(Mutex::new(0));
    let seen = done.clone();
    let report = move |download: &crate::Download<'_>| *seen.lock().unwrap() = download.done;
    let user = User::of(&server);
    user.hub().fetch(ID, "main", Some(&report)).unwrap();
    assert_eq!(server.requests().last().unwrap().headers["range"], "bytes=3300-");
    assert_eq!(*done.lock().unwrap(), 3500);
    assert_eq!(user.read(WEIGHTS), weights());
}

#[test]
fn a_server_that_will_not_resume_starts_the_file_again() {
    for status in [200, 206, 416] {
        let user = User::of(&Server::changing(move |request, response| {
            if request.headers.contains_key("range") {
                let whole = Response::new(status).body(&weights());
                *response = whole.with("content-range", "bytes 0-3499/3500");
            } else if request.gets(WEIGHTS) && request.repeats == 0 {
                response.body.truncate(1000);
            }
        }));
        assert_eq!(user.read(WEIGHTS), weights());
    }
}

#[test]
fn a_passing_failure_is_retried_on_every_request() {
    for status in [0, 408, 429, 500, 502, 503, 504] {
        let user = User::of(&Server::changing(move |request, response| {
            if request.repeats < 2 {
                *response = Response::new(status);
            }
        }));
        assert_eq!(user.read(WEIGHTS), weights());
    }
}

#[test]
fn retries_end() {
    let server = Server::new(|_| Response::new(503));
    User::of(&server).expect_error("503 Service Unavailable for config.json");
    assert_eq!(server.requests().len(), 6);

    let server = Server::changing(|request, response| {
        if request.gets(WEIGHTS) {
            *response = Response::new(200).body(&weights());
            response.body.truncate(1000);
        }
    });
    User::of(&server).expect_error("model.safetensors was interrupted");
    assert_eq!(server.requests().iter().filter(|request| request.gets(WEIGHTS)).count(), 7);
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept_unless_it_is_too_long() {
    let user = User::of(&Server::changing(|request, response| {
        if request.gets(CONFIG) && request.repeats == 0 {
            *response = Response::new(429).with("retry-after", 1);
        }
    }));
    let start = Instant::now();
    user.fetch("main").unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));

    for (name, value) in [("retry-after", "300"), ("ratelimit", "\"resolvers\";r=0;t=299")] {
        let server = Server::new(move |_| Response::new(429).with(name, value));
        User::of(&server).expect_error("in 300 seconds");
        assert_eq!(server.requests().len(), 1);
    }
}

#[test]
fn a_hub_that_never_answers_times_out() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let user = User::new().with("HF_ENDPOINT", &endpoint).with("HF_HUB_ETAG_TIMEOUT", "1");
    let hub = Hub { backoff: Backoff::NONE, ..user.hub() };
    let error = hub.fetch(ID, "main", None).err().unwrap();
    assert!(error.to_string().contains("timed out"), "{error}");
}
