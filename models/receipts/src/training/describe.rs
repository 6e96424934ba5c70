//! What the verdict says of a training run that holds.

use std::path::Path;

use isobit_core::Result;
use isobit_formats::folder::{CHECKPOINT, Folder, kept_checkpoint_step};
use isobit_train::Dataset;
use serde_json::json;

use super::stretch::Stretch;
use super::{TrainingReplay, TrainingSettings};
use crate::escape::{clip, quote_name, to_json};
use crate::scope::Scope;

/// The most characters that are shown of a list, such as the steps that have checkpoints.
const MAX_LIST_CHARS: usize = 500;

impl TrainingReplay<'_> {
    /// `other_files` are the delivered ones that were not checked.
    pub(super) fn describe(
        &self,
        data: &Dataset,
        other_files: &[String],
        scope: &mut Scope,
    ) -> Result<()> {
        self.describe_data(data, scope);
        // These are the settings that ran, however the receipt spells them.
        let settings = TrainingSettings::of(&self.train_options, data)?;
        scope.row("settings", to_json(&settings));
        scope.field("settings", settings);
        self.describe_steps(scope);
        self.describe_result(other_files, scope);
        Ok(())
    }

    fn describe_data(&self, data: &Dataset, scope: &mut Scope) {
        let record = self.record;
        let sequences = data.sequence_count();
        let taken = record.steps.len() * record.settings.batch;
        let mut line = quote_name(data.path());
        if data.path() != record.data {
            line += &format!(", which the receipt calls {}", quote_name(&record.data));
        }
        match &record.data_file_hash {
            Some(hash) => line += &format!(", with hash {hash}"),
            None => line += ", by its tokens alone",
        }
        scope
            .row("data", format!("{line}: {sequences} sequences, and the whole run takes {taken}"));
        scope.field(
            "data",
            json!({
                "path": data.path(),
                "recorded_path": record.data,
                "file_hash": record.data_file_hash,
                "sequences": sequences,
                "sequences_taken": taken,
            }),
        );

        for note in data.notes() {
            scope.row("data note", clip(note, MAX_LIST_CHARS));
        }
        scope.field("data_notes", data.notes());
        let mut unused = Vec::new();
        if taken < sequences {
            unused.push(format!("the run took only {taken} of the data's {sequences} sequences"));
        }
        if data.skipped_records() > 0 {
            unused
                .push(format!("{} of the data's records make no sequence", data.skipped_records()));
        }
        if !unused.is_empty() {
            let unused = unused.join(", and ");
            scope.omit(
                "unused_data",
                format!("data that changed no weight, which a forger could change: {unused}"),
            );
            scope.caveat(unused);
        }
    }

    fn describe_steps(&self, scope: &mut Scope) {
        let Stretch { skipped, last, .. } = self.stretch;
        let total = self.record.steps.len();
        scope.steps(skipped + 1, last, total);
        let losses = &self.record.losses;
        scope.row(
            "loss",
            format!(
                "{} at step {}, and {} at step {last}",
                losses[skipped],
                skipped + 1,
                losses[last - 1]
            ),
        );

        let state =
            |step: usize| Some(json!({ "step": step, "hash": self.record.state_hash(step)? }));
        scope.field("start_state", state(skipped));
        scope.field("end_state", state(last));
        for (label, step) in [("start state", skipped), ("end state", last)] {
            if let Some(hash) = self.record.state_hash(step) {
                scope.row(label, format!("after step {step}, hash {hash}"));
            }
        }
        let steps = self.record.checkpoints().iter().map(|checkpoint| checkpoint.step);
        let compared: Vec<usize> = steps.filter(|step| (skipped..=last).contains(step)).collect();
        if !compared.is_empty() {
            let list = to_json(&compared);
            scope.row(
                "states",
                format!("{}, after steps {}", compared.len(), clip(&list, MAX_LIST_CHARS)),
            );
        }
        scope.field("checkpoints", compared);

        if skipped > 0 {
            let detail = format!(
                "steps 1 to {skipped}: the checkpoint may hold any weights, until `--to {skipped}` shows that they \
                 lead to it"
            );
            scope.omit("earlier_steps", detail);
        }
        if last < total {
            scope.omit(
                "later_steps",
                format!("steps {} to {total}, and the finished model", last + 1),
            );
        }
        if self.record.state_hash(last).is_none() {
            scope.omit(
                "end_state",
                format!("the weights after step {last}, which has no checkpoint; stretches join only at checkpoints"),
            );
        }
        if skipped > 0 || last < total {
            scope.caveat(format!("those are only steps {} to {last} of {total}", skipped + 1));
        }
    }

    fn describe_result(&self, other_files: &[String], scope: &mut Scope) {
        let Some(delivery) = &self.delivery else {
            scope.field("result", ());
            scope.omit("result", "no delivered weights were checked; --result DIR checks them");
            scope.caveat("no delivered weights were checked");
            return;
        };
        let root = delivery.root.to_string_lossy();
        let folder = quote_name(&root);
        let is_adapter = Folder::at(delivery.root).is_adapter();
        let files = if is_adapter { "adapter" } else { "weights, config and tokenizer" };
        let rounding = if self.record.result_dtype.is_some() { ", rounded to bf16" } else { "" };
        scope.row("result", format!("{folder} has the {files} that the run ends with{rounding}"));
        scope.field("result", json!({ "folder": root, "other_files": other_files }));

        let is_checkpoint = |name: &&String| {
            let is_named_so =
                *name == CHECKPOINT || kept_checkpoint_step(Path::new(name)).is_some();
            is_named_so && delivery.root.join(name).is_file()
        };
        let (checkpoints, others): (Vec<_>, Vec<_>) = other_files.iter().partition(is_checkpoint);
        if !checkpoints.is_empty() {
            let count = checkpoints.len();
            scope.omit(
                "checkpoints",
                format!("the checkpoints in {folder} ({count}), which a resumed run would trust"),
            );
        }
        if !others.is_empty() {
            let names = to_json(&others);
            let count = others.len();
            scope.omit(
                "other_files",
                format!("other files in {folder} ({count}): {}", clip(&names, MAX_LIST_CHARS)),
            );
            scope.caveat("the result has other files, which were not checked");
        }
    }
}
