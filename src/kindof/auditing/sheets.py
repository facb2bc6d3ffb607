"""Contact sheets of findings. Their crops are read from the source images."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kindof.auditing.findings import Finding
from kindof.data import Sample
from kindof.discovery.sheets import read_scaled_image
from kindof.errors import KindofError
from kindof.results.drawing import select_font
from kindof.results.image_files import save_image
from kindof.system.progress import log

MAX_TILES = 30
_COLUMN_COUNT = 6
_CROP_SIZE = 192  # this and the following sizes are in pixels
_GAP_SIZE = 6
_CAPTION_HEIGHT = 20
_TITLE_HEIGHT = 36
_CONTEXT_FRACTION = 0.25  # margin around the boxes, relative to their longer side
_ORIGINAL_COLOR = "#ff8c00"
_PROPOSED_COLOR = "#00b4ff"


def write_sheet(path: Path, title: str, tiles: Sequence[tuple[Finding, Sample]]) -> None:
    """Write a sheet of `tiles`, each with its finding's id, labels and score."""
    cell_width = _CROP_SIZE + _GAP_SIZE
    cell_height = cell_width + _CAPTION_HEIGHT
    height = _TITLE_HEIGHT + math.ceil(len(tiles) / _COLUMN_COUNT) * cell_height
    sheet = Image.new("RGB", (_GAP_SIZE + _COLUMN_COUNT * cell_width, height), "white")
    draw = ImageDraw.Draw(sheet)
    title, font = select_font(f"{title} (orange: labelled, blue: proposed)", 18)
    draw.text((_GAP_SIZE, _TITLE_HEIGHT / 2), title, "black", font, anchor="lm")
    for index, (finding, sample) in enumerate(tiles):
        cell = Image.new("RGB", (_CROP_SIZE, _CROP_SIZE + _CAPTION_HEIGHT), "white")
        try:
            crop = _draw_crop(finding, sample)
            cell.paste(crop, ((_CROP_SIZE - crop.width) // 2, (_CROP_SIZE - crop.height) // 2))
        except KindofError as error:
            log.warning("Omitted from the sheets: %s", error)
        labels = " > ".join(dict.fromkeys([finding.original_label or finding.label, finding.label]))
        caption, font = select_font(f"{finding.id}: {finding.score:.2f} {labels}", 11)
        ImageDraw.Draw(cell).text(
            (0, _CROP_SIZE + _CAPTION_HEIGHT / 2), caption, "#333333", font, anchor="lm"
        )
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(cell, (_GAP_SIZE + column * cell_width, _TITLE_HEIGHT + row * cell_height))
    save_image(sheet, path, quality=90)


def _draw_crop(finding: Finding, sample: Sample) -> Image.Image:
    """Return the region of `finding`, with its original box and, if that differs, the proposed one."""
    colors = {finding.box: _PROPOSED_COLOR}
    if finding.original_box:
        colors[finding.original_box] = _ORIGINAL_COLOR
    corners = np.reshape(list(colors), (-1, 2))
    margin = _CONTEXT_FRACTION * np.ptp(corners, axis=0).max() + 1
    size = [sample.width, sample.height]
    window = np.clip([corners.min(axis=0) - margin, corners.max(axis=0) + margin], 0, size)
    extent = window[1] - window[0]
    scale = _CROP_SIZE / extent.max()
    image = read_scaled_image(sample.path, sample.path, scale)
    crop_size = tuple((extent * scale).round().clip(min=1).astype(int).tolist())
    crop = image.resize(crop_size, Image.Resampling.BILINEAR, tuple((window / size * image.size).flat))
    for box, color in colors.items():
        outline = (np.reshape(box, (2, 2)) - window[0]) * scale
        ImageDraw.Draw(crop).rectangle(outline.ravel().tolist(), None, color, 2)
    return crop
