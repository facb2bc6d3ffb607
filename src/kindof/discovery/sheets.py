"""Contact sheets. Their crops are read from the source images, and are stored nowhere else."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kindof.discovery.results import DetectedInstance, Discovery, ImageInfo
from kindof.errors import KindofError, translate_read_errors
from kindof.portable.image_io import IMAGE_FORMATS, read_image
from kindof.results.drawing import UNKNOWN_COLOR, Box, select_font
from kindof.system.concurrency import map_threaded
from kindof.system.progress import log, track_progress

_CONTEXT_FRACTION = 0.1  # margin around a box, relative to its longer side
_CROP_SIZE = 128  # this and the following sizes are in pixels
_REDUCED_IMAGE_SIZE = 1000
_GAP_SIZE, _CAPTION_HEIGHT, _TITLE_HEIGHT = 6, 18, 36
_COLUMN_COUNT, _MAX_TILES = 8, 40
_THREAD_COUNT = 4  # Pillow releases the GIL while it decodes and resizes
_CropKey = tuple[ImageInfo, Box]


def read_scaled_image(path: Path, name: object, min_scale: float) -> Image.Image:
    """Decode `path` at `min_scale` times its size or larger, which is several times faster for a JPEG.

    Raises:
        KindofError: The file is unreadable. The message starts with `name`.
    """
    with (
        translate_read_errors(name, Image.DecompressionBombError, RuntimeError),
        Image.open(path, formats=IMAGE_FORMATS) as file,
    ):
        file.draft(None, (math.ceil(file.width * min_scale), math.ceil(file.height * min_scale)))
        return read_image(file)


def encode_crops(image: Image.Image, boxes: Sequence[Box], crop_size: int = _CROP_SIZE) -> list[bytes]:
    """Return a JPEG of each outlined box and its margin, with a longer side of `crop_size` pixels."""
    reduced_images = {1: image}  # by reduction factor, shared between boxes
    max_factor = max(1, max(image.size) // _REDUCED_IMAGE_SIZE)
    crops = []
    for box in np.array(boxes):
        margin = _CONTEXT_FRACTION * (box[2:] - box[:2]).max() + 1
        window = np.concatenate([box[:2] - margin, box[2:] + margin]).clip(0, image.size * 2)
        extent = window[2:] - window[:2]
        scale = crop_size / extent.max()
        factor = max_factor if max_factor * scale <= 1 else 1
        if factor not in reduced_images:
            reduced_images[factor] = image.reduce(factor)
        size = tuple((extent * scale).round().clip(min=1).astype(int).tolist())
        crop = reduced_images[factor].resize(size, Image.Resampling.BILINEAR, tuple(window / factor))
        outline = ((box - np.tile(window[:2], 2)) * scale).tolist()
        ImageDraw.Draw(crop).rectangle(outline, None, UNKNOWN_COLOR, max(1, crop_size // _CROP_SIZE))
        crop.save(stream := io.BytesIO(), "JPEG", quality=80)
        crops.append(stream.getvalue())
    return crops


def draw_sheets(discovery: Discovery) -> Iterator[tuple[str, Image.Image]]:
    """Read the crops, and return an iterator of the name and the sheet of each list in `discovery`."""
    titles = {
        "rare": "rare: unknown objects with no near neighbor",
        "atypical": "atypical: known objects that are far from their class's prototype",
    }
    for group in discovery.groups:
        counts = f"{_format_count(len(group.members), 'object')} in {_format_count(group.images, 'image')}"
        suggestion = f" ({group.suggested_name}?)" if group.suggested_name else ""
        titles[group.name] = f"{group.name}: unknown {group.kind}{suggestion}, {counts}"
    samples = {name: _sample_members(members) for name, members in discovery.iter_numbered_lists() if members}
    crops = _read_crops(member for members in samples.values() for member in members.values())

    def draw_list(name: str) -> tuple[str, Image.Image]:
        tiles = []
        for number, member in samples[name].items():
            label = member.detection.label if name in ("rare", "atypical") else ""
            tiles.append((number, label, member.frames, crops.get((member.picture, member.detection.box))))
        return name, _draw_sheet(titles[name], tiles)

    return map(draw_list, samples)


def _sample_members(members: dict[int, DetectedInstance]) -> dict[int, DetectedInstance]:
    """Sample a long list evenly, so that its sheet includes its least typical members."""
    numbers = np.linspace(min(members), max(members), min(len(members), _MAX_TILES))
    return {number: members[number] for number in numbers.round().astype(int).tolist()}


def _read_crops(instances: Iterable[DetectedInstance]) -> dict[_CropKey, bytes]:
    """Return a JPEG of each of `instances` whose image is still readable. Each image is decoded once."""
    boxes_by_image: defaultdict[ImageInfo, list[Box]] = defaultdict(list)
    for instance in instances:
        boxes_by_image[instance.picture].append(instance.detection.box)

    def read_image_crops(info: ImageInfo) -> dict[_CropKey, bytes]:
        boxes = boxes_by_image[info]
        min_side_length = min(max(right - left, bottom - top, 1) for left, top, right, bottom in boxes)
        try:
            image = read_scaled_image(info.path, info.path, _CROP_SIZE / min_side_length)
        except KindofError as error:
            log.warning("Omitted from the sheets: %s", error)
            return {}
        scale = [image.width / info.width, image.height / info.height] * 2
        crops = encode_crops(image, (np.array(boxes) * scale).tolist())
        return {(info, box): crop for box, crop in zip(boxes, crops, strict=True)}

    results = map_threaded(read_image_crops, boxes_by_image, _THREAD_COUNT)
    results_with_progress = track_progress(results, "Drawing sheets", len(boxes_by_image))
    return {key: crop for crops in results_with_progress for key, crop in crops.items()}


def _draw_sheet(title: str, tiles: Sequence[tuple[int, str, int, bytes | None]]) -> Image.Image:
    cell_width = _CROP_SIZE + _GAP_SIZE
    cell_height = cell_width + _CAPTION_HEIGHT
    height = _TITLE_HEIGHT + math.ceil(len(tiles) / _COLUMN_COUNT) * cell_height
    sheet = Image.new("RGB", (_GAP_SIZE + _COLUMN_COUNT * cell_width, height), "white")
    draw = ImageDraw.Draw(sheet)
    title, font = select_font(title, 18)
    draw.text((_GAP_SIZE, _TITLE_HEIGHT / 2), title, "black", font, anchor="lm")
    for index, (number, label, frame_count, crop) in enumerate(tiles):
        left = _GAP_SIZE + index % _COLUMN_COUNT * cell_width
        top = _TITLE_HEIGHT + index // _COLUMN_COUNT * cell_height
        if crop:
            with Image.open(io.BytesIO(crop), formats=["JPEG"]) as tile:
                corner = left + (_CROP_SIZE - tile.width) // 2, top + (_CROP_SIZE - tile.height) // 2
                sheet.paste(tile, corner)
        label, font = select_font(label, 11)
        words = [str(number), label, f"({frame_count} frames)" if frame_count > 1 else ""]
        center = left + _CROP_SIZE / 2, top + _CROP_SIZE + _CAPTION_HEIGHT / 2
        draw.text(center, " ".join(filter(None, words)), "#444444", font, anchor="mm")
    return sheet


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
