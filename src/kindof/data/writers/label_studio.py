"""Label Studio tasks with predictions, and the labelling configuration that displays them."""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kindof.data.writers.base import DatasetContent, DatasetWriter, format_json_array
from kindof.results import Detection, Detections

_IMAGE_DIRECTORY = "images"
_PERCENT_DIGITS = 6


def _format_tasks(content: DatasetContent) -> Iterator[str]:
    return format_json_array(map(_build_task, content.read_images()))


def _build_task(image: Detections) -> dict[str, Any]:
    url = f"/data/local-files/?d={_IMAGE_DIRECTORY}/{quote(os.fsencode(str(image.image)))}"
    regions = [_build_region(index, detection, image) for index, detection in enumerate(image)]
    return {"data": {"image": url}, "predictions": [{"model_version": "kindof", "result": regions}]}


def _build_region(index: int, detection: Detection, image: Detections) -> dict[str, Any]:
    left, top, right, bottom = detection.box
    fractions = {
        "x": left / image.width,
        "y": top / image.height,
        "width": (right - left) / image.width,
        "height": (bottom - top) / image.height,
    }
    percentages = {key: round(100 * fraction, _PERCENT_DIGITS) for key, fraction in fractions.items()}
    return {
        "id": f"box{index}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": image.width,
        "original_height": image.height,
        "image_rotation": 0,
        "value": percentages | {"rotation": 0, "rectanglelabels": [detection.label]},
        "score": detection.score,
    }


def _format_config(content: DatasetContent) -> Iterator[str]:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in content.class_ids:
        SubElement(labels, "Label", value=name)
    indent(view)
    yield tostring(view, encoding="unicode") + "\n"


def build_writer(_split: str) -> DatasetWriter:
    return DatasetWriter(_IMAGE_DIRECTORY, {"tasks.json": _format_tasks, "label_config.xml": _format_config})
