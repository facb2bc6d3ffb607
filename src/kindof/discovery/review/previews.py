"""Upright JPEG previews of images and crops, decoded at reduced resolution."""

import io
from pathlib import Path

from PIL import Image

from kindof.discovery.review.decisions import Crop, ReviewImage
from kindof.discovery.sheets import encode_crops, read_scaled_image
from kindof.errors import translate_read_errors

_CROP_SIZE, _PREVIEW_SIZE = 256, 1600  # of the longer side, in pixels


def encode_preview(image: Image.Image) -> bytes:
    """Downscale `image` in place to screen size, and return it as a JPEG."""
    image.thumbnail((_PREVIEW_SIZE, _PREVIEW_SIZE))
    image.info = {}  # may contain a comment, or an ICC profile of another color space
    image.save(stream := io.BytesIO(), "JPEG", quality=85)
    return stream.getvalue()


def render_image_preview(directory: Path, image: ReviewImage) -> bytes:
    return encode_preview(
        _read_scaled_image(directory, image, _PREVIEW_SIZE / max(image.width, image.height))
    )


def render_crop_preview(directory: Path, crop: Crop) -> bytes:
    left, top, right, bottom = crop.box
    image = _read_scaled_image(directory, crop.image, _CROP_SIZE / max(right - left, bottom - top, 1))
    x_scale = image.width / crop.image.width
    y_scale = image.height / crop.image.height
    box = left * x_scale, top * y_scale, right * x_scale, bottom * y_scale
    with translate_read_errors(f"the box of crop {crop.id}"):
        return encode_crops(image, [box], _CROP_SIZE)[0]


def _read_scaled_image(directory: Path, image: ReviewImage, min_scale: float) -> Image.Image:
    return read_scaled_image(directory / image.file_name, image.file_name, min_scale)
