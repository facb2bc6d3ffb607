"""PASCAL VOC XML, with the `labelmap.txt` that CVAT reads."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kindof.data.writers.base import AnnotatedObject, DatasetContent, DatasetWriter
from kindof.results import Detections
from kindof.results.drawing import assign_colors

_IMAGE_DIRECTORY = "JPEGImages"


def _format_annotation(image: Detections) -> str:
    root = Element("annotation")
    _add_children(root, folder=_IMAGE_DIRECTORY, filename=image.image)
    _add_children(SubElement(root, "size"), width=image.width, height=image.height, depth=3)
    for detection in image:
        element = SubElement(root, "object")
        difficult = int(isinstance(detection, AnnotatedObject) and (detection.difficult or detection.crowd))
        _add_children(element, name=detection.label, pose="Unspecified", truncated=0, difficult=difficult)
        _add_children(
            SubElement(element, "bndbox"), **round_corners(detection.box, image.width, image.height)
        )
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


def round_corners(box: Iterable[float], width: int, height: int) -> dict[str, int]:
    """Return the children of the `<bndbox>` of the xyxy `box`. Many readers accept only integers."""
    left, top, right, bottom = map(round, box)
    left = min(left, width - 1)
    top = min(top, height - 1)
    return {"xmin": left, "ymin": top, "xmax": max(right, left + 1), "ymax": max(bottom, top + 1)}


def _add_children(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        SubElement(parent, tag).text = str(value)


def _format_image_set(content: DatasetContent) -> Iterator[str]:
    return (f"{PurePosixPath(str(image.image)).stem}\n" for image in content.read_images())


def _format_label_map(content: DatasetContent) -> Iterator[str]:
    yield "# label:color_rgb:parts:actions\n"
    colors = assign_colors(content.class_ids, content.class_ids)
    for name in content.class_ids:
        yield f"{name}:{','.join(map(str, colors[name]))}::\n"


def build_writer(split: str) -> DatasetWriter:
    index_files = {f"ImageSets/Main/{split}.txt": _format_image_set, "labelmap.txt": _format_label_map}
    return DatasetWriter(_IMAGE_DIRECTORY, index_files, "Annotations/{}.xml", _format_annotation)
