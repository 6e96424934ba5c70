use isobit::models::{
    Cancel, Conversation, GenerateOptions, Message, Model, ModelOptions, Stop, Token,
};
use isobit::{Hash, Result, Sampling, Tensor};

use crate::{assert_error, bits, cpu, prompt};

fn tiny(context: usize) -> Model {
    Model::load_with("random:tiny", &cpu(), &ModelOptions::new().context(context)).unwrap()
}

fn sampled(tokens: usize) -> GenerateOptions {
    GenerateOptions::new()
        .max_tokens(tokens)
        .sampling(Sampling::temperature(0.9).top_k(50).top_p(0.95))
        .seed(3)
        .hash(true)
}

fn complete(
    conversation: &mut Conversation,
    prompt: &[u32],
    options: &GenerateOptions,
) -> Vec<Token> {
    conversation.complete(prompt, options).unwrap().collect::<Result<_>>().unwrap()
}

#[test]
fn scores_and_logits_are_those_that_sampling_saw() -> Result<()> {
    let (model, prompt) = (tiny(512), prompt(400));
    let mut conversation = model.conversation();
    let mut generation = conversation.complete(&prompt, &sampled(60))?;
    let tokens = generation.by_ref().collect::<Result<Vec<_>>>()?;
    let sequence = [&prompt[..], generation.tokens()].concat();

    assert_eq!(
        bits(&model.score(&sequence)?[399..]),
        bits(&tokens.iter().map(|token| token.logprob).collect::<Vec<_>>())
    );
    let logits = model.logits(&sequence[..459], 459)?;
    let rows = logits
        .values::<f32>()?
        .chunks(256)
        .skip(399)
        .map(|row| Tensor::new([256], row).unwrap().hash());
    assert_eq!(generation.hash(), Some(Hash::of_all(rows)));
    assert_eq!(
        tokens.iter().map(|token| &*token.text).collect::<String>(),
        model.decode(generation.tokens())?
    );
    Ok(())
}

#[test]
fn the_seed_and_the_stream_decide_the_draws() {
    let ids = |options| {
        complete(&mut tiny(64).conversation(), &[1], &options)
            .iter()
            .map(|token| token.id)
            .collect::<Vec<_>>()
    };
    assert_eq!(ids(sampled(20)), ids(sampled(20)));
    assert_ne!(ids(sampled(20)), ids(sampled(20).seed(3 + (1 << 32))));
    assert_ne!(ids(sampled(20)), ids(sampled(20).stream(1)));
}

#[test]
fn a_later_turn_keeps_the_shared_start_and_gives_a_fresh_conversations_bits() -> Result<()> {
    let model = tiny(256);
    let mut conversation = model.conversation();
    let reply = complete(&mut conversation, &prompt(30), &sampled(10));
    let history: Vec<u32> =
        prompt(30).into_iter().chain(reply.iter().map(|token| token.id)).collect();
    assert_eq!(conversation.cached(), &history[..39]);

    for (next, kept) in [
        ([&history[..], &[7, 8]].concat(), 39),
        ([&history[..12], &[0, 0]].concat(), 12),
        (history[..5].to_vec(), 4),
    ] {
        drop(conversation.complete(&next, &sampled(5))?);
        assert_eq!(conversation.cached().len(), kept);
        assert_eq!(
            complete(&mut conversation, &next, &sampled(5)),
            complete(&mut model.conversation(), &next, &sampled(5))
        );
    }
    conversation.truncate(2);
    assert_eq!(conversation.cached(), &history[..2]);
    Ok(())
}

#[test]
fn threads_share_a_model_and_get_the_bits_that_they_get_alone() {
    let model = tiny(256);
    let run = |len| complete(&mut model.conversation(), &prompt(len), &sampled(30));
    let together = std::thread::scope(|scope| {
        [5, 17, 40, 17]
            .map(|len| scope.spawn(move || run(len)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [5, 17, 40, 17].map(run));
}

#[test]
fn a_cancelled_generation_ends_and_the_conversation_goes_on() -> Result<()> {
    let (model, cancel, messages) = (tiny(256), Cancel::new(), [Message::user("hello")]);
    let mut conversation = model.conversation();
    let mut generation = conversation.chat(&messages, &sampled(50).cancelled_by(&cancel))?;
    let first = generation.next().unwrap()?;
    std::thread::scope(|scope| drop(scope.spawn(|| cancel.cancel())));
    assert_eq!((generation.next(), generation.stop()), (None, Some(Stop::Cancelled)));
    assert_eq!(conversation.chat(&messages, &sampled(50))?.next(), Some(Ok(first)));
    Ok(())
}

#[test]
fn a_generation_ends_at_the_context_and_can_still_be_scored() -> Result<()> {
    let model = tiny(8);
    let mut conversation = model.conversation();
    let mut generation = conversation.complete(&prompt(6), &GenerateOptions::new())?;
    assert_eq!((generation.by_ref().count(), generation.stop()), (3, Some(Stop::ContextFull)));
    assert_eq!(model.score(&[generation.prompt(), generation.tokens()].concat())?.len(), 8);
    assert_eq!(
        (complete(&mut conversation, &[1], &sampled(0)), model.score(&[1])?),
        (vec![], vec![])
    );
    Ok(())
}

#[test]
fn a_bad_prompt_is_refused_and_the_cache_is_kept() {
    let (model, options) = (tiny(8), sampled(1));
    let mut conversation = model.conversation();
    complete(&mut conversation, &[1, 2, 3], &options);
    assert_error(conversation.complete(&[], &options), "the prompt is empty");
    assert_error(conversation.chat(&[], &options), "the prompt is empty");
    assert_error(
        conversation.complete(&[5, 256], &options),
        "token id 256 is out of range 0 to 255",
    );
    assert_error(
        conversation.complete(&prompt(9), &options),
        "the prompt has 9 tokens, but the context holds 8",
    );
    assert_error(
        conversation.complete(&[5], &options.sampling(Sampling::temperature(-1.0))),
        "temperature",
    );
    assert_eq!(conversation.cached(), [1, 2, 3]);
    assert_error(model.score(&[]), "the prompt is empty");
    assert_error(model.score(&[1, u32::MAX]), "out of range");
    assert_error(model.logits(&[1], 0), "chunk size");
}
