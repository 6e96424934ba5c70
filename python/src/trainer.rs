//! Trainers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use isobit::models::Lora;
use isobit::train::{Checkpoint, Clip, Forward, Optimizer, Sequence, TrainOptions};
use isobit::{Error, Result, Value};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::calls::{call_back, detached};
use crate::device::Device;
use crate::forks::OnDevice;
use crate::graph::{Graph, Node};
use crate::model::LanguageModel;

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Trainer(OnDevice<Mutex<isobit::train::Trainer>>);

/// The fields of `isobit.AdamW` or `isobit.SGD`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OptimizerSettings {
    lr: f32,
    weight_decay: f32,
    warmup: u32,
    cosine: Option<u32>,
    clip: Option<ClipSetting>,
    #[pyo3(default)]
    betas: Option<[f32; 2]>,
    #[pyo3(default)]
    eps: f32,
    #[pyo3(default)]
    momentum: f32,
}

#[derive(FromPyObject)]
enum ClipSetting {
    Norm(f32),
    Word(String),
}

impl OptimizerSettings {
    fn optimizer(self) -> Result<Optimizer> {
        let mut optimizer = match self.betas {
            Some([first, second]) => Optimizer::adamw(self.lr).betas(first, second).eps(self.eps),
            None => Optimizer::sgd(self.lr).momentum(self.momentum),
        };
        if let Some(end) = self.cosine {
            optimizer = optimizer.cosine(end, 0.0);
        }
        let clip = match self.clip {
            None => Clip::None,
            Some(ClipSetting::Norm(norm)) => Clip::Norm(norm),
            Some(ClipSetting::Word(word)) if word == "auto" => Clip::Auto,
            Some(ClipSetting::Word(word)) => {
                return Err(Error::invalid(format!(
                    "`clip` is a norm, \"auto\" or None, not {word:?}"
                )));
            }
        };
        Ok(optimizer.weight_decay(self.weight_decay).warmup(self.warmup).clip(clip))
    }
}

#[derive(FromPyObject)]
enum Loss {
    /// The clip range, below and above.
    Clipped(f32, f32),
    /// A function of a graph and the values that have these names.
    Custom(Py<PyAny>, Vec<String>),
}

/// The fields of `isobit.Lora`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct LoraSettings {
    rank: usize,
    alpha: Option<f32>,
    targets: Vec<String>,
    seed: u64,
}

impl LoraSettings {
    fn lora(self) -> Lora {
        let lora = Lora::new(self.rank).targets(self.targets).seed(self.seed);
        match self.alpha {
            Some(alpha) => lora.alpha(alpha),
            None => lora,
        }
    }
}

/// How steps are run, which changes no bit.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Execution {
    group: Option<usize>,
    recompute: bool,
    has_workers: bool,
}

fn with_loss(
    mut options: TrainOptions,
    execution: Execution,
    loss: Option<Loss>,
) -> Result<TrainOptions> {
    options = options.recompute(execution.recompute);
    if let Some(sequences) = execution.group {
        options = options.group(sequences);
    }
    if execution.has_workers {
        options = options.workers(crate::workers::connect()?);
    }
    match loss {
        None => Ok(options),
        Some(Loss::Clipped(low, high)) => options.clipped_policy_gradient(low, high),
        Some(Loss::Custom(function, names)) => {
            Ok(options.loss(move |g, forward| build_loss(g, forward, &function, &names)))
        }
    }
}

