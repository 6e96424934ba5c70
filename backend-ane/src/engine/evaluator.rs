//! Runs packages in `evaluator.py`, which says what it checks and computes. It is not the Neural Engine.
//!
//! A request and a reply are each a line of JSON, and then the bytes of any arrays that it lists.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::thread::ThreadId;

use isobit_core::{DeviceInfo, Hardware, Result};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Array, Engine, LoadedModel, Placement, PredictionStats, Session, failure, unavailable,
};

pub(super) struct Evaluator {
    python: String,
    version: String,
    /// One for each thread that loads packages, so that checks run side by side.
    processes: Mutex<HashMap<ThreadId, Arc<Process>>>,
}

struct Process(Mutex<Connection>);

struct Connection {
    child: Child,
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    error: Option<String>,
    version: String,
    handle: u64,
    operations: Vec<String>,
    peak: f32,
    /// The shape and the strides of each output.
    outputs: Vec<[Vec<usize>; 2]>,
    sizes: Vec<usize>,
    #[serde(skip)]
    bytes: Vec<Vec<u8>>,
}

impl Process {
    fn start(python: &str) -> Result<Arc<Self>> {
        let mut command = Command::new(python);
        command.args(["-c", include_str!("evaluator.py")]).env("OPENBLAS_NUM_THREADS", "1");
        let started =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child =
            started.map_err(|error| unavailable(format!("cannot start {python}: {error}")))?;
        let (stdin, stdout) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .ok_or_else(|| failure("the evaluator has no pipes"))?;
        Ok(Arc::new(Self(Mutex::new(Connection { child, stdin, stdout: BufReader::new(stdout) }))))
    }

    fn ask(&self, request: Value, arrays: &[&Array]) -> Result<Reply> {
        /// The user names the program, so it may be one that never ends a line.
        const MAX_REPLY_LINE: u64 = 64 << 20;
        let Connection { stdin, stdout, .. } = &mut *self.0.lock();
        let mut exchange = || -> std::io::Result<Reply> {
            stdin.write_all(format!("{request}\n").as_bytes())?;
            for array in arrays {
                stdin.write_all(array.bytes())?;
            }
            let mut line = String::new();
            stdout.by_ref().take(MAX_REPLY_LINE).read_line(&mut line)?;
            let mut reply: Reply = serde_json::from_str(&line)?;
            reply.bytes = reply.sizes.iter().map(|&size| vec![0; size]).collect();
            for bytes in &mut reply.bytes {
                stdout.read_exact(bytes)?;
            }
            Ok(reply)
        };
        let mut reply = exchange().map_err(|_| failure("the evaluator stopped answering"))?;
        match reply.error.take() {
            Some(error) => Err(failure(format!("the evaluator: {error}"))),
            None => Ok(reply),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = &mut self.0.get_mut().child;
        // The process may have ended already.
        let _ = child.kill().and_then(|()| child.wait());
    }
}

impl Evaluator {
    pub(super) fn open(python: &str) -> Result<Self> {
        let process = Process::start(python)?;
        let lacking = |_| {
            unavailable(format!(
                "{python} is not a Python with coremltools; pip install coremltools==9.0 'numpy<2.3'"
            ))
        };
        let version = process.ask(json!({ "do": "version" }), &[]).map_err(lacking)?.version;
        Ok(Self {
            python: python.into(),
            version,
            processes: Mutex::new([(std::thread::current().id(), process)].into()),
        })
    }
}

impl Engine for Evaluator {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(format!("an evaluator on coremltools {}", self.version))
            .on(Hardware::cpu(1))
    }

    fn load(&self, path: &Path, _: bool) -> Result<Arc<dyn LoadedModel>> {
        let mut processes = self.processes.lock();
        let thread = std::thread::current().id();
        let process =
            processes.get(&thread).cloned().map_or_else(|| Process::start(&self.python), Ok)?;
        processes.insert(thread, process.clone());
        drop(processes);
        let Reply { handle, operations, .. } =
            process.ask(json!({ "do": "load", "path": path.to_string_lossy() }), &[])?;
        Ok(Arc::new(Handle { process, number: handle, operations }))
    }
}

