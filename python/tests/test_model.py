import json
import pickle
import re

import numpy as np
import pytest

import isobit

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_readme_hash(smol, root):
    expected = re.search(
        r"^hash (\w{64})$", (root / "README.md").read_text(), re.MULTILINE
    )
    assert smol.generate("Why is the sky blue?").hash == expected[1]


def test_settings_are_the_commands(tiny, python):
    flags = "--model random:tiny --max-tokens 9 --temperature 0.7 --top-k 20 --seed 3 --top-logprobs 2 --json"
    theirs = json.loads(python("-m", "isobit", "generate", "Hi", *flags.split()))
    ours = tiny.generate(
        "Hi", max_tokens=np.int64(9), temperature=0.7, top_k=20, seed=3, top_logprobs=2
    )
    assert (ours.hash, ours.tokens, ours.logprobs) == (
        theirs["hash"],
        theirs["tokens"],
        theirs["logprobs"],
    )
    assert ours.top_logprobs[4] == [
        (x["id"], x["logprob"]) for x in theirs["top_logprobs"][4]
    ]


def test_every_form_of_a_prompt_gives_one_answer(smol):
    answer = smol.generate("Hello", max_tokens=3)
    ids = smol.encode_chat(HELLO)
    assert ids == answer.prompt_tokens == smol.encode(smol.render(HELLO))
    for prompt in (HELLO, ids, np.array(ids), iter(ids)):
        assert smol.generate(prompt, max_tokens=3) == answer
    assert smol.chat(HELLO, max_tokens=3) == answer
    assert smol.decode(answer.tokens) == str(answer)


def test_a_stream_gives_the_same_answer_and_can_be_left(tiny):
    whole = tiny.generate("Hi", max_tokens=12, temperature=1)
    left = tiny.stream("Hi there", max_tokens=12)
    next(left)
    stream = tiny.stream("Hi", max_tokens=12, temperature=1)
    tokens = list(stream)
    assert [token.id for token in tokens] == whole.tokens
    assert [token.logprob for token in tokens] == whole.logprobs
    assert "".join(token.text for token in tokens) == whole.text
    assert stream.finish() == whole and list(stream) == []
    assert left.finish() == tiny.generate("Hi there", max_tokens=12)


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_a_batch_gives_each_prompt_its_own_bits(tiny, batch_size):
    prompts = ["a" * size for size in (1, 150, 7, 30)]
    own = {"prompt": "b", "id": {"k": 1}, "max_tokens": 0}
    answers = tiny.generate_batch([*prompts, own], n=2, max_tokens=5, batch=batch_size)
    assert answers[:8] == [
        tiny.generate(p, choice=c, max_tokens=5) for p in prompts for c in (0, 1)
    ]
    assert [(x.id, x.tokens) for x in answers[8:]] == [({"k": 1}, [])] * 2
    assert tiny.generate_batch([]) == []


def test_a_schema_shapes_the_answer(smol):
    schema = {
        "type": "object",
        "properties": {"yes": {"type": "boolean"}},
        "required": ["yes"],
        "additionalProperties": False,
    }
    assert list(
        json.loads(smol.generate("Is Oslo a city?", json_schema=schema).text)
    ) == ["yes"]


def test_scores_are_the_samplers_and_the_commands(tiny, python):
    for temperature in (0, 2):
        answer = tiny.generate("Hi", max_tokens=8, temperature=temperature)
        score = tiny.score(answer.tokens, prompt=answer.prompt_tokens)
        assert score.logprobs == answer.logprobs
        assert score.is_greedy == (temperature == 0)
    logprobs = isobit.ops.log_prob(tiny.logits(score.tokens[:-1]), score.tokens[1:])
    assert logprobs.tolist()[-len(answer.tokens) :] == answer.logprobs

    theirs = json.loads(
        python(
            "-m",
            "isobit",
            "score",
            "def",
            "--prompt=abc",
            "--model=random:tiny",
            "--json",
        )
    )
    ours = tiny.score("def", prompt="abc")
    assert (ours.hash, ours.logprob, ours.perplexity) == (
        theirs["hash"],
        theirs["logprob"],
        theirs["perplexity"],
    )


def test_an_encoder_embeds_as_the_command_does(python, tmp_path, tiny):
    encoder = isobit.Model("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A cat sits.", "A dog runs far."]
    python("-m", "isobit", "embed", *texts, "-o", tmp_path / "v.npy")
    vectors = encoder.embed(texts)
    assert np.array_equal(vectors, np.load(tmp_path / "v.npy"))
    assert np.array_equal(encoder.embed(texts[1]), vectors[1])
    assert encoder.embed([]).shape == (0, 384)
    for keys in ({"d1": "A cat."}, {"A cat."}):
        with pytest.raises(TypeError, match="`texts` is a list"):
            encoder.embed(keys)
    with pytest.raises(isobit.InvalidError, match="truncate"):
        encoder.embed("word " * 300)
    assert encoder.embed("word " * 300, truncate=True).shape == (384,)
    with pytest.raises(isobit.UnsupportedError, match="only embed"):
        encoder.generate("Hi")
    with pytest.raises(isobit.UnsupportedError, match="encoder"):
        tiny.embed("Hi")


