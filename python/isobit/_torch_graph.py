"""Where PyTorch's ONNX exporter changes what a graph means: each place is mended or refused."""

from collections.abc import Iterator
from typing import Any

from .errors import UnsupportedError

# No axis is this long.
OUT_OF_RANGE = 2**31 - 1

# PyTorch refuses a negative index in these arguments, but ONNX would count it from the end.
INDICES = {
    "cross_entropy_loss": "target",
    "embedding": "indices",
    "gather": "index",
    "index_add": "index",
    "index_copy": "index",
    "index_reduce": "index",
    "index_select": "index",
    "nll_loss": "target",
    "nll_loss_nd": "target",
    "one_hot": "self",
    "scatter": "index",
    "scatter_add": "index",
    "scatter_reduce": "index",
}

# The exporter drops these arguments, so only their defaults come out right.
DROPPED = {
    "avg_pool2d": "divisor_override",
    "avg_pool3d": "divisor_override",
    "cross_entropy_loss": "label_smoothing",
}


def faithful(exported: Any) -> Any:
    """A copy of a program of `torch.export`, whose ONNX file will mean what the program does."""
    import torch
    from torch.export.graph_signature import OutputKind

    norm = torch.ops.aten.linalg_norm.default
    program = exported.run_decompositions(
        {norm: torch.export.default_decompositions()[norm]}
    )
    # ONNX has no state, so a change to a buffer or an argument would be lost.
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"the module changes {output.target!r} as it runs")
    for result in program.graph.output_node().all_input_nodes:
        if getattr(getattr(result.meta["val"], "dtype", None), "is_complex", False):
            raise UnsupportedError(
                "the module gives a complex tensor; give `torch.view_as_real` of it"
            )
    for module in program.graph_module.modules():
        if hasattr(module, "graph"):
            for node, op, arguments in list(_calls(module.graph)):
                if lost := _lost(op, arguments):
                    raise UnsupportedError(
                        f"PyTorch's ONNX export changes the result of `{op}` {lost}"
                    )
                if op in INDICES:
                    _check_indices(node, op, arguments)
                if op == "linalg_vector_norm" and arguments["dim"] is None:
                    _name_axes(node, arguments)
            module.recompile()
    return program


def _calls(graph: Any) -> Iterator[tuple[Any, str, dict[str, Any]]]:
    """Each node of an ATen op, with the op's name and all its arguments by name."""
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "aten":
            own = node.target._schema.arguments
            defaults = {x.name: x.default_value for x in own}
            given = dict(zip(defaults, node.args, strict=False))
            yield (
                node,
                node.target.overloadpacket.__name__,
                defaults | given | node.kwargs,
            )


def _lost(op: str, arguments: dict[str, Any]) -> str | None:
    """What the exporter gets wrong about a call, and the remedy if there is one."""
    if op in DROPPED and arguments[DROPPED[op]]:
        return f"with `{DROPPED[op]}`"
    if op == "scatter_reduce" and arguments["reduce"] == "mean":
        return 'with `reduce="mean"`; divide one "sum" by another'
    if op.endswith("2d_aa") and arguments.get("scale_factors"):
        return "with `scale_factor`; give `size` or `recompute_scale_factor=True`"
    if op == "hamming_window":
        return "in `forward`; keep the window in a buffer"
    return None


def _check_indices(node: Any, op: str, arguments: dict[str, Any]) -> None:
    """Put a node's negative indices out of range, so that running it refuses them."""
    import torch

    aten = torch.ops.aten

    def call(target: Any, *args: Any) -> Any:
        return node.graph.call_function(target, args)

    index = arguments[INDICES[op]]
    with node.graph.inserting_before(node):
        is_wrong = call(aten.lt.Scalar, index, 0)
        if "ignore_index" in arguments:
            is_used = call(aten.ne.Scalar, index, arguments["ignore_index"])
            is_wrong = call(aten.logical_and.default, is_wrong, is_used)
        checked = call(aten.masked_fill.Scalar, index, is_wrong, OUT_OF_RANGE)
        if op == "one_hot":
            # Its export gives zeros for any index out of range, which a lookup refuses.
            classes = call(aten.arange.default, arguments["num_classes"])
            checked = call(aten.index.Tensor, classes, [checked])
    node.update_arg(list(arguments).index(INDICES[op]), checked)


def _name_axes(node: Any, arguments: dict[str, Any]) -> None:
    """The exporter drops `keepdim` from a norm unless its axes are named."""
    if arguments["keepdim"]:
        node.update_arg(2, list(range(node.meta["val"].ndim)))
