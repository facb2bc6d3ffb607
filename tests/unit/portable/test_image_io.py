import io
import struct
import warnings

import numpy as np
import pytest
from PIL import Image

from kindof import KindofError
from kindof.portable.image_io import read_image, read_image_size, read_reduced_image, resize_image

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def encode_image(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, RGB),
        (2, RGB[:, ::-1]),
        (3, RGB[::-1, ::-1]),
        (6, np.rot90(RGB)),
        (8, np.rot90(RGB, -1)),
        (4, RGB[::-1]),
        (5, RGB.swapaxes(0, 1)),
        (7, RGB[::-1, ::-1].swapaxes(0, 1)),
    ],
)
def test_exif_orientation_is_applied_once(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(stored), format, exif=exif, lossless=True)
    assert read_image_size(content) == (8, 6)
    for source in (content, Image.open(io.BytesIO(content)), read_image(content)):
        assert np.array_equal(read_image(source), RGB)


def test_malformed_orientation_is_ignored_and_malformed_tiff_tag_is_rejected():
    out_of_bounds_exif = b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 1, 0x0112, 3, 65537, 6) + bytes(4)
    with warnings.catch_warnings(action="ignore"):
        assert read_image_size(encode_image(Image.fromarray(RGB), "JPEG", exif=out_of_bounds_exif)) == (8, 6)
    tiff = encode_image(Image.fromarray(RGB), "TIFF").replace(b"\x11\x01\x04\0", b"\x11\x01\x02\0")
    with pytest.raises(KindofError, match="header is damaged"):
        read_image(tiff)


def test_damaged_exif_does_not_prevent_decoding():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack(
        "<HHI4s", 0x011A, 2, 3, b"72"
    )  # a rational tag typed as ASCII
    mistyped_exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert np.array_equal(
        read_image(encode_image(Image.fromarray(np.rot90(RGB)), "PNG", exif=mistyped_exif)), RGB
    )
    assert np.array_equal(
        read_image(encode_image(Image.fromarray(RGB), "PNG", exif=b"Exif\0\0nonsense")), RGB
    )


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "BMP"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF")]
)
def test_color_modes_convert_to_rgb(mode, format):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.array_equal(read_image(encode_image(image, format)), RGB)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257])
def test_grayscale_and_16_bit_images_convert_to_8_bit_rgb(pixels, format):
    assert np.array_equal(read_image(encode_image(Image.fromarray(pixels), format)), np.dstack([GREY] * 3))


def test_transparency_is_composited_on_white():
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], dtype=np.uint8)
    assert np.asarray(read_image(pixels))[0, :, 0].tolist() == [255, 127, 9]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RGB / 255, "float64"),
        (RGB.transpose(2, 0, 1), "channel-first"),
        (RGB[None], "as a list"),
        (RGB[:0], "shape"),
        (b"<html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_image(Image.fromarray(RGB).resize((400, 300)), "JPEG")[:-900], "truncated"),
        (b"P5 20000 20000 255 ", "exceeds limit"),
        ("missing.jpg", "missing.jpg: No such file"),
        (None, "a path, bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_source_raises_descriptive_error(source, message):
    with pytest.raises(KindofError, match=message):
        read_image(source)


@pytest.mark.parametrize("size", [(1, 1), (5000, 2), (2, 5000)])
def test_resize_accepts_extreme_aspect_ratios(size):
    assert (resize_image(Image.new("RGB", size, (1, 2, 3)), 28, 28) == [1, 2, 3]).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_200_megapixels_are_within_the_limit():
    assert read_image_size(b"P5 16320 12240 255 ") == (16320, 12240)


@pytest.mark.parametrize(("orientation", "size"), [(1, (1800, 1000)), (6, (1000, 1800))])
def test_reduced_jpeg_decoding_approximates_full_decoding(sample_image_directory, orientation, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(
        Image.open(sample_image_directory / "coffee.png").resize((1800, 1000)), "JPEG", exif=exif, quality=95
    )
    reduced, full_size = read_reduced_image(content, 112)
    assert (reduced.size, full_size) == ((size[0] // 4, size[1] // 4), size)
    difference = resize_image(reduced, 112, 112).astype(int) - resize_image(read_image(content), 112, 112)
    assert np.abs(difference).mean() < 1

    caller_image = Image.open(io.BytesIO(content))
    assert (read_reduced_image(caller_image, 112)[1], caller_image.size) == (size, (1800, 1000))


def test_damaged_avif_is_rejected():
    content = encode_image(Image.fromarray(RGB), "AVIF")
    frame = content.index(b"mdat") + 4
    with pytest.raises(KindofError, match=r"image: .*decode"):
        read_image(content[:frame] + bytes(len(content) - frame))
