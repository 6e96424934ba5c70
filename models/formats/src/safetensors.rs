//! Safetensors files, which hold named tensors of f32, f16, bf16, i32 or bool.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Hash, Hasher, Result, Tensor, TensorType, ensure};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::{DataFile, Transaction};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The types that both isobit and the format have.
const DTYPES: [(DType, Dtype); 5] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I32, Dtype::I32),
    (DType::Bool, Dtype::BOOL),
];

/// Why weights in PyTorch's own format are refused.
pub const PICKLE_REFUSAL: &str =
    "the weights are pickled, and loading those can run code; convert them to safetensors";

/// Reads every tensor of a safetensors file, by name.
pub fn read(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let file = SafetensorsFile::open(path)?;
    let mut tensors = BTreeMap::new();
    for name in file.names() {
        let tensor = file.tensor(&name)?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// Writes named tensors as a safetensors file, whole or not at all.
pub fn write<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    let mut types = Vec::new();
    let mut by_name = BTreeMap::new();
    for (name, tensor) in tensors {
        types.push((name.as_ref().to_string(), tensor.ty().clone()));
        by_name.insert(name.as_ref().to_string(), tensor);
    }
    // The widest types come first, so that every tensor is aligned for a reader that maps the file.
    types.sort_by(|(a_name, a), (b_name, b)| {
        b.dtype().size().cmp(&a.dtype().size()).then(a_name.cmp(b_name))
    });
    let mut transaction = Transaction::default();
    stage(&mut transaction, path.as_ref(), &[], &types, |name| Ok(by_name[name].clone()))?;
    transaction.commit()
}

/// Adds a safetensors file to a transaction. `load` gives each of `tensors` in turn, so only one is in memory.
pub fn stage(
    transaction: &mut Transaction,
    path: &Path,
    metadata: &[(&str, String)],
    tensors: &[(String, TensorType)],
    load: impl Fn(&str) -> Result<Tensor>,
) -> Result<()> {
    let header = encode_header(metadata, tensors).map_err(|error| error.about(path.display()))?;
    transaction.file(path, |file| {
        file.write_all(&header)?;
        for (name, _) in tensors {
            file.write_all(load(name).map_err(io::Error::other)?.bytes())?;
        }
        Ok(())
    })
}

/// The hash of the file that [`stage`] would write.
pub fn hash(
    metadata: &[(&str, String)],
    tensors: &[(String, TensorType)],
    load: impl Fn(&str) -> Result<Tensor>,
) -> Result<Hash> {
    let mut hasher = Hasher::default();
    hasher.bytes(&encode_header(metadata, tensors)?);
    for (name, _) in tensors {
        hasher.bytes(load(name)?.bytes());
    }
    Ok(hasher.finish())
}

/// All that comes before the tensors: the length of the header, and its JSON.
fn encode_header(metadata: &[(&str, String)], tensors: &[(String, TensorType)]) -> Result<Vec<u8>> {
    let mut names = BTreeSet::new();
    let mut entries = Vec::new();
    let mut offset = 0;
    for (name, ty) in tensors {
        ensure!(name != "__metadata__", "the format reserves the name `{name}`");
        ensure!(names.insert(name), "two tensors are named `{name}`");
        let Some(&(_, dtype)) = DTYPES.iter().find(|(ours, _)| *ours == ty.dtype()) else {
            return Err(Error::unsupported(format!(
                "`{name}` is {}, which safetensors cannot hold; convert it to f32",
                ty.dtype()
            )));
        };
        let data_offsets = (offset, offset + ty.byte_len());
        entries.push((name.clone(), TensorInfo { dtype, shape: ty.shape().into(), data_offsets }));
        offset += ty.byte_len();
    }
    let header = Metadata::new(None, entries)
        .map_err(|error| Error::invalid(error.to_string()).with_source(error))?;
    let mut bytes = serde_json::to_vec(&header)
        .map_err(|error| Error::invalid(error.to_string()).with_source(error))?;
    // The library keeps metadata in a hash map, whose order changes from run to run.
    if !metadata.is_empty() {
        let map = serde_json::json!(BTreeMap::from_iter(metadata.iter().cloned()));
        let comma = if tensors.is_empty() { "" } else { "," };
        bytes.splice(1..1, format!("\"__metadata__\":{map}{comma}").into_bytes());
    }
    bytes.resize(bytes.len().next_multiple_of(8), b' ');
    Ok([&(bytes.len() as u64).to_le_bytes()[..], &bytes].concat())
}

/// An open safetensors file, whose tensors are read only when they are asked for.
///
/// Replacing the file does not change what this reads, and writing into it makes reading an error.
pub struct SafetensorsFile {
    file: Arc<DataFile>,
    header: Metadata,
    data_start: u64,
}

impl SafetensorsFile {
    /// Reads and checks the header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        path.metadata().map_err(|error| Error::file(path, error))?;
        let opened = Self::new(DataFile::open(path)?, None)?;
        if opened.data_start + (opened.header.data_len() as u64) < opened.file.len() {
            return Err(Error::bad_file(
                path,
                "goes on after its last tensor; download or copy it again",
            ));
        }
        Ok(opened)
    }

    /// Reads the header of an open file. `max_header_bytes` replaces the format's own limit.
    #[doc(hidden)]
    pub fn new(file: Arc<DataFile>, max_header_bytes: Option<u64>) -> Result<Self> {
        let path = file.path();
        let mut prefix = [0; 8];
        file.read(0, &mut prefix)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > max_header_bytes.unwrap_or(MAX_HEADER_BYTES) {
            // `torch.save` writes a zip archive, or a bare pickle.
            if prefix.starts_with(b"PK") || prefix[0] == 0x80 {
                return Err(Error::bad_file(path, PICKLE_REFUSAL));
            }
            return Err(Error::bad_file(
                path,
                "is not a safetensors file; download or copy it again",
            ));
        }
        let data_start = 8 + header_len;
        file.expect_len(data_start)?;
        let mut header = vec![0; header_len as usize];
        file.read(8, &mut header)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| {
            let problem = format!("the header is damaged ({error}); download or copy it again");
            Error::bad_file(path, problem).with_source(error)
        })?;
        file.expect_len(data_start.saturating_add(header.data_len() as u64))?;
        Ok(Self { file, header, data_start })
    }

    /// The names of the tensors, in the file's order.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// An entry of the header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    /// Reads a tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.constant(name)?.load()
    }

    /// A tensor for a graph. It is read when a device packs it, so the host keeps no copy.
    pub fn constant(&self, name: &str) -> Result<Constant> {
        let (ty, offset) = self.locate(name)?;
        Ok(self.file.constant(ty, offset))
    }

    /// Reads `len` elements of a tensor from element `start` on, as a vector.
    #[doc(hidden)]
    pub fn elements(&self, name: &str, start: usize, len: usize) -> Result<Tensor> {
        let (ty, offset) = self.locate(name)?;
        let part = TensorType::new(ty.dtype(), [len])?;
        self.file.constant(part, offset + (start * ty.dtype().size()) as u64).load()
    }

    /// The file itself.
    #[doc(hidden)]
    pub fn data_file(&self) -> &Arc<DataFile> {
        &self.file
    }

    /// A tensor's type, and its offset in the file.
    fn locate(&self, name: &str) -> Result<(TensorType, u64)> {
        let path = self.file.path();
        let Some(info) = self.header.info(name) else {
            return Err(Error::bad_file(path, format!("there is no tensor `{name}`")));
        };
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype) else {
            let problem = format!(
                "`{name}` is {}; F32, F16 and BF16 are supported, and I32 and BOOL for other tensors than weights",
                info.dtype
            );
            return Err(Error::unsupported(problem).in_file(path));
        };
        let ty = TensorType::new(dtype, &info.shape[..]).map_err(|error| error.in_file(path))?;
        Ok((ty, self.data_start + info.data_offsets.0 as u64))
    }
}

impl std::fmt::Debug for SafetensorsFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SafetensorsFile({})", self.file.path().display())
    }
}
