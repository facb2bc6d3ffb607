"""COCO JSON, in the layout that CVAT imports."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from kindof.data.writers.base import AnnotatedObject, DatasetContent, DatasetWriter, format_json_array


def _format_instances(content: DatasetContent) -> Iterator[str]:
    yield '{"info": {}, "licenses": [],\n"categories": '
    yield from format_json_array({"id": id_, "name": name} for name, id_ in content.class_ids.items())
    yield ',\n"images": '
    yield from format_json_array(
        {"id": image_id, "file_name": image.image, "width": image.width, "height": image.height}
        for image_id, image in enumerate(content.read_images(), 1)
    )
    yield ',\n"annotations": '
    yield from format_json_array(_build_annotations(content))
    yield "}\n"


def _build_annotations(content: DatasetContent) -> Iterator[dict[str, Any]]:
    annotation_ids = count(1)
    for image_id, image in enumerate(content.read_images(), 1):
        for item, result in zip(image, image.to_coco(image_id), strict=True):
            mask = result.setdefault("segmentation", [])
            area = sum(mask["counts"][1::2]) if mask else round(result["bbox"][2] * result["bbox"][3], 2)
            result |= {"area": area, "iscrowd": 0}
            if isinstance(item, AnnotatedObject):
                result |= {"area": item.area or area, "iscrowd": int(item.crowd)}
                del result["score"]
            yield {"id": next(annotation_ids), **result}


def build_writer(split: str) -> DatasetWriter:
    return DatasetWriter(f"images/{split}", {f"annotations/instances_{split}.json": _format_instances})