/// A program or a session in a process.
struct Handle {
    process: Arc<Process>,
    number: u64,
    operations: Vec<String>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // If this fails, the process has gone.
        let _ = self.process.ask(json!({ "do": "drop", "handle": self.number }), &[]);
    }
}

impl LoadedModel for Handle {
    fn session(self: Arc<Self>) -> Result<Box<dyn Session>> {
        let number =
            self.process.ask(json!({ "do": "session", "handle": self.number }), &[])?.handle;
        Ok(Box::new(Self { process: self.process.clone(), number, operations: Vec::new() }))
    }

    fn placements(&self) -> Result<Vec<Placement>> {
        Ok(self
            .operations
            .iter()
            .map(|operation| Placement::new(operation.clone(), "evaluator"))
            .collect())
    }
}

impl Session for Handle {
    fn predict(
        &mut self,
        inputs: &[&Array],
        outputs: &mut [&mut Array],
    ) -> Result<PredictionStats> {
        let given: Vec<_> =
            inputs.iter().map(|array| json!([array.name, array.shape(), array.is_int])).collect();
        let wanted: Vec<_> = outputs.iter().map(|array| &array.name).collect();
        let reply = self.process.ask(
            json!({ "do": "predict", "handle": self.number, "inputs": given, "outputs": wanted }),
            inputs,
        )?;
        for (array, (bytes, [shape, strides])) in
            outputs.iter_mut().zip(reply.bytes.iter().zip(&reply.outputs))
        {
            array.copy_from(bytes, shape, strides)?;
        }
        // JSON has no infinity.
        Ok(PredictionStats {
            copied: outputs.len(),
            peak: Some(if reply.peak < 0.0 { f32::INFINITY } else { reply.peak }),
        })
    }
}

#[cfg(test)]
#[test]
#[ignore = "needs ISOBIT_EVALUATOR, a Python with coremltools"]
fn what_the_loader_of_coremltools_misses_is_refused() {
    use crate::mil::proto::{Function, Model, Operation};
    use crate::mil::{Arg, Builder, Element};

    fn main(model: &mut Model) -> &mut Function {
        model.program.functions.get_mut("main").unwrap()
    }
    fn softmax(model: &mut Model) -> &mut Operation {
        main(model)
            .blocks
            .values_mut()
            .flat_map(|block| &mut block.operations)
            .find(|op| op.kind == "softmax")
            .unwrap()
    }
    let evaluator = Evaluator::open(&std::env::var("ISOBIT_EVALUATOR").unwrap()).unwrap();
    let load = |corrupt: fn(&mut Model)| {
        let mut mil = Builder::default();
        let x = mil.input("x", Element::Half, &[1, 4]);
        let state = mil.state("kept", &[1, 4]);
        let y = mil.op("softmax", &[("x", Arg::Var(&x)), ("axis", Arg::Int(1))], &[1, 4]);
        let y = mil.write_state(&state, &y);
        mil.output("y", &y);
        let mut package = mil.finish();
        let folder = tempfile::tempdir().unwrap();
        corrupt(&mut package.model);
        package.write(&folder.path().join("a.mlpackage")).unwrap();
        evaluator
            .load(&folder.path().join("a.mlpackage"), false)
            .err()
            .map(|error| error.to_string())
    };
    assert_eq!(load(|_| ()), None);
    type Corruption = fn(&mut Model);
    let faults: [(Corruption, &str); 8] = [
        (|model| _ = softmax(model).inputs.remove("axis"), "omits ['axis']"),
        (|model| softmax(model).outputs[0].name = "x".into(), "named twice"),
        (
            |model| {
                softmax(model).outputs[0].ty.tensor.as_mut().unwrap().dimensions[1].constant.size =
                    5
            },
            "Mismatch between var types",
        ),
        (|model| main(model).opset = "CoreML7".into(), "opset"),
        (|model| model.specification = 8, "opset"),
        (
            |model| model.description.inputs[0].ty.array.as_mut().unwrap().shape[1] = 5,
            "description",
        ),
        (|model| model.description.outputs[0].name = "z".into(), "description"),
        (|model| model.description.states.clear(), "description"),
    ];
    for (corrupt, words) in faults {
        let error = load(corrupt).unwrap_or_default();
        assert!(error.contains(words), "{words}: {error}");
    }
}
