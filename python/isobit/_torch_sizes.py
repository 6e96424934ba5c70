"""Sizes of 0 and 1 along an export's dynamic axes.

`torch.export` assumes that such an axis has 2 elements or more, and its guards do not check
that. Most modules do the same at 1, so each is tried there once, against its export.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from .errors import InvalidError

# Up to this many dynamic sizes, every combination of them is tried at 1.
MOST_COMBINED = 3


class SmallSizes:
    """Which of an export's dynamic sizes may be 1."""

    def __init__(self, exported: Any) -> None:
        import torch
        from torch.export.graph_signature import InputKind

        placeholders = exported.graph.find_nodes(op="placeholder")
        specs = zip(placeholders, exported.graph_signature.input_specs, strict=True)
        values = [
            node.meta["val"]
            for node, spec in specs
            if spec.kind == InputKind.USER_INPUT
        ]
        # The expression of each dynamic size, by its argument and its axis.
        self._sizes = {
            (place, axis): size.node.expr
            for place, value in enumerate(values)
            for axis, size in enumerate(getattr(value, "shape", ()))
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        self._allowed: set[frozenset[Any]] = {frozenset()}

    def _symbols(self, leaves: list[Any]) -> dict[Any, int]:
        """The value of each size that others may be derived from."""
        sizes = self._sizes.items()
        return {
            x: leaves[place].shape[axis] for (place, axis), x in sizes if x.is_Symbol
        }

    def probe(self, module: Any, export: Any, args: Any, kwargs: Any) -> None:
        """Run a module and its export on the example, cut to 1 along each dynamic axis."""
        import torch
        from torch.utils import _pytree as pytree

        example, structure = pytree.tree_flatten((args, kwargs))
        symbols = self._symbols(example)
        for ones in _combinations(list(symbols)):
            values = symbols | dict.fromkeys(ones, 1)
            try:
                leaves = list(example)
                for (place, axis), size in self._sizes.items():
                    leaves[place] = (
                        leaves[place]
                        .narrow(axis, 0, int(size.subs(values)))
                        .contiguous()
                    )
                args, kwargs = pytree.tree_unflatten(leaves, structure)
                results = [
                    pytree.tree_leaves(own(*args, **kwargs)) for own in (module, export)
                ]
                torch.testing.assert_close(*results, equal_nan=True)
            except Exception:  # noqa: BLE001, S112
                continue
            self._allowed.add(frozenset(ones))

    def check(self, leaves: list[Any]) -> None:
        """Refuse arguments at whose sizes the export is not known to be the module."""
        symbols = self._symbols(leaves)
        ones = frozenset(symbol for symbol, size in symbols.items() if size == 1)
        if 0 in symbols.values() or ones not in self._allowed:
            raise InvalidError(
                "the export is not known to do what the module does where a dynamic axis has "
                "size 0 or 1; export again with these inputs, and no `dynamic_shapes`"
            )


def _combinations(symbols: list[Any]) -> Iterator[tuple[Any, ...]]:
    counts = (
        range(1, len(symbols) + 1)
        if len(symbols) <= MOST_COMBINED
        else (1, len(symbols))
    )
    for count in counts:
        yield from itertools.combinations(symbols, count)
