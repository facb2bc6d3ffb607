"""The page of `eval --report`: one HTML file with inline styles, SVG and images, and no script."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

import numpy as np

from kindof.errors import KindofError
from kindof.evaluation import report as text
from kindof.evaluation.error_analysis import BoxError, Cause, ImageAnalysis
from kindof.evaluation.report import Report
from kindof.portable.image_io import read_reduced_image

PAGE_FILE = "index.html"
_MAX_CLASSES = 80  # in the confusion matrix, and with a curve
_MAX_IMAGES = 24
_MAX_CAPTIONS = 12  # per image; other boxes have a tooltip only
_IMAGE_SIDE_LENGTH = 640
_CHARACTER_WIDTH = 10  # of a caption, in the units of `_IMAGE_SIDE_LENGTH`
_LINE_HEIGHT = 20
_RECALL_LEVEL_COUNT = 100
_MISSED_CAUSES = Cause.MISSED_KNOWN, Cause.MISSED_UNKNOWN


def render_page(report: Report, analyses: Sequence[ImageAnalysis]) -> str:
    """Return the HTML page for `report`, and for the `analyses` of its images."""
    classes = [row.name for row in report.metrics.per_class if row.known]
    rows = text.format_metric_rows(report.metrics)
    metrics = "".join(f"<div><span>{title}</span><b>{value}</b></div>" for title, value in rows)
    differences = text.format_difference_rows(report.against or {})
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>kindof evaluation</title>
<style>{files("kindof.evaluation").joinpath("page.css").read_text(encoding="utf-8")}</style>
<h1>Evaluation</h1><p>{escape(text.format_heading(report))}</p>
<div class="metrics">{metrics}</div>
{"<h2>Comparison</h2>" + _render_table(text.DIFFERENCE_HEADERS, differences) if differences else ""}
<h2>Errors by cause</h2>
<p>Of the displayed boxes, at IoU 0.5. An object that the data does not label counts against its box.</p>
{_render_causes(analyses)}
<h2>Confusion matrix</h2>
<p>Rows are the true classes, and columns the displayed ones. The background row has the boxes that match no
object, and the background column the objects that match no box. Shading is relative to the row.</p>
{_render_confusion_matrix(analyses, classes)}
<h2>Precision-recall curves</h2>
<p>Precision (up) against recall (right) at IoU 0.5, over all boxes. The dot is what is displayed.</p>
<div class="curves">{_render_curves(report, classes)}</div>
<h2>Worst images</h2>
<p>By number of errors. <b class="correct">Correct box</b>, <b class="wrong">wrong box</b>,
<b class="missed">missed object (dashed)</b>. Point at a box for its cause.</p>
<div class="images">{_render_worst_images(analyses)}</div>
<h2>Classes</h2>
<p>Recall and AP50 count all boxes, including those whose scores are too low to be displayed.</p>
{_render_table(text.CLASS_HEADERS, text.format_class_rows(report.metrics))}
</html>
"""


def _render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _render_causes(analyses: Sequence[ImageAnalysis]) -> str:
    counts = Counter(error.cause for analysis in analyses for error in analysis.errors)
    max_count = max(counts.values(), default=1)
    rows = [
        f"<tr><td>{cause}</td><td>{counts[cause]}</td>"
        f'<td><div class="bar" style="width:{300 * counts[cause] / max_count:.0f}px"></div></td></tr>'
        for cause in sorted(Cause, key=lambda cause: -counts[cause])
    ]
    return f'<div class="scroll"><table>{"".join(rows)}</table></div>'


def _render_confusion_matrix(analyses: Sequence[ImageAnalysis], classes: Sequence[str]) -> str:
    """Return the matrix of the most frequent `classes`. All others share one row and one column."""
    counts = Counter[tuple[int, int]]()
    for analysis in analyses:
        counts.update(analysis.confusion)
    frequencies = Counter[int]()
    for pair, count in counts.items():
        frequencies.update({index: count for index in pair if index < len(classes)})
    indices = sorted(index for index, _ in frequencies.most_common(_MAX_CLASSES))
    names = [classes[index] for index in indices]
    if len(frequencies) > len(indices):
        names.append("(other known)")
    names += ["(unknown)", "(background)"]
    positions = {index: position for position, index in enumerate(indices)}
    positions |= {len(classes): len(names) - 2, len(classes) + 1: len(names) - 1}
    matrix = np.zeros((len(names), len(names)), dtype=int)
    for (true_index, predicted_index), count in counts.items():
        matrix[positions.get(true_index, len(indices)), positions.get(predicted_index, len(indices))] += count

    head = "".join(f"<th><span>{escape(name)}</span></th>" for name in names)
    rows = []
    for row, name in enumerate(names):
        cells = ["<td></td>"] * len(names)
        for column in np.flatnonzero(matrix[row]):
            color = "18 150 63" if row == column else "216 27 67"
            opacity = 0.08 + 0.6 * matrix[row, column] / matrix[row].sum()
            title = escape(f"{name} displayed as {names[column]}")
            style = f"background:rgb({color}/{opacity:.2f})"
            cells[column] = f'<td style="{style}" title="{title}">{matrix[row, column]}</td>'
        rows.append(f"<tr><th>{escape(name)}</th>{''.join(cells)}</tr>")
    table = f'<table class="matrix"><thead><tr><th></th>{head}</tr></thead>{"".join(rows)}</table>'
    return f'<div class="scroll">{table}</div>'


