"""ONNX's standard backend interface, as `onnx.backend.test` takes it. It needs `onnx`.

The device is `CPU`, `CUDA` or `CUDA:1`. `backend=` names any of isobit's own instead.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._device import Backend, open_device
from ._onnx_options import open_with_threads
from ._session import InferenceSession
from .errors import InvalidError, UnavailableError, UnsupportedError


def _device(name: str) -> Backend:
    kind, _, number = name.partition(":")
    if name == "CPU":
        return "cpu"
    if kind != "CUDA":
        raise UnavailableError(f"the device is CPU or CUDA, not {name!r}")
    return open_with_threads("cuda", 0, **({"device": number} if number else {}))


class IsobitBackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list, a dict or one array. Outputs go by number and by name."""
        if kwargs:
            raise TypeError(f"run takes no {', '.join(kwargs)}")
        if not isinstance(inputs, Mapping):
            names = [own.name for own in self.session.get_inputs()]
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise InvalidError(f"the model takes {names}, not {len(arrays)} inputs")
            inputs = dict(zip(names, arrays, strict=True))
        bfloat16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        infos = self.session.get_outputs()
        outputs = [
            array.astype(bfloat16) if info.type == "tensor(bfloat16)" else array
            for array, info in zip(self.session.run(None, inputs), infos, strict=True)
        ]
        return base.namedtupledict("Outputs", [info.name for info in infos])(*outputs)


class IsobitBackend(base.Backend):
    """The backend. This module's functions are its methods."""

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every op and type is supported. An attribute may still be refused."""
        try:
            cls.prepare(model, device, **kwargs)
        except (UnsupportedError, UnavailableError):
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has the device."""
        try:
            open_device(_device(device))
        except UnavailableError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: Any, device: str = "CPU", **kwargs: Any
    ) -> IsobitBackendRep:
        """Load a `ModelProto`, its bytes or its file."""
        # ONNX's test runner passes a case's tolerances along.
        for name in kwargs.keys() - {"backend", "rtol", "atol"}:
            raise TypeError(f"prepare takes no {name}")
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        backend = kwargs.get("backend") or _device(device)
        return IsobitBackendRep(InferenceSession(model, backend=backend))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest that `onnx` knows."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(names, inputs, strict=True))

        def info(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element, shape)

        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        given = [info(name, x.dtype, x.shape) for name, x in arrays.items()]
        results = [name for name in node.output if name]
        if outputs_info is None:
            outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        else:
            outputs = [
                info(n, *own) for n, own in zip(results, outputs_info, strict=True)
            ]
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", given, outputs),
            opset_imports=[helper.make_opsetid("", version)],
        )
        model = onnx.shape_inference.infer_shapes(model)
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = IsobitBackend.is_compatible
prepare = IsobitBackend.prepare
run_model = IsobitBackend.run_model
run_node = IsobitBackend.run_node
supports_device = IsobitBackend.supports_device
