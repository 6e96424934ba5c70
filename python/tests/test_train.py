import math

import numpy as np
import pytest

import isobit
from isobit import Sequence, ops

TEXT = list(b"the quick brown fox")


def test_a_run_resumes_on_another_backend_to_the_same_bits(tiny, tmp_path):
    def trainer(model, **options):
        optimizer = isobit.AdamW(1e-3, warmup=2, cosine=9, clip="auto")
        return isobit.Trainer(model, batch=2, tokens=20, optimizer=optimizer, **options)

    batch = [Sequence(TEXT), Sequence.completion(TEXT[:4], TEXT[4:9], weights=0.5)]
    whole = trainer(tiny)
    reports = [whole.step(batch) for _ in range(4)]
    assert reports[3].loss < reports[0].loss and reports[0].rate == pytest.approx(5e-4)

    first = trainer(isobit.Model("random:tiny", "reference"), group=1)
    first.step(batch)
    assert first.save_checkpoint(tmp_path / "c.isobit") == first.hash()
    rest = isobit.Trainer.resume(tmp_path / "c.isobit")
    assert [rest.step(batch) for _ in range(3)] == reports[1:]
    assert (rest.hash(), rest.losses) == (whole.hash(), whole.losses)

    whole.model.save(tmp_path / "tuned")
    assert (
        isobit.Model(tmp_path / "tuned").score(TEXT)
        == whole.model.score(TEXT)
        != tiny.score(TEXT)
    )


def test_the_sampler_follows_the_weights_to_the_bit(tiny):
    trainer = isobit.Trainer(
        tiny,
        batch=6,
        tokens=16,
        optimizer=isobit.AdamW(2e-3),
        loss=isobit.ClippedPolicyGradient(),
    )
    hashes = set()
    for _ in range(3):
        answers = trainer.model.generate_batch([[1, 2], [3]], n=3, max_tokens=7)
        report = trainer.step(
            Sequence.of_response(x, n % 3 - 1) for n, x in enumerate(answers)
        )
        assert [
            row[-len(x.tokens) :]
            for row, x in zip(report.logprobs, answers, strict=True)
        ] == [x.logprobs for x in answers]
        hashes.add(answers[0].hash)
    assert len(hashes) == 3


@pytest.mark.parametrize(
    ("advantage", "log_ratio", "ratio", "is_clipped"),
    [
        (2, 0.1, math.exp(0.1), False),
        (2, 0.5, 1.3, True),
        (2, 200, 1.3, True),
        (2, -0.5, math.exp(-0.5), False),
        (-2, 0.5, math.exp(0.5), False),
        (-2, -0.5, 0.8, True),
    ],
)
def test_the_clipped_loss_is_ppos(tiny, advantage, log_ratio, ratio, is_clipped):
    def step(loss, **values):
        trainer = isobit.Trainer(
            tiny, batch=1, tokens=18, optimizer=isobit.SGD(0.0), loss=loss
        )
        return trainer.step([Sequence(TEXT, **values)])

    old = np.array(tiny.score(TEXT).logprobs) - log_ratio
    report = step(
        isobit.ClippedPolicyGradient(0.2, 0.3), advantages=advantage, old_logprobs=old
    )
    assert report.loss == pytest.approx(-advantage * ratio, rel=1e-5)
    # Where it is not clipped, its gradient is cross-entropy's, times r·A.
    expected = 0 if is_clipped else abs(advantage) * ratio * step(None).gradient_norm
    assert report.gradient_norm == pytest.approx(expected, rel=1e-4)


def test_weights_and_a_mask_apply_to_each_token(tiny):
    logprobs = np.array(tiny.score(TEXT).logprobs)
    weights = np.linspace(-1, 2, 18)
    mask = np.arange(18) % 3 > 0
    report = isobit.Trainer(tiny, tokens=18).step(
        [Sequence(TEXT, mask=mask, weights=weights)]
    )
    assert report.loss == pytest.approx(-(logprobs * weights)[mask].mean(), rel=1e-5)


