"""The papers' table, aggregated over seeds: as data, as text, as Markdown and as plots."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, stdev
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kindof.benchmarking.scoring import COLUMNS, LVIS_COLUMNS, Result
from kindof.benchmarking.tracks import Track
from kindof.evaluation.report import METRIC_DECIMALS
from kindof.results.drawing import KNOWN_COLORS, UNKNOWN_COLOR

_PANELS = {
    "mAP at IoU 0.5, known classes": {
        "map_previous": KNOWN_COLORS[2],
        "map_current": KNOWN_COLORS[6],
        "map": KNOWN_COLORS[0],
    },
    "mAP at IoU 0.5, Task 1's classes": {"map_task_1": KNOWN_COLORS[0]},
    "U-Recall": {"unknown_recall": UNKNOWN_COLOR},
    "HAcc": {"hierarchy_accuracy": UNKNOWN_COLOR},
    "A-OSE (lower is better)": {"a_ose": UNKNOWN_COLOR},
    "Wilderness impact (lower is better)": {"wilderness_impact": UNKNOWN_COLOR},
}
_SERIES_OFFSET = 0.06  # in tasks; keeps the interval bars of one panel from overlapping


@dataclass(frozen=True)
class Cell:
    """One metric of one task."""

    mean: float
    deviation: float | None  # the sample standard deviation over seeds, if there are several
    interval: tuple[float, float] | None  # the mean of the seeds' bootstrap limits


@dataclass(frozen=True)
class Summary:
    benchmark: str
    results: list[Result]  # one per seed and task, or on LVIS per seed and depth
    problems: list[str]  # one message per skipped image
    data_notes: list[str] = field(default_factory=list)  # the training images, and caveats on the split

    @property
    def by_depth(self) -> bool:
        return self.results[0].depth is not None

    @property
    def seeds(self) -> list[int]:
        return sorted({result.seed for result in self.results})

    @property
    def track(self) -> Track:
        """`strict` only if every result is."""
        return "strict" if all(result.track == "strict" for result in self.results) else "teacher-assisted"

    @property
    def table(self) -> dict[int, dict[str, Cell]]:
        """The cells, keyed by task number (on LVIS by depth) and then by metric."""
        numbers = sorted({r.depth or r.task for r in self.results})
        return {n: _aggregate_seeds([r for r in self.results if (r.depth or r.task) == n]) for n in numbers}

    @property
    def title(self) -> str:
        first = self.results[0]
        return (
            f"{self.benchmark.upper()} on {first.test} ({first.evaluation['images']} images),"
            f" {self.track} track, {first.recipe} recipe on {first.backbone},"
            f" {first.protocol} protocol, namer {'on' if first.namer else 'off'},"
            f" {'seeds' if len(self.seeds) > 1 else 'seed'} {', '.join(map(str, self.seeds))}"
        )

    @property
    def notes(self) -> list[str]:
        notes = [*self.data_notes, "mAP is at IoU 0.5."]
        notes.append("In brackets: the 95% bootstrap interval over the test images.")
        if len(self.seeds) > 1:
            notes.append("Mean ± standard deviation over the seeds; their intervals' limits are averaged.")
        if count := max(result.evaluation["seen_in_training"] or 0 for result in self.results):
            notes.append(f"Up to {count} test images were among the training images: scores are inflated.")
        return notes

    def format_rows(self, separator: str) -> list[list[str]]:
        """Return a header and one row per metric (on LVIS, per depth). `separator` precedes each interval."""
        table = self.table
        unit, columns = ("Depth", LVIS_COLUMNS) if self.by_depth else ("Task", COLUMNS)
        rows = [["", *(f"{unit} {number}" for number in table)]]
        for metric, name in columns.items():
            rows.append([name, *(_format_cell(cells, metric, separator) for cells in table.values())])
        return [*map(list, zip(*rows, strict=True))] if self.by_depth else rows

    def to_markdown(self) -> str:
        header, *rows = self.format_rows(" ")
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"**{self.title}**", "", *lines, "", *self.notes])

    def to_dict(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark,
            "track": self.track,
            **self.results[0].model_dump(include={"test", "protocol", "namer", "recipe", "backbone"}),
            "seeds": self.seeds,
            "remarks": self.data_notes,
            "depths" if self.by_depth else "tasks": {
                str(task): {metric: asdict(cell) for metric, cell in cells.items()}
                for task, cells in self.table.items()
            },
            "results": [result.model_dump(exclude={"key"}) for result in self.results],
            "problems": self.problems,
        }


def _aggregate_seeds(results: Sequence[Result]) -> dict[str, Cell]:
    cells = {}
    for metric in COLUMNS | LVIS_COLUMNS:
        if values := [result.metrics[metric] for result in results if metric in result.metrics]:
            limits = [result.intervals[metric] for result in results if metric in result.intervals]
            interval = (fmean(x[0] for x in limits), fmean(x[1] for x in limits)) if limits else None
            cells[metric] = Cell(fmean(values), stdev(values) if len(values) > 1 else None, interval)
    return cells


def _format_cell(cells: dict[str, Cell], metric: str, separator: str) -> str:
    if (cell := cells.get(metric)) is None:
        return ""
    digits = METRIC_DECIMALS.get(metric, 1)
    text = f"{cell.mean:.{digits}f}"
    if cell.deviation is not None:
        text += f" ± {cell.deviation:.{digits}f}"
    if cell.interval:
        text += f"{separator}[{cell.interval[0]:.{digits}f}, {cell.interval[1]:.{digits}f}]"
    return text


def plot_summary(summary: Summary) -> Figure:
    tasks = list(summary.table)
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(summary.title, parse_math=False, wrap=True)
    legend = " Lines: the mean. Crosses: each seed." if len(summary.seeds) > 1 else ""
    figure.supxlabel(f"Bars: 95% bootstrap intervals over the test images.{legend}", fontsize="medium")
    for index, (title, colors) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, index, xlim=(tasks[0] - 0.4, tasks[-1] + 0.4))
        for position, (metric, color) in enumerate(colors.items()):
            _plot_metric(axes, summary, metric, color, _SERIES_OFFSET * (position - (len(colors) - 1) / 2))
        axes.set_title(title, loc="left")
        axes.set_xticks(tasks, [f"Task {task}" for task in tasks])
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if not any(metric in row for metric in colors for row in summary.table.values()):
            axes.set_yticks([])
            axes.text(0.5, 0.5, "nothing to measure", ha="center", color="grey", transform=axes.transAxes)
        elif len(colors) > 1:
            axes.legend(frameon=False)
    return figure


def _plot_metric(axes: Axes, summary: Summary, metric: str, color: str, offset: float) -> None:
    cells = {task + offset: row[metric] for task, row in summary.table.items() if metric in row}
    label = COLUMNS[metric].removeprefix("mAP ")
    axes.plot(list(cells), [cell.mean for cell in cells.values()], "o-", color=color, label=label)
    for x, cell in cells.items():
        if cell.interval:
            axes.vlines(x, *cell.interval, color=color, linewidth=5, alpha=0.3)
    if len(summary.seeds) > 1:
        points = [(r.task + offset, r.metrics[metric]) for r in summary.results if metric in r.metrics]
        axes.plot(*zip(*points, strict=True), "kx", markersize=4, alpha=0.6)
