"""A tensor runtime whose backends all compute the same bits.

    Model               Language models and text encoders
    Trainer             Fine-tuning and reinforcement learning
    InferenceSession    ONNX models, as in onnxruntime
    from_torch          PyTorch modules
    ops, Graph          Exact arithmetic on arrays, and its gradients
    conformance.check   Checking a kernel of your own
    verify              Recomputing a receipt

`isobit.onnx_backend` needs `onnx`, and `isobit.lm_eval` needs lm-evaluation-harness.
"""

from . import _native, conformance, ops
from ._device import Device, devices
from ._graph import Graph, Program, Value
from ._model import Model, Settings, Stream
from ._onnx_options import (
    ExecutionMode,
    GraphOptimizationLevel,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from ._receipts import Receipt, Verdict, verify
from ._results import Response, Score, Token, ToolCall
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._torch import TorchModel, from_torch
from ._train import (
    SGD,
    AdamW,
    ClippedPolicyGradient,
    Lora,
    Sequence,
    StepReport,
    Trainer,
)
from .errors import (
    DeviceError,
    DivergedError,
    Error,
    FileError,
    InvalidError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
)

__version__: str = _native.VERSION

__all__ = [
    "SGD",
    "AdamW",
    "ClippedPolicyGradient",
    "Device",
    "DeviceError",
    "DivergedError",
    "Error",
    "ExecutionMode",
    "FileError",
    "Graph",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidError",
    "Lora",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "NotFoundError",
    "Program",
    "Receipt",
    "Response",
    "Score",
    "Sequence",
    "SessionOptions",
    "Settings",
    "StepReport",
    "Stream",
    "Token",
    "ToolCall",
    "TorchModel",
    "Trainer",
    "UnavailableError",
    "UnsupportedError",
    "Value",
    "Verdict",
    "conformance",
    "devices",
    "from_torch",
    "get_available_providers",
    "get_device",
    "ops",
    "set_default_logger_severity",
    "verify",
]
