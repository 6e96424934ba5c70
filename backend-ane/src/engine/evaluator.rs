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

use super::{Array, Engine, Loaded, Notes, Placement, Session, failure, unavailable};

pub(super) struct Evaluator {
    python: String,
    version: String,
    /// One for each thread that loads packages, so that checks run side by side.
    processes: Mutex<HashMap<ThreadId, Arc<Process>>>,
}

struct Process(Mutex<(Child, ChildStdin, BufReader<ChildStdout>)>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    error: Option<String>,
    version: String,
    handle: u64,
    operations: Vec<String>,
    peak: f32,
    /// Each one's shape and strides.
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
        let (to, from) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .ok_or_else(|| failure("the evaluator has no pipes"))?;
        Ok(Arc::new(Self(Mutex::new((child, to, BufReader::new(from))))))
    }

    fn ask(&self, request: Value, arrays: &[&Array]) -> Result<Reply> {
        /// The user names the program, so it may be one that never ends a line.
        const MAX_REPLY_LINE: u64 = 64 << 20;
        let (_, to, from) = &mut *self.0.lock();
        let mut exchange = || -> std::io::Result<Reply> {
            to.write_all(format!("{request}\n").as_bytes())?;
            arrays.iter().try_for_each(|array| to.write_all(array.bytes()))?;
            let mut line = String::new();
            from.by_ref().take(MAX_REPLY_LINE).read_line(&mut line)?;
            let mut reply: Reply = serde_json::from_str(&line)?;
            reply.bytes = reply.sizes.iter().map(|&size| vec![0; size]).collect();
            reply.bytes.iter_mut().try_for_each(|bytes| from.read_exact(bytes)).map(|()| reply)
        };
        let mut reply = exchange().map_err(|_| failure("the evaluator stopped answering"))?;
        reply
            .error
            .take()
            .map_or(Ok(reply), |error| Err(failure(format!("the evaluator: {error}"))))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let (child, ..) = self.0.get_mut();
        // It may have ended already.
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

    fn load(&self, path: &Path, _: bool) -> Result<Arc<dyn Loaded>> {
        let (mut processes, thread) = (self.processes.lock(), std::thread::current().id());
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

impl Loaded for Handle {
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
    fn predict(&mut self, inputs: &[&Array], outputs: &mut [&mut Array]) -> Result<Notes> {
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
        Ok(Notes {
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
    let load = |spoil: fn(&mut Model)| {
        let mut mil = Builder::default();
        let (x, state) = (mil.input("x", Element::Half, &[1, 4]), mil.state("kept", &[1, 4]));
        let y = mil.op("softmax", &[("x", Arg::Var(&x)), ("axis", Arg::Int(1))], &[1, 4]);
        let y = mil.write_state(&state, &y);
        mil.output("y", &y);
        let (mut package, folder) = (mil.finish(), tempfile::tempdir().unwrap());
        spoil(&mut package.model);
        package.write(&folder.path().join("a.mlpackage")).unwrap();
        evaluator
            .load(&folder.path().join("a.mlpackage"), false)
            .err()
            .map(|error| error.to_string())
    };
    assert_eq!(load(|_| ()), None);
    type Spoil = fn(&mut Model);
    let faults: [(Spoil, &str); 8] = [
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
    for (spoil, words) in faults {
        let error = load(spoil).unwrap_or_default();
        assert!(error.contains(words), "{words}: {error}");
    }
}
