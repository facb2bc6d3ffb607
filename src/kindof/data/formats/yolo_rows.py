"""The rows of YOLO label files: boxes, polygons and poses, which may end with a score and a track id."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

RowLayout = Literal["shape", "tracked", "pose"]  # a shape is a box or a polygon, with an optional score

_MAX_NORMALIZED_COORDINATE = 1.5  # a larger coordinate is in pixels, and not slightly out of bounds
_MIN_POSE_FRACTION = 0.8  # of the rows; a keypoint may lie outside its box
_KEYPOINT_MARGIN = 0.01  # a fraction of the image
_MIN_EVIDENCE_ROWS = 3  # fewer rows can fit a layout by chance
_POSE_ERROR = "the row looks like a pose; give its kpt_shape in data.yaml, as in [17, 3]"


def parse_numbers(line: str) -> list[float]:
    """Return the columns of `line`. The last is an `int` if it is written as one, as a track id is.

    Raises:
        ValueError: The columns are not at least five finite numbers.
    """
    fields = line.split()
    try:
        numbers = [float(field) for field in fields]
    except ValueError as error:
        raise ValueError(f"{error}; a row is space-separated numbers, as in 0 0.5 0.5 0.2 0.1") from None
    if len(numbers) < 5 or not all(map(math.isfinite, numbers)):
        raise ValueError("a row is a class and then x, y, width and height, or a polygon")
    return [*numbers[:-1], int(numbers[-1])] if fields[-1].isdigit() else numbers


def infer_row_layout(rows: Sequence[Sequence[float]]) -> RowLayout:
    """Return the layout of `rows`, without their class column. One row alone is often ambiguous.

    Raises:
        ValueError: The rows are more likely poses than polygons.
    """
    is_tracked = _has_track_ids(rows)
    shapes = [row[:-2] if is_tracked and _can_have_track_id(row) else row for row in rows]
    if shapes and _are_poses(shapes):
        raise ValueError(f"{_POSE_ERROR}, or [] for polygons")
    return "tracked" if is_tracked else "shape"


def parse_box(values: Sequence[float], layout: RowLayout) -> tuple[float, float, float, float]:
    """Return the normalized xyxy box of a row's `values`. Raises `ValueError` for pixels or a pose."""
    if layout == "pose":
        values = values[:4]
    elif layout == "tracked" and _can_have_track_id(values):
        values = values[:-2]
    visibilities = set(values[6::3])  # after the box, a pose has x, y and 0, 1 or 2 for each keypoint
    is_normalized = max(values[:4]) <= _MAX_NORMALIZED_COORDINATE
    if is_normalized and 2 in visibilities and visibilities <= {0, 1, 2}:
        raise ValueError(_POSE_ERROR)
    values = values[: len(values) // 2 * 2]  # an odd column is a score or a track id
    if max(map(abs, values)) > _MAX_NORMALIZED_COORDINATE:
        raise ValueError("the coordinates look like pixels; divide them by the image's width and height")
    if len(values) == 4:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])


def _can_have_track_id(row: Sequence[float]) -> bool:
    return len(row) >= 6 and len(row) % 2 == 0


def _has_track_ids(rows: Sequence[Sequence[float]]) -> bool:
    """Return whether each row that could be a polygon ends with a score and an integer instead."""
    candidates = [row for row in rows if _can_have_track_id(row)]
    if not candidates or not all(0 < row[-2] <= 1 and row[-1] % 1 == 0 for row in candidates):
        return False
    if any(len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2} and 2 in row[6:-1:3] for row in candidates):
        return False  # the integer is a keypoint's visibility
    ids = [row[-1] for row in candidates]
    if max(ids) > 1:
        return True
    # 0 and 1 are also the coordinates of a vertex on the image's border.
    is_box = all(len(row) == 6 and _is_inside_image(row) for row in candidates)
    is_repeated = min(ids) == 1 and len(ids) >= _MIN_EVIDENCE_ROWS
    return all(isinstance(id_, int) for id_ in ids) and (is_box or is_repeated)


def _are_poses(rows: Sequence[Sequence[float]]) -> bool:
    """Return whether `rows` have one length, and are boxes that contain their keypoints."""
    lengths = {len(row) for row in rows}
    if len(lengths) > 1 or min(lengths) < 6:
        return False
    fit_count = max(sum(_contains_keypoints(row, stride) for row in rows) for stride in (2, 3))
    if fit_count < _MIN_POSE_FRACTION * len(rows):
        return False
    # A small central polygon fits too. Oriented boxes are convex, and triangles are rare.
    return len(rows) >= _MIN_EVIDENCE_ROWS if lengths == {6} else not all(map(_is_convex, rows))


def _is_inside_image(row: Sequence[float]) -> bool:
    return all(abs(row[axis] - 0.5) + row[axis + 2] / 2 <= 0.5 + _KEYPOINT_MARGIN for axis in (0, 1))


def _contains_keypoints(row: Sequence[float], stride: int) -> bool:
    count = (len(row) - 4) // stride
    keypoints = np.reshape(row[4 : 4 + count * stride], (count, stride))[:, :2]
    is_inside = (abs(keypoints - row[:2]) <= np.divide(row[2:4], 2) + _KEYPOINT_MARGIN).all(axis=1)
    is_absent = ~keypoints.any(axis=1)
    return count > 0 and _is_inside_image(row) and (is_inside | is_absent).mean() >= _MIN_POSE_FRACTION


def _is_convex(row: Sequence[float]) -> bool:
    """Return whether `row` is a convex polygon. Seven columns are more likely a box and a keypoint."""
    vertices = np.reshape(row[: len(row) // 2 * 2], (-1, 2))
    edges = np.roll(vertices, -1, axis=0) - vertices
    following = np.roll(edges, -1, axis=0)
    turns = edges[:, 0] * following[:, 1] - edges[:, 1] * following[:, 0]
    return len(row) != 7 and bool((turns >= -1e-9).all() or (turns <= 1e-9).all())
