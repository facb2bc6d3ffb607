"""The result of an evaluation, and its figures as text."""

from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from kindof.evaluation.bootstrap import Interval
from kindof.evaluation.matching import Matches, Protocol
from kindof.evaluation.metrics import Metrics
from kindof.taxonomy import normalize_name

CLASS_HEADERS = ["class", "", "objects", "recall", "AP50", "displayed\nprecision", "displayed\nrecall"]
DIFFERENCE_HEADERS = ["against the other run", "difference", "95% interval"]
_METRIC_TITLES = {
    "map_all_point": "mAP at IoU 0.5, all-point",
    "map_11_point": "mAP at IoU 0.5, 11-point",
    "map_previous": "mAP at IoU 0.5, previous classes",
    "map_current": "mAP at IoU 0.5, current classes",
    "map_head": "mAP at IoU 0.5, head classes",
    "map_tail": "mAP at IoU 0.5, tail classes",
    "ap": "COCO AP, IoU 0.5 to 0.95",
    "ap50": "COCO AP50",
    "ap75": "COCO AP75",
    "ap_small": "COCO AP, small objects",
    "ap_medium": "COCO AP, medium objects",
    "ap_large": "COCO AP, large objects",
    "displayed_precision": "displayed precision, known",
    "displayed_recall": "displayed recall, known",
    "displayed_unknown_precision": "displayed precision, unknown",
    "displayed_unknown_recall": "displayed recall, unknown",
    "unknown_objects": "unknown objects",
    "unknown_recall": "U-Recall",
    "unknown_recall_at_10": "U-Recall@10",
    "unknown_recall_at_100": "U-Recall@100",
    "unknown_ap": "U-AP",
    "hierarchy_accuracy": "HAcc",
    "unknowns_outside_taxonomy": "recalled unknowns outside the taxonomy",
    "name_precision": "name precision",
    "a_ose": "A-OSE",
    "a_ose_per_100": "A-OSE per 100 unknown objects",
    "a_ose_objects": "A-OSE, objects at recall 0.8",
    "wilderness_impact": "wilderness impact",
}
_COUNT_METRICS = ("unknown_objects", "unknowns_outside_taxonomy", "a_ose", "a_ose_objects")
METRIC_DECIMALS = dict.fromkeys(_COUNT_METRICS, 0) | {"wilderness_impact": 4}  # the others have 1


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`."""

    data: str
    split: str
    protocol: Protocol
    images: int
    excluded_training_images: int  # images of the split that are not scored, as a model was trained on them
    seen_in_training: int | None  # scored images that the model was trained on; None if not recorded
    seen_in_validation: int | None  # scored images that it was only calibrated on; None if not recorded
    min_score: float | None  # the lowest score of a thresholded predictions file
    metrics: Metrics
    against: dict[str, Interval] | None  # per metric, this run minus the baseline
    read_as: dict[str, str]  # maps class names of the data to differently named known classes
    class_ids: dict[str, int | str]
    problems: list[str]  # one error message per skipped image
    matches: Matches = field(repr=False, compare=False)  # the input of `compute_intervals`

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `kindof eval --json`."""
        content = asdict(replace(self, matches=None))  # type: ignore[arg-type]
        del content["matches"]
        metrics = content.pop("metrics")
        ids = {normalize_name(name): id_ for name, id_ in content.pop("class_ids").items()}
        ids |= {normalize_name(name): ids.get(normalize_name(alias)) for alias, name in self.read_as.items()}
        for row in metrics["per_class"]:
            row["id"] = ids.get(normalize_name(row["name"]))
        return content | metrics


def format_heading(report: Report) -> str:
    """Return one line that says what `report` scored."""
    images = f"{report.images} {'held-out ' if report.excluded_training_images else ''}images"
    heading = f"{report.data}: '{report.split}' split, {images}, {report.protocol} protocol"
    if report.seen_in_training:
        heading += f"; the model has seen {report.seen_in_training} of these images"
    return heading if report.min_score is None else f"{heading}, boxes with scores from {report.min_score:g}"


def format_metric_rows(metrics: Metrics) -> list[tuple[str, str]]:
    """Return the title and the value of each defined metric of `metrics`."""
    values = vars(metrics) | {f"displayed_{key}": value for key, value in vars(metrics.displayed).items()}
    return [
        (title, format_number(values[key], METRIC_DECIMALS.get(key, 1)))
        for key, title in _METRIC_TITLES.items()
        if values[key] is not None
    ]


def format_class_rows(metrics: Metrics) -> list[list[str]]:
    """Return one row of `CLASS_HEADERS` per class of `metrics`."""
    rows = []
    for row, displayed in zip(metrics.per_class, metrics.displayed_per_class, strict=True):
        values = map(format_number, (row.recall, row.ap, displayed.precision, displayed.recall))
        rows.append([row.name, "known" if row.known else "unknown", str(row.objects), *values])
    return rows


def format_difference_rows(differences: dict[str, Interval]) -> list[list[str]]:
    """Return one row of `DIFFERENCE_HEADERS` per metric of `differences`."""
    titles = _METRIC_TITLES | {"map": "mAP at IoU 0.5"}
    rows = []
    for key, difference in differences.items():
        value, low, high = (f"{number:+.{METRIC_DECIMALS.get(key, 1)}f}" for number in astuple(difference))
        rows.append([titles[key], value, f"{low} to {high}"])
    return rows


def format_number(value: float | None, decimals: int = 1) -> str:
    return "" if value is None else f"{value:.{decimals}f}"
