"""Loads Core ML packages with coremltools, checks what its loader misses, and evaluates them.

Each operation is built again on constant f32 inputs, which gives Apple's own value for it, and that is rounded to fp16.
Apple gives none for convolution, SiLU or state. Outputs are sent in padded rows, as Core ML's may be.
"""

import itertools
import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

REPLIES, sys.stdout = sys.stdout.buffer, sys.stderr
warnings.simplefilter("ignore")

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

OPSET = ct.target.iOS18
# From an element type of a program to that of its description.
FEATURE_TYPES = {10: 65552, 23: 131104}
# Parameters that mean something by being absent.
MAY_BE_ABSENT = {("conv", "bias")}


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def declared(named: Any) -> tuple[str, list[int], int | None]:
    is_state = named.type.HasField("stateType")
    tensor = (named.type.stateType.wrappedType if is_state else named.type).tensorType
    return (
        named.name,
        [size.constant.size for size in tensor.dimensions],
        FEATURE_TYPES.get(tensor.dataType),
    )


def described(feature: Any) -> tuple[str, list[int], int]:
    array = (
        feature.type.stateType.arrayType
        if feature.type.HasField("stateType")
        else feature.type.multiArrayType
    )
    return feature.name, list(array.shape), array.dataType


def check(spec: Any) -> None:
    """Raises for what Core ML refuses and coremltools does not."""
    main = spec.mlProgram.functions["main"]
    found = spec.specificationVersion, main.opset, list(main.block_specializations)
    require(
        found == (9, "CoreML8", ["CoreML8"]),
        f"the specification, the opset and the blocks are {found}",
    )
    block = main.block_specializations[main.opset]
    values = [
        *main.inputs,
        *(output for operation in block.operations for output in operation.outputs),
    ]
    by_name = {value.name: value for value in values}
    require(len(by_name) == len(values), "a value is named twice")
    require(
        all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in by_name),
        "a name is not an identifier",
    )
    require(
        all(len(declared(value)[1]) <= 5 for value in values),
        "a value has more than 5 axes",
    )
    for operation in block.operations:
        if operation.type not in ("const", "write_state"):
            parameters = SSAOpRegistry.core_ops[operation.type][
                OPSET
            ].input_spec.input_types
            omitted = [
                p
                for p in parameters
                if p not in operation.inputs
                and (operation.type, p) not in MAY_BE_ABSENT
            ]
            require(not omitted, f"{operation.type} omits {omitted}")

    states = [value for value in main.inputs if value.type.HasField("stateType")]
    inputs = [value for value in main.inputs if not value.type.HasField("stateType")]
    outputs = [by_name[name] for name in block.outputs]
    require(inputs and outputs, "the program lacks inputs or outputs")
    about = spec.description
    for own, features in [
        (inputs, about.input),
        (states, about.state),
        (outputs, about.output),
    ]:
        require(
            list(map(declared, own)) == list(map(described, features)),
            "the description disagrees with the program",
        )
        require(
            all(declared(value)[1] for value in own), "the description has a scalar"
        )


def widen(value: Any) -> Any:
    return (
        value.astype(np.float32)
        if getattr(value, "dtype", None) == np.float16
        else value
    )


class Program:
    def __init__(self, path: Path) -> None:
        require(
            path.suffix == ".mlpackage",
            f"{path.name} is compiled, and only Core ML can read that",
        )
        manifest = json.loads((path / "Manifest.json").read_text())
        items = {
            item["name"]: path / "Data" / item["path"]
            for item in manifest["itemInfoEntries"].values()
        }
        root = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["name"]
        spec = ct.proto.Model_pb2.Model.FromString(items[root].read_bytes())
        check(spec)
        self.main = load(
            spec, spec.specificationVersion, str(items["weights"])
        ).functions["main"]
        self.inputs = {
            name: shape for name, shape, _ in map(described, spec.description.input)
        }
        self.states = {
            name: shape for name, shape, _ in map(described, spec.description.state)
        }
        self.constants = {
            op.outputs[0]: widen(op.outputs[0].val)
            for op in self.main.operations
            if op.op_type == "const"
        }
        self.operations = [op for op in self.main.operations if op.op_type != "const"]
        # From a mask to its softmax. Their largest value is the mask's own, which says nothing of the model.
        self.masking: set[Any] = set()
        reached = [
            var for name, var in self.main.inputs.items() if name.startswith("seen_")
        ]
        while reached:
            found = {
                op
                for op in reached.pop().child_ops
                if op.op_type in ("sub", "mul", "add")
            } - self.masking
            self.masking |= found
            reached += [op.outputs[0] for op in found]


