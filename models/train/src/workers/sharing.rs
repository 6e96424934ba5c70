//! What a trainer does to join the other workers, and to share a step with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use isobit_core::{Error, Hasher, Result, ensure};
use isobit_lm::{ModelFiles, PluginLog};
use serde::{Deserialize, Serialize};

use super::sum::{GradientRows, OrderedSum};
use super::{Facts, Peers, Workers};
use crate::checkpoint::settings_by_name;
use crate::memory::{MemoryNeed, is_on_host};
use crate::programs::{SequenceResult, StepPrograms, scored_tokens};
use crate::{Sequence, TrainOptions, Trainer};

/// The steps between two checks for a faulty worker.
const CHECK_INTERVAL: usize = 50;
const JOINING: &str = "starting";

/// What a worker tells the others of itself.
#[derive(Serialize, Deserialize)]
struct Introduction {
    host: String,
    device: String,
    /// What the worker will take of its host's memory.
    need: Option<MemoryNeed>,
    group: usize,
    bounded_kernels: BTreeSet<String>,
    plugins: PluginLog,
}

impl Peers {
    /// Meets the other workers. It is an error for all if any has failed to get ready.
    pub(crate) fn meet<T>(workers: &Arc<dyn Workers>, ready: Result<T>) -> Result<(Self, T)> {
        let peers = Self::new(workers.clone())?;
        let value = peers.share_outcome(JOINING, ready)?;
        Ok((peers, value))
    }
}

impl Trainer {
    /// Joins any workers that `options` has.
    pub(crate) fn join(built: Result<Self>, options: &TrainOptions) -> Result<Self> {
        let Some(workers) = &options.workers else { return built };
        let (peers, mut trainer) = Peers::meet(workers, built)?;
        trainer.join_peers(peers, Facts::new())?;
        Ok(trainer)
    }

    /// Checks that all the workers have the same model, settings and state, and the same `facts`.
    pub(crate) fn join_peers(&mut self, mut peers: Peers, mut facts: Facts) -> Result<()> {
        // Another release may introduce itself in another form.
        peers.expect_same_input(Facts::from([(
            "release".into(),
            env!("CARGO_PKG_VERSION").into(),
        )]))?;
        let own = Introduction {
            host: peers.workers.host(),
            device: self.model().device().to_string(),
            need: is_on_host(self.model()).then_some(self.programs.need),
            group: self.programs.group,
            bounded_kernels: self.programs.bounded_kernels.clone(),
            plugins: self.programs.plugins.clone(),
        };
        let introductions = peers.gather(JOINING, &serde_json::to_vec(&own).unwrap_or_default())?;
        let mut needs = Vec::new();
        for (rank, json) in introductions.iter().enumerate() {
            let other: Introduction = serde_json::from_slice(json)
                .map_err(|error| Error::invalid(format!("worker {rank}: {error}")))?;
            ensure!(other.group > 0, "worker {rank} runs no sequences");
            peers.names[rank] = format!("{}, {}", other.host, other.device);
            needs.extend(other.need.filter(|_| other.host == own.host));
            peers.groups.push(other.group);
            self.programs.bounded_kernels.extend(other.bounded_kernels);
            self.programs.plugins.merge(&other.plugins);
        }

        peers.share_outcome(JOINING, self.expect_room_for(&needs))?;

        // The numbers put a cause before its effects.
        facts.insert("1 model".into(), self.model_identity());
        for (name, value) in settings_by_name(self.options(), self.options().has_custom_loss())? {
            facts.insert(format!("3 setting `{name}`"), value.to_string());
        }
        facts.insert("4 steps so far".into(), self.losses.len().to_string());
        facts.insert("5 weights or the optimiser's state".into(), self.hash()?.to_string());
        peers.expect_same_input(facts)?;
        self.peers = Some(peers);
        Ok(())
    }

    /// An error unless this machine has memory for all its workers' `needs` together.
    fn expect_room_for(&self, needs: &[MemoryNeed]) -> Result<()> {
        let model = self.model();
        if needs.len() < 2 || !is_on_host(model) {
            return Ok(());
        }
        let need = needs.iter().copied().fold(MemoryNeed::default(), MemoryNeed::plus);
        need.expect_fits(
            model.device().free_memory(),
            self.options(),
            self.programs.group,
            model.has_adapter(),
        )
        .map_err(|error| error.about(format_args!("with {} workers on one machine", needs.len())))
    }

