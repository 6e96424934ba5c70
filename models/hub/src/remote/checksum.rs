//! Checking a file against its ETag. The hub's ETag is the SHA-256 of a large file, and git's hash of a small one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::is_hash;
use super::client::RemoteFile;

const SHA1_HEX_DIGITS: usize = 40;
const BUFFER_BYTES: usize = 1 << 16;

/// Whether the file at `path` has the size and the hash that the hub gave, as far as it gave them.
pub(super) fn is_intact(remote: &RemoteFile, path: &Path) -> io::Result<bool> {
    let len = path.metadata()?.len();
    if remote.size.is_some_and(|size| size != len) {
        return Ok(false);
    }
    if !is_hash(&remote.etag) {
        return Ok(true);
    }
    let git_header = format!("blob {len}\0");
    if remote.etag.len() == SHA1_HEX_DIGITS {
        return Ok(hash_file(&SHA1_FOR_LEGACY_USE_ONLY, &git_header, path)? == remote.etag);
    }
    // In a repository that uses SHA-256, git's hashes are as long as those of large files.
    Ok(hash_file(&SHA256, "", path)? == remote.etag
        || hash_file(&SHA256, &git_header, path)? == remote.etag)
}

/// The name of a file's blob in the cache: its ETag, if that is a hash. Any other ETag may be the same for two files,
/// and may be unfit for a file name.
pub(super) fn blob_name(remote: &RemoteFile) -> String {
    if is_hash(&remote.etag) {
        return remote.etag.clone();
    }
    let identity = format!("{}/{}/{}", remote.commit, remote.name, remote.etag);
    hex(digest::digest(&SHA256, identity.as_bytes()).as_ref())
}

fn hash_file(algorithm: &'static Algorithm, header: &str, path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut context = digest::Context::new(algorithm);
    context.update(header.as_bytes());
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let len = file.read(&mut buffer)?;
        if len == 0 {
            return Ok(hex(context.finish().as_ref()));
        }
        context.update(&buffer[..len]);
    }
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
