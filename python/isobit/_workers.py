"""Moving bytes between the workers of a run, with `torch.distributed`."""

import datetime
import socket
import sys
from typing import Any

from . import _native

# A worker waits while a slower one computes, downloads a model or writes a checkpoint.
TIMEOUT = datetime.timedelta(hours=2)


def has_others() -> bool:
    """Whether this process is one of several. It does not import PyTorch."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return _native.is_one_of_several()


class Link:
    """A group of its own, so that its messages never meet the caller's."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        distributed = torch.distributed
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
        self._group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
        self.rank: int = distributed.get_rank()
        self.count: int = distributed.get_world_size()
        self.host = socket.gethostname()
        self._outboxes = [bytearray() for _ in range(self.count)]
        self._inboxes = [bytearray() for _ in range(self.count)]
        self._is_busy = False

    def buffers(
        self, sent: list[int], received: list[int]
    ) -> tuple[list[bytearray], list[bytearray]]:
        """An outbox and an inbox for each worker, of at least these lengths."""
        if self._is_busy:
            raise RuntimeError(
                "an earlier transfer failed; start all the workers again"
            )
        for boxes, lengths in ((self._outboxes, sent), (self._inboxes, received)):
            for rank, length in enumerate(lengths):
                if len(boxes[rank]) < length:
                    boxes[rank] = bytearray(length)
        return self._outboxes, self._inboxes

    def exchange(self, sent: list[int], received: list[int]) -> None:
        """Send the start of each outbox, and fill the start of each inbox."""
        torch = self._torch
        directions = (
            (torch.distributed.irecv, self._inboxes, received),
            (torch.distributed.isend, self._outboxes, sent),
        )
        self._is_busy = True
        transfers = []
        rank = self.rank
        try:
            for start, boxes, lengths in directions:
                for rank, length in enumerate(lengths):
                    if length:
                        part = torch.frombuffer(
                            boxes[rank], dtype=torch.uint8, count=length
                        )
                        transfers.append((rank, start(part, rank, self._group)))
            while transfers:
                rank, transfer = transfers.pop()
                transfer.wait()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RuntimeError(
                f"worker {rank} has stopped or cannot be reached; "
                f"resume from the last checkpoint ({cause})"
            ) from error
        self._is_busy = False


def connect() -> Link:
    """Join the other workers. Each of them must call this too."""
    try:
        import torch.distributed
    except ImportError as error:
        raise ImportError("that needs PyTorch; run `pip install torch`") from error
    return Link(torch)
