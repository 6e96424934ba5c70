"""The contests against onnxruntime, on the same files and inputs."""

import sys
from functools import partial
from pathlib import Path

from contests import Bench, Rows
from report import Row
from timing import Figures, execute, in_turn, run

SECONDS = 2
# A title, a model and a batch size of scripts/onnx_exports.py, the tokens of a text, and the target.
WORK = [
    ("MiniLM 1×16", "minilm", 1, 16, 1.0),
    ("MiniLM 32×128", "minilm", 32, 128, 1.0),
    ("ViT-base", "vit-base", 1, 0, 1.0),
    ("ResNet-50", "resnet-50", 1, 0, 0.9),
    ("Whisper-tiny's encoder", "whisper-tiny-encoder", 1, 0, None),
]


def prepare(bench: Bench, name: str, batch: int, tokens: int) -> list[str]:
    """The paths of a model and its inputs. PyTorch is left to a child, so that this process stays small."""
    script = Path(__file__).parent.parent / "scripts/onnx_exports.py"
    command = [sys.executable, "-B", script, bench.tools / "onnx", name, batch, tokens]
    return execute(command).output.decode().splitlines()[-2:]


def ours(bench: Bench, model: str, inputs: str) -> Figures:
    result, memory = bench.isobit(
        "--model", model, "--input", inputs, "--seconds", SECONDS
    )
    return {
        "rate": 1e3 / result["run_ms"],
        "memory": memory,
        "new": result["new_shape_run_ms"],
    }


def theirs(bench: Bench, model: str, inputs: str) -> Figures:
    script = Path(__file__).with_name("peer_onnx.py")
    result, memory = run(
        [sys.executable, script, model, inputs, bench.threads, SECONDS]
    )
    return {"rate": 1e3 / result["run_ms"], "memory": memory - result["python_mib"]}


def contest(bench: Bench) -> Rows:
    for title, name, batch, tokens, target in WORK:
        files = prepare(bench, name, batch, tokens)
        sides = {side.__name__: partial(side, bench, *files) for side in (ours, theirs)}
        mine, its = in_turn(sides, bench.rounds).values()
        yield Row(f"{title}, runs/s", mine["rate"], "onnxruntime", its["rate"], target)
        yield Row(
            f"{title}, MiB", mine["memory"], "onnxruntime", its["memory"], 1.0, True
        )
        if tokens == 16:
            one_run = [1e3 / rate for rate in mine["rate"]]
            # The target is 50 ms.
            most = 50 / max(one_run)
            yield Row(
                f"{title} as a new shape, ms",
                mine["new"],
                "A known shape",
                one_run,
                most,
                True,
            )
