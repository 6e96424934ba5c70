"""Check fine-tuning against PyTorch's in f32, on the same batches.

Both take 20 steps: their losses must agree within 1e-3 relative, and the folder that
isobit writes must load in transformers and score like PyTorch's own result.
"""

import argparse
import json
import pydoc_data.topics
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from timing import run

BATCH, TOKENS, RATE, STEPS = 4, 128, 1e-4, 20
TOLERANCE = 1e-3


def write_data(model: str, path: Path) -> None:
    """A batch for each step and one more, from the text of Python's manual."""
    from transformers import AutoTokenizer

    text = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    ids = AutoTokenizer.from_pretrained(model).backend_tokenizer.encode(text).ids
    starts = range(0, (STEPS + 1) * BATCH * TOKENS, TOKENS)
    lines = (json.dumps({"input_ids": ids[i : i + TOKENS + 1]}) + "\n" for i in starts)
    path.write_text("".join(lines))


def train_in_pytorch(args: argparse.Namespace) -> None:
    """Prints what `isobit train --json` does, and the loss on the unused batch."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    rows = [
        json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()
    ]
    batches = torch.tensor(rows).split(BATCH)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    # The fused form is PyTorch's fastest, and needs the least memory.
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def loss_on(batch: Any) -> Any:
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())

    losses, seconds = [], []
    for batch in batches[: args.peer]:
        start = time.perf_counter()
        loss = loss_on(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        result = {"losses": losses, "held_out": loss_on(batches[-1]).item()}
    print(json.dumps(result | {"seconds_per_step": statistics.median(seconds or [0])}))


class Trainers:
    """Both trainers, on the same data. Each gives its JSON and its peak memory."""

    def __init__(self, isobit: str, model: str, threads: int, folder: Path) -> None:
        self.isobit, self.model, self.tuned = isobit, model, folder / "tuned"
        # Importing transformers here would hide the peak memory of smaller children.
        with ProcessPoolExecutor(1) as elsewhere:
            elsewhere.submit(write_data, model, folder / "data.jsonl").result()
        self.shared = ["--data", folder / "data.jsonl", "--threads", threads, "--model"]

    def ours(self, steps: int) -> tuple[Any, float]:
        sizes = f"--batch {BATCH} --seq {TOKENS} --lr {RATE} --steps {steps}".split()
        flags = ["--no-shuffle", "-o", self.tuned, "--overwrite", "--json"]
        return run([self.isobit, "train", *self.shared, self.model, *sizes, *flags])

    def theirs(self, steps: int, *model: object) -> tuple[Any, float]:
        command = [sys.executable, __file__, "--peer", steps, *self.shared]
        return run([*command, *(model or [self.model])])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isobit", default="target/release/isobit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--dtype", default="float32", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer is not None:
        train_in_pytorch(args)
        return 0

    with tempfile.TemporaryDirectory() as folder:
        trainers = Trainers(args.isobit, args.model, args.threads, Path(folder))
        (mine, _), (peer, _) = trainers.ours(STEPS), trainers.theirs(STEPS)
        # With `auto`, the folder's own config decides the type.
        loaded, _ = trainers.theirs(0, trainers.tuned, "--dtype", "auto")

    pairs = zip(mine["losses"], peer["losses"], strict=True)
    worst = max(abs(a / b - 1) for a, b in pairs)
    held_out = abs(loaded["held_out"] / peer["held_out"] - 1)
    print(f"losses from {peer['losses'][0]:.4f} to {peer['losses'][-1]:.4f}")
    print(f"worst relative difference in {STEPS} steps: {worst:.1e}")
    print(f"the saved folder in transformers, on an unused batch: {held_out:.1e}")
    return 0 if max(worst, held_out) < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
