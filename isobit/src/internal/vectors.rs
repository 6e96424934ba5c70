//! Test vectors as a folder: a manifest, and a folder of NumPy files for each case. `docs/test-vectors.md` is the
//! format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use isobit_conformance::{Answer, Judge, Report, Selection, Suite, Vector};
use isobit_core::{Grade, Hasher, ensure};
use isobit_formats::{Transaction, npy, open_regular, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Attr, Attrs, CONTRACT_VERSION, DType, Error, Result, Tensor, TensorType};

const MANIFEST: &str = "manifest.json";
const FORMAT: &str = "isobit-vectors";
const VERSION: u32 = 1;
/// A program writes this in a case's folder, with its reason, in place of outputs.
const DECLINED: &str = "declined.txt";
/// Several times what a thorough export of every op takes.
const MAX_MANIFEST_BYTES: u64 = 1 << 30;
const MAX_REASON_BYTES: u64 = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: String,
    version: u32,
    release: String,
    contract: u32,
    level: String,
    seed: u64,
    selection: Selection,
    cases: Vec<CaseEntry>,
}

/// What any version of a manifest has.
#[derive(Deserialize)]
struct Versions {
    format: String,
    version: u32,
    contract: u32,
}

#[derive(Serialize, Deserialize)]
struct CaseEntry {
    name: String,
    op: String,
    attributes: BTreeMap<String, Value>,
    inputs: Vec<InputEntry>,
    outputs: Vec<OutputEntry>,
    declined: String,
}

#[derive(Serialize, Deserialize)]
struct InputEntry {
    file: String,
    /// The stored bytes, where NumPy has no such type.
    #[serde(skip_serializing_if = "Option::is_none")]
    raw: Option<String>,
    dtype: String,
    shape: Vec<usize>,
    constant: bool,
    /// Of the stored bytes, which shows a file that a program has overwritten.
    blake3: String,
}

#[derive(Serialize, Deserialize)]
struct OutputEntry {
    file: String,
    expected: String,
    dtype: String,
    shape: Vec<usize>,
}

/// Writes a suite's cases into a folder that is new or empty, all or none, and gives how many there are.
pub fn export_vectors(suite: &Suite, seed: u64, folder: &Path) -> Result<usize> {
    let mut transaction = Transaction::default();
    // Outputs of an earlier export would be judged as this one's.
    let staging = transaction.only_contents(folder)?;
    let mut cases = Vec::new();
    suite.vectors(&mut |vector, expected| {
        let entry = write_case(&staging, cases.len(), vector, expected);
        cases.push(entry.map_err(|error| Error::file(folder, error))?);
        Ok(())
    })?;
    ensure!(!cases.is_empty(), "there is nothing to export: no such call reaches a kernel");

    let manifest = Manifest {
        format: FORMAT.into(),
        version: VERSION,
        release: env!("CARGO_PKG_VERSION").into(),
        contract: CONTRACT_VERSION,
        level: suite.level().into(),
        seed,
        selection: suite.selection(),
        cases,
    };
    transaction
        .file(&folder.join(MANIFEST), |out| Ok(serde_json::to_writer_pretty(out, &manifest)?))?;
    transaction.commit()?;
    Ok(manifest.cases.len())
}

