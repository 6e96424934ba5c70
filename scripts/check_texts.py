"""Check `isobit embed` against sentence-transformers, and `isobit score` against transformers.

Usage: check_texts.py ISOBIT [OPTIONS OF ANOTHER DEVICE]...
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REAL = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    # These have no modules, and were saved with a head.
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of a vector's length, or of 1 if that is less.
TOLERANCE = 1e-5
PROSE = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text(encoding="utf-8")
TEXTS = [
    "A cat sits on the mat.",
    "",
    "  Leading and trailing space \n",
    "Ünïcödé, ﬁne print, 東京, Привет, and 🙂.",
    "It spells [SEP], [MASK], <pad> and </s>.",
    "tab\tand\u00a0no-break\u200bspace",
    *(" ".join(PROSE.split()[:words]) for words in (9, 17, 33, 70, 130, 900)),
]


def run(isobit: str, lines: list[Any], *options: object) -> list[Any]:
    command = [isobit, *map(str, options), "--data", "-", "--json"]
    given = "\n".join(map(json.dumps, lines))
    done = subprocess.run(
        command, input=given, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def embed(
    isobit: str, folder: Path, model: object, texts: list[str], *options: str
) -> Any:
    run(
        isobit,
        texts,
        "embed",
        "--model",
        model,
        "--truncate",
        "-o",
        folder / "v.npy",
        *options,
    )
    return np.load(folder / "v.npy")


def variants(folder: Path) -> Iterator[Path]:
    """Folders that today's sentence-transformers saves, with what the real models lack."""
    encoder = modules.Transformer("google-bert/bert-base-cased", max_seq_length=40)
    pooling = modules.Pooling(768, POOLINGS)
    prompts = {"query": "Find: ", "document": ""}
    SentenceTransformer(
        modules=[encoder, pooling], prompts=prompts, default_prompt_name="query"
    ).save(str(folder / "pooled"))
    settings = folder / "pooled/sentence_bert_config.json"
    settings.write_text(
        json.dumps({**json.loads(settings.read_text()), "do_lower_case": True})
    )
    yield folder / "pooled"
    SentenceTransformer(MINILM, truncate_dim=100).save(str(folder / "short"))
    yield folder / "short"


def check_embeddings(
    isobit: str, folder: Path, devices: list[str]
) -> Iterator[tuple[bool, str]]:
    for model in [*REAL, *variants(folder)]:
        ours = embed(isobit, folder, model, TEXTS)
        theirs = np.asarray(SentenceTransformer(str(model)).encode(TEXTS))
        sizes = np.maximum(np.linalg.norm(theirs, axis=1), 1)
        errors = np.abs(ours - theirs).max(1) / sizes
        yield (
            errors.max() <= TOLERANCE,
            f"{Path(str(model)).name}: within {errors.max():.1e}, at text {errors.argmax()}",
        )
        alone = [
            embed(isobit, folder, model, [TEXTS[n]], "--threads", "1") for n in (0, 8)
        ]
        yield (
            np.concatenate(alone).tobytes() == ours[[0, 8]].tobytes(),
            "  the same bits alone",
        )
    expected = embed(isobit, folder, MINILM, TEXTS[:2])
    for device in ["--backend reference", "--isa scalar", *devices]:
        found = embed(isobit, folder, MINILM, TEXTS[:2], *device.split())
        yield found.tobytes() == expected.tobytes(), f"the same bits with {device}"


def check_scores(isobit: str) -> Iterator[tuple[bool, str]]:
    context, stride = 64, 24
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float64
    )
    lines = [
        " ".join(PROSE.split()[:150]),
        {"prompt": "The capital of France is ", "continuation": "Paris."},
    ]
    *scores, _ = run(isobit, lines, "score", "--context", context, "--stride", stride)
    for score in scores:
        tokens = score["tokens"]
        expected: dict[int, float] = {}
        for start in reversed(range(0, len(tokens) - 1, stride)):
            window = torch.tensor(tokens[start : start + context + 1])
            with torch.no_grad():
                logprobs = model(window[None, :-1]).logits[0].log_softmax(-1)
            expected |= {
                start + n + 1: float(logprobs[n, token])
                for n, token in enumerate(window[1:])
            }
        scored = [
            expected[n] for n in range(len(tokens) - score["scored"], len(tokens))
        ]
        error = np.abs(np.subtract(score["logprobs"], scored)).max()
        yield (
            error < 1e-3,
            f"{len(scored)} of {len(tokens)} tokens scored, within {error:.1e}",
        )


def main() -> int:
    isobit, *devices = sys.argv[1:]
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for checks in (
            check_embeddings(isobit, Path(folder), devices),
            check_scores(isobit),
        ):
            for passed, detail in checks:
                failures += not passed
                print("ok    " if passed else "FAILED", detail, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
