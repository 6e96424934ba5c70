"""Graphs, and applying an op to their values or to arrays."""

import functools
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arrays import DTYPES, Operand, dtype_name, in_kind, is_literal
from ._device import Backend, Device, open_device
from .errors import InvalidError


class Value:
    """A tensor in a `Graph`. Operators and the functions of `isobit.ops` add nodes."""

    # NumPy then leaves `array + value` to this class.
    __array_ufunc__ = None

    def __init__(self, graph: "Graph", node: _native.Node) -> None:
        self.graph = graph
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._node.shape)

    @property
    def dtype(self) -> str:
        """float32, float16, bfloat16, int32 or bool."""
        return self._node.dtype

    def __repr__(self) -> str:
        return f"<isobit.Value {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a graph's value has no elements yet; choose with ops.select")

    def _with(self, op: str, *inputs: Any) -> "Value":
        return self.graph._apply(op, inputs, {})[0]

    def __neg__(self) -> "Value":
        return self._with("neg", self)

    def __abs__(self) -> "Value":
        return self._with("abs", self)

    def __add__(self, other: Any) -> "Value":
        return self._with("add", self, other)

    def __radd__(self, other: Any) -> "Value":
        return self._with("add", other, self)

    def __sub__(self, other: Any) -> "Value":
        return self._with("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self._with("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self._with("mul", self, other)

    def __rmul__(self, other: Any) -> "Value":
        return self._with("mul", other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self._with("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self._with("div", other, self)

    def __pow__(self, other: Any) -> "Value":
        return self._with("pow", self, other)

    def __rpow__(self, other: Any) -> "Value":
        return self._with("pow", other, self)

    def __matmul__(self, other: Any) -> "Value":
        return self._with("matmul", self, other)

    def __rmatmul__(self, other: Any) -> "Value":
        return self._with("matmul", other, self)

    def __and__(self, other: Any) -> "Value":
        return self._with("bitwise_and", self, other)

    def __rand__(self, other: Any) -> "Value":
        return self._with("bitwise_and", other, self)

    def __or__(self, other: Any) -> "Value":
        return self._with("bitwise_or", self, other)

    def __ror__(self, other: Any) -> "Value":
        return self._with("bitwise_or", other, self)

    def __lt__(self, other: Any) -> "Value":
        return self._with("less", self, other)

    def __le__(self, other: Any) -> "Value":
        return self._with("less_equal", self, other)

    def __gt__(self, other: Any) -> "Value":
        return self._with("greater", self, other)

    def __ge__(self, other: Any) -> "Value":
        return self._with("greater_equal", self, other)

    def __eq__(self, other: object) -> "Value":  # type: ignore[override]
        return self._with("equal", self, other)

    def __ne__(self, other: object) -> "Value":  # type: ignore[override]
        return self._with("not_equal", self, other)

    __hash__ = object.__hash__


class Graph:
    """A computation with fixed shapes, which can be differentiated and compiled."""

    def __init__(self) -> None:
        self._native = _native.Graph()

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Value:
        """A tensor that is given to each run, by this name."""
        node = self._native.input(name, DTYPES[dtype_name(dtype)], sizes(shape))
        return Value(self, node)

    def constant(self, array: Any) -> Value:
        """A copy of an array, which a device packs once."""
        return Value(self, self._native.constant(array))

    def gradients(self, loss: Value, of: Iterable[Value]) -> list[Value]:
        """Add the gradient of `loss`, one float, with respect to each of some values."""
        nodes = self._native.gradients(_node(loss), [_node(value) for value in of])
        return [Value(self, node) for node in nodes]

    def compile(
        self, outputs: Value | Iterable[Value], backend: Backend = "cpu"
    ) -> "Program":
        """A program that gives one array for one value, and a list for several."""
        is_one = isinstance(outputs, Value)
        values = [outputs] if isinstance(outputs, Value) else list(outputs)
        nodes = [_node(value) for value in values]
        program = self._native.compile(nodes, open_device(backend)._native, True)
        return Program(program, [node.dtype for node in nodes], is_one)

    def _apply(
        self, op: str, inputs: Sequence[Any], attributes: dict[str, str]
    ) -> list[Value]:
        nodes = []
        for operand in _read_operands(inputs):
            is_value = isinstance(operand, Value)
            nodes.append(_node(operand if is_value else self.constant(operand)))
        return [Value(self, node) for node in self._native.apply(op, nodes, attributes)]


class Program:
    """A compiled graph. Threads can share one."""

    def __init__(
        self, native: _native.Program, dtypes: list[str], is_one: bool
    ) -> None:
        self._native = native
        self._dtypes = dtypes
        self._is_one = is_one

    def __call__(self, /, **inputs: Any) -> Any:
        """Run on the graph's inputs, by name. Tensors in give tensors out."""
        arrays = self._native.run(inputs)
        results = [
            in_kind(array, dtype, inputs.values())
            for array, dtype in zip(arrays, self._dtypes, strict=True)
        ]
        return results[0] if self._is_one else results


def sizes(shape: Iterable[int]) -> list[int]:
    """A shape as Python's integers."""
    shape = list(shape)
    if None in shape:
        raise InvalidError("every size is fixed; build a graph for each shape")
    found = [operator.index(size) for size in shape]
    if any(size < 0 for size in found):
        raise InvalidError(f"the shape {found} has a negative size")
    return found


def _node(value: Any) -> _native.Node:
    if not isinstance(value, Value):
        raise TypeError(f"expected a value of the graph, not {type(value).__name__}")
    return value._node


def _read_operands(inputs: Sequence[Any]) -> list[Any]:
    """Reads the arrays. Python's integers become floats beside any other float."""
    operands = [x if isinstance(x, Value) else Operand(x) for x in inputs]
    if not any("float" in operand.dtype for operand in operands):
        return operands
    return [
        Operand(given, wants_floats=True) if is_literal(given) else operand
        for given, operand in zip(inputs, operands, strict=True)
    ]


def attribute_texts(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Attributes as the command's `--set` takes them."""
    return {name: _text(name, value) for name, value in attributes.items()}


@functools.cache
def _specs(op: str) -> list[str]:
    return _native.list_ops().get(op, [])


def _without_none(op: str, attributes: dict[str, Any], first: Any) -> dict[str, Any]:
    """None stands for an attribute that has no default, or in a reduction for every axis."""
    specs = _specs(op)
    given = {
        name: x for name, x in attributes.items() if x is not None or name not in specs
    }
    if given.get("axis", -1) is None and "keepdims=false" in specs:
        given["axis"] = range(
            len(first.shape) if hasattr(first, "shape") else np.ndim(first)
        )
    return given


def _text(name: str, value: Any) -> str:
    if name == "dtype":
        return DTYPES[dtype_name(value)]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | numbers.Real):
        return str(value)
    if isinstance(value, Sequence):
        return ",".join(str(operator.index(item)) for item in value)
    raise TypeError(f"`{name}` cannot be {value!r}")


@functools.lru_cache(maxsize=256)
def _program(
    op: str,
    types: tuple[tuple[str, tuple[int, ...]], ...],
    attributes: tuple[tuple[str, str], ...],
    device: Device,
) -> tuple[_native.Program, list[str]]:
    graph = _native.Graph()
    inputs = [
        graph.input(str(number), DTYPES[dtype], shape)
        for number, (dtype, shape) in enumerate(types)
    ]
    outputs = graph.apply(op, inputs, dict(attributes))
    return graph.compile(outputs, device._native, False), [x.dtype for x in outputs]


def apply(op: str, /, *inputs: Any, backend: Backend = "cpu", **attributes: Any) -> Any:
    """Any op, by name. One with several outputs gives a tuple.

    On arrays or tensors it runs now, on `backend`. On a graph's values it adds a node.
    """
    texts = attribute_texts(_without_none(op, attributes, next(iter(inputs), ())))
    graph = next((x.graph for x in inputs if isinstance(x, Value)), None)
    results: list[Any]
    if graph is not None:
        if backend != "cpu":
            raise InvalidError("a graph's backend is chosen when it is compiled")
        results = graph._apply(op, inputs, texts)
    else:
        operands = _read_operands(inputs)
        types = tuple((operand.dtype, operand.array.shape) for operand in operands)
        program, dtypes = _program(
            op, types, tuple(texts.items()), open_device(backend)
        )
        arrays = program.run({str(number): x for number, x in enumerate(operands)})
        results = [
            in_kind(array, dtype, inputs)
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]
    return results[0] if len(results) == 1 else tuple(results)
