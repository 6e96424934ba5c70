"""Load `isobit serve` with good clients and careless ones, under a small KV cache.

Every answer must have the hash of its own `isobit generate`, its receipt must hold, and
the server's memory must stay flat. Linux only.

Usage: check_load.py ISOBIT [SECONDS [REQUESTS]]
"""

import itertools
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from server_process import ENCODER, MODEL, Server, serving

CLIENTS = 32
CARELESS_CLIENTS = 4
CONTEXT = "--context=1024"
# The last third of the run may peak this much above the middle third.
MAX_GROWTH = 1.05
WORDS = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text("utf-8").split()
SETTINGS: list[dict[str, object]] = [
    {},
    {"top_k": 40, "top_p": 0.9},
    {"min_p": 0.1, "repetition_penalty": 1.2},
    {"frequency_penalty": 0.5, "logit_bias": {"30": 2}, "stop": ["."]},
]
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 20}}


def case(number: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """An endpoint, a body, and the line that asks `generate` for the first choice."""
    rng = random.Random(number)
    opening = WORDS[200 * rng.randrange(3) :][: rng.choice([0, 0, 20, 90, 180])]
    text = " ".join(opening + rng.choices(WORDS, k=rng.randint(1, 40)))
    settings = {"seed": rng.randrange(9), "temperature": rng.choice([0, 0.7, 1])}
    base = {**settings, **rng.choice(SETTINGS), "max_tokens": rng.randint(1, 40)}
    chat = {**base, "messages": [{"role": "user", "content": text}]}
    plain = {**base, "prompt": text}
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    kinds: list[tuple[str, Any, Any, Any]] = [
        ("/v1/completions", plain, {"raw": True}, {}),
        ("/v1/completions", plain, {"raw": True}, {"echo": True, "logprobs": 1}),
        ("/v1/chat/completions", chat, {}, {"n": 2}),
        ("/v1/chat/completions", chat, {}, {"stream": True}),
        (
            "/v1/chat/completions",
            chat,
            {"json_schema": SCHEMA},
            {"response_format": shape},
        ),
    ]
    path, both, only_line, only_body = rng.choice(kinds)
    return path, {**both, **only_body, "receipt": True}, {**both, **only_line}


def ask(server: Server, number: int) -> Any:
    path, body, _ = case(number)
    status, text = server.call(path, body)
    assert status == 200, text
    if body.get("stream"):
        text = text.split("data: ")[-2]
    return json.loads(text)["choices"][0]["isobit"]


def be_careless(server: Server, rng: random.Random) -> str:
    path, body, _ = case(rng.randrange(10_000))
    kind = rng.choice(["malformed", "oversized", "slow", "abandoned", "embedding"])
    if kind == "embedding":
        texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(3)]
        server.post("/v1/embeddings", {"input": texts})
        return kind
    data = bytearray(json.dumps(body).encode())
    if kind == "malformed":
        data[rng.randrange(len(data))] = rng.randrange(256)
    elif kind == "oversized":
        too_long = {"prompt": "word " * rng.choice([2000, 20_000, 1_000_000])}
        path, data = "/v1/completions", bytearray(json.dumps(too_long).encode())
    elif kind == "abandoned":
        data = bytearray(json.dumps({**body, "max_tokens": 900}).encode())
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    request = head.encode() + data
    if kind == "slow":
        request = request[: rng.randrange(len(request))]
    address = ("127.0.0.1", server.port)
    with socket.create_connection(address, 600) as client, suppress(ConnectionError):
        client.sendall(request)
        if kind == "abandoned":
            time.sleep(rng.uniform(0, 12))
        else:
            assert not client.recv(100).startswith(b"HTTP/1.1 5")
    return kind


def load(server: Server, seconds: float, requests: int) -> list[tuple[int, Any]]:
    """Goes round the requests until the time is up, and at least once."""
    numbers = itertools.count()
    deadline = time.monotonic() + seconds

    def good_client() -> list[tuple[int, Any]]:
        answers = []
        while (turn := next(numbers)) < requests or time.monotonic() < deadline:
            answers.append((turn % requests, ask(server, turn % requests)))
        return answers

    def careless_client(seed: int) -> Counter[str]:
        rng, kinds = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            kinds[be_careless(server, rng)] += 1
        return kinds

    memory = []
    with ThreadPoolExecutor(CLIENTS + CARELESS_CLIENTS) as pool:
        good = [pool.submit(good_client) for _ in range(CLIENTS)]
        careless = pool.map(careless_client, range(CARELESS_CLIENTS))
        while time.monotonic() < deadline:
            memory.append(server.resident_mib())
            time.sleep(1)
        answers = [answer for client in good for answer in client.result()]
        print(len(answers), "answers, beside", dict(sum(careless, Counter[str]())))
    tenths = [memory[len(memory) * i // 10 :][: len(memory) // 10] for i in range(10)]
    print("peak MiB in each tenth:", *(round(max(part)) for part in tenths))
    third = len(memory) // 3
    assert max(memory[2 * third :]) <= MAX_GROWTH * max(memory[third : 2 * third])
    return answers


def output_of(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", check=False
    )
    assert done.returncode == 0, done
    return done.stdout


def alone(isobit: Path, number: int) -> str:
    options = ["--prompts=-", CONTEXT, "--no-energy"]
    answer = output_of(isobit, "generate", *options, stdin=json.dumps(case(number)[2]))
    return str(json.loads(answer)["hash"])


def main() -> None:
    isobit = Path(sys.argv[1]).resolve()
    seconds, requests = [*map(int, sys.argv[2:]), *[600, 500][len(sys.argv) - 2 :]]
    models = ["--model", MODEL, "--embedding-model", ENCODER]
    limits = [CONTEXT, "--cache-mb=120", "--client-timeout=3"]
    with serving(isobit, *models, *limits) as server:
        answers = load(server, seconds, requests)
        lines = server.call("/metrics")[1].splitlines()
    metrics = dict(line.split() for line in lines if not line.startswith("#"))
    for name in ["cache_evictions", "preemptions", "answers_cancelled"]:
        print(name, metrics[f"isobit_{name}_total"])
        assert int(metrics[f"isobit_{name}_total"]) > 0

    hashes = [alone(isobit, number) for number in range(requests)]
    assert all(answer["hash"] == hashes[number] for number, answer in answers)
    with tempfile.TemporaryDirectory() as folder:
        for number, answer in answers:
            Path(folder, f"{number}.json").write_text(json.dumps(answer["receipt"]))
        output_of(isobit, "verify", folder)
    print(f"every hash is generate's, and {requests} receipts hold")


if __name__ == "__main__":
    main()