fn write_case(
    root: &Path,
    number: usize,
    vector: &Vector,
    expected: &[Tensor],
) -> std::io::Result<CaseEntry> {
    let folder = format!("{}/{number:05}", vector.op);
    std::fs::create_dir_all(root.join(&folder))?;
    let write_npy = |name: String, tensor: &Tensor| -> std::io::Result<String> {
        let mut file = BufWriter::new(File::create(root.join(&name))?);
        npy::encode(&mut file, tensor)?;
        file.flush()?;
        Ok(name)
    };

    let mut inputs = Vec::new();
    for (index, (tensor, &constant)) in vector.inputs.iter().zip(&vector.constants).enumerate() {
        let mut raw = None;
        if ![DType::F32, DType::F16, DType::I32, DType::Bool].contains(&tensor.dtype()) {
            let name = raw.insert(format!("{folder}/input{index}.bin"));
            std::fs::write(root.join(name), tensor.bytes())?;
        }
        inputs.push(InputEntry {
            file: write_npy(format!("{folder}/input{index}.npy"), tensor)?,
            raw,
            dtype: tensor.dtype().name().into(),
            shape: tensor.shape().into(),
            constant,
            blake3: hash(tensor.bytes()),
        });
    }
    let mut outputs = Vec::new();
    for (index, tensor) in expected.iter().enumerate() {
        outputs.push(OutputEntry {
            file: format!("{folder}/output{index}.npy"),
            expected: write_npy(format!("{folder}/expected{index}.npy"), tensor)?,
            dtype: tensor.dtype().name().into(),
            shape: tensor.shape().into(),
        });
    }
    Ok(CaseEntry {
        name: vector.name.clone(),
        op: vector.op.clone(),
        attributes: vector
            .attrs
            .iter()
            .map(|(name, value)| (name.into(), attribute_json(value)))
            .collect(),
        inputs,
        outputs,
        declined: format!("{folder}/{DECLINED}"),
    })
}

fn hash(bytes: &[u8]) -> String {
    Hasher::default().bytes(bytes).finish().to_string()
}

/// A float is its exact value, unless JSON has no such number.
fn attribute_json(value: &Attr) -> Value {
    match value {
        &Attr::Bool(value) => value.into(),
        &Attr::Int(value) => value.into(),
        &Attr::Float(value) if value.is_finite() => f64::from(value).into(),
        Attr::Ints(values) => values.as_slice().into(),
        other => other.to_string().into(),
    }
}

/// An op parses text as the kind that its attribute has.
fn attribute_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Which of a folder's outputs to judge, and how.
#[derive(Debug)]
pub struct Judging<'a> {
    /// The oracle.
    pub grade: Grade,
    /// Only these ops, if there are any.
    pub ops: &'a [String],
    /// Only these cases, if there are any.
    pub cases: &'a [String],
    /// The arguments of the command, for a failure's replay.
    pub arguments: Vec<String>,
}

/// Grades the outputs that a program has added to an exported folder.
pub fn judge_vectors(folder: &Path, judging: Judging<'_>) -> Result<Report> {
    let Judging { grade, ops, cases, arguments } = judging;
    if folder.is_file() {
        return Err(Error::io(
            folder,
            format_args!("is a file; give the folder that holds {MANIFEST}"),
        ));
    }
    let path = folder.join(MANIFEST);
    let (manifest, manifest_hash) = read_manifest(&path)?;
    for op in ops {
        ensure!(
            manifest.cases.iter().any(|case| case.op == *op),
            "{} has no case of `{op}`",
            path.display()
        );
    }
    for name in cases {
        ensure!(
            manifest.cases.iter().any(|case| case.name == *name),
            "{} has no case `{name}`",
            path.display()
        );
    }

    let mut judge = Judge::new(grade, arguments)?;
    for case in &manifest.cases {
        if (ops.is_empty() || ops.contains(&case.op))
            && (cases.is_empty() || cases.contains(&case.name))
        {
            let about_case = |error: Error| error.about(format_args!("case {}", case.name));
            let answer = read_answer(folder, case).map_err(about_case)?;
            judge
                .add(&case.op, &case.name, answer, || read_vector(folder, case))
                .map_err(about_case)?;
        }
    }
    let source = format!("{}, with BLAKE3 {manifest_hash}", path.display());
    let selection = manifest.selection.judged(&source, ops, cases);
    Ok(judge.report(&manifest.level, manifest.seed, selection, ops))
}

