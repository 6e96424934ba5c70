//! The settings that choose a token.

use isobit::models::{GenerateOptions, Model, Receipt, Request};
use isobit::{DType, Device, Graph, Ops, Random, Result, Sampling};

use crate::{assert_error, bits, cpu, every_device, prompt};

const TOKENS: usize = 6;

/// A seeded choice of every setting. Each is at its default about half of the time.
struct Case {
    sampling: Sampling,
    seed: u64,
    /// The repetition, frequency and presence penalties.
    penalties: [f32; 3],
    bias: Vec<(u32, f32)>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut random = Random::new(seed, 9);
        let mut one_of = |values: [f32; 4]| values[random.below(4)];
        let top_k = [one_of([0.0, 0.0, 1.0, 5.0]), one_of([0.0, 64.0, 65.0, 9999.0])];
        let sampling = Sampling::temperature(one_of([0.0, 0.3, 1.0, 4.0]))
            .top_k(top_k[seed as usize % 2] as usize)
            .top_p(one_of([1.0, 1.0, 0.9, 0.2]));
        let penalties =
            [[1.0, 1.0, 1.5, 0.4], [0.0, 0.0, 1.5, -2.0], [0.0, 0.0, 0.7, -2.0]].map(&mut one_of);
        let bias = (0..seed as u32 % 2 * 40).map(|id| (id * 3, one_of([-100.0, -1.0, 0.5, 3.0])));
        Self { sampling, seed, penalties, bias: bias.collect() }
    }

    fn options(&self) -> GenerateOptions {
        let [repetition, frequency, presence] = self.penalties;
        GenerateOptions::new()
            .max_tokens(TOKENS)
            .ignore_stops(true)
            .hash(true)
            .sampling(self.sampling)
            .seed(self.seed)
            .repetition_penalty(repetition)
            .frequency_penalty(frequency)
            .presence_penalty(presence)
            .logit_bias(self.bias.iter().rev().copied())
    }

    /// The contract's formula for one logit, then the op `sample` on the reference.
    fn next_token(&self, logits: &[f32], prompt: &[u32], generated: &[u32]) -> Result<u32> {
        let [repetition, frequency, presence] = self.penalties;
        let adjusted = (0..).zip(logits).map(|(id, &logit)| {
            let mut x =
                logit + self.bias.iter().find(|pair| pair.0 == id).map_or(0.0, |pair| pair.1);
            let count = generated.iter().filter(|&&token| token == id).count();
            if count > 0 || prompt.contains(&id) {
                x = if x < 0.0 { x * repetition } else { x / repetition };
            }
            if count > 0 { x - frequency * count as f32 - presence } else { x }
        });
        let mut g = Graph::new();
        let input = g.input("logits", DType::F32, [logits.len()])?;
        let key = g.input("key", DType::I32, [4])?;
        let token = g.sample(input, key, self.sampling)?;
        g.output("token", token)?;
        let mut instance = Device::open("reference")?.compile(&g)?.instance()?;
        instance.set_values("logits", &adjusted.collect::<Vec<_>>())?;
        let position = (prompt.len() + generated.len()) as i32;
        instance.set_values("key", &[self.seed as i32, 0, 0, position])?;
        instance.step()?;
        Ok(instance.get("token")?.values::<i32>()?[0] as u32)
    }
}

fn tiny() -> Result<Model> {
    Model::load("random:tiny", &cpu())
}

#[test]
fn any_mix_of_settings_draws_what_the_contract_says_and_its_receipt_holds() -> Result<()> {
    let model = tiny()?;
    let cases: Vec<Case> = (0..90).map(Case::new).collect();
    let mut batch = model.batch(45)?;
    for case in &cases {
        batch.add(&prompt(20), &case.options())?;
    }
    for (case, completion) in cases.iter().zip(batch.finish()?) {
        let (prompt, tokens) = (completion.prompt(), completion.tokens());
        let sequence = [prompt, tokens].concat();
        let logits = model.logits(&sequence, 32)?;
        let rows = logits.values::<f32>()?.chunks(model.vocabulary()).skip(prompt.len() - 1);
        for (step, row) in rows.take(TOKENS).enumerate() {
            let expected = case.next_token(row, prompt, &tokens[..step])?;
            assert_eq!(tokens[step], expected, "case {}, step {step}", case.seed);
        }
        let scores = model.score(&sequence)?;
        assert_eq!(bits(completion.logprobs()), bits(&scores[prompt.len() - 1..]));

        let receipt = Receipt::from_json(&Receipt::of_generation(&completion, None)?.to_json())?;
        let verdict = receipt.verify(&model, None)?;
        assert!(verdict.holds(), "{verdict}");
        let is_adjusted = case.penalties != [1.0, 0.0, 0.0] || !case.bias.is_empty();
        assert_eq!(verdict.to_string().contains("biases or penalties"), is_adjusted);
    }
    Ok(())
}