class Session:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.states = {
            name: np.zeros(shape, np.float32) for name, shape in program.states.items()
        }

    def compute(self, op: Any, values: dict[Any, Any]) -> Any:
        if op.op_type == "read_state":
            return self.states[op.input.name]
        if op.op_type == "coreml_update_state":
            self.states[op.state.name] = values[op.value]
            return values[op.value]
        given: dict[str, Any] = {
            k: [values[v] for v in vs] if isinstance(vs, list | tuple) else values[vs]
            for k, vs in op.inputs.items()
        }
        if op.op_type == "conv":
            require(
                op.weight.shape[2:] == (1, 1)
                and op.groups.val == 1
                and op.bias is None,
                "the convolution is not 1x1",
            )
            return (given["weight"][:, :, 0, 0] @ given["x"][0, :, 0]).reshape(
                op.outputs[0].shape
            )
        if op.op_type == "silu":
            return given["x"] / (1 + np.exp(-given["x"]))
        value = getattr(Builder, op.op_type)(**given).val
        require(value is not None, f"coremltools has no value for {op.op_type}")
        return np.asarray(value).reshape(op.outputs[0].shape)

    def predict(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], float]:
        """The outputs, and the largest magnitude along the way, or -1 if anything was not finite."""
        main, peak = self.program.main, 0.0
        shapes = {name: list(value.shape) for name, value in inputs.items()}
        require(
            shapes == self.program.inputs,
            f"the inputs are {shapes}, not {self.program.inputs}",
        )
        values = self.program.constants | {
            main.inputs[name]: widen(value) for name, value in inputs.items()
        }
        for op in self.program.operations:
            with Function({}, opset_version=OPSET):
                value = self.compute(op, values)
            if value.dtype.kind == "f":
                value = value.astype(np.float16).astype(np.float32)
                largest = np.abs(value).max()
                peak = (
                    peak
                    if op in self.program.masking and np.isfinite(largest)
                    else np.maximum(peak, largest)
                )
            values[op.outputs[0]] = value
        return {output.name: values[output] for output in main.outputs}, float(
            peak
        ) if np.isfinite(peak) else -1


def padded(value: Any) -> Any:
    rows = np.full((*value.shape[:-1], value.shape[-1] + 3), np.nan, np.float16)
    rows[..., : value.shape[-1]] = value
    return rows


def answer(
    request: dict[str, Any], held: dict[int, Any], handle: int
) -> tuple[dict[str, Any], list[Any]]:
    match request["do"]:
        case "version":
            return {"version": ct.__version__}, []
        case "load":
            held[handle] = Program(Path(request["path"]))
            return {
                "handle": handle,
                "operations": [op.op_type for op in held[handle].operations],
            }, []
        case "session":
            held[handle] = Session(held[request["handle"]])
            return {"handle": handle}, []
        case "drop":
            del held[request["handle"]]
            return {}, []
    inputs = {}
    for name, shape, is_int in request["inputs"]:
        kind = np.dtype(np.int32 if is_int else np.float16)
        inputs[name] = np.frombuffer(
            sys.stdin.buffer.read(kind.itemsize * int(np.prod(shape))), kind
        ).reshape(shape)
    results, peak = held[request["handle"]].predict(inputs)
    wanted = [results[name] for name in request["outputs"]]
    arrays = [padded(value) for value in wanted]
    outputs = [
        [value.shape, [stride // 2 for stride in array.strides]]
        for value, array in zip(wanted, arrays, strict=True)
    ]
    return {
        "peak": peak,
        "outputs": outputs,
        "sizes": [array.nbytes for array in arrays],
    }, arrays


def main() -> None:
    held: dict[int, Any] = {}
    for handle, line in zip(itertools.count(), sys.stdin.buffer):
        try:
            reply, arrays = answer(json.loads(line), held, handle)
        except Exception as error:  # noqa: BLE001 (the caller is told)
            reply, arrays = {"error": f"{type(error).__name__}: {error}"}, []
        REPLIES.write(
            b"".join(
                [
                    json.dumps(reply).encode(),
                    b"\n",
                    *(array.tobytes() for array in arrays),
                ]
            )
        )
        REPLIES.flush()


main()
