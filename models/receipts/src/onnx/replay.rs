//! Making the receipt of an ONNX run, and recomputing it.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use base64::Engine;
use isobit_core::{Error, Hash, Result, Tensor, ensure};
use isobit_lm::{ModelFiles, PluginLog};
use isobit_onnx::arrays::{self, InputSource, Inputs, borrowed};
use isobit_onnx::{MAPPING_VERSION, OnnxModel, Session, SessionOptions};
use isobit_runtime::Device;

use super::{ArrayDigest, BASE64, InputRecord, OnnxRecord};
use crate::audit::Audit;
use crate::escape::quote_name;
use crate::provenance::describe_origin;
use crate::receipt::{Record, own_provenance};
use crate::verdict::{Check, expect_exact};
use crate::verification::Recomputer;
use crate::{Cause, Receipt, Verdict, Verification, VerifyOptions, describe};

/// The most bytes of inputs in a receipt. As Base64 they still fit its file's limit.
const MAX_INPUT_BYTES: usize = 128 << 20;

/// A model's files. One that was given as bytes has an empty name.
fn files_of(model: &OnnxModel) -> Result<ModelFiles> {
    let name = model.path().unwrap_or(Path::new("")).to_string_lossy().into();
    let files =
        model.file_hashes()?.into_iter().map(|(file, hash)| (file, hash.to_string())).collect();
    Ok(ModelFiles { name, revision: None, files, adapter: None })
}

impl ArrayDigest {
    fn of(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.into(),
            dtype: tensor.dtype().name().into(),
            shape: tensor.shape().into(),
            hash: tensor.hash().to_string(),
        }
    }
}

fn output_records(model: &OnnxModel, outputs: &[Tensor]) -> Vec<ArrayDigest> {
    model
        .outputs()
        .iter()
        .zip(outputs)
        .map(|(output, tensor)| ArrayDigest::of(&output.name, tensor))
        .collect()
}

fn hash_of(outputs: &[Tensor]) -> String {
    Hash::of_all(outputs.iter().map(Tensor::hash)).to_string()
}

/// The plug-ins and the bounded kernels that take part in a run.
fn kernels_of(session: &Session, inputs: &[(&str, &Tensor)]) -> Result<(PluginLog, Vec<String>)> {
    let program = session.program(inputs)?;
    let mut plugins = PluginLog::default();
    plugins.add(session.device(), program.plan());
    Ok((plugins, program.plan().bounded_kernels()))
}

pub(crate) fn load_session(path: &Path, device: &Device) -> Result<Arc<Session>> {
    Ok(Arc::new(Session::new(&OnnxModel::open(path)?, device, &SessionOptions::new())))
}

impl Receipt {
    /// The receipt of a run of an ONNX model: the `inputs` that a session was given, and the `outputs` that it gave.
    /// It holds the inputs, of up to 128 MiB.
    pub fn of_onnx(
        session: &Session,
        inputs: &[(&str, &Tensor)],
        outputs: &[Tensor],
    ) -> Result<Self> {
        let model = session.model();
        Self::check_onnx_inputs(model, inputs)?;
        let count = model.outputs().len();
        ensure!(outputs.len() == count, "the model has {count} outputs, not {}", outputs.len());
        let (plugins, bounded_kernels) = kernels_of(session, inputs)?;
        let provenance = own_provenance(&files_of(model)?, plugins);
        let inputs = model.check_inputs(inputs)?;
        let input_record = |(name, tensor): &(String, Tensor)| InputRecord {
            name: name.clone(),
            dtype: tensor.dtype().name().into(),
            shape: tensor.shape().into(),
            data: BASE64.encode(tensor.bytes()),
        };
        let record = OnnxRecord {
            mapping: MAPPING_VERSION,
            inputs: inputs.iter().map(input_record).collect(),
            input_hash: OnnxRecord::hash_input(MAPPING_VERSION, &inputs, &provenance),
            outputs: output_records(model, outputs),
            hash: hash_of(outputs),
        };
        Ok(Self::of_record(provenance, bounded_kernels, Record::Onnx(record)))
    }

    /// Checks, before a run, that a receipt can hold its inputs.
    #[doc(hidden)]
    pub fn check_onnx_inputs(model: &OnnxModel, inputs: &[(&str, &Tensor)]) -> Result<()> {
        let bytes: usize =
            model.check_inputs(inputs)?.iter().map(|(_, tensor)| tensor.bytes().len()).sum();
        ensure!(
            bytes <= MAX_INPUT_BYTES,
            "a receipt holds up to {MAX_INPUT_BYTES} bytes of inputs, not {bytes}; use smaller batches"
        );
        Ok(())
    }

