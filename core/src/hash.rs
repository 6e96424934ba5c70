//! BLAKE3 hashes over an unambiguous byte layout.

use std::fs::File;
use std::path::Path;
use std::{fmt, io};

use crate::TensorType;

/// A BLAKE3 hash. It prints as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hash([u8; 32]);

impl Hash {
    /// The hash of several hashes, one after another.
    pub fn of_all(parts: impl IntoIterator<Item = Hash>) -> Hash {
        let mut hasher = Hasher::default();
        for part in parts {
            hasher.bytes(part.as_bytes());
        }
        hasher.finish()
    }

    /// The hash of a file's bytes, as `b3sum` gives it.
    #[doc(hidden)]
    pub fn of_file(path: &Path) -> io::Result<Hash> {
        Ok(Hash(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().into()))
    }

    /// The 32 bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Hashes values in the byte layouts that `docs/contract.md` defines under "Hashes". Texts and lists are prefixed with
/// their length, so that two different sequences never give the same bytes.
#[doc(hidden)]
#[derive(Default)]
pub struct Hasher(blake3::Hasher);

impl Hasher {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.update(bytes);
        self
    }

    pub fn number(&mut self, number: u64) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.number(text.len() as u64).bytes(text.as_bytes())
    }

    pub fn list(&mut self, numbers: impl ExactSizeIterator<Item = u64>) -> &mut Self {
        self.number(numbers.len() as u64);
        for number in numbers {
            self.number(number);
        }
        self
    }

    pub fn tensor_type(&mut self, ty: &TensorType) -> &mut Self {
        self.text(ty.dtype().name()).list(ty.shape().iter().map(|&size| size as u64))
    }

    pub fn finish(&self) -> Hash {
        Hash(self.0.finalize().into())
    }
}
