//! What a batch does with its steps and its pages, none of which may change a bit.

use isobit::models::{Batch, Completion, GenerateOptions, Model, ModelOptions};
use isobit::{CompileOptions, Device, Random, Result, Sampling};

use crate::{assert_error, bits, cpu, prompt};

/// A page of `random:tiny`: 128 tokens, 2 layers, keys and values, and 2 heads of 32 floats.
const PAGE_BYTES: u64 = 128 * 2 * 2 * 2 * 32 * 4;

fn load(device: &Device, context: usize, pages: u64) -> Result<Model> {
    let options = ModelOptions::new().context(context).cache_bytes(pages * PAGE_BYTES);
    Model::load_with("random:tiny", device, &options)
}

fn greedy(tokens: usize) -> GenerateOptions {
    GenerateOptions::new().hash(true).max_tokens(tokens)
}

fn alone(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Completion> {
    let mut conversation = model.conversation();
    let mut generation = conversation.complete(prompt, options)?;
    generation.text()?;
    Ok(generation.completion().clone())
}

fn summary(done: &Completion) -> impl PartialEq + std::fmt::Debug + use<> {
    (
        done.tokens().to_vec(),
        done.hash(),
        bits(done.prompt_logprobs()),
        done.prompt_top_logprobs().to_vec(),
        done.stop(),
    )
}

fn drain(batch: &mut Batch) -> Result<()> {
    batch.try_for_each(|(_, token)| token.map(drop))
}

/// Prompts that leave one another at any token, with any settings.
fn mixed(random: &mut Random, longest: usize) -> (Vec<u32>, GenerateOptions) {
    let mut tokens = prompt(1 + random.below(longest));
    let branch = random.below(2 * tokens.len());
    if let Some(token) = tokens.get_mut(branch) {
        *token = random.below(3) as u32;
    }
    let sampling = Sampling::temperature(random.below(3) as f32).top_k(random.below(3) * 40);
    let options = greedy(random.below(longest / 4)).sampling(sampling).seed(random.below(3) as u64);
    (tokens, options.prompt_logprobs(random.below(5) == 0).top_logprobs(random.below(3)))
}

#[test]
fn a_full_cache_makes_prompts_wait_and_changes_no_bit() -> Result<()> {
    for (device, count) in [(cpu(), 80), (Device::open("reference")?, 10)] {
        let model = load(&device, 384, 4)?;
        let mut random = Random::new(4, 0);
        let requests: Vec<_> = (0..count).map(|_| mixed(&mut random, 300)).collect();
        let mut batch = model.batch(6)?;
        for (prompt, options) in &requests {
            batch.add(prompt, options)?;
            for _ in 0..random.below(3) {
                batch.step().into_iter().try_for_each(|(_, token)| token.map(drop))?;
                assert!(batch.status().pages_in_use <= 4);
            }
        }
        drain(&mut batch)?;
        let status = batch.status();
        assert!(
            status.evictions > 0 && status.tokens_reused > 0 && status.pages_in_use == 0,
            "{status:?}"
        );
        assert!(count < 80 || status.preemptions > 0, "{status:?}");
        let peer = load(&cpu(), 384, 4)?;
        for (together, (prompt, options)) in batch.finish()?.iter().zip(&requests) {
            assert_eq!(summary(together), summary(&alone(&peer, prompt, options)?));
        }
    }
    assert_error(
        load(&cpu(), 1100, 8)?.batch(1),
        "a context of 1100 tokens needs 2 MiB of KV cache",
    );
    Ok(())
}

#[test]
fn nothing_is_compiled_after_the_warm_up() -> Result<()> {
    let model = load(&cpu(), 1200, 40)?;
    let mut batch = model.batch(40)?;
    batch.warm_up()?;
    let compilations = model.compilations();
    let mut random = Random::new(5, 0);
    for _ in 0..60 {
        let longest = [40, 900][random.below(2)];
        let (prompt, options) = mixed(&mut random, longest);
        batch.add(&prompt, &options)?;
        batch.step();
    }
    drain(&mut batch)?;
    assert_eq!(model.compilations(), compilations);
    Ok(())
}

#[test]
fn a_prefix_is_read_once_in_each_scope() -> Result<()> {
    let mut batch = load(&cpu(), 1100, 64)?.batch(8)?;
    for number in 0..8 {
        let tokens = [prompt(1000), vec![number; 5]].concat();
        batch.add(&tokens, &greedy(1).cache_scope(u64::from(number / 6)))?;
    }
    drain(&mut batch)?;
    assert_eq!(batch.status().tokens_read, 2 * 1000 + 8 * 5);
    let cached: Vec<usize> = batch.finish()?.iter().map(Completion::cached_tokens).collect();
    assert_eq!(cached, [0, 1000, 1000, 1000, 1000, 1000, 0, 1000]);
    Ok(())
}

#[test]
fn a_stream_gets_a_token_at_every_step_of_another_prompts_prefill() -> Result<()> {
    let mut batch = load(&cpu(), 1100, 64)?.batch(2)?;
    batch.add(&[7], &greedy(100))?;
    batch.step();
    let long = batch.add(&prompt(1000), &greedy(1))?;
    let mut steps = 0;
    while batch.completion(long).unwrap().stop().is_none() {
        assert_eq!(batch.step()[0].0, 0);
        steps += 1;
    }
    assert_eq!(steps, 8);
    assert_eq!(batch.status().pages_in_use, 1);
    batch.remove(0);
    assert_eq!(batch.status().pages_in_use, 0);
    Ok(())
}

#[test]
fn a_prompt_that_continues_a_running_answer_does_not_wait_for_it() -> Result<()> {
    let model = load(&cpu(), 1100, 64)?;
    let answer = alone(&model, &[7], &greedy(100))?;
    let mut batch = model.batch(2)?;
    batch.add(&[7], &greedy(100))?;
    batch.step();
    batch.add(&[&[7], answer.tokens()].concat(), &greedy(1))?;
    assert_eq!(batch.step().len(), 2);
    Ok(())
}

#[test]
fn the_prompts_log_probabilities_are_its_scores() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let tokens = prompt(150);
    let mut conversation = model.conversation();
    for max_tokens in [2, 0] {
        let mut generation = conversation
            .complete(&tokens, &greedy(max_tokens).prompt_logprobs(true).top_logprobs(2))?;
        generation.text()?;
        let done = generation.completion();
        assert_eq!(bits(done.prompt_logprobs()), bits(&model.score(&tokens)?));
        assert_eq!((done.prompt_top_logprobs().len(), done.tokens().len()), (149, max_tokens));
    }
    Ok(())
}

#[test]
fn a_pinned_kernel_for_attention_runs_in_a_model() -> Result<()> {
    let pinned = ModelOptions::new().compile(CompileOptions::new().pin("cpu/attention"));
    let mut hashes = Vec::new();
    for (options, kernel) in
        [(pinned, "cpu/attention"), (ModelOptions::new(), "cpu/paged_attention")]
    {
        let model = Model::load_with("random:tiny", &cpu(), &options)?;
        assert!(model.decode_program().plan().kernels().any(|own| own == kernel));
        hashes.push(alone(&model, &prompt(300), &greedy(3))?.hash());
    }
    assert_eq!(hashes[0], hashes[1]);
    Ok(())
}
