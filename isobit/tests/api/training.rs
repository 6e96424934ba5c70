//! Fine-tuning.

use isobit::models::{GenerateOptions, Model};
use isobit::train::{Clip, Optimizer, Sequence, TrainOptions, Trainer};
use isobit::{DType, ErrorKind, Graph, Hash, Ops, Random, Result, Tensor};

use crate::folders::Folder;
use crate::{assert_error, bits, cpu, every_device, prompt};

/// Sequences of these lengths, some of whose tokens are masked.
pub(crate) fn batch(model: &Model, step: u32, lengths: &[usize]) -> Vec<Sequence> {
    let mut random = Random::new(9, step);
    let mut sequence = |len| {
        let tokens: Vec<u32> = (0..len).map(|_| random.below(model.vocabulary()) as u32).collect();
        Sequence::completion(&tokens[..1 + len / 9], &tokens[1 + len / 9..])
    };
    lengths.iter().map(|&len| sequence(len)).collect()
}

pub(crate) fn train(
    model: &Model,
    options: &TrainOptions,
    steps: u32,
    lengths: &[usize],
) -> Result<(Hash, Vec<u32>)> {
    let mut trainer = Trainer::new(model, options)?;
    for step in 0..steps {
        trainer.step(&batch(model, step, lengths))?;
    }
    Ok((trainer.hash()?, bits(trainer.losses())))
}

/// An untied model, and a tied one with biases.
fn models() -> Result<[Model; 2]> {
    let mut folder = Folder::new();
    let settings = folder.add_biases();
    Ok([Model::load("random:tiny", &cpu())?, folder.load(settings)?])
}

#[test]
fn no_grouping_or_padding_of_the_batch_changes_a_bit() -> Result<()> {
    for (model, tokens) in models()?.iter().flat_map(|model| [(model, 100), (model, 256)]) {
        let lengths = [tokens + 1, tokens + 1, 2, tokens / 2 + 3, tokens + 1];
        let options = TrainOptions::new().batch(5).tokens(tokens).optimizer(Optimizer::adamw(1e-3));
        let expected = train(model, &options.clone().group(5), 2, &lengths)?;
        for group in 1..5 {
            assert_eq!(
                train(model, &options.clone().group(group), 2, &lengths)?,
                expected,
                "{tokens}, {group}"
            );
        }
        assert_eq!(
            train(model, &options.batch(6).tokens(tokens + 37).statistics(true), 2, &lengths)?,
            expected
        );
    }
    Ok(())
}

#[test]
fn every_isa_and_thread_count_trains_alike_with_equal_statistics() -> Result<()> {
    let options = TrainOptions::new().batch(2).tokens(7).statistics(true);
    let run = |device| {
        let model = Model::load("random:tiny", &device)?;
        let mut trainer = Trainer::new(&model, &options)?;
        let reports = (0..2).map(|step| trainer.step(&batch(&model, step, &[8, 5])));
        Ok((reports.collect::<Result<Vec<_>>>()?, trainer.hash()?))
    };
    let runs = every_device().into_iter().map(run).collect::<Result<Vec<_>>>()?;
    assert!(runs.iter().all(|run| *run == runs[0]) && runs[0].0[1].statistics.len() == 5);
    Ok(())
}

/// The gradients of one sequence alone, through the public forward graph.
fn gradients_alone(model: &Model, sequence: &Sequence, count: usize) -> Result<Vec<Tensor>> {
    let mut g = Graph::new();
    let len = sequence.mask().len();
    let ids: Vec<i32> = sequence.tokens().iter().map(|&token| token as i32).collect();
    let tokens = g.constant(Tensor::new([1, len], &ids[..len])?);
    let targets = g.constant(Tensor::new([1, len], &ids[1..])?);
    let logits = model.forward(&mut g, tokens)?;
    let logprobs = g.log_prob(logits, targets)?;
    let shares: Vec<f32> =
        sequence.mask().iter().map(|&scored| f32::from(scored) / -(count as f32)).collect();
    let shares = g.constant(Tensor::new([1, len], &shares)?);
    let loss = g.mul_sum(logprobs, shares)?;
    let (names, weights): (Vec<_>, Vec<_>) = model.parameters(&mut g)?.into_iter().unzip();
    for (name, gradient) in names.iter().zip(g.gradients(loss, &weights)?) {
        g.output(name, gradient)?;
    }
    let mut instance = model.device().compile(&g)?.bind(model.weights().unwrap())?;
    instance.step()?;
    instance.outputs()
}

