"""PyTorch modules, through `torch.export` and ONNX."""

import os
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from . import _native, _torch_export
from ._arrays import in_kind, is_torch
from ._device import Backend, Path, open_device
from ._session import InferenceSession
from ._torch_sizes import SmallSizes
from .errors import InvalidError, UnsupportedError

RESHAPE_HINT = (
    "export again with these inputs, or name the sizes that vary in `dynamic_shapes`"
)


def _remove_folder(folder: str, owner: int) -> None:
    """A forked child leaves its parent's files alone."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class TorchModel:
    """An exported module. It is called as the module is, and gives what that gives."""

    session: InferenceSession
    """The ONNX model that it runs."""

    def __init__(self, exported: Any, session: InferenceSession) -> None:
        from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

        self.session = session
        self._structure = exported.call_spec
        # It checks whatever the export assumed of sizes, and of arguments that are not tensors.
        self._guards = exported.module()._guards_fn
        self._small_sizes = SmallSizes(exported)
        signature = exported.graph_signature
        inputs = [
            x.arg for x in signature.input_specs if x.kind == InputKind.USER_INPUT
        ]
        outputs = [
            x.arg for x in signature.output_specs if x.kind == OutputKind.USER_OUTPUT
        ]
        self._constant_inputs = {
            place: arg.value
            for place, arg in enumerate(inputs)
            if isinstance(arg, ConstantArgument)
        }
        self._input_names = [own.name for own in session.get_inputs()]
        self._dtypes = [own.type[len("tensor(") : -1] for own in session.get_outputs()]
        self._outputs = outputs
        computed = sum(not isinstance(arg, ConstantArgument) for arg in outputs)
        counts = (len(inputs) - len(self._constant_inputs), computed)
        if counts != (len(self._input_names), len(self._dtypes)):
            raise UnsupportedError(
                "the ONNX export has other inputs or outputs than the module; "
                "make its forward take and give only tensors"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on tensors. No gradient passes back through the results."""
        from torch.export.graph_signature import ConstantArgument, TensorArgument
        from torch.utils import _pytree as pytree

        leaves = self._leaves(args, kwargs)
        given = [x for n, x in enumerate(leaves) if n not in self._constant_inputs]
        arrays = self.session.run(
            None, dict(zip(self._input_names, given, strict=True))
        )
        results = zip(arrays, self._dtypes, strict=True)
        outputs = []
        for arg in self._outputs:
            if isinstance(arg, ConstantArgument):
                outputs.append(arg.value)
                continue
            array, dtype = next(results)
            is_tensor = isinstance(arg, TensorArgument)
            outputs.append(in_kind(array, dtype, given) if is_tensor else array.item())
        return pytree.tree_unflatten(outputs, self._structure.out_spec)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments in the export's order, once they are known to fit it."""
        from torch.utils import _pytree as pytree

        in_spec = self._structure.in_spec
        example_args, example_kwargs = pytree.tree_unflatten(
            [...] * in_spec.num_leaves, in_spec
        )
        if kwargs.keys() == example_kwargs.keys():
            kwargs = {name: kwargs[name] for name in example_kwargs}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if structure != in_spec:
            raise TypeError(
                f"the module was exported with {len(example_args)} positional arguments and "
                f"the keywords {list(example_kwargs)}; call it with the same structure"
            )
        for place, value in self._constant_inputs.items():
            if type(leaves[place]) is not type(value) or leaves[place] != value:
                raise InvalidError(
                    f"an argument was {value!r} in the export, and cannot be {leaves[place]!r}"
                )
        try:
            self._guards(*leaves)
        except (AssertionError, IndexError) as error:
            raise InvalidError(f"{error}; {RESHAPE_HINT}") from None
        except (AttributeError, TypeError):
            raise TypeError("give a torch tensor wherever the export had one") from None
        self._small_sizes.check(leaves)
        return list(leaves)


def from_torch(
    module: Any,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: Backend = "cpu",
    dynamic_shapes: Any = None,
    path: Path | None = None,
) -> TorchModel:
    """Export a module with its weights as they are now. It needs `torch` and `onnxscript`.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`: sizes are the
    example's, but for those that `dynamic_shapes` names. `path` keeps the ONNX file. The bits
    belong to that file, since another version of PyTorch may export other ops.
    """
    import torch
    from torch.utils import _pytree as pytree

    device = open_device(backend)
    target = None if path is None else pathlib.Path(_native.output_file(path))
    if target is not None and target.exists() and not target.is_file():
        raise InvalidError(f"`path` must be a regular file, which {target} is not")
    if is_torch(args):
        args = (args,)
    # The export would take a tensor that is given twice for one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(), (tuple(args), dict(kwargs or {}))
    )
    exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    # A file is kept only once it has run, so a module that is refused replaces nothing.
    folder = tempfile.mkdtemp(prefix=".isobit-", dir=target and target.parent)
    try:
        file = pathlib.Path(folder, target.name if target else "model.onnx")
        _torch_export.write(exported, file)
        model = TorchModel(exported, InferenceSession(file, backend=device))
        # A node's attributes are refused only when it is first run.
        with torch.no_grad():
            model(*args, **kwargs)
            model._small_sizes.probe(module, exported.module(), args, kwargs)
        if target is not None:
            _torch_export.publish(file, target.parent)
            model.session = InferenceSession(target, backend=device)
            os.rmdir(folder)
            return model
    except BaseException as error:
        _remove_folder(folder, os.getpid())
        is_training = any(part.training for part in module.modules())
        if isinstance(error, UnsupportedError) and is_training:
            remedy = "the module is in training mode, so call module.eval() first"
            raise UnsupportedError(f"{error}; {remedy}") from None
        raise
    # The session reads the weights from the file again for each new shape.
    weakref.finalize(model.session, _remove_folder, folder, os.getpid())
    return model
