//! `isobit serve`: OpenAI's API, whose answers do not depend on the load. What this crate exports is internal.
//!
//! One thread serves HTTP, one runs the [scheduler](isobit::models::Batch), and a few more tokenise and build responses.
//!
//! | Module | Job |
//! |---|---|
//! | `connections`, `access` | Accepting connections within limits, and who may call |
//! | `app` | The routes, and what their handlers share |
//! | `body`, `asked`, `error` | A request's fields, those that several endpoints have, and errors in OpenAI's shape |
//! | `queue`, `scheduler` | Admitting answers, and the thread that runs the model |
//! | `answers`, `layout` | From prompts to a response or a stream, for both of the next two |
//! | `chat`, `tools` | `/v1/chat/completions` |
//! | `completions` | `/v1/completions` |
//! | `embeddings`, `tokenizer`, `metrics` | The other endpoints |

mod access;
mod answers;
mod app;
mod asked;
mod body;
mod chat;
mod completions;
mod connections;
mod embeddings;
mod error;
mod evidence;
mod layout;
mod metrics;
mod queue;
mod scheduler;
mod tokenizer;
mod tools;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use isobit::models::{Embedder, Model};
use isobit::{Error, ErrorKind, Result};

use crate::access::Access;
use crate::app::App;

/// Templates and schemas are read by recursion, as deep as on the command's main thread.
const STACK_BYTES: usize = 16 << 20;

/// A model, and the name that requests give it.
#[derive(Debug)]
pub struct Named<T> {
    /// The `model` of a request.
    pub name: String,
    /// The model.
    pub model: T,
}

/// What a server runs. Both models are on one device.
#[derive(Debug)]
pub struct Models {
    /// For completions and chats.
    pub language: Option<Named<Model>>,
    /// For embeddings.
    pub embedding: Option<Named<Embedder>>,
    /// Whether receipts have the language model's name in place of any path.
    pub hides_paths: bool,
    /// The most answers that are computed at a time.
    pub width: usize,
    /// Whether `/metrics` has joules.
    pub meters_energy: bool,
}

/// A socket that is bound, and not yet answered.
pub struct Listener {
    socket: TcpListener,
    access: Access,
    timeout: Duration,
}

fn io_error(what: &str, error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {what}: {error}")).with_source(error)
}

impl Listener {
    /// An address that is not loopback needs a key. A client may take `timeout` to send a head, as long for a body, and as
    /// long to read anything.
    pub fn bind(address: SocketAddr, api_keys: &[String], timeout: Duration) -> Result<Self> {
        let access = Access::new(address.ip(), api_keys)?;
        let socket = TcpListener::bind(address).map_err(|error| {
            io_error(&format!("listen on {address}"), error)
                .with_remedy("give another --host or --port")
        })?;
        Ok(Self { socket, access, timeout })
    }

    /// Warms the models up, calls `on_ready`, and serves until `should_stop`. Answers that have begun are then finished.
    pub fn serve(
        self,
        models: Models,
        on_ready: impl FnOnce(SocketAddr),
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        let failed = |error| io_error("start the server", error);
        let app = Arc::new(App::new(models, self.access, self.timeout)?);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime =
            runtime.enable_all().thread_stack_size(STACK_BYTES).build().map_err(failed)?;
        runtime.block_on(async {
            self.socket.set_nonblocking(true).map_err(failed)?;
            let socket = tokio::net::TcpListener::from_std(self.socket).map_err(failed)?;
            on_ready(socket.local_addr().map_err(failed)?);
            let should_stop = || should_stop() || app.failure().is_some();
            connections::serve(socket, app::router(app.clone()), self.timeout, should_stop).await;
            app.failure().map_or(Ok(()), Err)
        })
    }
}
