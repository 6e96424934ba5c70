"""The Python package's speed: against the command, against onnxruntime, and on live weights.

Each ratio is the median of rounds in which its two sides take turns. It exits with 1 if a
target is missed.

Usage: python_package.py ISOBIT    with the release wheel installed
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import isobit

PROMPT = "Why is the sky blue?"


def compare(
    name: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> float:
    """Each side gives seconds. This gives our speed as a multiple of theirs."""
    ours()
    theirs()
    times = []
    for number in range(rounds):
        order = [ours, theirs] if number % 2 else [theirs, ours]
        found = {side: side() for side in order}
        times.append((found[ours], found[theirs]))
    ratios = sorted(other / own for own, other in times)
    own, other = (statistics.median(side) for side in zip(*times, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"{name}: {ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), {own:.3g} s against {other:.3g} s"
    )
    return ratio


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decoding(command: str) -> float:
    """The command answers a line at a time. Both keep the prompt's cache, so they only decode."""
    model = isobit.Model()
    line = json.dumps({"prompt": PROMPT, "max_tokens": 32, "ignore_eos": True})
    arguments = [command, "generate", "--prompts=-", "--batch=1"]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def ask() -> str:
            assert process.stdin and process.stdout
            print(line, file=process.stdin, flush=True)
            return str(json.loads(process.stdout.readline())["hash"])

        def generate() -> str:
            return model.generate(PROMPT, max_tokens=32, ignore_eos=True).hash

        def stream() -> str:
            return model.stream(PROMPT, max_tokens=32, ignore_eos=True).finish().hash

        assert ask() == generate() == stream()
        return min(
            compare(
                f"{own.__name__}, against the command",
                partial(seconds, own),
                partial(seconds, ask),
                41,
            )
            for own in (generate, stream)
        )


def tiny_onnx_call() -> float:
    """One linear layer of 8 by 8 and a ReLU."""
    info = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["h"]),
            helper.make_node("Relu", ["h"], ["y"]),
        ],
        "tiny",
        [info("x", TensorProto.FLOAT, ["n", 8])],
        [info("y", TensorProto.FLOAT, ["n", 8])],
        [numpy_helper.from_array(np.eye(8, dtype=np.float32), "w")],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10
    )
    feed = {"x": np.ones((1, 8), np.float32)}

    def timer(runtime: Any) -> Callable[[], float]:
        session = runtime.InferenceSession(model.SerializeToString())
        return lambda: (
            timeit.timeit(lambda: session.run(None, feed), number=5000) / 5000
        )

    return compare(
        "a tiny ONNX call, against onnxruntime", timer(isobit), timer(onnxruntime), 21
    )


def live_weights() -> None:
    loaded = isobit.Model(context=512)
    live = isobit.Trainer(loaded, batch=1, tokens=8, optimizer=isobit.SGD()).model
    with tempfile.TemporaryDirectory() as folder:
        live.save(folder)
        peers = {"f32": isobit.Model(folder, context=512), "bf16": loaded}
        for count in (1, 16):

            def sample(model: isobit.Model, count: int = count) -> float:
                return seconds(
                    lambda: model.generate_batch(
                        [PROMPT], n=count, max_tokens=12, ignore_eos=True
                    )
                )

            for name, peer in peers.items():
                title = f"{count} at a time on live weights, against loaded {name}"
                compare(title, partial(sample, live), partial(sample, peer), 7)


def main() -> int:
    is_met = [decoding(sys.argv[1]) >= 0.97, tiny_onnx_call() >= 0.5]
    live_weights()
    return 0 if all(is_met) else 1


if __name__ == "__main__":
    sys.exit(main())