    /// A hash of what the state's hash does not cover: the documents, and any frozen weights.
    fn model_identity(&self) -> String {
        let model = self.model();
        let mut hasher = Hasher::default();
        let config = model.documents().get(isobit_formats::folder::CONFIG);
        for text in config
            .into_iter()
            .chain(model.adapter_documents().into_iter().flat_map(|all| all.values()))
        {
            hasher.text(text);
        }
        if let Ok(base) = ModelFiles::of_base(model) {
            hasher.text(if base.files.is_empty() { &base.name } else { "" });
            for (name, hash) in &base.files {
                hasher.text(name).text(hash);
            }
        }
        hasher.finish().to_string()
    }

    /// With [workers](TrainOptions::workers), compares the [hashes](Self::hash) of their states, and names any that
    /// differs. Every worker must call it. Steps do so now and then, and a [`Run`](crate::Run) before each checkpoint.
    pub fn check_workers(&self) -> Result<()> {
        let Some(peers) = &self.peers else { return Ok(()) };
        let what = format!(
            "hash of the weights and the optimiser's state after step {}",
            self.losses.len()
        );
        peers.expect_same_result(&what, self.hash()?.to_string())
    }

    /// Leaves the whole batch's gradients in the state, and gives every sequence's result.
    pub(crate) fn share_step(&mut self, batch: &[Sequence]) -> Result<Vec<SequenceResult>> {
        let steps = self.losses.len();
        let is_check_due = steps > 0 && steps.is_multiple_of(CHECK_INTERVAL);
        if is_check_due {
            self.check_workers()?;
        }
        let names = self.model().parameter_names();
        let programs = &mut self.programs;
        let Some(peers) = &mut self.peers else { return programs.accumulate(batch) };
        // Bounded kernels differ from each other without any fault.
        if (is_check_due || !peers.is_cross_checked) && programs.bounded_kernels.is_empty() {
            peers.is_out_of_step = true;
            programs.run_group(&batch[..1], scored_tokens(batch))?;
            let hash = GradientRows::new(programs.state(), &names)?.hash_first()?;
            peers.is_out_of_step = false;
            // A wrong gradient would reach every worker's state alike, so only computing one twice can show it.
            peers.expect_same_result(
                &format!("gradient of one sequence at step {}", steps + 1),
                hash.to_string(),
            )?;
            peers.is_cross_checked = true;
        }
        peers.is_out_of_step = true;
        let results = peers.add_gradients(programs, &names, batch)?;
        peers.is_out_of_step = false;
        Ok(results)
    }
}

impl Peers {
    /// In each round, the workers take the next sequences in order of rank, each as many as its group has.
    fn add_gradients(
        &mut self,
        programs: &mut StepPrograms,
        names: &[String],
        batch: &[Sequence],
    ) -> Result<Vec<SequenceResult>> {
        let scored = scored_tokens(batch);
        let state = programs.state().clone();
        let rows = GradientRows::new(&state, names)?;
        let mut sum =
            OrderedSum::new(&*self.workers, rows, self.groups.iter().sum(), &mut self.totals);
        let mut owners = Vec::new();
        let mut own_results = Vec::new();
        while owners.len() < batch.len() {
            let mut counts = Vec::new();
            for (rank, &group) in self.groups.iter().enumerate() {
                let sequences = &batch[owners.len()..batch.len().min(owners.len() + group)];
                if rank == self.workers.rank() && !sequences.is_empty() {
                    for result in programs.run_group(sequences, scored)? {
                        own_results.push(result.loss);
                        own_results.extend(result.logprobs);
                    }
                }
                counts.push(sequences.len());
                owners.resize(owners.len() + sequences.len(), rank);
            }
            sum.add_round(&counts)?;
        }
        sum.share_totals()?;

        let messages = self.gather_in_step("sharing losses", bytemuck::cast_slice(&own_results))?;
        let mut floats: Vec<_> = messages
            .iter()
            .map(|bytes| bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)))
            .collect();
        let mut results = Vec::new();
        for (sequence, owner) in batch.iter().zip(owners) {
            let loss = floats[owner].next();
            let logprobs: Vec<f32> = floats[owner].by_ref().take(sequence.mask.len()).collect();
            let Some(loss) = loss.filter(|_| logprobs.len() == sequence.mask.len()) else {
                return Err(Error::invalid(format!(
                    "{} sent too few losses; every worker must be given the same batch",
                    self.describe(&[owner])
                )));
            };
            results.push(SequenceResult { loss, logprobs });
        }
        Ok(results)
    }
}
