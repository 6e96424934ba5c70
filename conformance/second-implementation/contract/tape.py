"""Record ops as they run, and add their gradients up in the order of rule 9."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import forward, powers, windows
from .forward import F32, Array, total
from .gradients import RULES, Gradients

NUMBERS = itertools.count()
OPS = {**forward.OPS, **powers.OPS, **windows.OPS}


class Value:
    """A tensor, and the node that made it. Values are numbered in order of creation."""

    def __init__(
        self,
        data: Array,
        inputs: Sequence["Value"] = (),
        rule: Callable[[Array], Gradients] = lambda u: (),
    ) -> None:
        self.data, self.inputs, self.rule = data, inputs, rule
        self.number = next(NUMBERS)

    def __add__(self, other: "Value") -> "Value":
        return node("add", self, other)

    def __sub__(self, other: "Value") -> "Value":
        return node("sub", self, other)

    def __mul__(self, other: "Value") -> "Value":
        return node("mul", self, other)

    def __truediv__(self, other: "Value") -> "Value":
        return node("div", self, other)

    def reshape(self, *shape: int) -> "Value":
        return node("reshape", self, shape=shape)


def scalar(x: float) -> Value:
    return Value(np.array(x, F32))


def node(op: str, *inputs: Value, **attributes: Any) -> Value:
    """Run an op that has a rule of its own, and give its first output."""
    arrays = [x.data for x in inputs]
    result = OPS[op](*arrays, **attributes)
    y = np.asarray(result[0] if isinstance(result, tuple) else result)
    return Value(y, inputs, lambda u: RULES[op](u, y, *arrays, **attributes))


def unbroadcast(g: Array, shape: tuple[int, ...]) -> Array:
    lacking = g.ndim - len(shape)
    axes = [a for a in range(g.ndim) if a < lacking or g.shape[a] != shape[a - lacking]]
    return total(g, tuple(axes)).reshape(shape) if axes else g


def backward(output: Value, u: Array, leaves: Sequence[Value]) -> list[Array]:
    found, waiting = {output: u}, {output}
    while waiting:
        y = max(waiting, key=lambda value: value.number)
        waiting.remove(y)
        for x, g in zip(y.inputs, y.rule(found[y])):
            if g is not None and x.data.dtype == F32:
                g = unbroadcast(np.asarray(g), x.data.shape)
                found[x] = found[x] + g if x in found else g
                waiting.add(x)
    return [found.get(x, np.zeros_like(x.data)) for x in leaves]
