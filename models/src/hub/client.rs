//! The hub's HTTP interface: finding a file, and downloading it whole.

use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use isobit_core::{Error, ErrorKind, Result};
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::Download;
use crate::options::OnDownload;

const PATIENCE: Duration = Duration::from_secs(60);
/// The longest that one request may stream. A stalled one then ends, and the next resumes it.
const STRETCH: Duration = Duration::from_secs(120);
const MAX_RENAMES: usize = 5;

pub(super) struct Client {
    agent: Agent,
    repository: String,
    authorisation: Option<String>,
}

/// A file on the hub.
pub(super) struct Remote<'a> {
    file: &'a str,
    url: String,
    size: Option<u64>,
    pub(super) commit: String,
    /// The name of its blob. For a large file, this is its SHA-256.
    pub(super) etag: String,
}

impl Client {
    pub(super) fn new(repository: String, token: Option<&str>) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[allow(
            deprecated,
            reason = "the successor, with post-quantum key exchange, is a far larger C build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(STRETCH))
            .timeout_recv_body(Some(STRETCH))
            .user_agent(concat!("isobit/", env!("CARGO_PKG_VERSION")));
        Self {
            agent: config.build().into(),
            repository,
            authorisation: token.map(|token| format!("Bearer {token}")),
        }
    }

    fn call(
        &self,
        request: RequestBuilder<ureq::typestate::WithoutBody>,
    ) -> Result<Response<Body>> {
        let request = self
            .authorisation
            .iter()
            .fold(request, |request, value| request.header("Authorization", value));
        request.call().map_err(|error| {
            failed(format!("cannot reach the hub ({error}); check the network, or give a folder"))
        })
    }

    /// A file at a revision, if it exists.
    pub(super) fn find<'a>(&self, revision: &str, file: &'a str) -> Result<Option<Remote<'a>>> {
        let mut url = format!("{}/resolve/{revision}/{file}", self.repository);
        for _ in 0..MAX_RENAMES {
            // A large file redirects to storage, but only the hub's own answer describes it.
            let response = self.call(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let status = response.status();
            if let Some(path) =
                header("location").filter(|path| status.is_redirection() && path.starts_with('/'))
            {
                url = url.split('/').take(3).collect::<Vec<_>>().join("/") + path;
                continue;
            }
            match status.as_u16() {
                404 => return Ok(None),
                401 | 403 => {
                    return Err(failed(
                        "there is no such folder, and the hub refuses it: check the id, or set HF_TOKEN if it is gated",
                    ));
                }
                400.. => return Err(failed(format!("the hub answered {status} for {file}"))),
                _ => {}
            }
            // Both become file names.
            let name = |value: Option<&str>| {
                let value = value.unwrap_or_default().trim_start_matches("W/").trim_matches('"');
                let plain = !value.is_empty()
                    && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
                plain
                    .then(|| value.to_string())
                    .ok_or_else(|| failed(format!("the hub's answer for {file} names no version")))
            };
            let (commit, etag) =
                (name(header("x-repo-commit"))?, name(header("x-linked-etag").or(header("etag")))?);
            let size = header("x-linked-size")
                .or(header("content-length").filter(|_| status.is_success()));
            return Ok(Some(Remote {
                file,
                size: size.and_then(|size| size.parse().ok()),
                url,
                commit,
                etag,
            }));
        }
        Err(failed(format!("the hub redirects {file} too often")))
    }

    /// Makes `blob` hold the whole file. What an earlier attempt left is resumed.
    /// Other processes wait on the file `lock`.
    pub(super) fn download(
        &self,
        remote: &Remote<'_>,
        blob: &Path,
        lock: &Path,
        on_download: Option<&OnDownload>,
    ) -> Result<()> {
        let partial = blob.with_extension("incomplete");
        let on_disk = |error| Error::io(&partial, error);
        super::create_parent(blob).map_err(on_disk)?;
        super::create_parent(lock).map_err(on_disk)?;
        let lock = File::create(lock).map_err(on_disk)?;
        lock.lock().map_err(on_disk)?;
        if blob.exists() {
            return Ok(());
        }

        let mut file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&partial)
            .map_err(on_disk)?;
        let mut reached = file.metadata().map_err(on_disk)?.len();
        while let Err(error) = self.resume(remote, &mut file, on_disk, on_download) {
            let before = std::mem::replace(&mut reached, file.metadata().map_err(on_disk)?.len());
            if reached <= before {
                return Err(error);
            }
        }
        if !is_intact(remote, &mut file).map_err(on_disk)? {
            std::fs::remove_file(&partial).map_err(on_disk)?;
            return Err(failed(format!("{} arrived damaged; try again", remote.file)));
        }
        file.sync_all().and_then(|()| std::fs::rename(&partial, blob)).map_err(on_disk)
    }

    fn resume(
        &self,
        remote: &Remote<'_>,
        file: &mut File,
        on_disk: impl Fn(std::io::Error) -> Error,
        on_download: Option<&OnDownload>,
    ) -> Result<()> {
        let mut done = file.seek(std::io::SeekFrom::End(0)).map_err(&on_disk)?;
        let request = self.agent.get(&remote.url);
        let resumable = done > 0 && remote.size.is_some_and(|size| done < size);
        let response = self.call(if resumable {
            request.header("Range", format!("bytes={done}-"))
        } else {
            request
        })?;
        match response.status().as_u16() {
            206 if resumable => {}
            200 => {
                file.set_len(0).and_then(|()| file.rewind()).map_err(&on_disk)?;
                done = 0;
            }
            _ => {
                return Err(failed(format!(
                    "the hub answered {} for {}",
                    response.status(),
                    remote.file
                )));
            }
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        loop {
            let read = body.read(&mut buffer);
            let read = read.map_err(|error| {
                failed(format!("{} was interrupted ({error}); run again to resume", remote.file))
            })?;
            if read == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..read]).map_err(&on_disk)?;
            done += read as u64;
            on_download.inspect(|report| {
                report(&Download { file: remote.file, done, total: remote.size })
            });
        }
    }
}

fn is_intact(remote: &Remote<'_>, file: &mut File) -> std::io::Result<bool> {
    let len = file.metadata()?.len();
    if remote.etag.len() != 64 {
        return Ok(remote.size.is_none_or(|size| size == len));
    }
    file.rewind()?;
    let (mut digest, mut buffer) =
        (ring::digest::Context::new(&ring::digest::SHA256), vec![0; 1 << 16]);
    while let read @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..read]);
    }
    Ok(hex(digest.finish().as_ref()) == remote.etag)
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn failed(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Io, message)
}
