//! A file's bytes: fetched, resumed, checked against the hub's hash, and only then given their name.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::folder::MAX_DOCUMENT_BYTES;
use ring::digest::{self, Algorithm};
use ureq::http::StatusCode;

use super::cache::{Snapshot, create_parent, is_hash};
use super::client::{Client, Remote};
use super::failed;
use super::http::{Reply, body_cause};
use super::retry::Failure;
use crate::Download;
use crate::OnDownload;

/// The limit on a file of weights whose size no header gives.
const MAX_UNDECLARED_BYTES: u64 = 8 << 30;
const BUFFER_BYTES: usize = 1 << 16;

/// Puts a file into the snapshot. What an earlier attempt left is resumed.
pub(super) fn download(
    client: &Client<'_>,
    remote: &Remote,
    snapshot: &Snapshot<'_>,
    on_download: Option<&OnDownload>,
) -> Result<()> {
    let name = blob_name(remote);
    let blob = snapshot.blob(&name);
    let _lock = snapshot.lock(&name)?;
    if snapshot.folder.path(&remote.file).exists() {
        return Ok(());
    }
    let on_disk = |error| Error::file(&blob, error);
    if blob.is_file() && !is_intact(remote, &blob).map_err(on_disk)? {
        std::fs::remove_file(&blob).map_err(on_disk)?;
    }
    if !blob.is_file() {
        let partial = blob.with_extension("incomplete");
        let was_begun = partial.exists();
        let attempt = || Transfer::new(client, remote, &partial, on_download)?.finish();
        // The damage may lie in what an earlier run left, so that earns a fresh start.
        let is_whole = attempt()? || (was_begun && attempt()?);
        if !is_whole {
            return Err(failed(format!(
                "{} arrived damaged: it does not match the hub's hash and size; try again",
                remote.file
            )));
        }
        std::fs::rename(&partial, &blob).map_err(on_disk)?;
    }
    snapshot.link(&remote.file, &name)
}

/// An ETag that is no hash may be the same for two files, and may be unfit for a file name.
fn blob_name(remote: &Remote) -> String {
    if is_hash(&remote.etag) {
        return remote.etag.clone();
    }
    let identity = format!("{}/{}/{}", remote.commit, remote.file, remote.etag);
    hex(digest::digest(&digest::SHA256, identity.as_bytes()).as_ref())
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    remote: &'a Remote,
    on_download: Option<&'a OnDownload>,
    path: PathBuf,
    file: File,
    /// The bytes in `file`.
    done: u64,
    /// The size from the hub's description, or else from the first answer that had one.
    size: Option<u64>,
    /// Whether the server sent more than it may, so that none of it is to be kept.
    overran: bool,
}

impl<'a> Transfer<'a> {
    fn new(
        client: &'a Client<'a>,
        remote: &'a Remote,
        path: &Path,
        on_download: Option<&'a OnDownload>,
    ) -> Result<Self> {
        let on_disk = |error| Error::file(path, error);
        create_parent(path).map_err(on_disk)?;
        let mut options = OpenOptions::new();
        let mut file =
            options.write(true).create(true).truncate(false).open(path).map_err(on_disk)?;
        let done = file.seek(io::SeekFrom::End(0)).map_err(on_disk)?;
        let size = remote.size;
        Ok(Self {
            client,
            remote,
            on_download,
            path: path.into(),
            file,
            done,
            size,
            overran: false,
        })
    }

    /// Fetches the rest, and says whether the file is intact. If it is not, it is deleted.
    fn finish(mut self) -> Result<bool> {
        let received = self.receive();
        let Self { remote, path, file, done, overran, .. } = self;
        let on_disk = |error| Error::file(&path, error);
        file.sync_all().map_err(on_disk)?;
        drop(file);
        if let Err(error) = received {
            if overran || done == 0 {
                std::fs::remove_file(&path).map_err(on_disk)?;
            }
            return Err(error);
        }
        let intact = is_intact(remote, &path).map_err(on_disk)?;
        if !intact {
            std::fs::remove_file(&path).map_err(on_disk)?;
        }
        Ok(intact)
    }

