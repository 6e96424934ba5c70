"""Threads, signals and forks. Those that could hang run in an interpreter of their own."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import blake3
import numpy as np
import pytest

import isobit


def test_importing_needs_only_numpy(python):
    loaded = python("-c", "import isobit, sys; print(*sys.modules)").split()
    assert not {"torch", "onnx", "lm_eval"} & set(loaded)


def test_threads_get_the_bits_that_they_get_alone(tiny, classifier):
    session = isobit.InferenceSession(classifier)

    def work(number):
        x = np.full((1 + number % 5, 3), number, np.float32)
        return (
            tiny.generate(
                "ab" * (1 + number), max_tokens=6, temperature=1, seed=number
            ),
            tiny.score("xyz" * (1 + number)),
            session.run(None, {"x": x})[0].tobytes(),
            isobit.ops.softmax(x).tobytes(),
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(48))) == list(map(work, range(48)))


def test_threads_take_turns_at_a_trainer(tiny):
    batch = [isobit.Sequence(range(9))]
    shared, alone = (isobit.Trainer(tiny, batch=1, tokens=8) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        steps = sorted(report.step for report in pool.map(shared.step, [batch] * 8))
    assert steps == [alone.step(batch).step for _ in range(8)]
    assert shared.hash() == alone.hash()


def test_other_threads_run_during_a_call(smol):
    worker = threading.Thread(target=smol.score, args=("word " * 300,))
    worker.start()
    turns = 0
    while worker.is_alive():
        turns += 1
        time.sleep(0.001)
    assert turns > 20


SIGNALS = """
import isobit, numpy as np, os, signal, threading
# A shell starts a job in the background with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
model = isobit.Model("random:135m")
before = model.generate([1], max_tokens=2)

def interrupt(error, call):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except error:
        assert model.generate([1], max_tokens=2) == before
    else:
        raise SystemExit("it ran to its end")

# Each of these would take many minutes.
long = {"max_tokens": 8000, "ignore_eos": True}
interrupt(KeyboardInterrupt, lambda: model.generate_batch([[1]] * 999, **long))
interrupt(KeyboardInterrupt, lambda: [model.generate([1], **long) for _ in range(99)])
interrupt(KeyboardInterrupt, lambda: model.score([1] * 10**6))
interrupt(KeyboardInterrupt, lambda: isobit.conformance.check(np.matmul, "matmul", grade="bounded", level="thorough"))

signal.signal(signal.SIGINT, lambda *_: model.generate([1], max_tokens=1))
interrupt(RuntimeError, lambda: model.score([1] * 10**6))
"""


def test_ctrl_c_ends_a_long_call_and_leaves_the_model_right(python):
    python("-c", SIGNALS)


FORKS = """
import gc, isobit, os, signal, sys, threading, time

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

def refused(call):
    try:
        call()
    except isobit.UnavailableError as error:
        assert "spawn" in str(error)
    else:
        raise SystemExit("it was not refused")

models = [isobit.Model("random:tiny", isobit.Device("cpu", threads=3))]
expected = models[0].generate("Hi" * 99, max_tokens=9)

def use_and_drop():
    assert models.pop().generate("Hi" * 99, max_tokens=9) == expected
    gc.collect()
    assert isobit.Model("random:tiny").generate("Hi" * 99, max_tokens=9) == expected
in_child(use_and_drop)

gpu = isobit.ops.apply("neg", 1.0, backend="wgpu")
on_gpu = isobit.Graph()
on_gpu = on_gpu.compile(-on_gpu.input("x", []), "wgpu")

def use_gpu():
    refused(lambda: on_gpu(x=1.0))
    refused(lambda: isobit.Device("wgpu"))
    use_and_drop()
in_child(use_gpu)
assert on_gpu(x=1.0) == gpu

threading.Thread(target=models[0].score, args=([1] * 10**7,), daemon=True).start()
time.sleep(3)
in_child(lambda: (refused(lambda: models[0].generate("Hi")), os._exit(0)))
"""


def test_a_forked_child_gives_the_right_result_or_an_exception(python):
    python("-c", FORKS)


def test_the_command_has_its_exit_codes_and_names_its_own_code(python):
    assert python("-m", "isobit", "--version").split() == ["isobit", isobit.__version__]
    python("-m", "isobit", "generate", code=2)
    python("-m", "isobit", "generate", "Hi", "--model", "./none", code=2)
    report = json.loads(
        python(
            "-m", "isobit", "conform", "--backend=cpu", "--op=neg", "--sample", "--json"
        )
    )
    with open(isobit._native.__file__, "rb") as library:
        assert report["program_blake3"] == blake3.blake3(library.read()).hexdigest()
    assert {"cpu", "reference", "wgpu"} <= {
        backend for backend, _, _ in isobit.devices()
    }


def test_ctrl_c_stops_the_command_as_a_signal_would():
    start = (
        "import runpy, signal; signal.signal(2, signal.default_int_handler);"
        "runpy.run_module('isobit', run_name='__main__')"
    )
    command = [
        sys.executable,
        "-c",
        start,
        "generate",
        "--prompts=-",
        "--model=random:tiny",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(b'"Hi"\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["hash"]
        process.send_signal(2)
        assert process.wait(30) == -2


def test_plug_ins_run_in_a_program_and_in_the_commands_workers(python, root, tmp_path):
    plugin = tmp_path / "relu.so"
    python("-m", "isobit", "export", "header", "-o", tmp_path)
    source = root / "examples/c-kernels/relu.c"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-I", tmp_path, source, "-o", plugin],
        check=True,
    )
    assert " passed, 0 failed" in python(
        "-m",
        "isobit",
        "conform",
        "--plugin",
        plugin,
        "--backend=cpu",
        "--kernel=cpu/my-relu",
        "--sample",
    )
    device = isobit.Device(plugins=[plugin])
    assert isobit.ops.apply("relu", [-1.0, 2.0], backend=device).tolist() == [0, 2]
    with pytest.raises(isobit.Error, match="relu.c"):
        isobit.Device(plugins=[source])
