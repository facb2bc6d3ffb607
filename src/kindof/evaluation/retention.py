"""Each class's AP before and after `learn`, and the limit on what the old classes may lose."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from kindof.errors import KindofError, format_truncated_list

MIN_CHECKED_OBJECTS = 10  # the AP of a class with fewer objects is too noisy to limit individually
_MAX_LISTED_CLASSES = 10
_SOURCE_TITLES = {
    "memory": "the stored exemplars",
    "replay": "the --replay data",
    "check": "the --check data",
}


@dataclass(frozen=True)
class ClassCheck:
    """One class's AP at IoU 0.5, in percent. `before` is None for a new class."""

    name: str
    is_new: bool
    object_count: int
    before: float | None
    after: float

    @property
    def loss(self) -> float:
        """The points of AP that the class lost, which are negative for a gain."""
        return (self.before or 0) - self.after


@dataclass(frozen=True)
class ModelCheck:
    """The comparison of two models on one `source`, for the classes that have an object in it."""

    source: Literal["memory", "replay", "check"]
    classes: list[ClassCheck]

    @property
    def old_before(self) -> float | None:
        return _compute_mean(row.before for row in self.classes if row.before is not None)

    @property
    def old_after(self) -> float | None:
        return _compute_mean(row.after for row in self.classes if not row.is_new)

    @property
    def new_after(self) -> float | None:
        return _compute_mean(row.after for row in self.classes if row.is_new)

    def list_losses(self, max_loss: float) -> list[str]:
        """Describe each loss of more than `max_loss` points: of the old classes' mean, or of one class."""
        old_rows = sorted((row for row in self.classes if not row.is_new), key=lambda row: -row.loss)
        losses = {f"'{row.name}'": row.loss for row in old_rows if row.object_count >= MIN_CHECKED_OBJECTS}
        losses = {"the old classes": _compute_mean(row.loss for row in old_rows) or 0} | losses
        return [f"{name} lost {loss:.1f}" for name, loss in losses.items() if loss > max_loss]

    def __str__(self) -> str:
        """Return a table of the means, and of the new and old classes with the lowest AP and gain."""
        rows = []
        for title, is_new, before, after in (
            ("old classes", False, self.old_before, self.old_after),
            ("new classes", True, None, self.new_after),
        ):
            members = sorted((row for row in self.classes if row.is_new == is_new), key=lambda row: -row.loss)
            if members:
                rows.append(
                    (f"{title} ({len(members)})", sum(m.object_count for m in members), before, after)
                )
                rows += [
                    (f"  {m.name}", m.object_count, m.before, m.after) for m in members[:_MAX_LISTED_CLASSES]
                ]
        heading = f"AP50 on {_SOURCE_TITLES[self.source]}"
        width = max([len(heading), *(len(row[0]) for row in rows)])
        lines = [f"{heading:{width}}  objects  before   after"]
        for name, count, before, after in rows:
            before_text = "-" if before is None else f"{before:.1f}"
            lines.append(f"{name:{width}}  {count:7}  {before_text:>6}  {after:6.1f}")
        return "\n".join(lines)


class ForgettingError(KindofError):
    """`learn` did not publish its model, because old classes lost too much AP in one of `checks`."""

    def __init__(self, message: str, checks: Sequence[ModelCheck] = ()) -> None:
        super().__init__(message)
        self.checks = list(checks)


def enforce_max_loss(checks: Sequence[ModelCheck], max_loss: float) -> None:
    """Raise `ForgettingError` if old classes lost more than `max_loss` points of AP in any of `checks`."""
    for check in checks:
        if losses := check.list_losses(max_loss):
            raise ForgettingError(
                f"the model was not published: on {_SOURCE_TITLES[check.source]}, "
                f"{format_truncated_list(losses, 3)} points of AP50, and --max-loss is {max_loss:g}; "
                "correct the new boxes, or add boxes of those classes, and run with --overwrite; "
                "or accept the loss with --resume --max-loss 100",
                checks,
            )


def _compute_mean(values: Iterable[float]) -> float | None:
    numbers = list(values)
    return fmean(numbers) if numbers else None
