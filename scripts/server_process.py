"""Runs `isobit serve` on a free port of loopback, for the checks of the server."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Server:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def call(self, path: str, body: object = None) -> tuple[int, str]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        try:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def post(self, path: str, body: object) -> Any:
        status, text = self.call(path, body)
        assert status == 200, text
        return json.loads(text)

    def resident_mib(self) -> float:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(x.split()[1]) for x in lines if x.startswith("VmRSS")) / 1024


@contextmanager
def serving(isobit: Path, *options: object) -> Iterator[Server]:
    """At the end, the server must stop cleanly on SIGTERM, and never have panicked."""
    command = [str(word) for word in (isobit, "serve", "--port=0", *options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            line = next(line for line in process.stderr if line.startswith("serving"))
            yield Server(process.pid, int(line.rsplit(":", 1)[1].split("/")[0]))
        finally:
            process.terminate()
        log = process.stderr.read()
    assert process.returncode == 0 and "panicked" not in log, log
