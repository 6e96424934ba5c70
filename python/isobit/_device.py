"""Devices."""

import functools
import os
from collections.abc import Iterable
from typing import NoReturn, TypeAlias

from . import _native

Path: TypeAlias = str | os.PathLike[str]


class Device:
    """An open device. Wherever a `backend` is asked for, give one of these or a name.

    `options` are the command's flags for the backend, such as `threads=2` for `cpu`,
    `adapter` for `wgpu` or `device=1` for `cuda`. `plugins` are shared libraries, which
    are native code with your rights. With `allow_bounded`, kernels may run that are only
    within an error bound of the reference.
    """

    def __init__(
        self,
        backend: str = "cpu",
        *,
        plugins: Iterable[Path] = (),
        allow_bounded: bool = False,
        **options: str | int,
    ) -> None:
        if isinstance(plugins, str | os.PathLike):
            plugins = [plugins]
        texts = {name: str(value) for name, value in options.items()}
        self.backend = backend
        self._native = _native.Device(backend, texts, list(plugins), allow_bounded)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "what is on a device cannot be copied or pickled; load it in each process"
        )

    def __repr__(self) -> str:
        return f"<isobit.Device {self._native.description}>"


Backend: TypeAlias = str | Device


def devices() -> list[tuple[str, dict[str, str], str]]:
    """The backend, the options and the description of each device that opens here."""
    return _native.list_devices()


@functools.cache
def _shared(backend: str) -> Device:
    return Device(backend)


def open_device(backend: Backend) -> Device:
    """The device itself, or the one that every use of this name shares."""
    if isinstance(backend, Device):
        return backend
    if not isinstance(backend, str):
        raise TypeError(
            f"`backend` is a name or a Device, not {type(backend).__name__}"
        )
    return _shared(backend)


def _after_fork() -> None:
    _native.after_fork()
    # The parent's devices have no threads here.
    _shared.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
