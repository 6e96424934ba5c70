//! The checks of one receipt, cheapest first.
//!
//! 1. The receipt alone: its input's hash and its counts.
//! 2. Files that need no model: the checkpoint's header, the data's bytes and the delivered model.
//! 3. The model's files, and the prompt or the data as its tokenizer reads them.
//! 4. The replay.

use std::path::Path;
use std::time::Instant;

use isobit_core::{Error, Result, ensure};
use isobit_lm::{Model, ModelFiles, OriginKind, PluginLog};

use crate::escape::printable_error;
use crate::generation::GenerationRecord;
use crate::provenance::describe_origin;
use crate::receipt::Record;
use crate::scope::Scope;
use crate::training::TrainingReplay;
use crate::verdict::{Check, Halt, expect_exact};
use crate::verification::Recomputer;
use crate::{Cause, Receipt, Verdict, Verification, VerifyOptions, describe};

/// The model that a receipt is checked against.
pub(crate) struct ChosenModel {
    pub(crate) model: Model,
    /// Whether the receipt named it, and not the caller.
    pub(crate) is_receipts_choice: bool,
    /// Whether the caller named any adapter that it has.
    pub(crate) is_adapter_given: bool,
}

/// What is left to do after the checks that need no model.
enum Replay<'a> {
    Generation(&'a GenerationRecord),
    Training(Box<TrainingReplay<'a>>),
}

/// A replay in which nothing differed.
struct Replayed {
    steps: usize,
    reaches_end: bool,
    plugins: PluginLog,
}

pub(crate) struct Audit<'a> {
    pub(crate) receipt: &'a Receipt,
    pub(crate) scope: Scope,
    /// Known once a model is loaded.
    pub(crate) recomputer: Option<Recomputer>,
    pub(crate) seconds: f64,
}

impl Receipt {
    /// Recomputes the run with a loaded model. A training run reads `data`, or without that the path that the receipt
    /// names. [`Self::verify_with`] also says what was checked, and [`Self::verify_file`] also finds the model.
    pub fn verify(&self, model: &Model, data: Option<&Path>) -> Result<Verdict> {
        let mut options = VerifyOptions::new();
        if let Record::Training(_) = self.record {
            options.data = data.map(Into::into);
        }
        Ok(self.verify_with(model, &options)?.verdict)
    }

    /// Recomputes the run with a loaded model, so `options` must not say which model to load.
    pub fn verify_with(&self, model: &Model, options: &VerifyOptions) -> Result<Verification> {
        ensure!(
            options.model.is_none() && options.adapter.is_none() && options.context.is_none(),
            "the model is loaded already, so the options cannot name one or set its context"
        );
        self.audit(options, None, || {
            Ok(ChosenModel {
                model: model.clone(),
                is_receipts_choice: false,
                is_adapter_given: true,
            })
        })
    }

    /// Whether the receipt passes the checks that need no other file.
    pub(crate) fn is_consistent(&self) -> bool {
        match &self.record {
            Record::Generation(record) => record.check_alone(&self.provenance).is_ok(),
            Record::Training(record) => record.check_alone(&self.provenance).is_ok(),
            Record::Onnx(record) => record.check_alone(&self.provenance).is_ok(),
        }
    }

    /// Calls `load` only if the receipt passes the checks that need no model.
    pub(crate) fn audit(
        &self,
        options: &VerifyOptions,
        receipt_folder: Option<&Path>,
        load: impl FnOnce() -> Result<ChosenModel>,
    ) -> Result<Verification> {
        self.audit_with(|audit| audit.run(options, receipt_folder, load))
    }

