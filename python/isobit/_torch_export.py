"""From a program of `torch.export` to an ONNX file that means the same, and can be shipped."""

import os
from pathlib import Path
from typing import Any

from ._torch_graph import faithful

# From here on, attention and RMS norm are exported whole.
OPSET = 23


def write(exported: Any, file: Path) -> None:
    """Write the ONNX file, and beside it any external data."""
    import torch
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = torch.onnx.export(faithful(exported), opset_version=OPSET, verbose=False)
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
