//! Downloading one file into the cache.
//!
//! The bytes go to `BLOB.incomplete`, under a lock that other processes share. An interrupted download resumes with a
//! range request. The blob gets its name only once it matches the hub's size and hash.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use isobit_core::{Error, Result};
use isobit_formats::folder::MAX_DOCUMENT_BYTES;
use ureq::http::StatusCode;

use super::cache::{Snapshot, create_parent};
use super::checksum::{blob_name, is_intact};
use super::client::{Client, RemoteFile};
use super::http::{Reply, network_error};
use super::io_error;
use super::retry::Failure;
use crate::{Download, OnDownload};

/// The limit on a file of weights whose size no header gives.
const MAX_UNDECLARED_BYTES: u64 = 8 << 30;
const BUFFER_BYTES: usize = 1 << 16;
const RESUME_REMEDY: &str = "run again to resume";

/// Puts a file into the snapshot.
pub(super) fn download(
    client: &Client<'_>,
    remote: &RemoteFile,
    snapshot: &Snapshot<'_>,
    on_download: Option<&OnDownload>,
) -> Result<()> {
    let name = blob_name(remote);
    let _lock = snapshot.lock_blob(&name)?;
    // Another process may have downloaded the file while we waited for the lock.
    if snapshot.folder.path(&remote.name).exists() {
        return Ok(());
    }
    let blob = snapshot.blob_path(&name);
    let file_error = |error| Error::file(&blob, error);
    if blob.is_file() && !is_intact(remote, &blob).map_err(file_error)? {
        fs::remove_file(&blob).map_err(file_error)?;
    }
    if !blob.is_file() {
        let partial = blob.with_extension("incomplete");
        let is_resumed = partial.exists();
        let transfer = || Transfer::open(client, remote, &partial, on_download)?.finish();
        let mut is_intact = transfer()?;
        if !is_intact && is_resumed {
            // The damage may lie in what an earlier run left, so one download from the start is worth trying.
            is_intact = transfer()?;
        }
        if !is_intact {
            return Err(io_error(format!(
                "{} arrived damaged: it does not match the hub's hash and size; try again",
                remote.name
            )));
        }
        fs::rename(&partial, &blob).map_err(file_error)?;
    }
    snapshot.link(&remote.name, &name)
}

/// A partial file, and the requests that append to it.
struct Transfer<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteFile,
    on_download: Option<&'a OnDownload>,
    path: &'a Path,
    file: File,
    /// The number of bytes in `file`.
    received: u64,
    /// The size from the file's metadata, or else from the first response that had one.
    size: Option<u64>,
    /// Whether the server sent more than it may, so that none of the file is to be kept.
    overran: bool,
}

impl<'a> Transfer<'a> {
    fn open(
        client: &'a Client<'a>,
        remote: &'a RemoteFile,
        path: &'a Path,
        on_download: Option<&'a OnDownload>,
    ) -> Result<Self> {
        let file_error = |error| Error::file(path, error);
        create_parent(path).map_err(file_error)?;
        let opened = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        let mut file = opened.map_err(file_error)?;
        let received = file.seek(SeekFrom::End(0)).map_err(file_error)?;
        let size = remote.size;
        Ok(Self { client, remote, on_download, path, file, received, size, overran: false })
    }

    /// Fetches the rest, and returns whether the file is intact. A damaged file is deleted. After an error, what can be
    /// resumed is kept.
    fn finish(mut self) -> Result<bool> {
        let outcome = self.receive_with_retries();
        let Self { remote, path, file, received, overran, .. } = self;
        let file_error = |error| Error::file(path, error);
        file.sync_all().map_err(file_error)?;
        drop(file);
        if let Err(error) = outcome {
            if overran || received == 0 {
                fs::remove_file(path).map_err(file_error)?;
            }
            return Err(error);
        }
        let is_intact = is_intact(remote, path).map_err(file_error)?;
        if !is_intact {
            fs::remove_file(path).map_err(file_error)?;
        }
        Ok(is_intact)
    }

