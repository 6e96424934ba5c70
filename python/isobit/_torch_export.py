"""From a program of `torch.export` to an ONNX file that means the same, and can be shipped."""

import os
from pathlib import Path
from typing import Any

from .errors import UnsupportedError

# From here on, attention and RMS norm are exported whole.
OPSET = 23
# No axis is this long.
OUT_OF_RANGE = 2**31 - 1


def _refuse_effects(exported: Any) -> None:
    """ONNX has no state, so a change to a buffer or an argument would be lost."""
    from torch.export.graph_signature import OutputKind

    for output in exported.run_decompositions({}).graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"the module changes {output.target!r} as it runs")


def _translations() -> dict[Any, Any]:
    """PyTorch refuses a negative index in these ops, but ONNX would count it from the end."""
    import torch
    from onnxscript import opset18 as op
    from onnxscript.function_libs.torch_lib.ops import core

    def checked(index: Any) -> Any:
        is_negative = op.Less(index, op.CastLike(0, index))
        result = op.Where(is_negative, op.CastLike(OUT_OF_RANGE, index), index)
        result.shape = index.shape
        return result

    def embedding(weight: Any, indices: Any, *_: Any, **__: Any) -> Any:
        return core.aten_embedding(weight, checked(indices))

    def gather(self: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
        return core.aten_gather(self, dim, checked(index))

    def index_select(self: Any, dim: int, index: Any) -> Any:
        return core.aten_index_select(self, dim, checked(index))

    aten = torch.ops.aten
    return {
        aten.embedding.default: embedding,
        aten.gather.default: gather,
        aten.index_select.default: index_select,
    }


def write(exported: Any, file: Path) -> None:
    """Write the ONNX file, and beside it any external data."""
    import torch
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    _refuse_effects(exported)
    program = torch.onnx.export(
        exported,
        opset_version=OPSET,
        verbose=False,
        custom_translation_table=_translations(),
    )
    assert program is not None
    # The metadata has stack traces, with local paths and lines of the module's source.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(file)


def publish(file: Path, folder: Path) -> None:
    """Rename a file that is alone with its data into another folder. The data goes first."""
    data = [part for part in file.parent.iterdir() if part != file]
    if data:
        # A kill between the renames must not leave the old graph with the new weights.
        (folder / file.name).unlink(missing_ok=True)
    for part in [*data, file]:
        os.replace(part, folder / part.name)
