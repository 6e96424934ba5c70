//! Language models and text encoders. Requests and responses cross as the JSON of `generate --prompts`.

use std::path::PathBuf;
use std::sync::Arc;

use isobit::internal::files::output::OutputFile;
use isobit::models::{
    Batch, Choice, Completion, EmbedOptions, Embedder, Model, Request, SaveOptions, Score, Scorer,
};
use isobit::{Error, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arrays::to_array;
use crate::calls::detached;
use crate::device::Device;
use crate::forks::OnDevice;
use crate::receipts::Receipt;

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct LanguageModel {
    pub(crate) loaded: Arc<OnDevice<Loaded>>,
    #[pyo3(get)]
    context: usize,
    #[pyo3(get)]
    vocabulary: usize,
    #[pyo3(get)]
    stop_tokens: Vec<u32>,
    #[pyo3(get)]
    start_token: Option<u32>,
    #[pyo3(get)]
    end_token: Option<u32>,
}

/// A model, and the KV caches that no thread is using. They spare the next call a prefix that it shares with the last.
pub(crate) struct Loaded {
    pub(crate) model: Model,
    /// With its width.
    batch: Mutex<Option<(usize, Batch)>>,
    scorer: Mutex<Option<Scorer>>,
}

impl Loaded {
    fn take_batch(&self, width: usize) -> Result<Batch> {
        let idle = self.batch.lock().take().filter(|(idle_width, _)| *idle_width == width);
        idle.map_or_else(|| self.model.batch(width), |(_, batch)| Ok(batch))
    }
}

/// A response's JSON, its prompt's note, and its receipt.
type Answer = (String, Option<String>, Option<Receipt>);

fn answer(choice: &Choice, completion: &Completion, wants_receipt: bool) -> Result<Answer> {
    let response = choice.response(completion);
    let receipt =
        wants_receipt.then(|| isobit::models::Receipt::of_request(&choice.request, completion));
    Ok((response.to_json(), response.note, receipt.transpose()?.map(Receipt)))
}

/// The tokens, their log-probabilities, the total, the perplexity, the hash, and whether all are greedy; and any note.
type Scored = ((Vec<u32>, Vec<f32>, f64, Option<f64>, String, bool), Option<String>);

impl LanguageModel {
    pub(crate) fn of<T>(model: Model, device: &OnDevice<T>) -> Self {
        let tokenizer = model.tokenizer();
        let start =
            tokenizer.named_tokens().get("bos_token").and_then(|text| tokenizer.encode(text).ok());
        Self {
            context: model.context(),
            vocabulary: model.vocabulary(),
            stop_tokens: model.stop_tokens().into(),
            start_token: start.filter(|ids| ids.len() == 1).map(|ids| ids[0]),
            end_token: model.end_token(),
            loaded: Arc::new(device.with(Loaded {
                model,
                batch: Mutex::default(),
                scorer: Mutex::default(),
            })),
        }
    }

    fn with_model<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Model) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || work(&self.loaded.get()?.model))
    }

    fn with_scorer(
        &self,
        py: Python<'_>,
        stride: Option<usize>,
        work: impl FnOnce(&mut Scorer) -> Result<Score> + Send,
    ) -> PyResult<Scored> {
        detached(py, || {
            let loaded = self.loaded.get()?;
            let scorer = loaded.scorer.lock().take().unwrap_or_else(|| loaded.model.scorer());
            let mut scorer = scorer.stride(stride.unwrap_or(self.context.div_ceil(2)))?;
            let score = work(&mut scorer)?;
            let note = scorer.note(score.tokens.len());
            *loaded.scorer.lock() = Some(scorer);
            if score.logprobs.is_empty() {
                return Err(Error::invalid(
                    "the text has no token to score, since a first token has nothing before it",
                ));
            }
            let total = score.total();
            let hash = score.hash()?.to_string();
            let Score { tokens, logprobs, is_greedy, .. } = score;
            Ok(((tokens, logprobs, total.logprob, total.perplexity(), hash, is_greedy), note))
        })
    }
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn new(
        py: Python<'_>,
        name: PathBuf,
        device: &Device,
        context: Option<usize>,
        activations: &str,
        cache_bytes: Option<u64>,
        lora_adapter: Option<PathBuf>,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut options = device.model_options(context).activations(activations.parse()?);
            if let Some(bytes) = cache_bytes {
                options = options.cache_bytes(bytes);
            }
            if let Some(folder) = lora_adapter {
                options = options.lora_adapter(folder);
            }
            Ok(Self::of(Model::load_with(name, device.device.get()?, &options)?, &device.device))
        })
    }

    fn respond(
        &self,
        py: Python<'_>,
        requests: Vec<String>,
        width: usize,
        wants_receipts: bool,
    ) -> PyResult<Vec<Answer>> {
        detached(py, || {
            let loaded = self.loaded.get()?;
            let mut batch = loaded.take_batch(width)?;
            let revision = loaded.model.revision();
            let read = |(number, json): (usize, &String)| {
                Request::from_json(json)
                    .map_err(|error| Batch::about_request(error, number, requests.len()))
            };
            let requests = requests.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
            let answers = batch.respond(&requests, |choice, completion| {
                answer(choice, completion, wants_receipts)
            })?;
            loaded.model.expect_revision(revision)?;
            *loaded.batch.lock() = Some((width, batch));
            Ok(answers)
        })
    }

    fn stream(&self, py: Python<'_>, request: &str, wants_receipt: bool) -> PyResult<Stream> {
        detached(py, || {
            let revision = self.loaded.get()?.model.revision();
            let mut batch = self.loaded.get()?.take_batch(1)?;
            let choice = batch.add_request(&Request::from_json(request)?, true)?.swap_remove(0);
            let batch = self.loaded.with(Mutex::new(Some(batch)));
            Ok(Stream { loaded: self.loaded.clone(), batch, choice, wants_receipt, revision })
        })
    }

    fn score_text(
        &self,
        py: Python<'_>,
        prompt: &str,
        text: &str,
        stride: Option<usize>,
    ) -> PyResult<Scored> {
        self.with_scorer(py, stride, |scorer| scorer.continuation(prompt, text))
    }

    fn score_tokens(
        &self,
        py: Python<'_>,
        tokens: Vec<u32>,
        first: usize,
        stride: Option<usize>,
    ) -> PyResult<Scored> {
        self.with_scorer(py, stride, |scorer| scorer.tokens(tokens, first))
    }

    fn logits<'py>(&self, py: Python<'py>, tokens: Vec<u32>) -> PyResult<Bound<'py, PyAny>> {
        to_array(py, &self.with_model(py, |model| model.logits(&tokens, usize::MAX))?)
    }

    fn encode(&self, py: Python<'_>, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        self.with_model(py, |model| {
            if add_special_tokens { model.encode(text) } else { model.tokenizer().encode(text) }
        })
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        self.with_model(py, |model| model.decode(&tokens))
    }

    /// The text and the ids of a request's prompt.
    fn prompt(&self, py: Python<'_>, request: &str) -> PyResult<(String, Vec<u32>)> {
        let prompt = self.with_model(py, |model| Request::from_json(request)?.encode(model))?;
        Ok((prompt.text, prompt.tokens))
    }

    fn save(
        &self,
        py: Python<'_>,
        folder: PathBuf,
        dtype: &str,
        merge: bool,
        overwrite: bool,
    ) -> PyResult<()> {
        self.with_model(py, |model| {
            model.save_with(
                folder,
                &SaveOptions::new().dtype(dtype.parse()?).merge(merge).overwrite(overwrite),
            )
        })
    }
}

