"""The contests on a larger model's quantised files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from contests import BINARIES, Model, Rows
from divergence import Baseline
from report import Row
from timing import Figures

KINDS = ("q4_k_m", "q4_0", "q8_0")
INT8 = ("--activations", "int8")


def has_flag(*flags: str) -> bool:
    return not set(flags).isdisjoint(Path("/proc/cpuinfo").read_text().split())


def speed(model: Model) -> Rows:
    """A processor with no more than AVX2 gets only the targets for AVX2."""
    is_wider = has_flag("avx512f", "avx_vnni")
    for kind in KINDS:
        yield from speed_of(model, kind, is_held=False)
        if is_wider:
            yield from speed_of(model, kind, is_held=True)


def speed_of(model: Model, kind: str, is_held: bool) -> Rows:
    """With `is_held`, both sides are held to AVX2."""
    isa = ["--isa", "avx2"] * is_held
    size = model.gguf(kind).stat().st_size
    build = "build-avx2" if is_held else "build"
    sides: list[Callable[[], Figures]] = [
        model.ours(512, 64, *isa, kind=kind),
        model.theirs(512, 64, kind=kind, build=build),
        model.ours(512, 64, *isa, *INT8, kind=kind),
        partial(model.bench.machine, size >> 20),
    ]
    f32, theirs, int8, machine = model.in_turn(sides, model.fewer_rounds)

    name = kind.upper() + " on AVX2" * is_held
    is_avx2 = is_held or not has_flag("avx512f")
    has_vnni = not is_held and has_flag("avx512_vnni", "avx_vnni")

    def row(work: str, ours: list[float], target: float | None) -> Row:
        its = theirs[work.split()[0]]
        return Row(f"{name} {work}, tokens/s", ours, "llama.cpp", its, target)

    yield row("prefill 512, f32", f32["prefill"], None)
    yield row("prefill 512, int8", int8["prefill"], 2 if has_vnni else 1.3)
    if kind == "q8_0":
        yield row("decode 64, f32", f32["decode"], None)
        yield row("decode 64, int8", int8["decode"], None)
        return
    yield row("decode 64, f32", f32["decode"], 1 if is_avx2 else 1.2)
    decode = row("decode 64, int8", int8["decode"], 1.4)
    read = [1e-9 * size * rate for rate in int8["decode"]]
    work = f"{name} decode 64, int8, GB/s"
    reading = Row(work, read, "Reading alone", machine["gb_s"], 0.9)
    yield from decode.or_else(reading)


def together(model: Model) -> Rows:
    sides = [model.ours(0, 64, *INT8, "--batch", n, kind="q4_k_m") for n in (8, 1)]
    eight, one = (side["decode"] for side in model.in_turn(sides))
    yield Row("Q4_K_M decode of 8 prompts, int8, tokens/s", eight, "One prompt", one, 4)


def memory(model: Model) -> Rows:
    """A prompt of 512 tokens and 128 more, in one cache."""
    file = model.gguf("q4_k_m").stat().st_size / 2**20
    sides = [
        model.ours(0, 129, "--depth", 511, *more, kind="q4_k_m") for more in ((), INT8)
    ]
    for name, side in zip(("f32", "int8"), model.in_turn(sides, 1), strict=True):
        beyond_cache = [side["memory"][0] - model.cache_mib(640)]
        work = f"Q4_K_M peak memory less the KV cache, {name}, MiB"
        yield Row(work, beyond_cache, "The file", [file], 1.1, True)


def divergence(model: Model) -> Rows:
    threads = model.bench.threads
    with Baseline.of(model.gguf("f16"), model.bench.tools, threads) as baseline:
        for kind in KINDS:
            file = model.gguf(kind)
            theirs = [1e3 * baseline.theirs(file)]
            for name, target in [("f32", None), ("int8", 1.05)]:
                ours = [1e3 * baseline.ours(BINARIES / "isobit", file, name)]
                work = f"{kind.upper()} KL divergence, {name}, millinats"
                yield Row(work, ours, "llama.cpp", theirs, target, True)
