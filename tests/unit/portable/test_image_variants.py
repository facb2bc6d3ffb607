"""Images with more than 8 bits, several pages or an XMP orientation, and HEIC."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from kindof import KindofError
from kindof.portable.image_io import read_image, read_image_size, read_reduced_image

GRAY = np.tile(np.arange(256, dtype=np.uint16), (64, 1))
XMP_ORIENTATION = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
# Stored as 64 x 32, red on the left and blue on the right, with orientation 6. pi-heif has no encoder.
ROTATED_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAA"
    "ADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAGoAAgAAAAACVgABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADmaXBjbwAAAHZodmNDAQNwAAAA"
    "kAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq"
    "5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xh"
    "cAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEA"
    "AQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAJZtZGF0AAAAZigBrxOA+BDhp//8TSj/+nXPD9PMiYn/+tNSR/hU"
    "O//WicPySkWzrHl9nv8H4h1KpEq3xpK+HfM2sf+d4tvFAhneIy6JZXLEP+zlxMa+qdw77mN6fapRbf83mqG4xuGn3Gx6O58SuAAA"
    "AAZFeGlmAABNTQAqAAAACAABARIAAwAAAAEABgAAAAAAAA=="
)


def encode_array(pixels, format, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def encode_16_bit_color_png(pixels):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(encode_chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def compute_max_error(source, expected):
    return np.abs(np.asarray(read_image(source), int) - np.atleast_3d(expected)).max()


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (4, 0), (16, 0), (64, 0), (256, 0), (3, 29_000)])
def test_16_bit_image_is_scaled_by_the_range_in_use(format, gain, offset):
    pixels = GRAY * gain + offset
    assert compute_max_error(encode_array(pixels, format), GRAY) <= 1
    assert compute_max_error(pixels, GRAY) <= 1


@pytest.mark.parametrize(("pixels", "gain"), [(GRAY // 2 + 50, 16), (GRAY // 8, 257), (GRAY * 0, 1)])
def test_12_bit_and_converted_8_bit_images_keep_their_contrast(pixels, gain):
    assert compute_max_error(pixels * gain, pixels) <= 1


def test_dead_and_hot_pixels_do_not_set_the_range():
    pixels = GRAY * 2 + 8000
    pixels[0, [0, -1]] = 0, 65535
    assert compute_max_error(pixels, GRAY) <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_tiff_of_signed_temperatures_is_scaled(dtype):
    assert compute_max_error(encode_array(GRAY.astype(dtype) - 40, "TIFF"), GRAY) <= 1


def test_12_bit_color_png_is_scaled():
    pixels = np.dstack([GRAY, 255 - GRAY, GRAY // 2])
    assert compute_max_error(encode_16_bit_color_png(pixels * 16), pixels) <= 1


@pytest.mark.parametrize("pixels", [GRAY.astype(np.uint8), GRAY * 16, GRAY * 257])
def test_white_is_zero_tiff_is_not_inverted(pixels):
    photometric_tag = struct.pack("<HHI", 262, 3, 1)
    content = encode_array(pixels, "TIFF").replace(photometric_tag + b"\1", photometric_tag + b"\0")
    assert compute_max_error(content, 255 - GRAY) <= 1


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("has_exif", [False, True])
def test_orientation_only_in_xmp_is_ignored_as_in_browsers(format, has_exif):
    exif = Image.Exif()
    exif[0x010F] = "camera"
    content = encode_array(
        GRAY.astype(np.uint8), format, xmp=XMP_ORIENTATION, **{"exif": exif} if has_exif else {}
    )
    assert read_image_size(content) == read_reduced_image(content, 16)[1] == (256, 64)
    assert read_image(content).size == read_image(Image.open(io.BytesIO(content))).size == (256, 64)


def test_size_and_pixels_agree_on_the_xmp_orientation_of_a_tiff():
    content = encode_array(GRAY.astype(np.uint8), "TIFF", tiffinfo={700: XMP_ORIENTATION})
    assert read_image_size(content) == (64, 256)
    assert compute_max_error(content, np.rot90(GRAY, -1)) == 0


def test_heic_is_rotated_once():
    image = read_image(ROTATED_HEIC)
    assert image.size == read_image_size(ROTATED_HEIC) == (32, 64)
    assert np.allclose([image.getpixel((16, y)) for y in (8, 56)], [(255, 0, 0), (0, 0, 255)], atol=8)
    with pytest.raises(KindofError):
        read_image(ROTATED_HEIC[:-100])


@pytest.mark.parametrize("suffix", ["tif", "mpo"])
def test_first_page_is_read_and_the_others_are_counted_once(tmp_path, caplog, suffix):
    path = tmp_path / f"pages.{suffix}"
    first, *others = (Image.new("RGB", (16, 8), color) for color in ("white", "black", "black"))
    first.save(path, save_all=True, append_images=others)
    assert compute_max_error(path, 255) == compute_max_error(path, 255) == 0
    assert caplog.messages == [f"{path}: only the first of its 3 pages is read; pages not read: 2."]


def test_memory_error_names_the_image(tmp_path, monkeypatch):
    def fail_allocation(image):
        raise MemoryError

    Image.new("RGB", (8, 8)).save(tmp_path / "large.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail_allocation)
    with pytest.raises(KindofError, match=r"large\.png: not enough memory"):
        read_image(tmp_path / "large.png")