def test_a_loss_of_ones_own_reads_values_by_name(tiny):
    def loss(logprobs, logits, reference, beta=0.5):
        assert logits.shape == (18, tiny.vocabulary)
        return -logprobs + beta * ops.abs(logprobs - reference)

    logprobs = np.array(tiny.score(TEXT).logprobs)
    trainer = isobit.Trainer(tiny, batch=2, tokens=18, group=1, loss=loss)
    report = trainer.step([Sequence(TEXT, reference=logprobs - 2)])
    assert report.loss == pytest.approx(1 - logprobs.mean(), rel=1e-5)
    with pytest.raises(isobit.InvalidError, match="reference"):
        trainer.step([Sequence(TEXT)])
    with pytest.raises(ZeroDivisionError):
        isobit.Trainer(tiny, loss=lambda logprobs: 1 / 0)
    with pytest.raises(isobit.InvalidError, match="one for each token"):
        isobit.Trainer(tiny, loss=lambda logprobs: ops.sum(logprobs))


def test_no_loss_can_depend_on_the_group(tiny):
    def loss(logprobs, logits, r):
        return logprobs * (ops.mean(r, axis=0) - r) + ops.mean(logits)

    batch = [Sequence(TEXT[n : n + 9], r=np.arange(8) * n) for n in range(4)]
    trainers = [
        isobit.Trainer(tiny, tokens=8, group=group, loss=loss) for group in (1, 3, 4)
    ]
    assert (
        len({(trainer.step(batch).loss, trainer.hash()) for trainer in trainers}) == 1
    )


def test_a_checkpoint_keeps_its_clip_range(tiny, tmp_path):
    path = tmp_path / "c.isobit"
    trainer = isobit.Trainer(
        tiny, batch=1, tokens=18, loss=isobit.ClippedPolicyGradient(0.1)
    )
    trainer.save_checkpoint(path)
    batch = [Sequence(TEXT, advantages=1, old_logprobs=-20)]
    assert isobit.Trainer.resume(path).step(batch) == trainer.step(batch)
    with pytest.raises(isobit.InvalidError, match="0.1"):
        isobit.Trainer.resume(path, loss=isobit.ClippedPolicyGradient(0.2))


def test_an_answer_never_spans_two_sets_of_weights(tiny):
    trainer = isobit.Trainer(tiny, batch=1, tokens=18)
    stream = trainer.model.stream("Hi")
    next(stream)
    trainer.step([Sequence(TEXT)])
    with pytest.raises(isobit.InvalidError, match="weights changed"):
        next(stream)


def test_a_bad_step_changes_nothing(tiny):
    trainer = isobit.Trainer(tiny, batch=1, tokens=18)
    before = trainer.hash()
    with pytest.raises(isobit.DivergedError):
        trainer.step([Sequence(TEXT, weights=math.inf)])
    with pytest.raises(isobit.InvalidError, match="20 tokens"):
        trainer.step([Sequence([*TEXT, 1])])
    with pytest.raises(isobit.InvalidError, match="`weights`"):
        Sequence(TEXT, weights=[1, 2])
    with pytest.raises(isobit.InvalidError, match="`mask`"):
        Sequence(TEXT, mask=0.5)
    assert (trainer.hash(), trainer.losses) == (before, [])


def test_saving_replaces_nothing_unasked(tiny, tmp_path):
    trainer = isobit.Trainer(tiny, tokens=20)
    trainer.step([Sequence(TEXT)])
    tiny.save(tmp_path)
    with pytest.raises(isobit.FileError, match="`overwrite=True`") as raised:
        trainer.model.save(tmp_path)
    assert raised.value.reason == "already_exists"
    with pytest.raises(isobit.FileError, match="is not a checkpoint"):
        trainer.save_checkpoint(tmp_path / "model.safetensors")
    assert isobit.Model(tmp_path).score(TEXT) == tiny.score(TEXT)

    trainer.save_checkpoint(tmp_path / "checkpoint.isobit")
    trainer.model.save(tmp_path, overwrite=True)
    assert isobit.Model(tmp_path).score(TEXT) == trainer.model.score(TEXT)
    assert isobit.Trainer.resume(tmp_path).hash() == trainer.hash()
