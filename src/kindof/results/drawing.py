"""Box rendering: known detections are solid and colored by class, unknown ones dashed and orange."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from anyascii import anyascii
from PIL import Image, ImageColor, ImageDraw, ImageFont

from kindof.errors import KindofError
from kindof.results.caption_layout import Box as Box, CaptionLayout

Color = tuple[int, ...]

UNKNOWN_COLOR = "#ff9500"
KNOWN_COLORS = (
    *("#1565d8", "#e6194b", "#1b873b", "#42d4f4", "#f032e6", "#bfef45", "#8e36b8", "#008080"),
    *("#fabed4", "#800000", "#aaffc3", "#000075", "#fff200", "#b9a0ff", "#6b6b00", "#4d4d4d"),
)
_GENERATED_HUE_RANGE = (0.17, 0.97)  # excludes orange
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MIN_LUMA_FOR_BLACK_TEXT = 140
_MAX_FULL_SIZE_CAPTIONS = 20  # more captions are scaled down, so that they do not cover the image
# DejaVu Sans covers the alphabets. These are the fonts for East Asian scripts on Linux, macOS and Windows.
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "malgun.ttf")


class BoxAnnotation(NamedTuple):
    """A box to draw, as left, top, right and bottom in pixels, with the content of its caption."""

    box: Box
    label: str
    score: float
    known: bool
    track: int | None = None
    """The track id. It replaces the score, which would flicker in a video."""


@dataclass(frozen=True)
class DrawingOptions:
    """The arguments of `Detections.draw`. Raises `KindofError` if `line_width` is less than 1."""

    line_width: int | None = None
    labels: bool = True
    scores: bool = True

    def __post_init__(self) -> None:
        if self.line_width is not None and self.line_width < 1:
            raise KindofError(f"the line width must be 1 pixel or more, not {self.line_width}")


def draw_annotations(
    image: Image.Image,
    annotations: Sequence[BoxAnnotation],
    options: DrawingOptions = DrawingOptions(),
    classes: Iterable[str] = (),
) -> Image.Image:
    """Draw `annotations` on `image` in place, the first ones on top, and return `image`.

    A caption that has no free position is omitted. `classes` is as for `assign_colors`.
    """
    canvas = ImageDraw.Draw(image)
    density = max(1, len(annotations) / _MAX_FULL_SIZE_CAPTIONS)
    scale = max(1.0, (image.width * image.height / density) ** 0.5 / 550)
    line_width = round(options.line_width or 2 * scale)
    class_colors = assign_colors((item.label for item in annotations if item.known), classes)
    unknown_color = ImageColor.getrgb(UNKNOWN_COLOR)
    colors = [class_colors[item.label] if item.known else unknown_color for item in annotations]
    for annotation, color in zip(reversed(annotations), reversed(colors), strict=True):
        _draw_outline(canvas, annotation, color, line_width)

    layout = CaptionLayout([annotation.box for annotation in annotations], image.size)
    captions = []
    for annotation, color in zip(annotations, colors, strict=True):
        text, font = _format_caption(annotation, options, round(12 * scale))
        size = math.ceil(font.getlength(text)), round(1.4 * font.size)
        if text and (rectangle := layout.add_caption(annotation.box, size)):
            _draw_leader_line(canvas, rectangle, annotation.box, color, max(1, line_width // 2))
            captions.append((rectangle, color, text, font))
    for (left, top, right, bottom), color, text, font in captions:
        canvas.rectangle((left, top, right - 1, bottom - 1), fill=color)
        luma = 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2]
        text_color = "black" if luma >= _MIN_LUMA_FOR_BLACK_TEXT else "white"
        canvas.text((left, (top + bottom) / 2), text, text_color, font, anchor="lm")
    return image


def assign_colors(labels: Iterable[str], classes: Iterable[str] = ()) -> dict[str, Color]:
    """Map each of `labels` to a distinct color: that of its index in `classes`, or else the next free one."""
    class_indices = {name: index for index, name in enumerate(classes)}
    names = sorted(set(labels), key=lambda name: (class_indices.get(name, math.inf), name))
    names_by_slot: dict[int, str] = {}
    for name in names:
        if name in class_indices:
            names_by_slot.setdefault(class_indices[name] % len(KNOWN_COLORS), name)
    assigned = set(names_by_slot.values())
    free_slots = [slot for slot in range(len(names)) if slot not in names_by_slot]
    names_by_slot.update(zip(free_slots, [name for name in names if name not in assigned], strict=False))
    return {name: _get_palette_color(slot) for slot, name in names_by_slot.items()}


def _get_palette_color(index: int) -> Color:
    if index < len(KNOWN_COLORS):
        return ImageColor.getrgb(KNOWN_COLORS[index])
    min_hue, max_hue = _GENERATED_HUE_RANGE
    hue = min_hue + (max_hue - min_hue) * (index * _GOLDEN_RATIO % 1)
    lightness = (0.35, 0.5, 0.7)[index % 3]
    return tuple(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, lightness, 0.6))


def _format_caption(
    annotation: BoxAnnotation, options: DrawingOptions, font_size: int
) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return the padded text of a caption, which is empty if `options` exclude it, and its font."""
    label = annotation.label if annotation.known else f"unknown {annotation.label}"
    text, font = select_font(label if options.labels else "", font_size)
    suffix = f"{annotation.score:.2f}" if annotation.track is None else f"#{annotation.track}"
    text = f"{text} {suffix if options.scores else ''}".strip()
    return text and f" {text} ", font


def _draw_leader_line(canvas: ImageDraw.ImageDraw, caption: Box, box: Box, color: Color, width: int) -> None:
    """Connect the nearest points of `caption` and `box`, unless they touch."""
    start = [min(max((box[axis] + box[axis + 2]) / 2, caption[axis]), caption[axis + 2]) for axis in (0, 1)]
    end = [min(max(start[axis], box[axis]), box[axis + 2]) for axis in (0, 1)]
    if math.dist(start, end) > 1:
        canvas.line([*start, *end], color, width)


def _draw_outline(canvas: ImageDraw.ImageDraw, annotation: BoxAnnotation, color: Color, width: int) -> None:
    left, top, right, bottom = map(round, annotation.box)
    if annotation.known:
        canvas.rectangle((left, top, right, bottom), outline=color, width=width)
        return
    dash_length = 4 * width
    for x in range(left, right, 7 * width):
        for y in (top, bottom - width):
            canvas.rectangle((x, y, min(x + dash_length, right), y + width - 1), fill=color)
    for y in range(top, bottom, 7 * width):
        for x in (left, right - width):
            canvas.rectangle((x, y, x + width - 1, min(y + dash_length, bottom)), fill=color)


@lru_cache(maxsize=1024)
def select_font(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `text` and a font of `size` that has its glyphs, or else its ASCII transliteration."""
    text = " ".join(text.split())
    matplotlib = find_spec("matplotlib")  # locates its font without the slow import
    assert matplotlib and matplotlib.origin
    dejavu = str(Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")
    for name in (dejavu, *_SYSTEM_FONTS):
        try:
            font = ImageFont.truetype(name, size)
        except OSError:
            continue
        missing_glyph = bytes(font.getmask("\U0010ffff"))
        if all(bytes(font.getmask(character)) != missing_glyph for character in set(text) - {" "}):
            return text, font
    return anyascii(text), ImageFont.truetype(dejavu, size)
