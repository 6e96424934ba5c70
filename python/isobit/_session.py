"""ONNX models, with onnxruntime's interface."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from . import _native
from ._device import Backend, Path, open_device
from ._onnx_options import (
    PROVIDERS,
    Provider,
    SessionOptions,
    open_first_provider,
    open_with_threads,
)
from ._receipts import Receipt
from .errors import InvalidError, UnsupportedError


@dataclass
class NodeArg:
    """One of a model's inputs or outputs."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """A size that may vary is its name, or None."""


@dataclass
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


def _describe(infos: list[tuple[str, str, Any, bool]], optional: bool) -> list[NodeArg]:
    return [
        NodeArg(name, f"tensor({'float' if dtype == 'float32' else dtype})", shape)
        for name, dtype, shape, is_optional in infos
        if is_optional == optional
    ]


class InferenceSession:
    """An ONNX model on a device, from its file or its bytes. Threads can share one.

    The device is `backend`, or the first of `providers` that is available, or else `cpu`.
    Each new set of input shapes is compiled.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        backend: Backend | None = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(
                "`sess_options` is an isobit.SessionOptions; name a backend as backend=..."
            )
        self._options = sess_options or SessionOptions()
        threads = self._options.intra_op_num_threads
        if providers and backend is not None:
            raise InvalidError("give either `providers` or `backend`")
        if provider_options and not providers:
            raise InvalidError("`provider_options` needs `providers`")
        if providers:
            self.device = open_first_provider(providers, provider_options, threads)
        elif isinstance(backend, str | None):
            self.device = open_with_threads(backend or "cpu", threads)
        elif threads != 0:
            raise InvalidError("a Device has its threads already")
        else:
            self.device = open_device(backend)

        if not isinstance(path_or_bytes, bytes):
            path_or_bytes = os.fspath(path_or_bytes)
        self._native = _native.Session(path_or_bytes, self.device._native)
        self._places = {own.name: n for n, own in enumerate(self.get_outputs())}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[NDArray[Any]]:
        """The outputs of these names, or all of them. bfloat16 comes as float32."""
        if run_options is not None:
            raise UnsupportedError("isobit has no `run_options`")
        if not output_names:
            return self._native.run(dict(input_feed), False)[0]
        if isinstance(output_names, str):
            raise TypeError("`output_names` is a list of names, or None")
        for name in output_names:
            if name not in self._places:
                known = list(self._places)
                raise InvalidError(f"the model has no output {name!r}; it has {known}")
        outputs = self._native.run(dict(input_feed), False)[0]
        return [outputs[self._places[name]] for name in output_names]

    def run_with_receipt(
        self, input_feed: Mapping[str, Any]
    ) -> tuple[list[NDArray[Any]], Receipt]:
        """Every output, and a receipt that holds the inputs. The model must be a file."""
        outputs, receipt = self._native.run(dict(input_feed), True)
        assert receipt is not None
        return outputs, Receipt._of(receipt)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be given."""
        return _describe(self._native.inputs(), optional=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that the model has values for."""
        return _describe(self._native.inputs(), optional=True)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return _describe(self._native.outputs(), optional=False)

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself."""
        return ModelMetadata(*self._native.metadata())

    def get_providers(self) -> list[str]:
        """The one provider in use, or the backend's name if it has no provider's."""
        names = {backend: name for name, backend in PROVIDERS.items()}
        return [names.get(self.device.backend, self.device.backend)]

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options
