"""The ops of rule 8 that fuse a step's launches. None has a gradient."""

from collections.abc import Callable

from . import blocks, forward
from .composites import call, paged_write
from .forward import Array
from .tape import Value, node

Input = Array | blocks.Blocks


def floats(x: Input) -> Array:
    return x.widened() if isinstance(x, blocks.Blocks) else x


def linears(x: Array, *weights: Input, int8: bool = False) -> list[Array]:
    products = []
    for w in weights:
        if int8 and isinstance(w, blocks.Blocks):
            products.append(blocks.linear_int8(x, w))
        else:
            operands = (Value(x), Value(floats(w)))
            products.append(node("matmul", *operands, transpose_b=True).data)
    return products


def linear_chain(
    x: Array, *others: Input, program: str, weights: int = 1, int8: bool = False
) -> list[Array]:
    products = linears(x, *others[:weights], int8=int8)
    values = [*products, *map(floats, others[weights:])]
    return [call("chain", *map(Value, values), program=program).data]


def linear_transpose(u: Array, w: Input, transpose_b: bool = False) -> list[Array]:
    return [node("matmul", Value(u), Value(floats(w)), transpose_b=transpose_b).data]


def paged_rope_write(*inputs: Array) -> list[Array]:
    keys, values, q, k, v, cos, sin, slots = inputs
    q, k = (forward.rope(x, cos[:, None], sin[:, None]) for x in (q, k))
    pools = ((keys, k, slots), (values, v, slots))
    return [*(paged_write(*map(Value, operands)).data for operands in pools), q]


# These take blocks as they are stored, and give a list.
OPS: dict[str, Callable[..., list[Array]]] = {
    "linear_int8": lambda x, w: [blocks.linear_int8(x, w)],
    "linears": linears,
    "linear_transpose": linear_transpose,
    "linear_chain": linear_chain,
    "paged_rope_write": paged_rope_write,
}
