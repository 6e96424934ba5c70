//! Several prompts decoded together.

use isobit::models::{Cancel, Completion, GenerateOptions, Model, ModelOptions, Stop};
use isobit::{Device, Result, Sampling};

use crate::{assert_error, bits, cpu, prompt};

fn requests(model: &Model) -> Result<Vec<(Vec<u32>, GenerateOptions)>> {
    let options = |tokens| GenerateOptions::new().hash(true).max_tokens(tokens);
    let sampled =
        |tokens, seed| options(tokens).sampling(Sampling::temperature(0.9).top_k(30)).seed(seed);
    let third = model.conversation().complete(&prompt(5), &sampled(9, 4))?.nth(2).unwrap()?.id;
    Ok(vec![
        (prompt(1), options(12)),
        (prompt(200), sampled(7, 1)),
        (prompt(5), sampled(9, 4).stop_tokens([third])),
        (prompt(7), options(0)),
        (prompt(5), sampled(20, 1).stream(3)),
        (prompt(205), options(30)),
        (prompt(126), options(6).sampling(Sampling::temperature(1.2).top_p(0.8)).hash(false)),
        (prompt(2), options(1)),
    ])
}

fn summary(done: &Completion) -> impl PartialEq + std::fmt::Debug + use<> {
    (
        done.tokens().to_vec(),
        done.text().to_string(),
        bits(done.logprobs()),
        done.hash(),
        done.stop(),
    )
}

#[test]
fn each_prompt_gets_the_bits_that_it_gets_alone() -> Result<()> {
    let load = |device| Model::load_with("random:tiny", &device, &ModelOptions::new().context(210));
    let (model, mut alone) = (load(cpu())?, Vec::new());
    let requests = requests(&model)?;
    for (prompt, options) in &requests {
        let mut conversation = model.conversation();
        let mut generation = conversation.complete(prompt, options)?;
        generation.text()?;
        alone.push(generation.completion().clone());
    }
    assert_eq!([2, 5].map(|i| alone[i].stop()), [Some(Stop::StopToken), Some(Stop::ContextFull)]);
    for (model, width) in [
        (&model, 1),
        (&model, 3),
        (&model, 8),
        (&model.trainable()?, 4),
        (&load(Device::open("reference")?)?, 4),
    ] {
        let (mut batch, mut streams) = (model.batch(width)?, vec![Vec::new(); requests.len()]);
        requests.iter().try_for_each(|(prompt, options)| batch.add(prompt, options).map(drop))?;
        batch.try_for_each(|(number, token)| token.map(|token| streams[number].push(token.id)))?;
        for ((together, alone), stream) in batch.finish()?.iter().zip(&alone).zip(streams) {
            assert_eq!(
                (summary(together), &stream[..]),
                (summary(alone), alone.tokens()),
                "{width}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_prompt_can_join_or_be_cancelled_midway_and_a_bad_one_is_refused_alone() -> Result<()> {
    let (model, cancel) = (Model::load("random:tiny", &cpu())?, Cancel::new());
    let (mut batch, options) = (model.batch(2)?, GenerateOptions::new().max_tokens(8));
    batch.add(&prompt(3), &options.clone().cancelled_by(&cancel))?;
    batch.add(&prompt(4), &options)?;
    batch.nth(3).unwrap().1?;
    cancel.cancel();
    assert_error(batch.add(&[999], &options), "token id 999");
    assert_eq!(batch.add(&prompt(4), &options)?, 2);
    let done = batch.finish()?;
    assert_eq!((done[0].stop(), done[0].tokens().len()), (Some(Stop::Cancelled), 2));
    assert_eq!(summary(&done[1]), summary(&done[2]));
    assert_error(model.batch(0), "from 1 to 256");
    Ok(())
}
