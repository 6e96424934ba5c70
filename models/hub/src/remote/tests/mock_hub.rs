//! A small HTTP server, and the answers that the hub would give from it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use isobit_formats::folder;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use crate::remote::checksum::hex;

pub(super) const COMMIT: &str = "cccccccccccccccccccccccccccccccccccccccc";

pub(super) type Files = BTreeMap<&'static str, Vec<u8>>;

pub(super) fn model() -> Files {
    let config = r#"{"model_type": "llama", "hidden_size": 4, "num_attention_heads": 1,
        "vocab_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}"#;
    Files::from([
        (folder::CONFIG, config.into()),
        (folder::TOKENIZER, "{}".into()),
        (folder::TOKENIZER_CONFIG, r#"{"added_tokens_decoder": {}}"#.into()),
        (folder::CHAT_TEMPLATE, "a template".into()),
        (folder::WEIGHTS, super::weights()),
    ])
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) headers: BTreeMap<String, String>,
    /// How many earlier requests had the same method and path.
    pub(super) repeats: usize,
}

impl Request {
    pub(super) fn file(&self) -> &str {
        let rest = self.path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/'));
        rest.map_or("", |(_, file)| file)
    }

    pub(super) fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.file() == file
    }
}

pub(super) struct Response {
    /// With 0, the connection closes before any answer.
    pub(super) status: u16,
    pub(super) headers: BTreeMap<&'static str, String>,
    pub(super) body: Vec<u8>,
}

impl Response {
    pub(super) fn new(status: u16) -> Self {
        Self { status, headers: BTreeMap::new(), body: Vec::new() }
    }

    pub(super) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub(super) fn body(self, body: &[u8]) -> Self {
        Self { body: body.into(), ..self }.with("content-length", body.len())
    }
}

pub(super) fn serve_file(files: &Files, request: &Request) -> Response {
    let Some(body) = files.get(request.file()) else {
        let missing = Response::new(404).with("x-error-code", "EntryNotFound");
        return missing.with("x-repo-commit", COMMIT);
    };
    let etag = if [".safetensors", ".gguf"].iter().any(|large| request.file().ends_with(large)) {
        digest(&SHA256, body)
    } else {
        let header = format!("blob {}\0", body.len());
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[header.as_bytes(), body].concat())
    };
    let response = match request.headers.get("range") {
        Some(range) => {
            let from: usize = range["bytes=".len()..].trim_end_matches('-').parse().unwrap();
            let range = format!("bytes {from}-{}/{}", body.len() - 1, body.len());
            Response::new(206).with("content-range", range).body(&body[from..])
        }
        None => Response::new(200).body(body),
    };
    response.with("x-repo-commit", COMMIT).with("etag", format!("\"{}\"", hex(etag.as_ref())))
}

pub(super) struct Server {
    pub(super) origin: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(super) fn new(answer: impl Fn(&Request) -> Response + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let log = Arc::<Mutex<Vec<Request>>>::default();
        let seen = log.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(request) = receive(&stream, &seen) else { continue };
                // The client may have hung up on purpose.
                let _ = send(stream, &request, &answer(&request));
            }
        });
        Self { origin, log }
    }

    pub(super) fn with_files(files: Files) -> Self {
        Self::new(move |request| serve_file(&files, request))
    }

    /// A hub with the usual model, whose every answer passes through `change`.
    pub(super) fn changing(change: impl Fn(&Request, &mut Response) + Send + 'static) -> Self {
        Self::new(move |request| {
            let mut response = serve_file(&model(), request);
            change(request, &mut response);
            response
        })
    }

    /// The requests since this was last called.
    pub(super) fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

fn receive(stream: &TcpStream, log: &Mutex<Vec<Request>>) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let method = words.next()?;
    let path = words.next()?;
    let mut headers = BTreeMap::new();
    for line in lines.take_while(|line| !line.is_empty()) {
        let (name, value) = line.split_once(": ")?;
        headers.insert(name.to_lowercase(), value.into());
    }
    let mut log = log.lock().unwrap();
    let repeats = log.iter().filter(|seen| seen.method == method && seen.path == path).count();
    log.push(Request { method, path, headers, repeats });
    log.last().cloned()
}

fn send(mut stream: TcpStream, request: &Request, response: &Response) -> std::io::Result<()> {
    if response.status == 0 {
        return Ok(());
    }
    let mut head = format!("HTTP/1.1 {} Answer\r\nconnection: close\r\n", response.status);
    for (name, value) in &response.headers {
        head += &format!("{name}: {value}\r\n");
    }
    stream.write_all(format!("{head}\r\n").as_bytes())?;
    if request.method == "GET" {
        stream.write_all(&response.body)?;
    }
    Ok(())
}