    /// Gives the verdict of `checks`, unless the receipt cannot be verified at all.
    pub(crate) fn audit_with(
        &self,
        checks: impl FnOnce(&mut Audit<'_>) -> Check<Verdict>,
    ) -> Result<Verification> {
        let mut audit =
            Audit { receipt: self, scope: Scope::default(), recomputer: None, seconds: 0.0 };
        let (verdict, scope) = match self
            .unverifiable()
            .map_or_else(|| checks(&mut audit), |verdict| Err(Halt::Verdict(verdict)))
        {
            Ok(verdict) => (verdict, audit.scope),
            Err(Halt::Verdict(verdict)) => (verdict, Scope::default()),
            Err(Halt::Error(error)) => return Err(printable_error(error)),
        };
        Ok(Verification::new(self, verdict, scope, audit.recomputer, audit.seconds))
    }
}

impl Audit<'_> {
    fn run(
        &mut self,
        options: &VerifyOptions,
        receipt_folder: Option<&Path>,
        load: impl FnOnce() -> Result<ChosenModel>,
    ) -> Check<Verdict> {
        let receipt = self.receipt;
        let replay = match &receipt.record {
            Record::Generation(record) => {
                options.expect_none_for_training()?;
                record.check_alone(&receipt.provenance)?;
                Replay::Generation(record)
            }
            Record::Training(record) => {
                let replay =
                    TrainingReplay::prepare(record, &receipt.provenance, options, receipt_folder)?;
                Replay::Training(Box::new(replay))
            }
            Record::Onnx(_) => {
                let error = Error::invalid("the receipt is of an ONNX model");
                return Err(error
                    .with_remedy("use `verify_onnx` or `verify_file`, with the feature `onnx`")
                    .into());
            }
        };

        let chosen = load()?;
        let start = Instant::now();
        let outcome = self.recompute(&replay, &chosen);
        self.seconds = start.elapsed().as_secs_f64();
        let model = &chosen.model;
        expect_exact(&model.bounded_kernels())?;

        match outcome {
            Ok(Replayed { steps, reaches_end, plugins }) => {
                describe::limits(receipt, &plugins, &mut self.scope);
                self.recomputer = Some(Recomputer::new(model.device(), plugins));
                Ok(Verdict::Holds {
                    steps,
                    finished: reaches_end,
                    caveats: self.scope.caveats.clone(),
                })
            }
            Err(Halt::Verdict(mut verdict)) => {
                self.recomputer = Some(Recomputer::new(model.device(), model.plugins()));
                if receipt.may_be_from_first_release() {
                    verdict = verdict.with_misreading(model.config().misread);
                }
                Err(Halt::Verdict(verdict))
            }
            Err(error) => Err(error),
        }
    }

    fn recompute(&mut self, replay: &Replay<'_>, chosen: &ChosenModel) -> Check<Replayed> {
        let model = &chosen.model;
        if let Some(detail) = self.compare_model(chosen)? {
            // A generation is quick to replay, and its first step that differs shows whether the change matters.
            if let Replay::Generation(record) = replay
                && let Err(Halt::Verdict(Verdict::Differs { step: Some(step), .. })) =
                    record.replay(model)
            {
                return Err(Cause::Model.halt_at(step, detail));
            }
            return Err(Cause::Model.halt(detail));
        }
        let needed = self.receipt.activations();
        if model.activations() != needed {
            let problem = format!(
                "the receipt needs a model that is loaded with {} activations",
                needed.name()
            );
            let remedy = "in a program, give `Receipt::activations` to `ModelOptions::activations`";
            return Err(Error::invalid(problem).with_remedy(remedy).into());
        }
        match replay {
            Replay::Generation(record) => {
                let note = record.check_prompt(model, self.receipt.may_be_from_first_release())?;
                let completion = record.replay(model)?;
                record.describe(&completion, note, &mut self.scope)?;
                Ok(Replayed {
                    steps: completion.tokens().len(),
                    reaches_end: completion.stop().is_some(),
                    plugins: model.plugins(),
                })
            }
            Replay::Training(replay) => {
                let trainer = replay.run(model, &mut self.scope)?;
                Ok(Replayed {
                    steps: replay.steps(),
                    reaches_end: replay.reaches_end(),
                    plugins: trainer.audit_trail().plugins,
                })
            }
        }
    }

    /// A sentence on how the model differs from the receipt's. If it does not, the scope says what that shows.
    fn compare_model(&mut self, chosen: &ChosenModel) -> Result<Option<String>> {
        let recorded = self.receipt.provenance.model.to_files();
        let found = ModelFiles::of(&chosen.model)?;
        if let Some(mut detail) =
            recorded.difference(&found, self.receipt.may_be_from_first_release())
        {
            if !chosen.is_receipts_choice {
                detail += &format!(". The receipt names {}", describe_origin(&recorded));
            }
            return Ok(Some(detail));
        }
        // A branch in place of the commit would load too, and would not say which files were meant.
        if chosen.is_receipts_choice
            && recorded.origin() == OriginKind::Hub
            && !recorded.is_from_same_place(&found)
        {
            return Ok(Some(format!("what it names loads as {}", describe_origin(&found))));
        }
        describe::model(&recorded, &found, chosen.is_receipts_choice, &mut self.scope);
        if let (Some(recorded), Some(found)) = (&recorded.adapter, &found.adapter) {
            describe::adapter(recorded, found, chosen.is_adapter_given, &mut self.scope);
        }
        Ok(None)
    }
}