    /// Recomputes a run of an ONNX model with a session. [`Self::verify_file`] also finds the model.
    pub fn verify_onnx(&self, session: &Session, options: &VerifyOptions) -> Result<Verification> {
        ensure!(
            options.model.is_none(),
            "the model is loaded already, so the options cannot name one"
        );
        let Record::Onnx(record) = &self.record else {
            return Err(Error::invalid("the receipt is of a language model, not of an ONNX model"));
        };
        self.audit_with(|audit| audit.run_onnx(record, options, false, || Ok(session)))
    }
}

impl Audit<'_> {
    /// Calls `load` only if the receipt passes the checks that need no model.
    pub(crate) fn run_onnx<S: std::ops::Deref<Target = Session>>(
        &mut self,
        record: &OnnxRecord,
        options: &VerifyOptions,
        is_receipts_choice: bool,
        load: impl FnOnce() -> Result<S>,
    ) -> Check<Verdict> {
        options.expect_none_but_for_onnx()?;
        if record.mapping != MAPPING_VERSION {
            let problem = format!(
                "it has ONNX mapping {}, but this isobit knows {MAPPING_VERSION}",
                record.mapping
            );
            return Err(Error::unsupported(problem).with_remedy("use a newer one").into());
        }
        let inputs = record.check_alone(&self.receipt.provenance)?;
        let session = load()?;
        let model = session.model();

        let recorded = self.receipt.provenance.model.to_files();
        let found = files_of(model)?;
        if let Some(detail) = recorded.difference(&found, false) {
            return Err(Cause::Model
                .halt(format_args!("{detail}. The receipt names {}", describe_origin(&recorded))));
        }
        let inputs = borrowed(&inputs);
        let checked = model.check_inputs(&inputs).map_err(|error| Cause::Input.halt(error))?;
        if let Some(path) = &options.data {
            let own = Inputs::read(model, &[InputSource::parse(model, path)?])?;
            let own = model.check_inputs(&borrowed(&own.tensors))?;
            if borrowed(&own) != borrowed(&checked) {
                return Err(Cause::Input
                    .halt(format_args!("{} does not hold the receipt's inputs", path.display())));
            }
        }
        let (plugins, bounded_kernels) = kernels_of(&session, &inputs)?;
        expect_exact(&bounded_kernels)?;
        let start = Instant::now();
        let outputs = session.run(&inputs)?;
        self.seconds = start.elapsed().as_secs_f64();
        self.recomputer = Some(Recomputer::new(session.device(), plugins.clone()));

        record.compare(model, &outputs)?;
        describe::model(&recorded, &found, is_receipts_choice, &mut self.scope);
        self.describe_arrays(&inputs, record);
        match &options.data {
            Some(path) => {
                self.scope.row(
                    "data",
                    format!("{} holds those inputs", quote_name(&path.to_string_lossy())),
                );
                self.scope.field("data", path.to_string_lossy());
            }
            None => self.scope.omit(
                "inputs",
                "that these are the inputs that you mean. --data INPUTS.npz compares your copy",
            ),
        }
        match &options.result {
            Some(path) => {
                if let Some(detail) = arrays::difference(model, &outputs, path)? {
                    return Err(Cause::Result.halt(format_args!("{}: {detail}", path.display())));
                }
                self.scope.row(
                    "result",
                    format!("{} holds those outputs", quote_name(&path.to_string_lossy())),
                );
                self.scope.field("result", path.to_string_lossy());
            }
            None => self.scope.omit(
                "result",
                "that any file holds these outputs. --result OUTPUTS.npz compares one",
            ),
        }
        describe::limits(self.receipt, &plugins, &mut self.scope);
        Ok(Verdict::Holds { steps: 1, finished: true, caveats: self.scope.caveats.clone() })
    }

    fn describe_arrays(&mut self, inputs: &[(&str, &Tensor)], record: &OnnxRecord) {
        let inputs: Vec<ArrayDigest> =
            inputs.iter().map(|(name, tensor)| ArrayDigest::of(name, tensor)).collect();
        for (label, field, arrays) in
            [("input", "inputs", &inputs), ("output", "outputs", &record.outputs)]
        {
            for ArrayDigest { name, dtype, shape, hash } in arrays {
                self.scope.row(label, format!("{hash} {dtype}{shape:?} {}", quote_name(name)));
            }
            self.scope.field(field, arrays);
        }
        self.scope.field("mapping", record.mapping);
    }
}

impl OnnxRecord {
    fn compare(&self, model: &OnnxModel, outputs: &[Tensor]) -> Check {
        let found = output_records(model, outputs);
        if let Some((found, _)) =
            found.iter().zip(&self.outputs).find(|(found, recorded)| found != recorded)
        {
            let ArrayDigest { name, dtype, shape, hash } = found;
            return Err(Cause::Output.halt(format_args!(
                "the output {} recomputes as {dtype}{shape:?} with hash {hash}, which is not what the receipt records",
                quote_name(name)
            )));
        }
        if found.len() != self.outputs.len() || hash_of(outputs) != self.hash {
            return Err(
                Cause::Output.halt("its list of outputs, or their hash, is not the model's")
            );
        }
        Ok(())
    }
}
