"""The prompts in the multipart form of `POST /predict`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import FormData, UploadFile

from kindof.inference import Detector

PROMPT_SCHEMAS = {
    name: {"type": "array", "items": {"type": "string"} | item, "description": description}
    for name, item, description in (
        ("text", {}, "Names to detect, separated by commas."),
        ("example", {"format": "binary"}, "An image of an object to detect."),
        ("example_name", {}, "One for each `example`: its name."),
        ("example_box", {}, "None, or one for each `example`: `x0,y0,x1,y1`, or empty for the whole image."),
    )
}


def apply_prompts(detector: Detector, form: FormData) -> Detector:
    """Return `detector` with the prompts of `form`. Raises HTTPException 400 if its fields do not fit."""
    files = _get_values(form, "example", UploadFile)
    names = _get_values(form, "example_name", str)
    boxes = _get_values(form, "example_box", str) or [""] * len(files)
    if not len(files) == len(names) == len(boxes):
        raise HTTPException(400, "each 'example' needs one 'example_name', and all or none an 'example_box'")
    examples = defaultdict(list)
    for file, name, box in zip(files, names, boxes, strict=True):
        content = file.file.read()
        examples[name].append((content, _parse_box(box)) if box else content)
    text = ",".join(filter(None, _get_values(form, "text", str)))
    return detector.with_prompts(text or None, examples or None)


def _get_values(form: FormData, name: str, value_type: type) -> Sequence[Any]:
    values = form.getlist(name)
    if not all(isinstance(value, value_type) for value in values):
        raise HTTPException(400, f"the field '{name}' must be {'text' if value_type is str else 'a file'}")
    return values


def _parse_box(text: str) -> tuple[float, float, float, float]:
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise HTTPException(400, f"example_box={text[:80]!r} must be four numbers, x0,y0,x1,y1") from None
    return left, top, right, bottom
