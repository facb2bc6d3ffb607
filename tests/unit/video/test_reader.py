import socket
from fractions import Fraction

import pytest
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image
from support.videos import GRAY, RED, RedBoxDetector, find_red_boxes, make_frame_image, write_video

import kindof
from kindof import KindofError


def track_single_frame(path):
    (frame,) = kindof.track(path, model=RedBoxDetector(), appear_after=0)
    return frame


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.h264", "libx264"),
        ("a.ts", "libx264"),
        ("a.flv", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.wmv", "wmv2"),
        ("a.webm", "libvpx-vp9"),
        ("100%d [é].MOV", "libx264"),
    ],
)
def test_container_formats_are_decoded(tmp_path, name, codec):
    video = write_video(tmp_path / name, [make_frame_image()] * 15, codec=codec)
    frames = list(kindof.track(video, model=RedBoxDetector()))
    assert [frame.time for frame in frames] == pytest.approx([n / 10 for n in range(15)], abs=1e-3)
    assert frames[-1][0].box == pytest.approx((8, 8, 32, 24), abs=1)


def test_time_is_monotonic_across_concatenated_recordings(tmp_path):
    video = write_video(tmp_path / "a.ts", [make_frame_image()] * 5)
    video.write_bytes(video.read_bytes() * 2)
    assert [frame.time for frame in kindof.track(video, model=RedBoxDetector())] == [
        n / 10 for n in range(10)
    ]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    frame = track_single_frame(write_video(tmp_path / "a.mp4", [make_frame_image()], setup=set_rotation))
    expected = make_frame_image().rotate(degrees, expand=True)
    if is_mirrored:
        expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert (frame.width, frame.height) == expected.size
    assert [frame[0].box] == find_red_boxes(expected)


def test_pixel_aspect_ratio_is_applied_before_rotation(tmp_path):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    frame = track_single_frame(write_video(tmp_path / "a.mp4", [make_frame_image()], setup=configure_stream))
    assert (frame.width, frame.height) == (64, 192)
    assert frame[0].box == pytest.approx((8, 128, 24, 176), abs=2)


@pytest.mark.parametrize(
    ("pixel_format", "color_range", "colorspace"),
    [
        ("yuv420p", ColorRange.JPEG, Colorspace.ITU601),
        ("yuv420p", ColorRange.MPEG, Colorspace.ITU709),
        ("yuv420p10le", ColorRange.JPEG, Colorspace.ITU709),
        ("yuv420p10le", ColorRange.MPEG, Colorspace.BT2020),
    ],
)
def test_colors_are_preserved_for_each_depth_range_and_matrix(
    tmp_path, pixel_format, color_range, colorspace
):
    colors = {"dst_color_range": color_range, "dst_colorspace": colorspace}
    video = write_video(tmp_path / "a.mkv", [make_frame_image()], pixel_format=pixel_format, **colors)
    image = track_single_frame(video).source
    assert image.getpixel((20, 16)) == pytest.approx(RED, abs=4)
    assert image.getpixel((70, 50)) == pytest.approx(GRAY, abs=3)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_playlist_opens_no_other_file_and_no_connection(tmp_path, name, playlist):
    write_video(tmp_path / "other.ts", [make_frame_image()] * 2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        (tmp_path / name).write_text(playlist.format(port=server.getsockname()[1]))
        with pytest.raises(KindofError, match="not a supported video"):
            next(kindof.track(tmp_path / name, model=RedBoxDetector()))
        with pytest.raises(BlockingIOError):
            server.accept()
