"""KL divergence from an f16 model's predictions, as `llama-perplexity` defines it.

That program stores the f16 model's log-probabilities, and scores llama.cpp against them.
isobit is scored here, against the same file and by the same sum.
"""

import gzip
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from timing import execute, fail

CHUNKS = 8
CHUNK_TOKENS = 512
# A token whose log-probability in the f16 model is no higher is left out of the sum.
FLOOR = -16
HISTORY = "debian-history/usr/share/doc/debian-history/docs/project-history.en.txt.gz"


def prose(tools: Path) -> str:
    """The last chapter of "A Brief History of Debian", with a paragraph on each line."""
    with gzip.open(tools / HISTORY, "rt", encoding="utf-8") as file:
        chapter = file.read().rpartition("A Detailed History")[2]
    return "\n".join(" ".join(part.split()) for part in chapter.split("\n\n")).strip()


@dataclass
class Baseline:
    """The f16 model's predictions for the second half of each chunk."""

    program: Path
    threads: int
    folder: Path

    @staticmethod
    @contextmanager
    def of(f16: Path, tools: Path, threads: int) -> Iterator["Baseline"]:
        with tempfile.TemporaryDirectory() as folder:
            program = tools / "llama.cpp/build/bin/llama-perplexity"
            baseline = Baseline(program, threads, Path(folder))
            text = baseline.folder / "prose.txt"
            text.write_text(prose(tools), encoding="utf-8")
            baseline.perplexity(f16, "-f", text, "--chunks", CHUNKS)
            yield baseline

    def perplexity(self, model: Path, *options: object) -> str:
        command = [self.program, "-m", model, "-t", self.threads, "-c", CHUNK_TOKENS]
        stored = ["--kl-divergence-base", self.folder / "base"]
        return execute([*command, *stored, *options]).output.decode()

    def theirs(self, model: Path) -> float:
        found = re.search(
            r"Mean +KLD: +(\S+)", self.perplexity(model, "--kl-divergence")
        )
        return float(found[1]) if found else fail("llama-perplexity gave no mean KLD")

    def ours(self, isobit: Path, model: Path, activations: str) -> float:
        import numpy as np

        means = []
        output = self.folder / "logits.npy"
        command = [isobit, "logits", "--model", model, "--activations", activations]
        with (self.folder / "base").open("rb") as base:
            base.seek(len("_logits_"))
            length, vocabulary, chunks = np.fromfile(base, "<i4", 3)
            tokens = np.fromfile(base, "<i4", chunks * length).reshape(chunks, length)
            # A row's log-probabilities are `scale * code + least`.
            codes = ("codes", "<u2", vocabulary + vocabulary % 2)
            row = np.dtype([("scale", "<f4", (1,)), ("least", "<f4", (1,)), codes])
            for chunk in tokens:
                ids = ",".join(map(str, chunk))
                execute(
                    [*command, "--threads", self.threads, "--tokens", ids, "-o", output]
                )
                logits = np.load(output)[length // 2 : -1].astype(np.float64)
                logits -= logits.max(axis=1, keepdims=True)
                ours = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
                rows = np.fromfile(base, row, len(ours))
                f16 = rows["scale"] * rows["codes"][:, :vocabulary] + rows["least"]
                terms = np.where(f16 > FLOOR, np.exp(f16) * (f16 - ours), 0)
                means.append(terms.sum(axis=1).mean())
        return float(np.mean(means))
