"""A plot of confidence profiles: each detection's score at each level of the taxonomy."""

import math
from collections.abc import Sequence

from anyascii import anyascii
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from kindof.results.detections import Detection
from kindof.results.drawing import KNOWN_COLORS, UNKNOWN_COLOR, select_font

_MAX_PANELS = 12
_MAX_COLUMNS = 3
_MAX_NAME_LENGTH = 28
_LOW_CONFIDENCE_COLOR = "#c8c8c8"


def plot_profiles(detections: Sequence[Detection]) -> Image.Image:
    """Return a bar chart of the profile of each of the first 12 `detections`, from the root down.

    A level that is below the confidence threshold, and so not in the label's path, is gray.
    """
    detections = detections[:_MAX_PANELS]
    columns = min(_MAX_COLUMNS, max(1, len(detections)))
    rows = max(1, math.ceil(len(detections) / _MAX_COLUMNS))
    depth = max((len(detection.profile) for detection in detections), default=1)
    figure = Figure(figsize=(4 * columns, (0.8 + 0.3 * depth) * rows), layout="constrained")
    if not detections:
        figure.text(0.5, 0.5, "no detections", ha="center")
    for index, detection in enumerate(detections, 1):
        axes = figure.add_subplot(rows, columns, index, xlim=(0, 1.15), ylim=(depth - 0.5, -0.5))
        names = [level.name for level in detection.profile]
        path_color = KNOWN_COLORS[0] if detection.known else UNKNOWN_COLOR
        colors = [path_color if name in detection.path else _LOW_CONFIDENCE_COLOR for name in names]
        bars = axes.barh(range(len(colors)), [score for _, score in detection.profile], color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_yticks(range(len(colors)), [_format_name(name) for name in names], parse_math=False)
        title = f"{_format_name(detection.label)} {detection.score:.2f}"
        axes.set_title(title if detection.known else f"unknown {title}", loc="left", parse_math=False)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")


def _format_name(name: str) -> str:
    """Truncate `name`, and transliterate it if the plot's font lacks its glyphs."""
    text, font = select_font(name, 12)
    text = text if font.getname()[0] == "DejaVu Sans" else anyascii(text)
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "…"
