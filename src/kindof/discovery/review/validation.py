"""Validation of the class names and boxes that a reviewer enters."""

import unicodedata
from collections.abc import Iterable, Sequence

from kindof.discovery.review.decisions import ReviewImage, get_group_state
from kindof.errors import KindofError
from kindof.results.drawing import Box
from kindof.taxonomy import OBJECT, index_names, normalize_name

_MAX_NAME_LENGTH = 80
_UNKNOWN_LABELS = index_names([OBJECT, "unknown", f"unknown {OBJECT}"])


def validate_class_name(name: str, classes: Iterable[str] = ()) -> str:
    """Return `name` with its whitespace collapsed.

    Args:
        name: The name as entered.
        classes: The existing classes, which can have a name that is otherwise the label of unknowns.

    Raises:
        KindofError: `name` is empty, too long, unprintable or reserved.
    """
    name = " ".join(name.split())
    key = normalize_name(name)
    if not key or len(name) > _MAX_NAME_LENGTH:
        raise KindofError(f"a name must have from 1 to {_MAX_NAME_LENGTH} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise KindofError("a name cannot contain control characters")
    if get_group_state(name) == "open":
        raise KindofError(f"'{name}' is reserved for unnamed groups; choose another name")
    if key in _UNKNOWN_LABELS and key not in index_names(classes):
        raise KindofError(f"'{name}' is reserved for unknown objects; choose another name")
    return name


def validate_box(box: Sequence[float], image: ReviewImage) -> Box:
    """Return the xyxy `box`, rounded. Raises `KindofError` if it is empty or extends outside `image`."""
    left, top, right, bottom = (round(value, 2) for value in box)
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        size = f"{image.width} x {image.height}"
        raise KindofError(f"box={list(box)} must be left, top, right and bottom inside the {size} image")
    return left, top, right, bottom
