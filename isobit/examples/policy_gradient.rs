//! Reinforcement learning in which the sampler and the trainer never disagree.
//!
//! A tiny seeded model is rewarded for writing digits. Give a backend's name to run it there.

use isobit::models::{GenerateOptions, Model};
use isobit::train::{Clip, Optimizer, Sequence, TrainOptions, Trainer};
use isobit::{Device, Ops, Result, Sampling};

const PROMPTS: [&str; 4] = ["n:", "count ", "a number, please: ", "#"];
const BATCH: usize = 16;
const ROUNDS: u32 = 25;

struct Rollout {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    logprobs: Vec<f32>,
    reward: f32,
}

/// Prompts and replies both differ in length.
fn sample(policy: &Model, round: u32, number: usize) -> Result<Rollout> {
    let prompt = policy.encode(PROMPTS[number % PROMPTS.len()])?;
    let options =
        GenerateOptions::new().sampling(Sampling::temperature(1.0)).max_tokens(4 + number % 7);
    let options = options.seed(round.into()).stream(number as u32);
    let tokens = policy.conversation().complete(&prompt, &options)?.collect::<Result<Vec<_>>>()?;
    let (reply, logprobs): (Vec<u32>, _) =
        tokens.iter().map(|token| (token.id, token.logprob)).unzip();
    let digits = reply.iter().filter(|&&id| (id as u8).is_ascii_digit()).count();
    Ok(Rollout { reward: digits as f32 / reply.len() as f32, prompt, reply, logprobs })
}

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).as_deref().unwrap_or("cpu"))?;
    let options = TrainOptions::new().batch(BATCH).tokens(32);
    let options =
        options.optimizer(Optimizer::adamw(2e-3).clip(Clip::Norm(1.0))).loss(|g, forward| {
            // The importance ratio is exactly 1, and its gradient is the policy gradient.
            let sampled = g.stop_gradient(forward.logprobs)?;
            let change = g.sub(forward.logprobs, sampled)?;
            let ratio = g.exp(change)?;
            g.neg(ratio)
        });
    let mut trainer = Trainer::new(&Model::load("random:tiny", &device)?, &options)?;
    // This model reads the trainer's own weights.
    let policy = trainer.model().clone();

    let mut rewards = Vec::new();
    for round in 0..ROUNDS {
        let rollouts =
            (0..BATCH).map(|number| sample(&policy, round, number)).collect::<Result<Vec<_>>>()?;
        let mean = rollouts.iter().map(|rollout| rollout.reward).sum::<f32>() / BATCH as f32;
        let sequence =
            |r: &Rollout| Sequence::completion(&r.prompt, &r.reply).weight(r.reward - mean);
        let batch: Vec<Sequence> = rollouts.iter().map(sequence).collect();
        let scored = batch
            .iter()
            .map(|sequence| policy.score(sequence.tokens()))
            .collect::<Result<Vec<_>>>()?;
        let report = trainer.step(&batch)?;

        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        for ((rollout, scored), trained) in rollouts.iter().zip(&scored).zip(&report.logprobs) {
            assert_eq!(bits(&rollout.logprobs), bits(&scored[rollout.prompt.len() - 1..]));
            assert_eq!(bits(scored), bits(trained));
        }
        println!(
            "round {round:>2}: reward {mean:.3}; sampled, scored and trained log-probabilities have equal bits"
        );
        rewards.push(mean);
    }
    assert!(rewards[rewards.len() - 1] > rewards[0] + 0.3, "the reward should rise");
    println!("hash {}", trainer.hash()?);
    Ok(())
}
