"""The rows of the comparison, as a table and as a plot."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from timing import summary


@dataclass
class Row:
    """Two series from the same rounds. The ratio is always ours over theirs."""

    work: str
    ours: list[float]
    peer: str
    theirs: list[float]
    target: float | None
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.theirs)

    @property
    def spread(self) -> tuple[float, float]:
        ratios = [a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        return min(ratios), max(ratios)

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        if self.lower_is_better:
            return not self.ratio <= self.target
        return not self.ratio >= self.target

    def or_else(self, other: "Row") -> tuple["Row", "Row"]:
        """Both rows, where meeting either target will do."""
        if not self.missed:
            return self, replace(other, target=None)
        return (self if other.missed else replace(self, target=None)), other

    def line(self) -> str:
        least, most = self.spread
        cells = [
            self.work,
            summary(self.ours),
            self.peer,
            summary(self.theirs),
            f"**{self.ratio:.2f}**" + f" ({least:.2f}–{most:.2f})" * (least < most),
        ]
        return f"| {' | '.join(cells)} |"

    def shortfall(self) -> str:
        sign = "≤" if self.lower_is_better else "≥"
        return (
            f"{self.work}: {self.ratio:.2f}, against a target of {sign} {self.target:g}"
        )


HEADER = "| Work | isobit | Against | Its figure | Ratio |\n" + "|---" * 5 + "|"


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Ratios on a log scale, inverted where needed so that right is better."""
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isobit"})
    from matplotlib import pyplot

    size = (10, 1.4 + 0.26 * len(rows))
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    for y, row in enumerate(rows):
        power = -1 if row.lower_is_better else 1
        axes.plot([x**power for x in row.spread], [y, y], color="C0")
        axes.plot(row.ratio**power, y, "o", color="C0")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 5]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), [f"{row.work} vs {row.peer}" for row in rows])
    axes.set_ylim(len(rows) - 0.3, -0.7)
    key = "Dot: medians. Line: rounds."
    axes.set_xlabel(f"Times better; ratios of time and memory are inverted.\n{key}")
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