/// Lends the step's graph to a Python function.
fn build_loss(
    g: &mut isobit::Graph,
    forward: &mut Forward<'_>,
    function: &Py<PyAny>,
    names: &[String],
) -> Result<Value> {
    let mut values = Vec::new();
    for name in names {
        values.push(match name.as_str() {
            "tokens" => forward.tokens,
            "targets" => forward.targets,
            "mask" => forward.mask,
            "logits" => forward.logits,
            "logprobs" => forward.logprobs,
            attached => forward.values(g, attached)?,
        });
    }
    call_back(|py| {
        let graph = Graph(std::mem::take(g));
        let nodes =
            values.into_iter().map(|value| graph.node(value)).collect::<PyResult<Vec<_>>>()?;
        let graph = Bound::new(py, graph)?;
        let loss = function.bind(py).call1((&graph, nodes));
        *g = std::mem::take(&mut graph.try_borrow_mut()?.0);
        Ok(loss?.extract::<Node>()?.value)
    })
}

/// The tokens, the mask, the weights and the attached values.
type SequenceParts = (Vec<u32>, Vec<bool>, Vec<f32>, BTreeMap<String, Vec<f32>>);
/// In the order of `isobit.StepReport`'s fields.
type Report = (usize, f32, f32, f32, Vec<Vec<f32>>);

impl Trainer {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut isobit::train::Trainer) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || work(&mut self.0.get()?.lock()))
    }
}

#[pymethods]
impl Trainer {
    /// `shape` is the most sequences in a step, and the most tokens that each predicts.
    #[new]
    fn new(
        py: Python<'_>,
        model: &LanguageModel,
        shape: [usize; 2],
        optimizer: OptimizerSettings,
        lora: Option<LoraSettings>,
        execution: Execution,
        loss: Option<Loss>,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut options = TrainOptions::new()
                .batch(shape[0])
                .tokens(shape[1])
                .optimizer(optimizer.optimizer()?);
            if let Some(lora) = lora {
                options = options.lora(lora.lora());
            }
            let trainer = isobit::train::Trainer::new(
                &model.loaded.get()?.model,
                &with_loss(options, execution, loss)?,
            )?;
            Ok(Self(model.loaded.with(Mutex::new(trainer))))
        })
    }

    #[staticmethod]
    fn resume(
        py: Python<'_>,
        path: PathBuf,
        device: &Device,
        context: Option<usize>,
        base_model: Option<PathBuf>,
        execution: Execution,
        loss: Option<Loss>,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut checkpoint = Checkpoint::open(path)?;
            if let Some(name) = base_model {
                checkpoint = checkpoint.base_model(name);
            }
            let options = with_loss(checkpoint.options(), execution, loss)?;
            let model_options = device.model_options(context);
            let trainer = isobit::train::Trainer::resume(
                &checkpoint,
                device.device.get()?,
                &model_options,
                &options,
            )?;
            Ok(Self(device.device.with(Mutex::new(trainer))))
        })
    }

    fn model(&self, py: Python<'_>) -> PyResult<LanguageModel> {
        self.with(py, |trainer| Ok(LanguageModel::of(trainer.model().clone(), &self.0)))
    }

    fn step(&self, py: Python<'_>, batch: Vec<SequenceParts>) -> PyResult<Report> {
        let sequence = |(tokens, mask, weights, values): SequenceParts| {
            let sequence = Sequence::new(tokens).masked(mask).weights(weights);
            values
                .into_iter()
                .fold(sequence, |sequence, (name, values)| sequence.values(&name, values))
        };
        let batch: Vec<Sequence> = batch.into_iter().map(sequence).collect();
        let report = self.with(py, |trainer| trainer.step(&batch))?;
        Ok((report.step, report.loss, report.rate, report.gradient_norm, report.logprobs))
    }

    fn losses(&self, py: Python<'_>) -> PyResult<Vec<f32>> {
        self.with(py, |trainer| Ok(trainer.losses().into()))
    }

    fn hash(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |trainer| Ok(trainer.hash()?.to_string()))
    }

    fn check_workers(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |trainer| trainer.check_workers())
    }

    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<String> {
        self.with(py, |trainer| Ok(trainer.save_checkpoint(path, &[])?.to_string()))
    }

    fn unapplied_settings(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |trainer| Ok(trainer.model().unapplied_adapter_settings()))
    }
}