    /// An interrupted request that got further than any before it starts the back-off afresh, so a large file can cross
    /// a connection that keeps dropping.
    fn receive_with_retries(&mut self) -> Result<()> {
        let backoff = self.client.backoff;
        let mut furthest = self.received;
        let mut is_complete = false;
        while !is_complete {
            is_complete = backoff.run(|| match self.request_rest() {
                Ok(()) => Ok(true),
                Err(Failure::Transient { .. })
                    if self.size.is_some() && self.received > furthest =>
                {
                    furthest = self.received;
                    Ok(false)
                }
                Err(failure) => Err(failure),
            })?;
        }
        Ok(())
    }

    /// Makes one request for the bytes that are missing.
    fn request_rest(&mut self) -> Result<(), Failure> {
        // A file that is declared too large is refused before any request.
        self.byte_limit()?;
        if self.received > 0 && self.size == Some(self.received) {
            return Ok(());
        }
        let is_resumable = self.received > 0 && self.is_short();
        let reply = self.client.get(self.remote, is_resumable.then_some(self.received))?;
        if reply.status() == StatusCode::OK {
            // The body is the whole file, even if a range was asked for.
            self.truncate()?;
            self.size = self.size.or(reply.number("content-length"));
        } else if !resumes_at(&reply, self.received) {
            self.truncate()?;
            return Err(self.interrupted("the server would not resume it"));
        }
        self.append(reply.into_body())
    }

    fn append(&mut self, mut body: impl Read) -> Result<(), Failure> {
        let limit = self.byte_limit()?;
        let name = &self.remote.name;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            isobit_core::interrupt::poll()?;
            let len = body.read(&mut buffer).map_err(|error| {
                let error = network_error(&format!("{name} was interrupted"), error.into());
                Failure::transient(error.with_remedy(RESUME_REMEDY))
            })?;
            if len == 0 {
                break;
            }
            if self.received + len as u64 > limit {
                self.overran = true;
                let bound = match self.size {
                    Some(_) => "its declared size",
                    None => "the limit for a file of undeclared size",
                };
                let error = io_error(format!("{name} goes on past {bound}, {limit} bytes"));
                return Err(error.with_remedy("check HF_ENDPOINT and the proxy").into());
            }
            self.file.write_all(&buffer[..len]).map_err(|error| Error::file(self.path, error))?;
            self.received += len as u64;
            if let Some(report) = self.on_download {
                report(&Download { file: name, done: self.received, total: self.size });
            }
        }
        if self.is_short() {
            return Err(self.interrupted("it ended before its declared size"));
        }
        Ok(())
    }

    /// Whether more bytes were declared than have arrived.
    fn is_short(&self) -> bool {
        self.size.is_some_and(|size| self.received < size)
    }

    /// The most bytes that may arrive, or an error if the declared size is too large.
    fn byte_limit(&self) -> Result<u64> {
        let name = &self.remote.name;
        let is_document = [".json", ".jinja", ".txt"].iter().any(|ending| name.ends_with(ending));
        match self.size {
            Some(size) if is_document && size > MAX_DOCUMENT_BYTES => Err(Error::invalid(format!(
                "{name} has {size} bytes, and the limit is {MAX_DOCUMENT_BYTES}"
            ))),
            Some(size) => Ok(size),
            None if is_document => Ok(MAX_DOCUMENT_BYTES),
            None => Ok(MAX_UNDECLARED_BYTES),
        }
    }

    fn truncate(&mut self) -> Result<()> {
        let file_error = |error| Error::file(self.path, error);
        self.received = 0;
        self.file.set_len(0).map_err(file_error)?;
        self.file.rewind().map_err(file_error)
    }

    fn interrupted(&self, cause: &str) -> Failure {
        let error = io_error(format!("{} was interrupted ({cause})", self.remote.name));
        Failure::transient(error.with_remedy(RESUME_REMEDY))
    }
}

/// Whether a reply's body is the file from `offset` on.
fn resumes_at(reply: &Reply, offset: u64) -> bool {
    let start = format!("bytes {offset}-");
    reply.status() == StatusCode::PARTIAL_CONTENT
        && reply.header("content-range").is_none_or(|range| range.starts_with(&start))
}
