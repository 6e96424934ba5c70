"""The exceptions, one for each kind of error. Each is also a built-in one."""

import re

# The library's messages name the command's flags. These are the arguments that stand for them.
_ARGUMENTS = {
    "--allow-bounded": "Device(allow_bounded=True)",
    "--data": "data",
    "--from": "from_checkpoint",
    "--group": "group",
    "--lora": "lora",
    "--lora-adapter": "lora_adapter",
    "--model": "model",
    "--optimizer": "optimizer",
    "--overwrite": "overwrite=True",
    "--recompute": "recompute=True",
    "--result": "result",
    "--seq": "tokens",
    "--to": "to_step",
}


class Error(Exception):
    """Any error of isobit's."""

    reason: str | None = None
    """A particular failure that a program can act on, such as `context_too_long`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        for flag in dict.fromkeys(re.findall(r"--[a-z-]+", message)):
            if flag in _ARGUMENTS:
                self.add_note(f"In Python, {flag} is `{_ARGUMENTS[flag]}`.")


class InvalidError(Error, ValueError):
    """A shape, value, option or file is wrong."""


class UnsupportedError(Error, NotImplementedError):
    """The request makes sense, but isobit or the device does not implement it."""


class UnavailableError(Error, RuntimeError):
    """This machine or process lacks the device."""


class FileError(Error, OSError):
    """A file or a download failed."""


class NotFoundError(FileError, FileNotFoundError):
    """A file or a folder does not exist."""


class DeviceError(Error, RuntimeError):
    """The device failed, or ran out of memory."""


class DivergedError(Error, FloatingPointError):
    """A training step's loss or gradients were not finite, so it changed nothing."""