#[test]
fn every_device_draws_the_same_tokens() -> Result<()> {
    let tokens = |device: &Device| -> Result<Vec<Vec<u32>>> {
        let mut batch = Model::load("random:tiny", device)?.batch(6)?;
        for seed in 0..6 {
            batch.add(&prompt(2), &Case::new(seed).options().min_p(0.1))?;
        }
        Ok(batch.finish()?.iter().map(|completion| completion.tokens().to_vec()).collect())
    };
    let expected = tokens(&cpu())?;
    for device in every_device() {
        assert_eq!(tokens(&device)?, expected, "{device}");
    }
    Ok(())
}

#[test]
#[allow(clippy::disallowed_methods, reason = "the platform's exp is the independent source")]
fn min_p_keeps_just_the_tokens_near_the_likeliest_at_the_temperature() -> Result<()> {
    let model = tiny()?;
    let options = GenerateOptions::new().max_tokens(1);
    let mut conversation = model.conversation();
    let mut first =
        |options: GenerateOptions| conversation.complete(&prompt(5), &options)?.next().unwrap();
    let top = first(options.clone().top_logprobs(5))?.top_logprobs;
    let temperature = 2.0;
    let between = (top[3].logprob + top[4].logprob) / 2.0;
    let min_p = ((between - top[0].logprob) / temperature).exp();
    for top_k in [0, 20] {
        let sampling = Sampling::temperature(temperature).top_k(top_k);
        let draw = |seed| Ok(first(options.clone().sampling(sampling).min_p(min_p).seed(seed))?.id);
        let drawn = (0..100).map(draw).collect::<Result<std::collections::BTreeSet<_>>>()?;
        assert_eq!(drawn, top[..4].iter().map(|token| token.id).collect());
    }
    Ok(())
}

#[test]
fn top_logprobs_are_the_models_own_with_the_bits_of_a_score() -> Result<()> {
    let model = tiny()?;
    let request =
        r#"{"prompt": "Hi", "max_tokens": 2, "top_logprobs": 4, "logit_bias": {"65": 100}}"#;
    let response = model.respond(&Request::from_json(request)?)?;
    assert_eq!((&*response.text, response.top_logprobs.len()), ("AA", 2));

    let score = |id: u32| {
        let scores = model.score(&[&response.prompt_tokens[..], &[65, id]].concat()).unwrap();
        (id, *scores.last().unwrap())
    };
    let mut all: Vec<_> = (0..model.vocabulary() as u32).map(score).collect();
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    let top = response.top_logprobs[1].iter().map(|token| (token.id, token.logprob));
    assert_eq!(top.collect::<Vec<_>>(), all[..4]);
    assert!(response.to_json().contains(r#""top_logprobs":[[{"id":"#));
    Ok(())
}

#[test]
fn a_setting_out_of_range_is_refused_by_name() -> Result<()> {
    let model = tiny()?;
    let options = GenerateOptions::new;
    for (options, message) in [
        (options().min_p(1.5), "min-p"),
        (options().min_p(f32::NAN), "min-p"),
        (options().repetition_penalty(0.0), "repetition penalty"),
        (options().frequency_penalty(2.5), "frequency penalty"),
        (options().presence_penalty(f32::NAN), "presence penalty"),
        (options().logit_bias([(3, 101.0)]), "the bias of token 3"),
        (options().logit_bias([(3, 1.0), (1, 1.0), (3, 2.0)]), "token 3 has two biases"),
        (options().logit_bias([(99999, 1.0)]), "the logit bias: token id 99999"),
        (options().top_logprobs(101), "up to 100"),
    ] {
        assert_error(model.conversation().complete(&prompt(3), &options), message);
    }
    Ok(())
}
