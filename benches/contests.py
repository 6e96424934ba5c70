"""What is compared with what. Each contest runs its contestants in turn, and gives rows."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from json import loads
from pathlib import Path
from statistics import median

from pytorch_training import Trainers
from report import Row
from timing import Figures, execute, in_turn, run

BINARIES = Path(__file__).parent.parent / "target/release"
PROMPT = "Why is the sky blue?"
Rows = Iterator[Row]


@dataclass
class Bench:
    """The contests that need no model."""

    tools: Path
    threads: int
    rounds: int

    def machine(self, mebibytes: int) -> Figures:
        figures: Figures = run([BINARIES / "machine", self.threads, mebibytes])[0]
        return figures

    def isobit(self, *options: object, threads: int = 0) -> tuple[Figures, float]:
        command = [BINARIES / "isobit", "bench", "--no-energy", "--json"]
        return run([*command, "--threads", threads or self.threads, *options])

    def op(self, op: str, shapes: list[str], repeat: int) -> list[list[float]]:
        """Our seconds and the peer's."""
        options = ["--op", op, "--repeat", repeat, *(f"--shape={s}" for s in shapes)]
        python = self.tools / ("openblas" if op == "matmul" else "pytorch")
        peer = [python / "bin/python", Path(__file__).with_name("peer_op.py")]
        settings = ["--set", "eps=1e-5"] * (op == "rms_norm")
        ours = [BINARIES / "isobit", "bench", "--no-energy", "--json", *settings]
        options += ["--threads", self.threads]
        contestants = {
            "ours": lambda: {
                "seconds": run(ours + options)[0]["results"][0]["seconds"]
            },
            "theirs": lambda: run(peer + options)[0],
        }
        return [s["seconds"] for s in in_turn(contestants, self.rounds).values()]

    def matmul(self) -> Rows:
        for m, k, n in [(1024, 1024, 1024), (512, 576, 1536)]:
            times = self.op("matmul", [f"{m}x{k}", f"{k}x{n}"], 60)
            ours, theirs = ([2e-9 * m * k * n / t for t in side] for side in times)
            work = f"f32 matmul {m}×{k}×{n}, GFLOP/s"
            yield Row(work, ours, "OpenBLAS", theirs, 0.95)

    def rows(self) -> Rows:
        names = {"softmax": "Softmax", "rms_norm": "RMS norm", "silu": "SiLU"}
        for op, name in names.items():
            times = self.op(op, ["512x1536", *["1536"] * (op == "rms_norm")], 1000)
            ours, theirs = ([1 / t for t in side] for side in times)
            yield Row(f"{name} 512×1536, calls/s", ours, "PyTorch", theirs, 1.0)

    def compiling(self) -> Rows:
        def compile_graph(nodes: int) -> Figures:
            result = run([BINARIES / "compile-time", nodes])[0]
            return {"each": 1e6 * result["seconds"] / result["nodes"]}

        sizes = {str(n): partial(compile_graph, n) for n in (100_000, 10_000)}
        large, small = (s["each"] for s in in_turn(sizes, self.rounds).values())
        work = "Compiling 100,000 nodes, µs a node"
        yield Row(work, large, "10,000 nodes", small, 2, True)


