"""The contest against llama-server. Each round starts each server anew, on loopback."""

import json
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from contests import BINARIES, Model, Rows
from report import Row
from timing import Figures, fail, in_turn

CLIENTS = 8
TURNS = 2
PROMPT_WORDS = 60
ANSWER_TOKENS = 128
SHORT_TOKENS = 24
SHORT_TURNS = 20
WORDS = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text("utf-8").split()


class Answer(NamedTuple):
    first_token: float
    seconds: float
    tokens: int


@contextmanager
def started(command: Sequence[object]) -> Iterator[int]:
    """Gives the port, once the server has answered there."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    fail(f"{' '.join(words)} failed")
                time.sleep(0.1)
            ask(port, "Hello", 8)
            yield port
        finally:
            server.kill()


def is_healthy(port: int) -> bool:
    try:
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False


def prompt(seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=PROMPT_WORDS))


def ask(port: int, text: str, tokens: int = ANSWER_TOKENS) -> Answer:
    body = {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start = time.perf_counter()
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    first, last = 0.0, b""
    # The client shares the server's cores, so it parses only what it must.
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            last = line[6:]
            if not first and json.loads(last)["choices"][0]["delta"].get("content"):
                first = time.perf_counter() - start
    count = json.loads(last)["usage"]["completion_tokens"]
    return Answer(first, time.perf_counter() - start, count)


def crowd(command: Sequence[object]) -> Figures:
    """Each client asks again as soon as it has its answer."""
    with started(command) as port, ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        answers = list(
            pool.map(partial(ask, port), map(prompt, range(CLIENTS * TURNS)))
        )
        seconds = time.perf_counter() - start
    return {
        "rate": sum(answer.tokens for answer in answers) / seconds,
        "first": mean(answer.first_token for answer in answers),
    }


def one_client(port: int, generate: "subprocess.Popen[str]") -> Figures:
    """The rate of each. They are close, so they take turns at many short answers."""
    line = {"prompt": prompt(0), "max_tokens": SHORT_TOKENS, "ignore_eos": True}

    def piped() -> Figures:
        assert generate.stdin is not None and generate.stdout is not None
        start = time.perf_counter()
        print(json.dumps(line), file=generate.stdin, flush=True)
        assert len(json.loads(generate.stdout.readline())["tokens"]) == SHORT_TOKENS
        return {"seconds": time.perf_counter() - start}

    def served() -> Figures:
        return {"seconds": ask(port, prompt(0), SHORT_TOKENS).seconds}

    sides = {"serve": served, "generate": piped}
    # The first turn reads the prompt, which later ones find cached.
    in_turn(sides, 1)
    times = in_turn(sides, SHORT_TURNS)
    return {name: SHORT_TOKENS / mean(times[name]["seconds"]) for name in sides}


def contest(model: Model) -> Rows:
    threads = model.bench.threads
    options = ["--model", model.name, "--threads", threads]
    serve = [BINARIES / "isobit", "serve", *options]
    llama = [model.llama / "build/bin/llama-server", "-t", threads, "-np", CLIENTS]
    llama += ["-c", 1024 * CLIENTS]
    sides = {"ours": partial(crowd, serve)}
    for kind in ("f16", "bf16"):
        sides[kind] = partial(crowd, [*llama, "-m", model.gguf(kind)])
    theirs = in_turn(sides, model.bench.rounds)
    ours = theirs.pop("ours")
    # Each row has whichever of its types does best there.
    kind = max(theirs, key=lambda kind: median(theirs[kind]["rate"]))
    work = f"Serving {CLIENTS} clients, tokens/s"
    yield Row(work, ours["rate"], f"llama-server {kind}", theirs[kind]["rate"], 1.3)
    kind = min(theirs, key=lambda kind: median(theirs[kind]["first"]))
    work = "Their mean time to first token, s"
    peer = f"llama-server {kind}"
    yield Row(work, ours["first"], peer, theirs[kind]["first"], 1, True)
    yield alone(serve, options, model.bench.rounds)


def alone(serve: list[object], options: list[object], rounds: int) -> Row:
    generate = map(str, [BINARIES / "isobit", "generate", "--prompts=-", *options])
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with (
        started(serve) as port,
        subprocess.Popen(
            list(generate), stdin=pipe, stdout=pipe, stderr=quiet, text=True
        ) as process,
    ):
        rates = in_turn({"": partial(one_client, port, process)}, rounds)[""]
    work = "Serving one client, tokens/s"
    return Row(work, rates["serve"], "`generate`", rates["generate"], 0.97)
