"""Check isobit's logits and training against transformers, on real and seeded models.

Needs torch, transformers and numpy.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from model_checks import (
    GPT2,
    SEEDED,
    Isobit,
    Outcome,
    Report,
    argument_parser,
    download,
    hide_progress,
    same_hash,
    seeded_folder,
)
from pytorch_fixture import TEXT, logits, rms_error

REAL = {"gpt2": GPT2, "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
ERROR_RATIO = 1.25
LOSS_TOLERANCE = 1e-3
STEPS, BATCH, SEQ, RATE = 3, 2, 16, 1e-3


def accuracy(isobit: Isobit, folder: Path, tokens: list[int]) -> Outcome:
    values = isobit.logits(folder, tokens)["values"]
    truth = logits(tokens, torch.float64, folder)
    ours = rms_error(values, truth)
    theirs = rms_error(logits(tokens, torch.float32, folder), truth)
    return ours <= ERROR_RATIO * theirs, (
        f"{len(tokens)} tokens, RMS error against f64: isobit {ours:.3e}, "
        f"PyTorch f32 {theirs:.3e}, ratio {ours / theirs:.2f}"
    )


def invariance(
    isobit: Isobit, folder: Path, tokens: list[int], option: str, values: list[object]
) -> Outcome:
    return same_hash(
        {
            f"{option} {value}": isobit.logits(folder, tokens, option, value)["hash"]
            for value in values
        }
    )


def load(folder: Path) -> tuple[Any, dict[str, Any]]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    return model, {kind: keys for kind, keys in info.items() if keys}


def adamw_losses(folder: Path, batches: Any) -> list[float]:
    """Each batch's loss, before the update that it leads to."""
    model, _ = load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def training(isobit: Isobit, folder: Path) -> Outcome:
    # The batches share a few tokens, so that each update moves the next loss.
    torch.manual_seed(0)
    batches = torch.randint(100, 108, (STEPS + 1, BATCH, SEQ + 1))
    records = batches[:STEPS].flatten(0, 1).tolist()
    data, tuned = isobit.scratch / "data.jsonl", isobit.scratch / f"{folder.name}-tuned"
    data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in records))
    options = ["--steps", STEPS, "--batch", BATCH, "--seq", SEQ, "--lr", RATE]
    ours = isobit.json(
        "train", folder, "--data", data, "--no-shuffle", "-o", tuned, *options
    )["losses"]

    saved, problems = load(tuned)
    if problems:
        return False, f"transformers loads the saved folder with {problems}"
    # One more batch shows that the saved weights are the trained ones.
    with torch.no_grad():
        ours.append(saved(batches[STEPS], labels=batches[STEPS]).loss.item())
    theirs = adamw_losses(folder, batches)
    error = (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max().item()
    return error <= LOSS_TOLERANCE, (
        f"losses {' '.join(f'{loss:.4f}' for loss in ours[:STEPS])}, then "
        f"{ours[STEPS]:.4f} from the saved folder, which has no missing keys; "
        f"relative difference from PyTorch {error:.1e}"
    )


def main() -> int:
    names = [*SEEDED, *REAL]
    arguments = argument_parser(__doc__, names).parse_args()
    backends = list(dict.fromkeys(arguments.backend))
    hide_progress()
    report = Report()
    with tempfile.TemporaryDirectory() as scratch:
        isobit = Isobit(arguments.isobit, Path(scratch))
        for name in dict.fromkeys(arguments.only or names):
            real = name in REAL
            folder = (
                download(REAL[name]) if real else seeded_folder(name, Path(scratch))
            )
            tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
            report.check(f"{name} accuracy", accuracy, isobit, folder, tokens)
            chunks = (tokens, "--chunk", [1, 7, len(tokens)])
            report.check(f"{name} chunks", invariance, isobit, folder, *chunks)
            devices = (tokens[: 3 if real else 20], "--backend", backends)
            report.check(f"{name} backends", invariance, isobit, folder, *devices)
            if not real:
                report.check(f"{name} training", training, isobit, folder)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
