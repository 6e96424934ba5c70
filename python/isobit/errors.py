"""The exceptions, one for each kind of error. Each is also a built-in one."""


class Error(Exception):
    """Any error of isobit's."""

    reason: str | None = None
    """A particular failure that a program can act on, such as `context_too_long`."""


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
