//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use isobit::energy::{Detail, Recording};
use isobit::{Device, Result};
use parking_lot::Mutex;

use crate::app::{App, Language};
use crate::error::ApiResult;

pub(crate) struct Metrics {
    /// By status.
    responses: Mutex<BTreeMap<u16, u64>>,
    energy: Option<Mutex<EnergyTotals>>,
}

struct EnergyTotals {
    device: Device,
    /// Since the last scrape.
    recording: Recording,
    /// By source, since a span that is too short for the meter is estimated.
    joules: BTreeMap<String, f64>,
}

impl Metrics {
    pub(crate) fn new(metered: Option<Device>) -> Result<Self> {
        let mut energy = None;
        if let Some(device) = metered {
            let recording = device.record(Detail::Totals)?;
            energy = Some(Mutex::new(EnergyTotals { device, recording, joules: BTreeMap::new() }));
        }
        Ok(Self { responses: Mutex::default(), energy })
    }

    pub(crate) fn count_response(&self, status: StatusCode) {
        *self.responses.lock().entry(status.as_u16()).or_default() += 1;
    }
}

impl EnergyTotals {
    fn update(&mut self) -> Result<()> {
        let next = self.device.record(Detail::Totals)?;
        let total = std::mem::replace(&mut self.recording, next).finish().energy.total;
        *self.joules.entry(total.source().to_string()).or_default() += total.value();
        Ok(())
    }
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// A name that ends in `_total` is a counter's.
    fn family(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP isobit_{name} {help}\n# TYPE isobit_{name} {kind}\n");
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help);
        self.0 += &format!("isobit_{name} {value}\n");
    }

    fn labelled(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: &BTreeMap<impl Display, impl Display>,
    ) {
        self.family(name, help);
        for (key, value) in values {
            self.0 += &format!("isobit_{name}{{{label}=\"{key}\"}} {value}\n");
        }
    }

    fn scheduler(&mut self, language: &Language) {
        let report = language.scheduler.report();
        let batch = report.batch;
        self.one("answers_running", "Answers that hold pages.", batch.running);
        self.one(
            "answers_waiting",
            "Answers that wait for their turn or for pages.",
            batch.waiting,
        );
        self.one("answers_cancelled_total", "Answers whose client left.", report.cancelled);
        self.one(
            "preemptions_total",
            "Times that an answer gave up its pages and waited.",
            batch.preemptions,
        );
        self.one("cache_pages", "Pages that the KV cache can hold.", batch.pages);
        self.one("cache_pages_in_use", "Pages of running answers.", batch.pages_in_use);
        self.one("cache_pages_idle", "Pages that are kept for their prefix.", batch.pages_idle);
        self.one(
            "cache_evictions_total",
            "Idle pages that were taken for other tokens.",
            batch.evictions,
        );
        self.one("steps_total", "Steps of the model.", batch.steps);
        self.one(
            "tokens_read_total",
            "Tokens that went through the model, in prefill or decoding.",
            batch.tokens_read,
        );
        self.one(
            "tokens_reused_total",
            "Tokens that were found in the KV cache instead.",
            batch.tokens_reused,
        );
        self.one("tokens_generated_total", "Tokens that were generated.", batch.tokens_generated);
        self.one("first_tokens_total", "Answers that have had a token.", report.first_tokens);
        let seconds = report.first_token_time.as_secs_f64();
        self.one("first_token_seconds_total", "The time that those waited for it.", seconds);
        self.one(
            "compilations_total",
            "Programs that the language model has compiled.",
            language.model.compilations(),
        );
    }
}

pub(crate) async fn handle(State(app): State<Arc<App>>) -> ApiResult<Response> {
    let mut text = Exposition::default();
    text.labelled(
        "responses_total",
        "Responses, by their HTTP status.",
        "status",
        &app.metrics.responses.lock(),
    );
    if let Some(language) = &app.language {
        text.scheduler(language);
    }
    if let Some(energy) = &app.metrics.energy {
        let mut energy = energy.lock();
        energy.update()?;
        text.labelled(
            "energy_joules_total",
            "The device's energy, measured or estimated.",
            "source",
            &energy.joules,
        );
    }
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.0).into_response())
}
