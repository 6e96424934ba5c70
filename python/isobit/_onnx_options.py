"""onnxruntime's options and providers, so that a program need only change its import."""

import enum
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._device import Device, open_device
from .errors import InvalidError, UnavailableError, UnsupportedError

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
PROVIDERS = {
    "CUDAExecutionProvider": "cuda",
    "WebGpuExecutionProvider": "wgpu",
    "CPUExecutionProvider": "cpu",
}


class GraphOptimizationLevel(enum.IntEnum):
    """As onnxruntime's. No rewrite of isobit's changes a bit, so all levels are alike."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """As onnxruntime's. Both modes are alike."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """As onnxruntime's. Setting any field but these is an error.

    `intra_op_num_threads` is the threads of `cpu`, or 0 for one on each core. The rest tune
    parts of onnxruntime that isobit lacks, and have no effect.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = (
        GraphOptimizationLevel.ORT_ENABLE_ALL
    )
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0


def set_default_logger_severity(severity: int) -> None:
    """As onnxruntime's. A session logs nothing at any severity."""


@functools.cache
def _is_available(backend: str) -> bool:
    try:
        open_device(backend)
    except UnavailableError:
        return False
    return True


def get_available_providers() -> list[str]:
    """`CPUExecutionProvider`, after `CUDAExecutionProvider` if a GPU opens.

    `WebGpuExecutionProvider` is left out, since its adapter may be a slow software one.
    """
    cuda = ["CUDAExecutionProvider"] if _is_available("cuda") else []
    return [*cuda, "CPUExecutionProvider"]


def get_device() -> str:
    """`GPU` if `cuda` has a device, and otherwise `CPU`."""
    return "GPU" if _is_available("cuda") else "CPU"


def open_with_threads(backend: str, threads: int, **options: Any) -> Device:
    """The backend's shared device, unless there are options."""
    if backend == "cpu" and threads != 0:
        options["threads"] = threads
    return Device(backend, **options) if options else open_device(backend)


def _open_provider(name: str, options: Mapping[str, Any], threads: int) -> Device:
    if name not in PROVIDERS:
        raise UnavailableError(f"{name} is not among {', '.join(PROVIDERS)}")
    backend = PROVIDERS[name]
    for option in options:
        if (backend, option) != ("cuda", "device_id"):
            raise UnsupportedError(f"{name} has no option {option!r} in isobit")
    own = {"device": options["device_id"]} if options else {}
    return open_with_threads(backend, threads, **own)


def open_first_provider(
    providers: Sequence[Provider],
    provider_options: Sequence[Mapping[str, Any]] | None,
    threads: int,
) -> Device:
    """The device of the first provider that is available, with a warning for each before."""
    if isinstance(providers, str):
        raise TypeError("`providers` is a list of names")
    pairs = [(own, {}) if isinstance(own, str) else own for own in providers]
    if provider_options is not None:
        if len(provider_options) != len(pairs) or any(own for _, own in pairs):
            raise InvalidError("`provider_options` has a dict for each provider's name")
        pairs = [
            (name, own) for (name, _), own in zip(pairs, provider_options, strict=True)
        ]
    for name, options in pairs[:-1]:
        try:
            return _open_provider(name, options, threads)
        except UnavailableError as error:
            warnings.warn(f"{name} is passed over: {error}", stacklevel=3)
    return _open_provider(*pairs[-1], threads)
