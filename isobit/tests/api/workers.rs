//! Sharing steps among workers, which are threads here.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use isobit::models::{Lora, Model};
use isobit::train::{Clip, Optimizer, Run, RunOptions, TrainOptions, Trainer, Workers};
use isobit::{Device, DeviceOptions, Error, Reason, Result};

use crate::training::{batch, train};
use crate::{assert_error, cpu, uniform};

struct Channels {
    rank: usize,
    senders: Vec<Sender<Vec<u8>>>,
    receivers: Mutex<Vec<Receiver<Vec<u8>>>>,
    sent_bytes: AtomicUsize,
}

impl Workers for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.senders.len()
    }

    fn host(&self) -> String {
        format!("host-{}", self.rank)
    }

    fn exchange(&self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()> {
        for (sender, message) in self.senders.iter().zip(outgoing) {
            self.sent_bytes.fetch_add(message.len(), Ordering::Relaxed);
            let _ = sender.send(message.to_vec());
        }
        for (receiver, message) in self.receivers.lock().unwrap().iter().zip(incoming) {
            message.copy_from_slice(
                &receiver.recv().map_err(|_| Error::invalid("a worker has gone"))?,
            );
        }
        Ok(())
    }
}

/// Runs `work` on each of `count` workers, and gives their results by rank.
fn together<T: Send>(count: usize, work: impl Fn(usize, Arc<Channels>) -> T + Sync) -> Vec<T> {
    let mut senders = vec![Vec::new(); count];
    let mut receivers = Vec::new();
    for _ in 0..count {
        let (ends, own): (Vec<_>, Vec<_>) = (0..count).map(|_| channel()).unzip();
        senders.iter_mut().zip(ends).for_each(|(senders, end)| senders.push(end));
        receivers.push(own);
    }
    std::thread::scope(|scope| {
        let work = &work;
        let mut threads = Vec::new();
        for (rank, (senders, receivers)) in senders.into_iter().zip(receivers).enumerate() {
            let link = Arc::new(Channels {
                rank,
                senders,
                receivers: receivers.into(),
                sent_bytes: 0.into(),
            });
            threads.push(scope.spawn(move || work(rank, link)));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn one_thread() -> Device {
    Device::open_with("cpu", &DeviceOptions::new().with("threads", 1)).unwrap()
}

fn tiny() -> Model {
    Model::load("random:tiny", &one_thread()).unwrap()
}

const LENGTHS: [usize; 7] = [9, 2, 7, 9, 4, 9, 3];

fn options() -> TrainOptions {
    TrainOptions::new().batch(8).tokens(8).optimizer(Optimizer::adamw(1e-3).clip(Clip::Auto))
}

#[test]
fn any_number_of_workers_with_any_shares_gives_the_bits_of_one() -> Result<()> {
    for options in [options(), options().lora(Lora::new(2))] {
        let expected = train(&tiny(), &options, 3, &LENGTHS)?;
        for count in [1, 2, 3, 5, 9] {
            let results = together(count, |rank, workers| {
                let device = if rank == 2 { Device::open("reference")? } else { one_thread() };
                let options = options
                    .clone()
                    .workers(workers)
                    .group([1, 8, 2][rank % 3])
                    .recompute(rank == 1);
                train(&Model::load("random:tiny", &device)?, &options, 3, &LENGTHS)
            });
            assert!(
                results.iter().all(|result| result.as_ref() == Ok(&expected)),
                "{count}: {results:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn workers_that_differ_at_the_start_are_all_told_which_and_in_what() {
    let refusals = |odd: fn(TrainOptions) -> TrainOptions, model: &str, words: &str| {
        for result in together(3, |rank, workers| {
            let options = options().lora(Lora::new(2)).workers(workers);
            let (options, name) =
                if rank == 1 { (odd(options), model) } else { (options, "random:tiny") };
            Trainer::new(&Model::load(name, &one_thread())?, &options)
        }) {
            assert_error(result, words);
        }
    };
    refusals(|options| options.batch(7), "random:tiny", "setting `batch`: worker 1 (host-1, cpu");
    refusals(|options| options, "random:tiny:q8_0", "differ in the model: worker 1");
    refusals(|options| options.tokens(0), "random:tiny", "1 or more tokens");
}

#[test]
fn another_batch_is_refused_by_all_and_changes_nothing() -> Result<()> {
    let expected = train(&tiny(), &options(), 1, &LENGTHS)?.0;
    for hash in together(2, |rank, workers| {
        let model = tiny();
        let mut trainer = Trainer::new(&model, &options().workers(workers))?;
        assert_error(trainer.step(&batch(&model, 0, &LENGTHS[..rank])), "differ in the batch");
        assert_error(trainer.step(&[]), "the batch has 0 sequences");
        trainer.step(&batch(&model, 0, &LENGTHS))?;
        trainer.hash()
    }) {
        assert_eq!(hash?, expected);
    }
    Ok(())
}

#[test]
fn a_step_sends_the_bytes_that_the_manual_says() -> Result<()> {
    for ratio in together(4, |_, workers| -> Result<f64> {
        let model = tiny();
        let mut trainer = Trainer::new(&model, &options().workers(workers.clone()))?;
        let before = workers.sent_bytes.load(Ordering::Relaxed);
        trainer.step(&batch(&model, 0, &[9; 8]))?;
        let expected = (2 + 1) * (4 * model.parameter_count()?) * 3 / 4;
        Ok((workers.sent_bytes.load(Ordering::Relaxed) - before) as f64 / expected as f64)
    }) {
        assert!((1.0..1.01).contains(&ratio?));
    }
    Ok(())
}

#[test]
fn every_worker_knows_that_an_earlier_run_is_being_kept() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data.txt");
    std::fs::write(&data, "The quick brown fox").unwrap();
    let options =
        RunOptions::new(&data, folder.path().join("run"), 1).model("random:tiny").tokens(8);
    Run::train(&options, &cpu())?;
    let keeps = together(2, |_, workers| {
        Ok(Run::open(&options.clone().overwrite(true).workers(workers), &one_thread())?
            .keeps_earlier_run())
    });
    assert_eq!(keeps, [Ok::<_, Error>(true), Ok(true)]);
    Ok(())
}

#[test]
fn a_faulty_worker_is_named() {
    let named = |steps_before: u32, tensor: &'static str, words: &str| {
        for error in together(3, |rank, workers| -> Result<()> {
            let model = tiny();
            let mut trainer = Trainer::new(&model, &options().workers(workers))?;
            for step in 0..60 {
                if step == steps_before && rank == 1 {
                    let shape = trainer.state().ty(tensor)?.shape().to_vec();
                    trainer.state().set(tensor, &uniform(0, &shape, 1.0))?;
                }
                trainer.step(&batch(&model, step, &[3, 3]))?;
            }
            Ok(())
        }) {
            assert_eq!(error.as_ref().unwrap_err().reason(), Some(&Reason::WrongResults));
            assert_error(error, words);
        }
    };
    named(
        0,
        "model.norm.weight",
        "gradient of one sequence at step 1, so one is faulty: worker 1 (host-1",
    );
    named(
        7,
        "optimizer.m.model.norm.weight",
        "state after step 50, so one is faulty: worker 1 (host-1",
    );
}

#[test]
fn a_run_that_loses_a_worker_resumes_on_another_number_to_the_same_files() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data.txt");
    std::fs::write(&data, "The quick brown fox jumps over the lazy dog. ".repeat(3)).unwrap();
    let options = |name: &str| {
        RunOptions::new(&data, folder.path().join(name), 9)
            .model("random:tiny")
            .batch(5)
            .tokens(8)
            .checkpoint_every(3)
            .validation(&data)
            .validate_every(2)
            .stats(folder.path().join(name).join("log"))
    };
    let expected = Run::train(&options("alone"), &cpu())?;

    let results = together(3, |rank, workers| -> Result<()> {
        let mut run = Run::open(&options("shared").workers(workers), &one_thread())?;
        while run.step()?.is_some_and(|report| rank != 2 || report.step < 5) {}
        Ok(())
    });
    assert_error(results[0].clone(), "a worker has gone");
    for summary in together(2, |_, workers| {
        Run::train(&options("shared").resume().workers(workers), &one_thread())
    }) {
        let summary = summary?;
        assert_eq!((summary.hash, &summary.validation), (expected.hash, &expected.validation));
    }
    for file in ["checkpoint.isobit", "model.safetensors", "log"] {
        let read = |name: &str| std::fs::read(folder.path().join(name).join(file)).unwrap();
        assert!(read("alone") == read("shared"), "{file}");
    }
    Ok(())
}