def _render_curves(report: Report, classes: Sequence[str]) -> str:
    """Return the curves of the unknown objects, and of the `classes` with the most objects."""
    matches = report.matches
    metrics = report.metrics
    counts = matches.object_counts
    rows_by_class = matches.counted_rows_by_class
    figures = []
    for index in [len(classes), *heapq.nlargest(_MAX_CLASSES, range(len(classes)), key=counts.__getitem__)]:
        if not counts[index]:
            continue
        if index == len(classes):
            name, ap = "(unknown)", metrics.unknown_ap
            point = metrics.displayed.unknown_recall, metrics.displayed.unknown_precision
        else:
            name, ap = classes[index], metrics.per_class[index].ap
            point = metrics.displayed_per_class[index].recall, metrics.displayed_per_class[index].precision
        ranks = np.flatnonzero(matches.matched_objects[rows_by_class[index]] >= 0) + 1
        hits = np.arange(1, len(ranks) + 1)
        envelope = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
        points = []
        previous_x = 0.0
        for hit in np.unique(np.linspace(0, len(hits) - 1, min(len(hits), _RECALL_LEVEL_COUNT)).astype(int)):
            x = 100 * int(hits[hit]) / counts[index]
            y = 100 - 100 * envelope[hit]
            points.append(f"{previous_x:.1f},{y:.1f} {x:.1f},{y:.1f}")
            previous_x = x
        dot = "" if point[1] is None else f'<circle cx="{point[0]:.1f}" cy="{100 - point[1]:.1f}" r="2.5"/>'
        figures.append(
            f"<figure><figcaption><b>{escape(name)}</b> AP50 {text.format_number(ap)}</figcaption>"
            '<svg viewBox="-8 -4 112 114"><rect width="100" height="100"/>'
            '<text x="-7" y="5">1</text><text x="-7" y="108">0</text><text x="96" y="108">1</text>'
            f'<polyline points="{" ".join(points)} {previous_x:.1f},100"/>{dot}</svg></figure>'
        )
    return "".join(figures)


def _render_worst_images(analyses: Sequence[ImageAnalysis]) -> str:
    worst = heapq.nlargest(_MAX_IMAGES, analyses, key=lambda analysis: len(analysis.errors))
    return "".join(_render_image(analysis) for analysis in worst if analysis.errors) or "<p>No errors.</p>"


def _render_image(analysis: ImageAnalysis) -> str:
    path = analysis.sample.path
    counts = Counter(error.cause for error in analysis.errors)
    causes = "; ".join(f"{cause}: {count}" for cause, count in counts.most_common())
    caption = f"<figcaption><b>{escape(f'{path.parent.name}/{path.name}')}</b><br>{causes}</figcaption>"
    try:
        image, (width, _) = read_reduced_image(path, _IMAGE_SIDE_LENGTH)
    except KindofError:  # a predictions file is scored without the image files
        return f"<figure><p>The image cannot be read.</p>{caption}</figure>"
    view_scale = _IMAGE_SIDE_LENGTH / max(image.size)
    size = f'width="{image.width * view_scale:.1f}" height="{image.height * view_scale:.1f}"'
    view_box = f"0 0 {image.width * view_scale:.1f} {image.height * view_scale:.1f}"
    scale = view_scale * image.width / width
    image.thumbnail((_IMAGE_SIDE_LENGTH, _IMAGE_SIDE_LENGTH))
    image.info.clear()  # no metadata of the source file reaches the page
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    shapes = [_render_box(item.box, scale, "correct", item.label) for item in analysis.correct]
    shapes += _render_errors(analysis.errors, scale, scale * width)
    picture = f'<svg viewBox="{view_box}"><image {size} href="{source}"/>{"".join(shapes)}</svg>'
    return f"<figure>{picture}{caption}</figure>"


def _render_errors(errors: Sequence[BoxError], scale: float, view_width: float) -> list[str]:
    """Return the boxes of `errors`, with a caption on those where it overlaps no other caption."""
    shapes = []
    caption_boxes: list[tuple[float, float, float]] = []  # left, right and baseline
    for error in errors:
        caption = error.label if error.true_label is None else f"{error.label}, is {error.true_label}"
        caption_width = _CHARACTER_WIDTH * len(caption)
        left = max(0, min(scale * error.box[0] + 3, view_width - caption_width))
        right = left + caption_width
        baseline = max(_LINE_HEIGHT, scale * error.box[1]) - 5
        is_overlapping = any(
            left < x1 and x0 < right and abs(baseline - y) < _LINE_HEIGHT for x0, x1, y in caption_boxes
        )
        element = ""
        if len(caption_boxes) < _MAX_CAPTIONS and not is_overlapping:
            caption_boxes.append((left, right, baseline))
            element = f'<text x="{left:.1f}" y="{baseline:.1f}">{escape(caption)}</text>'
        style = "missed" if error.cause in _MISSED_CAUSES else "wrong"
        shapes.append(_render_box(error.box, scale, style, f"{caption}: {error.cause}", element))
    return shapes[::-1]  # the captioned boxes are drawn last


def _render_box(
    box: Sequence[float], scale: float, style: str, tooltip: str, caption_element: str = ""
) -> str:
    left, top, right, bottom = (scale * value for value in box)
    rectangle = f'<rect x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}"/>'
    return f'<g class="{style}"><title>{escape(tooltip)}</title>{rectangle}{caption_element}</g>'
