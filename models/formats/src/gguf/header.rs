//! One GGUF file: its metadata, and its tensors by their names in the file.
//!
//! No size is trusted: each is checked against what is left of the file before anything is allocated.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Result, TensorType};
use serde_json::{Map, Value};

use crate::{ConfigMap, DataFile};

/// With a vocabulary of 256,000 tokens and its merges, a header takes about 15 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The limit on tensors, and on metadata entries.
pub(super) const MAX_ENTRIES: u64 = 100_000;
/// The limit on the elements of all metadata arrays together.
const MAX_ELEMENTS: u64 = 8_000_000;
const MAX_ARRAY_DEPTH: u32 = 4;
const MAX_RANK: u64 = 4;
const MAX_ALIGNMENT: u64 = 1 << 20;
const READ_AHEAD_BYTES: u64 = 1 << 20;

/// The names of `ggml_type`, by number. Types that were withdrawn have no name.
#[rustfmt::skip]
const GGML_TYPES: &[&str] = &[
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64",
    "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
];

/// An open GGUF file.
pub(super) struct GgufFile {
    /// The metadata's keys and values.
    pub(super) metadata: ConfigMap,
    /// The file itself.
    pub(super) file: Arc<DataFile>,
    tensors: BTreeMap<String, TensorInfo>,
    data_start: u64,
}

struct TensorInfo {
    /// Outermost first, which is the reverse of the file's order.
    shape: Vec<usize>,
    ggml_type: u32,
    /// From the start of the data.
    offset: u64,
}

impl GgufFile {
    /// Reads the header.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = DataFile::open(path)?;
        let start = file.start()?;
        if b"GGUF".starts_with(&start) {
            file.expect_len(4)?;
        }
        if !start.starts_with(b"GGUF") {
            let remedy = if path.extension().is_some_and(|extension| extension == "onnx") {
                "an ONNX model goes with `isobit run`, or an `onnx::Session`"
            } else {
                "give a .gguf file, or the folder that holds config.json and the safetensors"
            };
            return Err(Error::bad_file(path, "is a file but not GGUF").with_remedy(remedy));
        }
        let mut reader = HeaderReader {
            file: &file,
            bytes: Vec::new(),
            position: 0,
            elements_left: MAX_ELEMENTS,
        };
        reader.magic_and_version()?;
        let tensor_count = reader.count("tensors")?;
        let metadata = reader.metadata()?;
        let tensors = reader.tensor_infos(tensor_count)?;

        let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let Some(alignment) = alignment.filter(|&n| n.is_power_of_two() && n <= MAX_ALIGNMENT)
        else {
            return Err(reader.damaged("`general.alignment` is not a small power of two"));
        };
        let data_start = (reader.position as u64).next_multiple_of(alignment);
        Ok(Self { metadata: ConfigMap(metadata), file, tensors, data_start })
    }

    /// Every tensor, each to be read when a device packs it. One of a type that is not supported is an error.
    pub(super) fn constants(&self) -> Result<BTreeMap<String, Constant>> {
        let path = self.file.path();
        let mut constants = BTreeMap::new();
        let mut total_bytes = 0;
        for (name, info) in &self.tensors {
            let ty = info.ty(name).map_err(|error| error.in_file(path))?;
            let offset = self.data_start.saturating_add(info.offset);
            self.file.expect_len(offset.saturating_add(ty.byte_len() as u64))?;
            // Tensors that overlap could ask for any amount of memory.
            total_bytes += ty.byte_len() as u64;
            if total_bytes > self.file.len() {
                return Err(Error::bad_file(path, "its tensors claim more bytes than it has"));
            }
            constants.insert(name.clone(), self.file.constant(ty, offset));
        }
        Ok(constants)
    }
}

impl TensorInfo {
    fn ty(&self, name: &str) -> Result<TensorType> {
        let type_name = GGML_TYPES.get(self.ggml_type as usize).filter(|known| !known.is_empty());
        let dtype = type_name.and_then(|known| known.to_lowercase().parse::<DType>().ok());
        let Some(dtype) = dtype.filter(|dtype| dtype.widened() == DType::F32) else {
            let found =
                type_name.map_or(format!("of type {}", self.ggml_type), ToString::to_string);
            let blocks: Vec<_> = DType::BLOCKS.iter().map(|ty| ty.name().to_uppercase()).collect();
            return Err(Error::unsupported(format!(
                "`{name}` is {found}; the supported types are F32, F16, BF16, {}",
                blocks.join(", ")
            )));
        };
        let ty = TensorType::new(dtype, &self.shape[..])
            .map_err(|error| error.about(format_args!("`{name}`")))?;
        isobit_core::ensure!(ty.rank() > 1 || !dtype.is_block(), "`{name}` is a vector in blocks");
        Ok(ty)
    }
}

