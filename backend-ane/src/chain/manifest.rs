//! `chain.json`, which says how a folder's shards fit together, and `tables.bin`, which the host looks rows up in.

use std::io::Read;
use std::path::Path;

use half::f16;
use isobit_core::{Error, Hash, Hasher, Result, TensorType, ensure};
use serde::{Deserialize, Serialize};

pub(super) const MANIFEST: &str = "chain.json";
pub(super) const TABLES: &str = "tables.bin";
/// A manifest takes about 200 bytes for each shard.
const MAX_MANIFEST_BYTES: u64 = 16 << 20;
/// An embedding of 256,000 rows of 8192 takes 4 GiB.
const MAX_TABLES_BYTES: u64 = 16 << 30;
pub(super) const VERSION: u32 = 1;
/// Every shard's first input, and the output of one that holds layers. Both are `[1, width, 1, 1]`.
pub(super) const HIDDEN_IN: &str = "hidden";
pub(super) const HIDDEN_OUT: &str = "hidden_out";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    pub(super) width: usize,
    pub(super) context: usize,
    /// The rows that add up to the first layer's input.
    pub(super) embedding: Vec<Lookup>,
    /// The inputs that every shard of layers has.
    pub(super) shared: Vec<Shared>,
    pub(super) shards: Vec<Shard>,
    /// The hash of `tables.bin`.
    pub(super) tables_hash: String,
}

/// A row of an fp16 table.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Lookup {
    /// Whether the token picks the row. If not, the position does.
    pub(super) by_token: bool,
    /// Where the table starts in `tables.bin`, in elements.
    pub(super) start: usize,
    pub(super) rows: usize,
}

impl Lookup {
    /// The element at which the table ends, if its rows have this width.
    fn end(&self, width: usize) -> usize {
        self.rows.saturating_mul(width).saturating_add(self.start)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Shared {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) source: SharedSource,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SharedSource {
    Table(Lookup),
    /// 1 for each position so far, this one included.
    Seen,
    /// 1 for this position.
    Slot,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    /// The shard's file name, without `.mlpackage` or `.mlmodelc`.
    pub(super) name: String,
    /// The hash of the shard's `.mlpackage`.
    pub(super) hash: String,
    pub(super) layers: usize,
    /// The sizes of its outputs `logits_0`, `logits_1` and so on, each `[1, size, 1, 1]`.
    pub(super) logits: Vec<usize>,
}

pub(super) fn expect_hash(path: &Path, found: Hash, listed: &str) -> Result<()> {
    ensure!(
        found.to_string() == listed,
        "{} is damaged, or from another export; export the model again",
        path.display()
    );
    Ok(())
}

impl Manifest {
    pub(super) fn vocabulary(&self) -> usize {
        self.shards
            .iter()
            .flat_map(|shard| &shard.logits)
            .fold(0, |all, &size| all.saturating_add(size))
    }

    /// Reads and checks a folder's manifest and its tables.
    pub(super) fn read(folder: &Path) -> Result<(Self, Vec<f16>)> {
        let path = folder.join(MANIFEST);
        if !path.is_file() {
            return Err(Error::io(
                &path,
                "there is no such regular file; give a folder that `export coreml` wrote",
            ));
        }
        let bytes = isobit_formats::read(&path, MAX_MANIFEST_BYTES, "a manifest")?;
        let json: serde_json::Value =
            serde_json::from_slice(&bytes).map_err(|error| Error::io(&path, error))?;
        if json["version"] != VERSION {
            return Err(Error::io(
                &path,
                format_args!("its version is {}, and this build reads {VERSION}", json["version"]),
            ));
        }
        let manifest: Self =
            serde_json::from_value(json).map_err(|error| Error::io(&path, error))?;
        let tables = manifest.read_tables(&folder.join(TABLES))?;
        manifest.check(tables.len()).map_err(|error| error.in_file(&path))?;
        Ok((manifest, tables))
    }

    fn read_tables(&self, path: &Path) -> Result<Vec<f16>> {
        let (mut file, len) = isobit_formats::open_regular(path, MAX_TABLES_BYTES, "the tables")?;
        // No memory is taken for more than the manifest has a use for.
        let listed = self.table_len().saturating_mul(size_of::<f16>());
        ensure!(
            len <= listed as u64,
            "{} has {len} bytes, but {MANIFEST} lists only {listed}; export the model again",
            path.display()
        );
        let len = len as usize;
        let mut tables: Vec<f16> = bytemuck::allocation::try_zeroed_vec(len.div_ceil(2))
            .map_err(|()| Error::out_of_memory(len))?;
        let bytes = &mut bytemuck::cast_slice_mut(&mut tables)[..len];
        file.read_exact(bytes).map_err(|error| Error::file(path, error))?;
        expect_hash(path, Hasher::default().bytes(bytes).finish(), &self.tables_hash)?;
        tables.truncate(len / 2);
        Ok(tables)
    }

    /// The element at which the last table ends.
    fn table_len(&self) -> usize {
        let mut len = 0;
        for lookup in &self.embedding {
            len = len.max(lookup.end(self.width));
        }
        for shared in &self.shared {
            if let SharedSource::Table(lookup) = &shared.source {
                let width = shared.shape.iter().copied().fold(1, usize::saturating_mul);
                len = len.max(lookup.end(width));
            }
        }
        len
    }

    /// Checks every size and table, so that no step can index out of range.
    fn check(&self, table_len: usize) -> Result<()> {
        const MAX_SIZE: usize = 1 << 24;
        let mut sizes = self.shards.iter().flat_map(|shard| shard.logits.clone()).chain([
            self.width,
            self.context,
            self.vocabulary(),
        ]);
        ensure!(
            sizes.all(|size| (1..=MAX_SIZE).contains(&size)),
            "a size is not from 1 to {MAX_SIZE}"
        );
        let check_table = |lookup: &Lookup, width: usize| {
            let needed = if lookup.by_token { self.vocabulary() } else { self.context };
            let end = lookup.end(width);
            ensure!(lookup.rows >= needed && end <= table_len, "a table is not all in {TABLES}");
            Ok(())
        };
        self.embedding.iter().try_for_each(|lookup| check_table(lookup, self.width))?;
        for Shared { name, shape, source } in &self.shared {
            let len = TensorType::new(isobit_core::DType::F16, &shape[..])?.len();
            match source {
                SharedSource::Table(lookup) if !lookup.by_token && len > 0 => {
                    check_table(lookup, len)?
                }
                SharedSource::Seen | SharedSource::Slot if len == self.context => {}
                _ => {
                    return Err(Error::invalid(format!(
                        "the shared input `{name}` is not a table or a mask of the context"
                    )));
                }
            }
        }
        let with_layers = self.shards.iter().take_while(|shard| shard.layers > 0).count();
        for (index, Shard { name, layers, logits, .. }) in self.shards.iter().enumerate() {
            let fits = if index < with_layers {
                logits.is_empty() || self.shards.len() == 1
            } else {
                *layers == 0 && !logits.is_empty()
            };
            ensure!(
                fits && with_layers > 0 && *layers <= MAX_SIZE,
                "`{name}` is out of place: layers come first, and then the head"
            );
            ensure!(
                name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
                "{name:?} is not a shard's name"
            );
        }
        Ok(())
    }
}