fn read_manifest(path: &Path) -> Result<(Manifest, String)> {
    let (file, _) = open_regular(path, MAX_MANIFEST_BYTES, "a manifest")?;
    let text = text::read_text(file, MAX_MANIFEST_BYTES).map_err(|error| error.in_file(path))?;
    let damaged = |error: serde_json::Error| {
        Error::bad_file(path, format!("is no manifest of test vectors: {error}"))
    };
    let Versions { format, version, contract } = serde_json::from_str(&text).map_err(damaged)?;
    if format != FORMAT {
        return Err(Error::bad_file(path, format!("its format is `{format}`, not `{FORMAT}`")));
    } else if version != VERSION || contract != CONTRACT_VERSION {
        let problem = format!(
            "it has version {version} and contract {contract}, \
             and this isobit reads version {VERSION} and contract {CONTRACT_VERSION}"
        );
        return Err(Error::bad_file(path, problem));
    }
    Ok((serde_json::from_str(&text).map_err(damaged)?, hash(text.as_bytes())))
}

/// A file that the manifest names, which must lie inside its folder.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain, "the manifest names `{name}`, which is outside its folder");
    Ok(folder.join(name))
}

fn read_npy(path: &Path) -> Result<Tensor> {
    // A pipe would wait for a writer that never comes.
    open_regular(path, u64::MAX, "an array")?;
    npy::read(path)
}

fn read_answer(folder: &Path, case: &CaseEntry) -> Result<Answer> {
    let paths = case
        .outputs
        .iter()
        .map(|output| inside(folder, &output.file))
        .collect::<Result<Vec<_>>>()?;
    let declined = inside(folder, &case.declined)?;
    // Outputs that are there are judged, whatever else is.
    if let Some(first) = paths.first().filter(|_| !paths.iter().any(|path| path.exists())) {
        if !declined.exists() {
            let detail = format!(
                "there is no {}; write it, or a reason in {}",
                first.display(),
                declined.display()
            );
            return Ok(Answer::Missing(detail));
        }
        let (file, _) = open_regular(&declined, MAX_REASON_BYTES, "a reason")?;
        let reason =
            text::read_text(file, MAX_REASON_BYTES).map_err(|error| error.in_file(&declined))?;
        return Ok(Answer::Declined(
            reason.trim().lines().next().unwrap_or("no reason was given").into(),
        ));
    }
    Ok(match paths.iter().map(|path| read_output(path)).collect() {
        Ok(outputs) => Answer::Outputs(outputs),
        Err(error) => Answer::Unreadable(error.to_string()),
    })
}

fn read_output(path: &Path) -> Result<Tensor> {
    open_regular(path, u64::MAX, "an array")?;
    let (tensor, rounded) = npy::read_rounding(path)?;
    if rounded > 0 {
        return Err(Error::bad_file(
            path,
            "it holds float64 values that are not exact in f32; save it as float32",
        ));
    }
    Ok(tensor)
}

fn read_vector(folder: &Path, case: &CaseEntry) -> Result<Vector> {
    let mut inputs = Vec::new();
    for input in &case.inputs {
        let ty = TensorType::new(input.dtype.parse()?, &input.shape[..])?;
        let path = inside(folder, input.raw.as_ref().unwrap_or(&input.file))?;
        let tensor = if input.raw.is_some() {
            open_regular(&path, u64::MAX, "an input")?;
            let bytes = isobit_formats::read(&path, ty.byte_len() as u64, "this input")?;
            Tensor::from_bytes(ty.clone(), &bytes).map_err(|error| error.in_file(&path))?
        } else {
            read_npy(&path)?
        };
        if *tensor.ty() != ty || hash(tensor.bytes()) != input.blake3 {
            return Err(Error::bad_file(
                &path,
                "has changed since it was exported; export the vectors again",
            ));
        }
        inputs.push(tensor);
    }
    let mut attrs = Attrs::new();
    for (name, value) in &case.attributes {
        attrs = attrs.with(name, attribute_text(value).as_str());
    }
    let constants = case.inputs.iter().map(|input| input.constant).collect();
    Ok(Vector { name: case.name.clone(), op: case.op.clone(), attrs, inputs, constants })
}