class Model:
    """The contests on one model."""

    def __init__(self, bench: Bench, name: str) -> None:
        from huggingface_hub import snapshot_download

        self.bench, self.name, self.short = bench, name, name.split("/")[-1]
        patterns = ["*.json", "merges.txt", "model*.safetensors"]
        self.folder = Path(snapshot_download(name, allow_patterns=patterns))
        self.config = loads((self.folder / "config.json").read_text())
        self.llama = bench.tools / "llama.cpp"
        self.fewer_rounds = bench.rounds // 2 + 1

    def gguf(self, kind: str) -> Path:
        path = self.llama / f"{self.name.replace('/', '--')}-{kind}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(".unfinished")
            if kind in ("f16", "bf16", "q8_0"):
                script = [sys.executable, self.llama / "convert_hf_to_gguf.py"]
                execute(
                    [*script, self.folder, "--outtype", kind, "--outfile", unfinished]
                )
            else:
                quantise = self.llama / "build/bin/llama-quantize"
                execute([quantise, self.gguf("f16"), unfinished, kind])
            unfinished.rename(path)
        return path

    def ours(
        self, prefill: int, decode: int, *more: object, kind: str = "", threads: int = 0
    ) -> Callable[[], Figures]:
        model = ["--model", self.gguf(kind) if kind else self.name, "--repeat", 1]
        sizes = ["--prefill", prefill, "--decode", decode, *more]

        def once() -> Figures:
            result, memory = self.bench.isobit(*model, *sizes, threads=threads)
            rates = {name: result[f"{name}_tok_s"] for name in ("prefill", "decode")}
            return rates | {"memory": memory}

        return once

    def theirs(
        self,
        prefill: int,
        decode: int,
        *more: object,
        kind: str,
        flash: str = "0,1",
        build: str = "build",
    ) -> Callable[[], Figures]:
        command = [
            self.llama / build / "bin/llama-bench",
            "-m",
            self.gguf(kind),
            "-r",
            1,
        ]
        sizes = ["-p", prefill, "-n", decode, "-t", self.bench.threads, *more]
        sizes += ["-fa", flash]

        def once() -> Figures:
            tests, memory = run([*command, *sizes, "-o", "json"])
            # With and without flash attention, the faster counts.
            tests.sort(key=lambda test: test["avg_ts"])
            rates = {"decode" if t["n_gen"] else "prefill": t["avg_ts"] for t in tests}
            return rates | {"memory": memory}

        return once

    def sixteen_bits(self) -> Rows:
        size = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        contestants: dict[str, Callable[[], Figures]] = {
            "llama.cpp f16": self.theirs(512, 128, kind="f16"),
            "ours": self.ours(512, 128),
            "llama.cpp bf16": self.theirs(512, 128, kind="bf16"),
            "machine": partial(self.bench.machine, size >> 20),
            "together": self.ours(0, 128, "--batch", 8),
        }
        found = in_turn(contestants, self.bench.rounds)
        ours, peers = found["ours"], ["llama.cpp f16", "llama.cpp bf16"]

        def against_faster(work: str, figure: str, target: float) -> Row:
            peer = max(peers, key=lambda peer: median(found[peer][figure]))
            return Row(work, ours[figure], peer, found[peer][figure], target)

        yield against_faster("Prefill 512, tokens/s", "prefill", 1.3)
        decode = against_faster("Decode 128, tokens/s", "decode", 1.1)
        read = [1e-9 * size * rate for rate in ours["decode"]]
        limit = found["machine"]["gb_s"]
        reading = Row("Decode 128, GB/s of weights", read, "Reading alone", limit, 0.92)
        yield from decode.or_else(reading)
        work, together = "Decode of 8 prompts, tokens/s", found["together"]["decode"]
        yield Row(work, together, "One prompt", ours["decode"], 4)

    def memory(self) -> Rows:
        """A prompt of 512 tokens and 128 more, in one cache."""
        sides = [
            self.ours(0, 129, "--depth", 511),
            self.theirs(0, 0, "-pg", "512,128", kind="f16", flash="auto"),
        ]
        ours, theirs = (side["memory"] for side in self.in_turn(sides, 1))
        yield Row(
            "Peak memory, 640 tokens, MiB", ours, "llama.cpp f16", theirs, 1.15, True
        )

    def q8_0(self) -> Rows:
        sides = [side(512, 128, kind="q8_0") for side in (self.ours, self.theirs)]
        ours, theirs = self.in_turn(sides)
        for figure, work in [("prefill", "prefill 512"), ("decode", "decode 128")]:
            work = f"Q8_0 {work}, tokens/s"
            yield Row(work, ours[figure], "llama.cpp Q8_0", theirs[figure], 1.15)

    def depth(self) -> Rows:
        depth, cache = ["-d", 4096], ["-ctk", "f32", "-ctv", "f32"]
        sides = [
            self.theirs(0, 64, *depth, *cache, kind="f16", flash="0"),
            self.ours(0, 64, "--depth", 4096),
            self.theirs(0, 64, *depth, kind="f16"),
        ]
        found = self.in_turn(sides, self.fewer_rounds)
        wide, ours, usual = (side["decode"] for side in found)
        work = "Decode after 4096, tokens/s"
        yield Row(work, ours, "llama.cpp f16, f32 cache", wide, 1.0)
        yield Row(work, ours, "llama.cpp f16, f16 cache", usual, None)

    def start(self) -> Rows:
        def wall(*command: object) -> Callable[[], Figures]:
            return lambda: {"seconds": execute(command).seconds}

        threads, peer = self.bench.threads, self.llama / "build/bin/llama-completion"
        ours = [BINARIES / "isobit", "generate", "--raw", PROMPT, "--max-tokens", 1]
        theirs = [peer, "-p", PROMPT, "-n", 1, "-no-cnv", "--no-warmup", "-c", 512]
        sides = [
            wall(*ours, "--model", self.name, "--threads", threads),
            wall(*theirs, "-m", self.gguf("f16"), "-t", threads, "-fit", "off"),
        ]
        # This brings the files into the system's cache.
        in_turn(dict(zip("ab", sides, strict=True)), 1)
        mine, its = (side["seconds"] for side in self.in_turn(sides))
        yield Row("Start to first token, s", mine, "llama.cpp f16", its, 1.5, True)

    def training(self) -> Rows:
        def figures(train: Callable[[int], tuple[Figures, float]]) -> Figures:
            result, memory = train(4)
            return {"rate": 1 / result["seconds_per_step"], "memory": memory}

        with tempfile.TemporaryDirectory() as folder:
            isobit, threads = str(BINARIES / "isobit"), self.bench.threads
            both = Trainers(isobit, self.name, threads, Path(folder))
            sides = [partial(figures, both.ours), partial(figures, both.theirs)]
            ours, theirs = self.in_turn([*sides], self.fewer_rounds)
        work, peer = "Training 4×128", "PyTorch f32"
        yield Row(f"{work}, steps/s", ours["rate"], peer, theirs["rate"], 1.2)
        yield Row(f"{work}, MiB", ours["memory"], peer, theirs["memory"], None, True)

    def growth(self) -> Rows:
        sides = [self.ours(tokens, 0) for tokens in (512, 5120)]
        short, long = (side["memory"] for side in self.in_turn(sides, 1))
        cache = self.cache_mib(5120 - 512)
        work = "From 512 to 5120 tokens, MiB more"
        yield Row(work, [long[0] - short[0]], "The KV cache", [cache], 1.05, True)

    def cache_mib(self, tokens: int) -> float:
        config = self.config
        size = (
            config.get("head_dim")
            or config["hidden_size"] // config["num_attention_heads"]
        )
        heads = config["num_hidden_layers"] * config["num_key_value_heads"]
        return float(tokens * heads * 2 * size * 4 / 2**20)

    def crowded(self) -> Rows:
        alone, threads = self.ours(0, 128), self.bench.threads

        def beside_neighbour() -> Figures:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    return alone()
                finally:
                    busy.kill()

        sides = [alone, self.ours(0, 128, threads=2 * threads), beside_neighbour]
        usual, doubled, beside = (side["decode"] for side in self.in_turn(sides))
        work, peer = f"Decode on {2 * threads} threads, tokens/s", f"{threads} threads"
        yield Row(work, doubled, peer, usual, 0.8)
        work = "Decode beside a busy process, tokens/s"
        yield Row(work, beside, "Alone", usual, 0.45)

    def in_turn(
        self, sides: list[Callable[[], Figures]], rounds: int = 0
    ) -> list[dict[str, list[float]]]:
        named = {str(number): side for number, side in enumerate(sides)}
        return list(in_turn(named, rounds or self.bench.rounds).values())
