"""Validates the `text` and `examples` arguments, and finds the query that represents an example."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..errors import KindofError
from .box_ops import Floats, box_iou
from .image_io import ImageLike, read_image
from .names import LIST_SEPARATOR, clean_name, normalize_name
from .outputs import GraphOutputs

MAX_PROMPTS = 1000
MAX_EXAMPLES = 1000
MAX_PROMPT_LENGTH = 200  # characters

Box = tuple[float, float, float, float]
ExampleLike = ImageLike | tuple[ImageLike, Sequence[float] | None]
TextLike = str | Iterable[str] | None
ExamplesLike = Mapping[str, ExampleLike | Iterable[ExampleLike]] | None
GraphRunner = Callable[[Image.Image], GraphOutputs[Floats]]

_SURROGATE = re.compile("[\ud800-\udfff]")  # from command-line bytes that are not UTF-8
_MARGINS = (1.0, 0.15)  # of an example's crops, relative to its box; the second is a fallback
_MATCH_IOU = 0.5
_NEAR_BEST_IOU = 0.8  # relative to the highest IoU with an example's box


class Example(NamedTuple):
    image: ImageLike
    box: Box | None  # in pixels; None if the image is a crop of the object


class PromptRequest(NamedTuple):
    name: str
    is_text: bool
    examples: list[Example]


def parse_prompts(text: TextLike, examples: ExamplesLike) -> list[PromptRequest]:
    """Return one request for each distinct name in `text` and `examples`. No image is read.

    Raises:
        KindofError: A type, a name or a box is invalid, or a limit is exceeded.
    """
    if isinstance(text, str):
        text = [part for part in LIST_SEPARATOR.split(text) if part.strip()]
    if not isinstance(text, Iterable | None):
        raise KindofError(f"text must be a string or a list of strings, not {text!r:.40}")
    if not isinstance(examples, Mapping | None):
        raise KindofError("examples must map each name to its images, as in {'mug': [('a.jpg', box)]}")
    requests: dict[str, PromptRequest] = {}

    def add_request(name: object, is_text: bool) -> PromptRequest:
        if isinstance(name, str) and len(name) > MAX_PROMPT_LENGTH:
            raise KindofError(f"the prompt {name[:30]!r}... has more than {MAX_PROMPT_LENGTH} characters")
        if not isinstance(name, str) or not clean_name(name) or _SURROGATE.search(name):
            raise KindofError(f"a prompt must be a name such as penguin, not {name!r:.40}")
        request = requests.setdefault(normalize_name(name), PromptRequest(clean_name(name), is_text, []))
        if len(requests) > MAX_PROMPTS:
            raise KindofError(f"there are too many prompts; the limit is {MAX_PROMPTS:,}")
        return request

    for name in () if text is None else text:
        add_request(name, is_text=True)
    for name, items in (examples or {}).items():
        add_request(name, is_text=False).examples.extend(_parse_examples(name, items))
    if sum(len(request.examples) for request in requests.values()) > MAX_EXAMPLES:
        raise KindofError(f"there are too many examples; the limit is {MAX_EXAMPLES:,}")
    return list(requests.values())


def run_example(name: str, example: Example, run_graph: GraphRunner) -> GraphOutputs[Floats]:
    """Return the outputs of the one query on the object of `example`, without the dimension Q.

    Raises:
        KindofError: The image is unreadable, or the box lies outside it.
    """
    image = read_image(example.image)
    if example.box is None:
        outputs = run_graph(image)
        ious = box_iou(np.array([[0.0, 0, 1, 1]]), outputs.boxes)[0]
        return _select_query(outputs, ious)
    corners = np.reshape(example.box, (2, 2)).clip(0, image.size)
    sides = corners[1] - corners[0]
    if sides.min() < 1 or sides.prod() < _MATCH_IOU * np.subtract(example.box[2:], example.box[:2]).prod():
        raise KindofError(
            f"the box {example.box} of the example '{name}' is outside its {image.width} x {image.height}"
            " image, or under a pixel; give left, top, right and bottom in pixels"
        )
    for margin in _MARGINS:
        offset = margin * math.sqrt(sides.prod())
        start, end = (corners + np.array([[-offset], [offset]])).clip(0, image.size).round().astype(int)
        outputs = run_graph(image.crop((*start.tolist(), *end.tolist())))
        ious = box_iou(((corners - start) / (end - start)).reshape(1, 4), outputs.boxes)[0]
        if ious.max() >= _MATCH_IOU:
            break
    return _select_query(outputs, ious * (ious >= _NEAR_BEST_IOU * ious.max()))


def _select_query(outputs: GraphOutputs[Floats], weights: Floats) -> GraphOutputs[Floats]:
    index = (weights * (outputs.known + outputs.unknown)).argmax()
    return outputs.map_arrays(lambda array: array[index].copy())


def _parse_examples(name: str, items: object) -> list[Example]:
    """Return the examples in `items`, which is one example or an iterable of them."""
    is_single = _is_image(items) or _is_image_with_box(items) or not isinstance(items, Iterable)
    examples = []
    for item in [items] if is_single else items:  # type: ignore[attr-defined]
        image, box = item if _is_image_with_box(item) else (item, None)
        if not _is_image(image):
            raise KindofError(f"an example of '{name}' must be an image or (image, box), not {item!r:.40}")
        examples.append(Example(image, None if box is None else _parse_box(name, box)))
    if not examples:
        raise KindofError(f"'{name}' has no example; give an image, or (image, box)")
    return examples


def _is_image(item: object) -> bool:
    return isinstance(item, str | bytes | os.PathLike | Image.Image | np.ndarray)


def _is_image_with_box(item: object) -> bool:
    if not (isinstance(item, tuple | list) and len(item) == 2 and _is_image(item[0])):
        return False
    box = item[1]
    is_sequence = isinstance(box, tuple | list) or (isinstance(box, np.ndarray) and box.ndim == 1)
    return box is None or (is_sequence and all(isinstance(value, Real) for value in box))


def _parse_box(name: str, values: Sequence[float]) -> Box:
    box = tuple(map(float, values))
    if len(box) != 4 or not all(map(math.isfinite, box)) or box[2] <= box[0] or box[3] <= box[1]:
        raise KindofError(
            f"the box {box!r:.60} of the example '{name}' must be left, top, right and bottom in pixels,"
            " with right > left and bottom > top"
        )
    return box
