"""Reinforcement learning in which the sampler and the trainer never disagree.

SmolLM2-135M is rewarded for writing without the letter e, by GRPO.

Usage: policy_gradient.py [BACKEND]
"""

import sys

import numpy as np

import isobit
from isobit import ops

PROMPTS = ["Describe the sea.", "What is a tree?"]
SAMPLES = 8
STEPS = 12


def reward(text: str) -> float:
    """The share of the words that have no e. An answer of a few words gains nothing."""
    words = text.lower().split()
    return sum("e" not in word for word in words) / max(len(words), 8)


def main() -> None:
    model = isobit.Model("HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:2])
    trainer = isobit.Trainer(
        model,
        batch=len(PROMPTS) * SAMPLES,
        tokens=48,
        optimizer=isobit.AdamW(3e-5, clip=1.0),
        loss=isobit.ClippedPolicyGradient(0.2),
    )
    means = []
    for step in range(STEPS):
        answers = trainer.model.generate_batch(
            PROMPTS, n=SAMPLES, max_tokens=12, seed=step
        )
        rewards = np.array([reward(answer.text) for answer in answers], np.float32)

        # NumPy's sums differ between machines, and these do not.
        groups = rewards.reshape(-1, SAMPLES)
        centred = ops.sub(groups, ops.mean(groups, keepdims=True))
        advantages = ops.div(centred, ops.add(ops.rms(centred, keepdims=True), 1e-6))

        report = trainer.step(
            map(isobit.Sequence.of_response, answers, advantages.ravel())
        )
        for answer, trained in zip(answers, report.logprobs, strict=True):
            sampled = np.array(answer.logprobs, np.float32)
            assert (
                sampled.tobytes()
                == np.array(trained[-len(sampled) :], np.float32).tobytes()
            )
        means.append(float(ops.mean(rewards)))
        print(
            f"step {report.step:2}: reward {means[-1]:.3f}, equal bits; {answers[0].text!r}"
        )
    assert means[-1] > means[0] + 0.2, "the reward should rise"
    print("hash", trainer.hash())


if __name__ == "__main__":
    main()
