//! `isobit serve`, as its clients see it.

mod api;
mod load;
mod safety;
mod tools;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// A server on a free port of loopback, which is killed when this is dropped.
struct Server {
    child: Child,
    stderr: BufReader<ChildStderr>,
    address: String,
}

impl Server {
    fn start(folder: &Path, arguments: &str) -> Self {
        let mut command = crate::command(folder, &format!("serve --port 0 {arguments}"));
        let mut child =
            command.env_remove("ISOBIT_API_KEY").stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let mut line = String::new();
        stderr.read_line(&mut line).unwrap();
        let address =
            line.split_once("http://").expect(&line).1.trim().trim_end_matches("/v1").into();
        Self { child, stderr, address }
    }

    fn tiny(arguments: &str) -> Self {
        Self::start(Path::new("."), format!("--model random:tiny {arguments}").trim())
    }

    fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
        socket
    }

    /// Sends a request, with more `headers` that each end in CRLF. HTTP/1.0 has no chunks, so the response is all that follows.
    fn send(&self, target: &str, headers: &str, body: &str) -> TcpStream {
        let mut socket = self.connect();
        let head = format!("{target} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
        socket.write_all((head + body).as_bytes()).unwrap();
        socket
    }

    fn call(&self, target: &str, headers: &str, body: &str) -> (u16, String) {
        response(self.send(target, headers, body))
    }

    #[track_caller]
    fn ok(&self, target: &str, body: &str) -> String {
        let (status, text) = self.call(target, "", body);
        assert_eq!(status, 200, "{body}: {text}");
        text
    }

    #[track_caller]
    fn post(&self, path: &str, body: &Value) -> Value {
        self.ok(&format!("POST {path}"), &body.to_string()).parse().unwrap()
    }

    #[track_caller]
    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let text =
            self.ok(&format!("POST {path}"), &with(body, json!({ "stream": true })).to_string());
        let mut lines: Vec<&str> =
            text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        assert_eq!(lines.pop(), Some("[DONE]"));
        lines.into_iter().map(|line| line.parse().unwrap()).collect()
    }

    #[track_caller]
    fn expect_error(&self, path: &str, body: &str, status: u16, words: &str) {
        expect_error(self.call(&format!("POST {path}"), "", body), status, words);
    }

    fn metric(&self, name: &str) -> f64 {
        let page = self.ok("GET /metrics", "");
        let line =
            page.lines().find(|line| line.starts_with(&format!("isobit_{name}"))).expect(name);
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, metric: &str, value: f64) {
        let start = Instant::now();
        while self.metric(metric) != value {
            assert!(start.elapsed().as_secs() < 120, "{metric} is not {value}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn response(mut socket: TcpStream) -> (u16, String) {
    let mut text = String::new();
    // A server that refuses a body may reset the connection after its response.
    let _ = socket.read_to_string(&mut text);
    let (head, body) = text.split_once("\r\n\r\n").expect(&text);
    (head[9..12].parse().unwrap(), body.into())
}

#[track_caller]
fn expect_error((found, text): (u16, String), status: u16, words: &str) {
    let error = &text.parse::<Value>().expect(&text)["error"];
    assert!(
        found == status && error["message"].as_str().unwrap().contains(words),
        "{found} {text}"
    );
    assert!(error["type"].is_string() && error.get("param").and(error.get("code")).is_some());
}

fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}

fn chat(text: &str, more: Value) -> Value {
    with(&json!({ "messages": [{ "role": "user", "content": text }], "max_tokens": 6 }), more)
}

/// The strings at one place in each chunk, joined.
fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
