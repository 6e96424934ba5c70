//! Downloads from a stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;

const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 4, "num_attention_heads": 1,
    "vocab_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}"#;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Each answer stops after 1000 bytes.
    Drops,
    Corrupts,
}

fn weights() -> Vec<u8> {
    (0..3500u32).map(|i| (i % 251) as u8).collect()
}

/// A hub with one model, and the request lines that it has seen.
fn serve(cache: &Path, fault: Fault) -> (Hub, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (endpoint, log) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
    let seen = log.clone();
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| answer(stream.unwrap(), fault, &seen))
    });
    (Hub { cache: cache.into(), endpoint, token: None, offline: false }, log)
}

fn answer(mut stream: TcpStream, fault: Fault, log: &Mutex<Vec<String>>) {
    let lines: Vec<String> = BufReader::new(&stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let from = lines
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    log.lock().unwrap().push(format!("{} {from:?}", lines[0]));
    let path = lines[0].split(' ').nth(1).unwrap();
    let mut body =
        match path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/')) {
            Some((_, folder::CONFIG)) => CONFIG.into(),
            Some((_, folder::TOKENIZER)) => b"{}".to_vec(),
            Some((_, folder::WEIGHTS)) => weights(),
            _ => {
                return stream
                    .write_all(b"HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n")
                    .unwrap();
            }
        };
    let etag = client::hex(ring::digest::digest(&ring::digest::SHA256, &body).as_ref());
    body[0] ^= u8::from(fault == Fault::Corrupts && path.ends_with(folder::WEIGHTS));
    let (status, body) = from.map_or((200, &body[..]), |from: usize| (206, &body[from..]));
    let head = format!(
        "HTTP/1.1 {status} OK\r\nconnection: close\r\nx-repo-commit: abc\r\netag: \"{etag}\"\r\n"
    );
    write!(stream, "{head}content-length: {}\r\n\r\n", body.len()).unwrap();
    if lines[0].starts_with("GET") {
        stream
            .write_all(
                &body[..if fault == Fault::Drops { body.len().min(1000) } else { body.len() }],
            )
            .unwrap();
    }
}

#[test]
fn a_download_fills_the_standard_cache_and_then_needs_no_network() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, log) = serve(cache.path(), Fault::None);
    let done = Arc::new(Mutex::new(0));
    let seen = done.clone();
    let folder = hub
        .fetch("owner/model", Some(&move |download| *seen.lock().unwrap() = download.done))
        .unwrap();
    assert_eq!(folder.path(""), cache.path().join("models--owner--model/snapshots/abc"));
    assert_eq!(
        (std::fs::read(folder.path(folder::WEIGHTS)).unwrap(), *done.lock().unwrap()),
        (weights(), 3500)
    );

    log.lock().unwrap().clear();
    assert_eq!(hub.fetch("owner/model", None).unwrap().path(""), folder.path(""));
    assert_eq!(*log.lock().unwrap(), [""; 0]);
}

#[test]
fn a_dropped_connection_resumes_where_it_stopped() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, log) = serve(cache.path(), Fault::Drops);
    let folder = hub.fetch("owner/model", None).unwrap();
    assert_eq!(std::fs::read(folder.path(folder::WEIGHTS)).unwrap(), weights());
    assert!(log.lock().unwrap().last().unwrap().ends_with("Some(3000)"));
}

#[test]
fn a_damaged_download_is_refused_and_not_kept() {
    let cache = tempfile::tempdir().unwrap();
    let error = serve(cache.path(), Fault::Corrupts).0.fetch("owner/model", None).err().unwrap();
    assert!(error.to_string().contains("model.safetensors arrived damaged"), "{error}");
    let folder = serve(cache.path(), Fault::None).0.fetch("owner/model", None).unwrap();
    assert_eq!(std::fs::read(folder.path(folder::WEIGHTS)).unwrap(), weights());
}

#[test]
fn an_unknown_model_and_an_offline_miss_say_so() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, _) = serve(cache.path(), Fault::None);
    assert!(hub.fetch("owner/other", None).err().unwrap().to_string().contains("no such model"));
    let offline = Hub { offline: true, ..hub };
    assert!(
        offline.fetch("owner/model", None).err().unwrap().to_string().contains("HF_HUB_OFFLINE")
    );
}
