"""The conformance kit's cases, bounds and shrinking, for a kernel of your own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import _native
from .._arrays import DTYPES, dtype_name
from .._graph import attribute_texts, sizes
from ..errors import InvalidError
from ._kernel import Kernel
from ._report import Failure, Report

__all__ = ["Failure", "Report", "assert_passes", "check"]


def check(
    fn: Callable[..., Any],
    op: str,
    *,
    grade: Literal["exact", "bounded", "invariant"] = "exact",
    precision: str | None = None,
    device: Any = None,
    dtype: Any = "float32",
    attributes: Mapping[str, Any] | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
    case: str | None = None,
    level: Literal["sample", "quick", "thorough"] = "quick",
    finite: bool = False,
    seed: int = 0,
) -> Report:
    """Check that a function computes one of isobit's ops. It ends at the first failure.

    `fn` gets the op's inputs in order, and by keyword each attribute that it has a parameter
    for, with `dim` for `axis`. It can decline a case by raising `NotImplementedError`.

    grade       `exact`: the reference's bits. `bounded`: within the error bound that follows
                from `precision`. `invariant`: any bits, but a row's must not depend on its batch.
    precision   The formats of the inputs, the accumulator and the outputs, such as `tf32,f32,f32`,
                or one for all, and then any `,flush`. By default `dtype,f32,dtype`.
    device      A PyTorch device, for a function of tensors. Otherwise it gets NumPy arrays.
    dtype       The type of its floats.
    attributes  Values that attributes have in every case, such as `{"eps": 1e-6}`.
    shapes      The shapes of its float inputs, in place of the kit's sizes.
    case        The one case to run, as a failure names it.
    finite      Leave out the cases with an infinity or a NaN among their inputs or outputs.
    """
    dtype = dtype_name(dtype)
    if "float" not in dtype:
        raise InvalidError(
            f"`dtype` is the type of the floats, so it cannot be {dtype}"
        )
    if precision is not None and grade != "bounded":
        raise InvalidError('`precision` needs grade="bounded"')
    if (shapes is not None) + (case is not None) + (level != "quick") > 1:
        raise InvalidError("give only one of `shapes`, `case` and `level`")
    if shapes is not None and not all(isinstance(shape, Sequence) for shape in shapes):
        raise TypeError("`shapes` has a shape for each input, as in [(8, 512)]")
    own = DTYPES[dtype]
    precision = precision or ("f32" if own == "f32" else f"{own},f32,{own}")
    kernel = Kernel(fn, op, device, dtype)
    settings: dict[str, Any] = {
        "op": op,
        "grade": grade,
        "precision": precision,
        "dtype": own,
        "parameters": kernel.attributes,
        "attributes": attribute_texts(attributes or {}),
        "level": level,
        "case": case,
        "shapes": None if shapes is None else [sizes(shape) for shape in shapes],
        "finite": finite,
        "seed": seed,
    }
    cases = 0
    declined = []
    for visibility in kernel.visibilities:
        settings["visibility"] = kernel.visibility = visibility
        passed, reasons, found = _native.check_function(kernel, settings)
        cases += passed
        declined += reasons
        if found is not None:
            break

    failure = None
    if found is not None:
        name, which, detail, inputs, attrs, expected = found
        args, kwargs = kernel.arguments(inputs, attrs) if inputs else ([], {})
        replay = f"case={name!r}, seed={seed}" if shapes is None else f"seed={seed}"
        error = kernel.errors.get(detail)
        again = settings | {"case": name}
        hint = _hint(kernel, again) if which == "bound" and shapes is None else None
        failure = Failure(
            name, which, detail, replay, args, kwargs, expected, error, hint
        )
    claim = {"bounded": f"bounded in {precision}", "invariant": "batch-invariant"}
    fixed = kernel.untold(attributes or {}) + ["values are finite"] * finite
    return Report(
        kernel.name, op, claim.get(grade, grade), cases, declined, fixed, failure
    )


def _hint(kernel: Kernel, settings: dict[str, Any]) -> str | None:
    """A wider precision, if the failing case passes in one that the function may really have."""
    precision = settings["precision"]
    wider = {}
    if "flush" not in precision:
        wider[f"{precision},flush"] = "subnormals become zero"
    if settings["dtype"] != "f32":
        wider[settings["dtype"]] = "every step is rounded to that format"
    for other, meaning in wider.items():
        cases, _, failure = _native.check_function(
            kernel, settings | {"precision": other}
        )
        if cases > 0 and failure is None:
            return f"this case passes with precision={other!r}, in which {meaning}"
    return None


def assert_passes(fn: Callable[..., Any], op: str, **options: Any) -> Report:
    """`check`, for a test: unless the function passes, raise the whole report."""
    __tracebackhide__ = True
    report = check(fn, op, **options)
    if not report.passed:
        cause = report.failure.error if report.failure else None
        raise AssertionError(str(report)) from cause
    return report
