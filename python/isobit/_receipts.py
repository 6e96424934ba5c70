"""Receipts and their verdicts."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._device import Backend, Path, open_device
from .errors import InvalidError


class Receipt:
    """A record of a run, from which anyone can recompute it.

    Make one from its JSON, as a text or parsed, as in the server's response.
    """

    def __init__(self, text: str | dict[str, Any]) -> None:
        self._native = _native.Receipt(
            json.dumps(text) if isinstance(text, dict) else text
        )

    @classmethod
    def _of(cls, native: _native.Receipt) -> "Receipt":
        receipt = cls.__new__(cls)
        receipt._native = native
        return receipt

    @classmethod
    def read(cls, path: Path) -> "Receipt":
        """Read a receipt's file."""
        return cls._of(_native.Receipt.read(path))

    def write(self, path: Path) -> None:
        """Write a file, whole or not at all. Only another receipt is ever replaced."""
        self._native.write(path)

    def to_json(self) -> str:
        """The text of its file."""
        return self._native.to_json()

    def __reduce__(self) -> tuple[type["Receipt"], tuple[str]]:
        return Receipt, (self.to_json(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Receipt) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a receipt holds. It prints what was checked and what was not."""

    holds: bool
    """Also the verdict's truth value."""
    message: str
    """The verdict in a sentence."""
    details: dict[str, Any]
    """What `isobit verify --json` prints."""
    _text: str = field(compare=False)

    @classmethod
    def _of(cls, found: tuple[str, str]) -> "Verdict":
        details = json.loads(found[0])
        return cls(details["holds"], details["message"], details, found[1])

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        return self._text


def verify(
    receipt: Receipt | Path | dict[str, Any],
    backend: Backend = "cpu",
    *,
    model: Path | None = None,
    lora_adapter: Path | None = None,
    data: Path | None = None,
    result: Path | None = None,
    from_checkpoint: Path | None = None,
    to_step: int | None = None,
    recompute: bool = False,
) -> Verdict:
    """Recompute one receipt, its file or its parsed JSON, as `isobit verify` does with those flags.

    The model is the one that the receipt names, unless `model` says which it should be.
    """
    settings = {
        "model": model,
        "lora_adapter": lora_adapter,
        "recompute": recompute,
        "data": data,
        "result": result,
        "from_checkpoint": from_checkpoint,
        "to_step": to_step,
    }
    if isinstance(receipt, dict):
        receipt = Receipt(receipt)
    if to_step is not None and to_step < 1:
        raise InvalidError(f"`to_step` counts from 1, so it cannot be {to_step}")
    given = receipt._native if isinstance(receipt, Receipt) else os.fspath(receipt)
    return Verdict._of(_native.verify(given, open_device(backend)._native, settings))