#[pyfunction]
pub(crate) fn expect_adapter(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    detached(py, || isobit::internal::files::folder::expect_adapter(&path))
}

/// Where an output goes, unless that would replace a checkpoint or part of a model.
#[pyfunction]
pub(crate) fn output_file(py: Python<'_>, path: PathBuf) -> PyResult<std::ffi::OsString> {
    detached(py, || Ok(OutputFile::new(&path)?.path().into()))
}

/// One answer, token by token.
#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Stream {
    loaded: Arc<OnDevice<Loaded>>,
    /// `None` after the end or an error.
    batch: OnDevice<Mutex<Option<Batch>>>,
    choice: Choice,
    wants_receipt: bool,
    /// That of the weights when it began.
    revision: u64,
}

/// A token's id, its text, its log-probability, and the likeliest tokens in its place.
type Token = (u32, String, f32, Vec<(u32, f32)>);

#[pymethods]
impl Stream {
    /// The next token, or after the last, the answer.
    fn advance(&self, py: Python<'_>) -> PyResult<(Option<Token>, Option<Answer>)> {
        detached(py, || {
            let has_ended = || Error::invalid("the stream has ended with an error");
            let mut slot = self.batch.get()?.lock();
            let mut batch = slot.take().ok_or_else(has_ended)?;
            if self.loaded.get()?.model.revision() != self.revision {
                return Err(Error::invalid(
                    "the model's weights changed during the stream; finish it before a step",
                ));
            }
            if let Some((_, token)) = batch.next() {
                let token = token?;
                *slot = Some(batch);
                let top = token.top_logprobs.iter().map(|top| (top.id, top.logprob)).collect();
                return Ok((Some((token.id, token.text, token.logprob, top)), None));
            }
            let completion = batch.remove(self.choice.number).ok_or_else(has_ended)?;
            *self.loaded.get()?.batch.lock() = Some((1, batch));
            Ok((None, Some(answer(&self.choice, &completion, self.wants_receipt)?)))
        })
    }
}

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Encoder {
    embedder: OnDevice<Embedder>,
    #[pyo3(get)]
    context: usize,
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(
        py: Python<'_>,
        name: PathBuf,
        device: &Device,
        context: Option<usize>,
        activations: &str,
    ) -> PyResult<Self> {
        detached(py, || {
            let options = device.model_options(context).activations(activations.parse()?);
            let embedder = Embedder::load_with(name, device.device.get()?, &options)?;
            Ok(Self { context: embedder.max_tokens(), embedder: device.device.with(embedder) })
        })
    }

    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        truncate: bool,
        prompt_name: Option<String>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut options = EmbedOptions::new().truncate(truncate);
        if let Some(name) = prompt_name {
            options = options.prompt_name(name);
        }
        to_array(py, &detached(py, || self.embedder.get()?.embed(&texts, &options))?)
    }
}