    /// An interrupted attempt that got further than any before it is not counted as a retry.
    fn receive(&mut self) -> Result<()> {
        let backoff = self.client.backoff;
        let mut furthest = self.done;
        let mut is_complete = false;
        while !is_complete {
            is_complete = backoff.run(|| match self.attempt() {
                Ok(()) => Ok(true),
                Err(Failure::Transient(..)) if self.size.is_some() && self.done > furthest => {
                    furthest = self.done;
                    Ok(false)
                }
                Err(failure) => Err(failure),
            })?;
        }
        Ok(())
    }

    fn attempt(&mut self) -> Result<(), Failure> {
        self.limit()?;
        if self.done > 0 && self.size == Some(self.done) {
            return Ok(());
        }
        let is_resumable = self.done > 0 && self.size.is_some_and(|size| self.done < size);
        let reply = self.client.open(self.remote, is_resumable.then_some(self.done))?;
        if reply.status() == StatusCode::OK {
            self.restart()?;
            self.size = self.size.or(reply.number("content-length"));
        } else if !resumes_at(&reply, self.done) {
            self.restart()?;
            return Err(self.interrupted("the server would not resume it"));
        }
        self.copy(reply.into_body())
    }

    fn copy(&mut self, mut body: impl Read) -> Result<(), Failure> {
        let limit = self.limit()?;
        let file = &self.remote.file;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let read = body.read(&mut buffer);
            let read = read.map_err(|error| self.interrupted(&body_cause(error)))?;
            if read == 0 {
                break;
            }
            if self.done + read as u64 > limit {
                self.overran = true;
                let bound = match self.size {
                    Some(_) => "its declared size",
                    None => "the limit for a file of undeclared size",
                };
                let problem = format!("{file} goes on past {bound}, {limit} bytes");
                return Err(failed(format!("{problem}; check HF_ENDPOINT and the proxy")).into());
            }
            self.file.write_all(&buffer[..read]).map_err(|error| Error::file(&self.path, error))?;
            self.done += read as u64;
            if let Some(report) = self.on_download {
                report(&Download { file, done: self.done, total: self.size });
            }
        }
        if self.size.is_some_and(|size| self.done < size) {
            return Err(self.interrupted("it ended before its declared size"));
        }
        Ok(())
    }

    /// The most bytes that may arrive, or an error if the declared size is too large.
    fn limit(&self) -> Result<u64> {
        let file = &self.remote.file;
        let is_document = [".json", ".jinja", ".txt"].iter().any(|ending| file.ends_with(ending));
        match self.size {
            Some(size) if is_document && size > MAX_DOCUMENT_BYTES => Err(Error::invalid(format!(
                "{file} has {size} bytes, and the limit is {MAX_DOCUMENT_BYTES}"
            ))),
            Some(size) => Ok(size),
            None if is_document => Ok(MAX_DOCUMENT_BYTES),
            None => Ok(MAX_UNDECLARED_BYTES),
        }
    }

    fn restart(&mut self) -> Result<()> {
        self.done = 0;
        let emptied = self.file.set_len(0).and_then(|()| self.file.rewind());
        emptied.map_err(|error| Error::file(&self.path, error))
    }

    fn interrupted(&self, cause: &str) -> Failure {
        let message =
            format!("{} was interrupted ({cause}); run again to resume", self.remote.file);
        Failure::Transient(failed(message), None)
    }
}

fn resumes_at(reply: &Reply, from: u64) -> bool {
    let start = format!("bytes {from}-");
    reply.status() == StatusCode::PARTIAL_CONTENT
        && reply.header("content-range").is_none_or(|range| range.starts_with(&start))
}

fn is_intact(remote: &Remote, path: &Path) -> io::Result<bool> {
    let len = path.metadata()?.len();
    if remote.size.is_some_and(|size| size != len) {
        return Ok(false);
    }
    if !is_hash(&remote.etag) {
        return Ok(true);
    }
    let git_header = format!("blob {len}\0");
    if remote.etag.len() == 40 {
        return Ok(hash(&digest::SHA1_FOR_LEGACY_USE_ONLY, &git_header, path)? == remote.etag);
    }
    // In a repository that uses SHA-256, git's hashes are as long as those of large files.
    Ok(hash(&digest::SHA256, "", path)? == remote.etag
        || hash(&digest::SHA256, &git_header, path)? == remote.etag)
}

fn hash(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut context = digest::Context::new(algorithm);
    context.update(prefix.as_bytes());
    let mut buffer = vec![0; BUFFER_BYTES];
    while let read @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..read]);
    }
    Ok(hex(context.finish().as_ref()))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