/// Checks a step's gradients against autograd's plain rules, which tile nothing and share no packed weight.
pub(crate) fn assert_gradients_add_in_order(
    model: &Model,
    lengths: &[usize],
    options: TrainOptions,
) -> Result<()> {
    let sequences = batch(model, 0, lengths);
    let count = sequences.iter().flat_map(Sequence::mask).filter(|&&scored| scored).count();
    let alone =
        sequences.iter().map(|s| gradients_alone(model, s, count)).collect::<Result<Vec<_>>>()?;
    // After one step, the momentum is the gradient.
    let options = options.batch(lengths.len()).optimizer(Optimizer::sgd(0.0).momentum(0.5));
    let mut trainer = Trainer::new(model, &options)?;
    trainer.step(&sequences)?;
    for (i, name) in model.weights().unwrap().names().iter().enumerate() {
        let got = trainer.state().get(&format!("optimizer.m.{name}"))?;
        let sum =
            |j: usize| alone.iter().fold(0.0, |sum, own| sum + own[i].values::<f32>().unwrap()[j]);
        let expected: Vec<f32> = (0..got.ty().len()).map(sum).collect();
        assert!(
            bits(got.values()?) == bits(&expected) && expected.iter().any(|&x| x != 0.0),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn a_steps_gradient_is_each_sequences_own_added_in_order() -> Result<()> {
    for model in models()? {
        for recomputes in [false, true] {
            let options = TrainOptions::new().tokens(150).recompute(recomputes);
            assert_gradients_add_in_order(&model.trainable()?, &[140, 9, 77], options)?;
        }
    }
    Ok(())
}

#[test]
fn tiling_the_gradient_of_attention_changes_no_bit() -> Result<()> {
    let [_, model] = models()?;
    let options = TrainOptions::new().tokens(1100).group(2);
    let model = model.trainable()?;
    let plan = Trainer::new(&model, &options)?.program().plan().to_string();
    assert!(
        plan.lines()
            .filter(|line| line.contains("scatter_add") && line.contains("attention"))
            .count()
            >= 6
    );
    assert_gradients_add_in_order(&model, &[1101, 700], options)
}

#[test]
fn a_steps_program_does_not_grow_with_the_batch() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let size = |batch| -> Result<_> {
        let trainer = Trainer::new(&model, &TrainOptions::new().batch(batch).tokens(8).group(2))?;
        let plan = trainer.program().plan();
        Ok((plan.kernels().len(), plan.arena_bytes()))
    };
    assert_eq!(size(2)?, size(4096)?);
    Ok(())
}

#[test]
fn memory_grows_with_the_length_and_recomputing_takes_less() -> Result<()> {
    let model = Folder::new().load(serde_json::json!({ "max_position_embeddings": 8192 }))?;
    let bytes = |model: &Model, tokens, recomputes| -> Result<usize> {
        let options = TrainOptions::new().batch(1).tokens(tokens).recompute(recomputes);
        Ok(Trainer::new(model, &options)?.program().plan().arena_bytes())
    };
    assert!(bytes(&model, 8192, true)? < 4 * bytes(&model, 2048, true)?);
    let tiny = Model::load("random:tiny", &cpu())?;
    assert!(bytes(&tiny, 512, true)? < bytes(&tiny, 512, false)?);
    Ok(())
}

#[test]
fn a_quantile_counts_past_two_to_the_31() -> Result<()> {
    // 129 × 2^24 values. 1/129 of them are 1, and the rest are 0.25.
    let mut g = Graph::new();
    let small = g.input("small", DType::F32, [])?;
    let large = g.input("large", DType::F32, [])?;
    let mut tensors = vec![g.broadcast_to(small, &[4096, 4096])?; 128];
    tensors.push(g.broadcast_to(large, &[4096, 4096])?);
    for (name, q) in [("below", 0.992_248), ("above", 0.992_249)] {
        let quantile = g.quantile(&tensors, q)?;
        g.output(name, quantile)?;
    }
    let inputs = [("small", &Tensor::scalar(0.25)), ("large", &Tensor::scalar(1.0))];
    assert_eq!(cpu().compile(&g)?.run(&inputs)?, [65.0 / 256.0, 1.0].map(Tensor::scalar::<f32>));
    Ok(())
}

#[test]
fn conversations_follow_the_weights_and_a_saved_folder_has_them() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = Trainer::new(
        &model,
        &TrainOptions::new().batch(1).tokens(20).optimizer(Optimizer::adamw(0.01)),
    )?;
    let tokens = prompt(30);
    let options = GenerateOptions::new().max_tokens(4).hash(true);
    let reply = |conversation: &mut isobit::models::Conversation| {
        let mut reply = conversation.complete(&tokens, &options)?;
        reply.text()?;
        Ok::<_, isobit::Error>(reply.hash())
    };
    let mut cached = trainer.model().conversation();
    let before = reply(&mut model.conversation())?;
    assert_eq!(reply(&mut cached)?, before);

    trainer.step(&batch(&model, 0, &[21]))?;
    trainer.model().save(folder.path())?;
    let saved = Model::load(folder.path(), &cpu())?;
    let after = reply(&mut saved.conversation())?;
    assert!(
        after != before
            && reply(&mut cached)? == after
            && reply(&mut model.conversation())? == before
    );
    assert_eq!(saved.encode("é a\n\u{7f}")?, model.encode("é a\n\u{7f}")?);
    Ok(())
}

#[test]
fn a_loss_reads_attached_values_and_is_masked_and_weighted() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let options = TrainOptions::new()
        .batch(2)
        .tokens(4)
        .group(1)
        .loss(|g, forward| forward.values(g, "cost"));
    let first =
        Sequence::new([1, 2, 3, 4]).values("cost", [1.0, 10.0, 100.0]).masked([true, false, true]);
    let second = Sequence::new([5, 6, 7]).values("cost", [3.0, 4.0]).weights([1.0, -2.0]);
    let mut trainer = Trainer::new(&model, &options)?;
    let report = trainer.step(&[first, second])?;
    assert_eq!((report.loss, report.gradient_norm), (24.0, 0.0));
    assert_error(trainer.step(&[Sequence::new([1, 2])]), r#"reads the values ["cost"], not []"#);
    assert_error(
        Trainer::new(&model, &options.loss(|_, forward| Ok(forward.logits))),
        "not one for each token",
    );
    Ok(())
}

#[test]
fn a_bad_batch_or_a_diverged_step_changes_nothing() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let options =
        TrainOptions::new().batch(2).tokens(4).optimizer(Optimizer::adamw(0.1).clip(Clip::Auto));
    let mut trainer = Trainer::new(&model, &options)?;
    let good = Sequence::new([1, 2, 3]);
    trainer.step(std::slice::from_ref(&good))?;
    let before = trainer.hash()?;
    for (bad, words) in [
        (vec![], "has 0 sequences"),
        (vec![good.clone(); 3], "has 3 sequences"),
        (vec![good.clone(), Sequence::new([1])], "sequence 1: it has 1 tokens"),
        (vec![Sequence::new([1; 6])], "not from 2 to 5"),
        (vec![Sequence::new([1, 256])], "token id 256"),
        (vec![good.clone().masked([true])], "`mask` has 1 entries"),
        (vec![good.clone().masked([false; 2])], "no scored token"),
        (vec![good.clone().weight(1e30)], "step 2: the gradient's norm is inf"),
    ] {
        assert_error(trainer.step(&bad), words);
    }
    let error = trainer.step(&[good.weight(f32::NAN)]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Diverged
            && error.to_string().starts_with("step 2: the loss is NaN")
    );
    assert_eq!((trainer.hash()?, trainer.losses().len()), (before, 1));

    assert_error(Trainer::new(&model, &options.tokens(8193)), "do not fit the context of 8192");
    let mut g = Graph::new();
    let flat = g.input("tokens", DType::I32, [3])?;
    assert_error(model.forward(&mut g, flat), "not i32[sequences, tokens]");
    assert_error(model.parameters(&mut g), "use `Model::trainable`");
    Ok(())
}

