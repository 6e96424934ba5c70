"""What a check found."""

from dataclasses import dataclass, field
from typing import Any


def _describe(value: Any) -> str:
    if not hasattr(value, "shape"):
        return f"{value:.7g}" if isinstance(value, float) else repr(value)
    dtype = str(value.dtype).removeprefix("torch.")
    is_strided = not (
        value.is_contiguous()
        if hasattr(value, "is_contiguous")
        else value.flags.c_contiguous
    )
    return f"{dtype}{list(value.shape)}{' transposed' if is_strided else ''}"


@dataclass(frozen=True, eq=False)
class Failure:
    """The smallest failing case that was found."""

    case: str
    """Its op, its family, its sizes and its kind of data."""
    check: str
    """bits, bound, batch, chunking, repeat, output or running."""
    detail: str
    replay: str = field(repr=False)
    """What to add to the call of `check` to run it alone."""
    args: list[Any] = field(repr=False)
    """`fn(*args, **kwargs)` makes the call again. For `batch`, it is the whole batch."""
    kwargs: dict[str, Any] = field(repr=False)
    expected: list[Any] = field(repr=False)
    """The exact outputs, as NumPy arrays."""
    error: Exception | None = field(repr=False)
    """What the function raised, if it did."""
    hint: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """It prints as a few lines, and is true if the function passed."""

    function: str
    op: str
    claim: str
    cases: int
    """How many passed."""
    declined: list[str]
    """A sentence for each reason why cases were left out."""
    untold: list[str]
    """What the function has no parameter for, and so was never varied."""
    failure: Failure | None

    @property
    def passed(self) -> bool:
        """Whether no case failed, and some passed."""
        return self.failure is None and self.cases > 0

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        verdict = "PASSED" if self.passed else "FAILED"
        lines = [f"{verdict} {self.function} as {self.op}, {self.claim}"]
        if failure := self.failure:
            keywords = [f"{name}={_describe(x)}" for name, x in failure.kwargs.items()]
            arguments = ", ".join([*map(_describe, failure.args), *keywords])
            lines.append(f"{failure.check}: {failure.detail}")
            lines.append(f"call: {self.function}({arguments})")
            lines.append(f"replay: {failure.replay}")
            if failure.hint:
                lines.append(f"hint: {failure.hint}")
        elif self.cases == 0:
            lines.append(
                "nothing was checked: each case was declined, has no batch to split, "
                "or has a bound that allows even all zeros"
            )
        else:
            lines.append(f"cases: {self.cases}")
            if self.untold:
                lines.append(f"not varied: {', '.join(self.untold)}")
        lines += [f"declined: {reason}" for reason in self.declined]
        return "\n  ".join(lines)