struct HeaderReader<'a> {
    file: &'a DataFile,
    /// The start of the file, which grows as it is needed.
    bytes: Vec<u8>,
    position: usize,
    elements_left: u64,
}

impl HeaderReader<'_> {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::bad_file(self.file.path(), problem)
    }

    fn take(&mut self, len: u64) -> Result<&[u8]> {
        let end = len.saturating_add(self.position as u64);
        if end > MAX_HEADER_BYTES {
            return Err(
                self.damaged(format!("its header claims more than {MAX_HEADER_BYTES} bytes"))
            );
        }
        if end > self.file.len() {
            return Err(self.damaged("is cut off inside its header; download or copy it again"));
        }
        let buffered = self.bytes.len();
        if end > buffered as u64 {
            self.bytes.resize((end + READ_AHEAD_BYTES).min(self.file.len()) as usize, 0);
            self.file.read(buffered as u64, &mut self.bytes[buffered..])?;
        }
        let start = std::mem::replace(&mut self.position, end as usize);
        Ok(&self.bytes[start..self.position])
    }

    /// A little-endian unsigned integer of `len` bytes.
    fn uint(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..len].copy_from_slice(self.take(len as u64)?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn string(&mut self) -> Result<String> {
        let len = self.uint(8)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        let count = self.uint(8)?;
        if count > MAX_ENTRIES {
            let problem =
                format!("its header claims {count} {what}, and the limit is {MAX_ENTRIES}");
            return Err(self.damaged(problem));
        }
        Ok(count)
    }

    fn magic_and_version(&mut self) -> Result<()> {
        self.take(4)?;
        let problem = match self.uint(4)? {
            2 | 3 => return Ok(()),
            0x0200_0000 | 0x0300_0000 => "it is big-endian; convert it to little-endian".into(),
            other => format!("it is GGUF version {other}, but only 2 and 3 are supported"),
        };
        Err(Error::unsupported(problem).in_file(self.file.path()))
    }

    fn metadata(&mut self) -> Result<Map<String, Value>> {
        let mut metadata = Map::new();
        for _ in 0..self.count("metadata entries")? {
            let key = self.string()?;
            if metadata.contains_key(&key) {
                return Err(self.damaged(format!("it has `{key}` twice")));
            }
            let value_type = self.uint(4)?;
            metadata.insert(key, self.value(value_type, 0)?);
        }
        Ok(metadata)
    }

    fn value(&mut self, value_type: u64, depth: u32) -> Result<Value> {
        Ok(match value_type {
            0 => self.uint(1)?.into(),
            1 => (self.uint(1)? as i8).into(),
            2 => self.uint(2)?.into(),
            3 => (self.uint(2)? as i16).into(),
            4 => self.uint(4)?.into(),
            5 => (self.uint(4)? as i32).into(),
            6 => float_value(f32::from_bits(self.uint(4)? as u32).into()),
            7 => (self.uint(1)? != 0).into(),
            8 => self.string()?.into(),
            9 if depth < MAX_ARRAY_DEPTH => self.array(depth)?,
            10 => self.uint(8)?.into(),
            11 => (self.uint(8)? as i64).into(),
            12 => float_value(f64::from_bits(self.uint(8)?)),
            _ => {
                let problem =
                    format!("its header has a value of type {value_type} where none can be");
                return Err(self.damaged(problem));
            }
        })
    }

    fn array(&mut self, depth: u32) -> Result<Value> {
        let element_type = self.uint(4)?;
        let count = self.uint(8)?;
        if count > self.elements_left {
            return Err(self.damaged(format!("its arrays claim more than {MAX_ELEMENTS} elements")));
        }
        self.elements_left -= count;
        (0..count).map(|_| self.value(element_type, depth + 1)).collect()
    }

    fn tensor_infos(&mut self, count: u64) -> Result<BTreeMap<String, TensorInfo>> {
        let mut tensors = BTreeMap::new();
        for _ in 0..count {
            let name = self.string()?;
            let rank = self.uint(4)?;
            if rank > MAX_RANK {
                return Err(self.damaged(format!("`{name}` claims {rank} axes")));
            }
            if tensors.contains_key(&name) {
                return Err(self.damaged(format!("it has `{name}` twice")));
            }
            let mut shape = Vec::new();
            for _ in 0..rank {
                shape.insert(0, self.uint(8)?.try_into().unwrap_or(usize::MAX));
            }
            let ggml_type = self.uint(4)? as u32;
            let offset = self.uint(8)?;
            tensors.insert(name, TensorInfo { shape, ggml_type, offset });
        }
        Ok(tensors)
    }
}

/// JSON would make an infinity or a NaN null, which reads as an absent setting, so those become strings.
fn float_value(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}