#[test]
fn a_loss_may_sum_along_a_sequence_and_be_undefined_on_its_padding() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let options = TrainOptions::new().loss(|g, forward| {
        let total = g.sum(forward.logprobs, 1)?;
        let lengths = forward.values(g, "length")?;
        let total = g.reshape(total, &[g.ty(total)?.len(), 1])?;
        let shares = g.div(forward.logprobs, lengths)?;
        g.add(shares, total)
    });
    let run = |options: TrainOptions| {
        let mut trainer = Trainer::new(&model, &options)?;
        let sequence =
            Sequence::new([1, 2, 3, 4]).masked([false, true, true]).weights([f32::NAN, 1.0, 1.0]);
        trainer.step(&[sequence.values("length", [0.0, 2.0, 2.0])])?;
        trainer.hash()
    };
    assert_eq!(run(options.clone().batch(1).tokens(3))?, run(options.batch(3).tokens(9))?);
    Ok(())
}

#[test]
fn state_that_would_be_shared_by_accident_is_refused() -> Result<()> {
    let policy = Model::load("random:tiny", &cpu())?.trainable()?;
    let mut g = Graph::new();
    let tokens = g.input("tokens", DType::I32, [1, 2])?;
    policy.forward(&mut g, tokens)?;
    policy.clone().forward(&mut g, tokens)?;
    assert_error(policy.trainable()?.forward(&mut g, tokens), "only one trainable model");

    let options = TrainOptions::new().batch(1).tokens(2);
    let weights = policy.weights().unwrap();
    let trainer = Trainer::new(&policy, &options)?;
    let before = trainer.hash()?;
    weights.insert("stray", &Tensor::scalar(1))?;
    assert_eq!(trainer.hash()?, before);
    weights.insert("optimizer.steps", &Tensor::scalar(1))?;
    assert_error(Trainer::new(&policy, &options), "already hold `optimizer.steps`");
    Ok(())
}
