"""Image decoding and resizing, shared by training, prediction and exported models."""

import io
import logging
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import KindofError, translate_read_errors
from .bit_depth import convert_deep_grayscale, decode_low_bytes, scale_to_8_bits

ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]

# An allowlist, because one of Pillow's other decoders runs Ghostscript.
IMAGE_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
with suppress(ImportError):  # optional for an exported model
    import pi_heif

    pi_heif.register_heif_opener()
    IMAGE_FORMATS += ("HEIF",)
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm"}
    | {".heic", ".heif", ".hif", ".mpo"}
)

MAX_PIXELS = 250_000_000

_REDUCING_GAP = 2  # fast downscaling stops at this multiple of the target size; bicubic resampling follows

_MULTI_PAGE_FORMATS = ("TIFF", "MPO", "HEIF")
_EXIF_INFO_KEYS = ("exif", "Raw profile type exif")

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above MAX_IMAGE_PIXELS and raises above twice that, which by default rejects 200-megapixel
# phone images. A value that the caller has set is preserved.
if Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(source: ImageLike) -> Image.Image:
    """Decode `source` to 8-bit RGB, with its EXIF orientation applied and transparency composited on white.

    Raises:
        KindofError: `source` is missing, damaged, too large or in an unsupported format.
    """
    with _open_image(source) as image:
        return _decode_image(image)


def read_reduced_image(source: ImageLike, side_length: int) -> tuple[Image.Image, tuple[int, int]]:
    """Decode `source` as `read_image` does, for resizing to `side_length`; also return its full size.

    A much larger JPEG is decoded at 1/2, 1/4 or 1/8 scale, which is several times faster.
    """
    with _open_image(source) as image:
        if image.format not in ("JPEG", "MPO") or image is source:  # never modify the caller's image
            decoded = _decode_image(image)
            return decoded, decoded.size
        size = _get_oriented_size(image)
        image.draft(None, (_REDUCING_GAP * side_length, _REDUCING_GAP * side_length))
        return _decode_image(image), size


def read_image_size(source: ImageLike) -> tuple[int, int]:
    """Return the (width, height) of `source` after EXIF rotation, without decoding its pixels."""
    with _open_image(source) as image:
        return _get_oriented_size(image)


def resize_image(image: Image.Image, width: int, height: int) -> NDArray[np.uint8]:
    """Resize `image` to the network input, uint8 [height, width, 3]."""
    return np.array(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=_REDUCING_GAP))


@contextmanager
def _open_image(source: ImageLike) -> Iterator[Image.Image]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "image"
    # The AVIF decoder raises RuntimeError.
    decoder_errors = (SyntaxError, EOFError, Image.DecompressionBombError, RuntimeError)
    with translate_read_errors(name, *decoder_errors), _translate_memory_error():
        if isinstance(source, np.ndarray):
            yield _convert_array(source)
        elif isinstance(source, Image.Image):
            yield source
        elif isinstance(source, bytes | str | os.PathLike):
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            try:
                image = Image.open(file, "r", IMAGE_FORMATS)
            except UnidentifiedImageError:
                formats = ", ".join(IMAGE_FORMATS)
                raise ValueError(f"not an image in a format that kindof reads ({formats})") from None
            except Image.DecompressionBombError as error:
                limit = str(error).partition(",")[0]
                raise ValueError(f"{limit}; downscale the image, or split it into tiles") from error
            with image:
                if image.format in _MULTI_PAGE_FORMATS and getattr(image, "is_animated", False):
                    _warn_of_unread_pages(name, _count_pages(file))
                yield image
        else:
            raise KindofError(f"an image is a path, bytes, a PIL image or an RGB array, not {type(source)}")


@contextmanager
def _translate_memory_error() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ValueError("not enough memory to decode it; downscale it, or split it into tiles") from None


def _count_pages(file: io.BytesIO | str | os.PathLike[str]) -> int:
    """Return the page count of `file`, or 2 if a page after the first is damaged."""
    try:
        with Image.open(file, "r", IMAGE_FORMATS) as image:
            return getattr(image, "n_frames", 1)
    except (OSError, ValueError, TypeError, SyntaxError, LookupError, struct.error):
        return 2


@lru_cache(maxsize=2**16)  # training reads a file many times
def _warn_of_unread_pages(name: str, page_count: int) -> None:
    message = "%s: only the first of its %d pages is read; pages not read: %d."
    logging.getLogger("kindof").warning(message, name, page_count, page_count - 1)


def _decode_image(image: Image.Image) -> Image.Image:
    try:
        low_bytes = decode_low_bytes(image)
        image.load()
    except TypeError as error:  # Pillow does not validate the types of TIFF tags
        raise ValueError("its header is damaged") from error
    transpose_op = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
    if low_bytes is not None:
        image = _convert_array(np.asarray(image).astype(np.uint16) << 8 | low_bytes)
    if transpose_op is None:
        return _convert_to_rgb(image)
    # `ImageOps.exif_transpose` serializes the EXIF data again, which fails on a tag of the wrong type.
    oriented = _convert_to_rgb(image.transpose(transpose_op))
    oriented.info = {}
    return oriented


def _get_oriented_size(image: Image.Image) -> tuple[int, int]:
    if image.format == "TIFF" and "xmp" in image.info:
        _decode_image(image)  # Pillow 11 applies this orientation to the size only on loading
    is_transposed = _get_orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if is_transposed else image.size


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. Pillow applies a TIFF's, EXIF or XMP, itself.

    `image.getexif` falls back on XMP, which browsers, and so labelling tools and the page, ignore.
    """
    try:
        if image.format == "PNG" and "exif" not in image.info:
            image.load()  # the EXIF chunk may follow the pixels
        metadata = Image.Image()
        metadata.info = {key: image.info[key] for key in _EXIF_INFO_KEYS if key in image.info}
        return metadata.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, IndexError, struct.error):  # image viewers also ignore damaged EXIF data
        return 1


def _convert_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] <= 4:
        raise ValueError(f"shape {array.shape} is channel-first; pass array.transpose(1, 2, 0)")
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] not in (1, 3, 4)) or not array.size:
        raise ValueError(f"shape {array.shape} is not (height, width, 3); pass several images as a list")
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        array = scale_to_8_bits(array)
    if array.dtype != np.uint8:
        raise ValueError(f"{array.dtype} pixels have no fixed range; scale them to uint8, 0 to 255")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith("I") or image.mode == "F":
        image = convert_deep_grayscale(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