def test_receipts_hold_everywhere_until_they_are_edited(tiny, python, tmp_path):
    answer = pickle.loads(pickle.dumps(tiny.generate("Hi", max_tokens=4, receipt=True)))
    path = tmp_path / "r.json"
    answer.receipt.write(path)
    python("-m", "isobit", "verify", path)
    assert (
        isobit.verify(path, "reference")
        and isobit.verify(answer.receipt)
        and tiny.verify(path)
    )
    assert "not checked" in str(isobit.verify(path))

    edited = json.loads(answer.receipt.to_json())
    edited["generation"]["tokens"][2] ^= 1
    verdict = isobit.verify(isobit.Receipt(json.dumps(edited)))
    assert not verdict and verdict.details["holds"] is False

    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(isobit.Error):
        answer.receipt.write(notes)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.generate("Hi", max_new_tokens=3), TypeError, "max_new_tokens"),
        (lambda m: m.generate("Hi", n=2), TypeError, "generate_batch"),
        (lambda m: m.generate(["a", "b"]), TypeError, "generate_batch"),
        (lambda m: m.generate(b"Hi"), TypeError, "bytes"),
        (
            lambda m: m.generate("Hi", temperature="hot"),
            isobit.InvalidError,
            "`temperature`",
        ),
        (
            lambda m: m.generate("Hi", top_p=float("nan")),
            isobit.InvalidError,
            "`top_p`",
        ),
        (
            lambda m: m.generate("Hi", max_tokens=-1),
            isobit.InvalidError,
            "`max_tokens`",
        ),
        (lambda m: m.generate(""), isobit.InvalidError, "empty"),
        (lambda m: m.generate([1.5]), TypeError, "float"),
        (lambda m: m.generate([-1]), isobit.InvalidError, "out of range"),
        (lambda m: m.generate([10**6]), isobit.InvalidError, "out of range"),
        (lambda m: m.generate(np.ones((1, 3), int)), isobit.InvalidError, "one axis"),
        (lambda m: m.generate("\ud800"), UnicodeError, "surrogate"),
        (lambda m: m.generate_batch(["a", ""]), isobit.InvalidError, "prompt 1"),
        (lambda m: m.generate_batch([{"text": "a"}]), isobit.InvalidError, "text"),
        (lambda m: m.generate_batch(["a"], batch=0), isobit.InvalidError, "batch"),
        (lambda m: m.score("a", prompt=[1]), TypeError, "both"),
        (lambda m: m.score(""), isobit.InvalidError, "is empty"),
        (lambda m: m.score("a"), isobit.InvalidError, "no token"),
        (lambda m: isobit.Model("./no/such/folder"), FileNotFoundError, "no such"),
        (lambda m: isobit.Model("random:tiny", "tpu"), isobit.Error, "tpu"),
        (lambda m: isobit.Device("cpu", adapter=0), isobit.InvalidError, "adapter"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, call, error, words):
    with pytest.raises(error, match=words):
        call(tiny)
    assert len(tiny.generate("Hi", max_tokens=2).tokens) == 2


def test_an_error_keeps_its_reason_across_processes(tiny):
    with pytest.raises(ValueError) as caught:
        tiny.generate("a" * (tiny.context + 1), raw=True)
    assert pickle.loads(pickle.dumps(caught.value)).reason == "context_too_long"


def test_windows_and_a_receipt_that_cannot_hold_are_warned_of():
    model = isobit.Model("random:tiny", context=8)
    with pytest.warns(UserWarning, match="windows of 8 tokens, 4 apart"):
        assert model.score("x" * 20) == model.score("x" * 20, stride=4)
    with pytest.warns(UserWarning, match="will not hold"):
        receipt = model.generate("x", max_tokens=0, receipt=True).receipt
    assert not model.verify(receipt)


def test_a_receipt_is_verified_as_the_server_gives_it(tiny, tmp_path):
    receipt = tiny.generate("x", max_tokens=2, receipt=True).receipt
    assert isobit.verify(json.loads(receipt.to_json()))
    with pytest.raises(isobit.InvalidError, match="is a folder"):
        isobit.verify(tmp_path)
    with pytest.raises(isobit.InvalidError, match="without `allow_bounded`"):
        isobit.verify(receipt, isobit.Device("cpu", allow_bounded=True))
