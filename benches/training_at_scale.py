"""Measure LoRA against PEFT, the memory of large runs, and what a second worker gains.

It prints a line for each figure, and exits with 1 if one misses its target.
"""

import argparse
import json
import os
import pydoc_data.topics
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from timing import Figures, execute, in_turn, run, summary

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
RANK, RATE = 16, 1e-3
GB_PER_MIB = 2**20 / 1e9


def train_in_peft(adapter: str, data: str, steps: str) -> None:
    """Prints what `isobit train --json` does."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    rows = [
        json.loads(line)["input_ids"] for line in Path(data).read_text().splitlines()
    ]
    base = AutoModelForCausalLM.from_pretrained(MODEL.format("360M"), dtype="float32")
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, fused=True)
    losses, seconds = [], []
    for batch in torch.tensor(rows).split(4)[: int(steps)]:
        start = time.perf_counter()
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    print(
        json.dumps({"losses": losses, "seconds_per_step": statistics.median(seconds)})
    )


def write_data(path: str) -> None:
    """Sequences of 256 tokens, from the text of Python's manual."""
    import isobit

    ids = isobit.Model().encode(Path(path).with_suffix(".txt").read_text())
    rows = (ids[start : start + 257] for start in range(0, 80 * 256, 256))
    Path(path).write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in rows)
    )


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.text, self.data = folder / "data.txt", folder / "data.jsonl"
        self.text.write_text(
            "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
        )
        # Loading a model here would hide the peak memory of smaller children.
        execute([sys.executable, __file__, "--child", "data", self.data])
        self.misses = 0

    def report(self, line: str, is_met: bool) -> None:
        print(line + ("" if is_met else "  MISSED"), flush=True)
        self.misses += not is_met

    def train(
        self, model: object, flags: str, launcher: str = "", data: Path | None = None
    ) -> tuple[Any, float]:
        program = (
            [sys.executable, *launcher.split()] if launcher else [self.args.isobit]
        )
        files = [
            "--model",
            model,
            "--data",
            data or self.data,
            "-o",
            self.folder / f"run{time.time_ns()}",
        ]
        result = run(
            [
                *program,
                "train",
                *files,
                f"--lr={RATE}",
                "--no-shuffle",
                "--json",
                "--no-energy",
                *flags.split(),
            ]
        )
        for weights in self.folder.glob("run*/[cm]*.[is]*"):
            weights.unlink()
        return result

    def race(
        self, contestants: dict[str, Callable[[], tuple[Any, float]]]
    ) -> tuple[float, str, dict[str, Any]]:
        """How many times as fast the first is as the second, their figures, and their results."""
        results = {}

        def measure(name: str) -> Figures:
            results[name], peak = contestants[name]()
            return {
                "seconds": results[name]["seconds_per_step"],
                "GB": peak * GB_PER_MIB,
            }

        samples = in_turn(
            {name: partial(measure, name) for name in contestants}, self.args.rounds
        )
        first, second = (
            statistics.median(figures["seconds"]) for figures in samples.values()
        )
        lines = [
            f"{name} {summary(figures['seconds'])} s a step, {max(figures['GB']):.2f} GB"
            for name, figures in samples.items()
        ]
        return second / first, "; ".join(lines), results

    def peft(self) -> None:
        model, first = MODEL.format("360M"), self.folder / "first"
        start = f"--model {model} --lora {RANK} --steps 0 --seq 256".split()
        execute([self.args.isobit, "train", *start, "--data", self.data, "-o", first])
        steps = self.args.steps
        ratio, figures, results = self.race(
            {
                "isobit": lambda: self.train(
                    model, f"--lora-adapter {first} --batch 4 --seq 256 --steps {steps}"
                ),
                "PEFT": lambda: run(
                    [
                        sys.executable,
                        __file__,
                        "--child",
                        "peft",
                        first,
                        self.data,
                        steps,
                    ]
                ),
            }
        )
        self.report(
            f"LoRA on 360M: {ratio:.2f} times PEFT's speed ({figures})", ratio >= 1.3
        )
        pairs = zip(results["isobit"]["losses"], results["PEFT"]["losses"], strict=True)
        worst = max(abs(ours - theirs) for ours, theirs in pairs)
        self.report(
            f"largest difference from PEFT's loss in {steps} steps: {worst:.1e}",
            worst < 1e-3,
        )

    def workers(self, kind: str, flags: str, target: float) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        launcher = "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 -m isobit"
        train = partial(
            self.train,
            MODEL.format("135M"),
            f"{flags} --batch 4 --threads 1",
            data=self.text,
        )
        ratio, figures, results = self.race(
            {"two": partial(train, launcher), "one": partial(train, "-m isobit")}
        )
        is_same = results["one"]["hash"] == results["two"]["hash"]
        self.report(
            f"2 workers, {kind}: {ratio:.2f} times as fast ({figures}), same hash: {is_same}",
            is_same and ratio >= target,
        )

    def workers_lora(self) -> None:
        self.workers("LoRA, 4 × 256", f"--lora {RANK} --seq 256 --steps 4", 1.7)

    def workers_short(self) -> None:
        """A sequence sends the same bytes whatever its length, so short ones gain less."""
        self.workers("full, 4 × 256", "--seq 256 --steps 4", 1)

    def workers_long(self) -> None:
        self.workers("full, 4 × 1024", "--seq 1024 --steps 3", 1.5)

    def memory(self) -> None:
        model = MODEL.format("1.7B")
        flags = f"--lora {RANK} --batch 4 --seq 256 --steps 1"
        for name, source, limit in (
            ("bf16", lambda: model, 6),
            ("Q4_K_M", lambda: self.quantised(model), 4),
        ):
            result, peak = self.train(source(), flags)
            size = peak * GB_PER_MIB
            self.report(
                f"LoRA on 1.7B from {name}: {size:.2f} GB, {result['seconds_per_step']:.0f} s a step",
                size < limit,
            )

    def quantised(self, model: str) -> Path:
        llama: Path = self.args.llama_cpp
        path = llama / f"{model.replace('/', '--')}-q4_k_m.gguf"
        if not path.exists():
            locate = f"import huggingface_hub as h; print(h.hf_hub_download('{model}', 'config.json'))"
            source = Path(
                execute([sys.executable, "-c", locate]).output.decode().strip()
            ).parent
            wide, unfinished = (
                self.folder / "wide.gguf",
                path.with_suffix(".unfinished"),
            )
            execute(
                [
                    sys.executable,
                    llama / "convert_hf_to_gguf.py",
                    source,
                    "--outtype",
                    "f16",
                    "--outfile",
                    wide,
                ]
            )
            execute([llama / "build/bin/llama-quantize", wide, unfinished, "q4_k_m"])
            unfinished.rename(path)
        return path

    def length(self) -> None:
        sizes = {}
        for tokens in (512, 1024, 2560, 5120):
            flags = f"--lora {RANK} --recompute --batch 1 --seq {tokens} --steps 1"
            result, peak = self.train(MODEL.format("135M"), flags, data=self.text)
            sizes[tokens] = peak * GB_PER_MIB
            print(
                f"{tokens} tokens: {sizes[tokens]:.2f} GB, {result['seconds_per_step']:.1f} s a step",
                flush=True,
            )
        early = (sizes[2560] - sizes[512]) / 2048 * 1e3
        late = (sizes[5120] - sizes[2560]) / 2560 * 1e3
        self.report(
            f"MB for each further token: {early:.2f} up to 2560, then {late:.2f}",
            late < 1.1 * early,
        )


def main() -> int:
    parts = [
        "peft",
        "workers_lora",
        "workers_short",
        "workers_long",
        "memory",
        "length",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isobit", default="target/release/isobit")
    parser.add_argument(
        "--llama-cpp", type=Path, help="its source, with a `build` folder"
    )
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="against PEFT")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        children: dict[str, Callable[..., None]] = {
            "peft": train_in_peft,
            "data": write_data,
        }
        children[args.child[0]](*args.child[1:])
        return 0
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for part in args.only or parts:
            getattr(bench, part)()
    return 1 if bench.misses else 0


if __name__ == "__main__":
    sys.exit(main())
