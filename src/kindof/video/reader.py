"""Decode a file, a camera or a stream to upright 8-bit RGB images with square pixels."""

import errno
import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image

from kindof.data import LiveSource
from kindof.errors import KindofError
from kindof.system.concurrency import iterate_latest, prefetch

# FFmpeg detects formats by content. The allowlist excludes playlists, which open other files and URLs.
_FILE_FORMATS = "mov,matroska,avi,asf,flv,ogg,mxf,mpeg,mpegts,h264,hevc,mjpeg,mpjpeg,jpeg_pipe,gif"
_FILE_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": _FILE_FORMATS}
_RTSP_OPTIONS = {
    "protocol_whitelist": "tcp,tls,udp,rtp",
    "rtsp_flags": "prefer_tcp",  # UDP packet loss corrupts frames
    "allowed_media_types": "video",
    "tls_verify": "1",
}
_CERTIFICATE_VARIABLE = "KINDOF_RTSPS_CERTIFICATE"
_HOST_NAME_VARIABLE = "KINDOF_RTSPS_HOST_NAME"
_CAMERA_DRIVERS: dict[str, tuple[str, str, dict[str, str]]] = {
    "darwin": ("avfoundation", "{}:none", {"framerate": "30"}),  # few cameras support the default, 29.97
    "win32": ("dshow", "video={}", {}),
}
# Keyed by the signs of the display matrix's a, b, c and d, which map (x, y) to (ax + cy, bx + dy).
_TRANSPOSE_OPS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_DEFAULT_FRAME_RATE = 25
_MAX_PIXEL_ASPECT = 4  # a larger ratio is treated as a header error
_MAX_FILE_THREADS = 4
_MAX_LIVE_THREADS = 2  # each decoder thread adds one frame of latency
_DURATION_TOLERANCE_SECONDS = 1  # by which an intact file may be shorter than its header states


class DecodedFrame(NamedTuple):
    image: Image.Image
    number: int
    time: float  # seconds since the first frame
    utc: datetime | None  # arrival time, for a live source
    is_last: bool  # always False for a live source


class _RawFrame(NamedTuple):
    frame: av.VideoFrame
    number: int
    time: float
    utc: datetime | None
    pixel_aspect: float
    transpose_op: Image.Transpose | None

    def convert_to_rgb(self, reformatter: VideoReformatter, is_last: bool = False) -> DecodedFrame:
        width = max(1, round(self.frame.width * self.pixel_aspect))
        image = reformatter.reformat(self.frame, width=width, format="rgb24", threads=1).to_image()
        if self.transpose_op is not None:
            image = image.transpose(self.transpose_op)
        return DecodedFrame(image, self.number, self.time, self.utc, is_last)


def read_video(
    source: Path | LiveSource, stride: int, timeout: float, thread_count: int | None
) -> Generator[DecodedFrame]:
    """Yield every `stride`th frame of a file, or a live source's latest frames at least `stride` apart.

    Raises:
        KindofError: `source` is unreadable or damaged, or is live and sends no frame for `timeout` seconds.
    """
    if isinstance(source, Path):
        return prefetch(_read_file_frames(source, stride, thread_count))
    return _read_live_frames(source, stride, timeout, thread_count)


def count_frames(path: Path) -> int:
    """Estimate the frame count from the header of `path`. Returns 0 if the header has no length."""
    with _open_video(path) as (container, stream):
        return stream.frames or round(_get_duration(container) * _get_frame_rate(stream))


@contextmanager
def _open_video(
    source: Path | LiveSource, timeout: float | None = None
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and video stream of `source`. Errors become `KindofError` or `TimeoutError`."""
    is_open = False
    try:
        with _open_container(source, timeout) as container:
            is_open = True
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.disposition & Disposition.attached_pic:
                raise KindofError(f"{source}: it has no video stream")
            if stream.codec_context is None:
                raise KindofError(f"{source}: FFmpeg has no decoder for its video codec; convert it to H.264")
            yield container, stream
    except av.FFmpegError as error:  # never chained or quoted in full: it contains the URL's credentials
        if isinstance(error, TimeoutError):
            raise TimeoutError from None
        raise KindofError(f"{source}: {_describe_error(source, error, is_open)}") from None


def _open_container(source: Path | LiveSource, timeout: float | None) -> InputContainer:
    if isinstance(source, Path):
        return av.open(source, container_options=_FILE_OPTIONS)
    if not source.is_camera:
        options = _RTSP_OPTIONS | _read_tls_options()
        return av.open(source.address, format="rtsp", container_options=options, timeout=timeout)
    device = "/dev/video{}" if source.address.isdigit() else "{}"
    driver, device, options = _CAMERA_DRIVERS.get(sys.platform, ("v4l2", device, {}))
    return av.open(device.format(source.address), format=driver, container_options=options, timeout=timeout)


def _read_tls_options() -> dict[str, str]:
    """Return FFmpeg's options for the certificate and its host name that the environment says to trust."""
    options = {}
    if certificate := os.environ.get(_CERTIFICATE_VARIABLE):
        path = Path(certificate).expanduser()
        if not path.is_file():
            raise KindofError(f"{_CERTIFICATE_VARIABLE}={certificate} is not a file; give a PEM certificate")
        options["ca_file"] = str(path)
    if host_name := os.environ.get(_HOST_NAME_VARIABLE):
        options["verifyhost"] = host_name
    return options


def _describe_error(source: Path | LiveSource, error: av.FFmpegError, is_open: bool) -> str:
    if isinstance(source, Path):
        return f"{error.strerror}" if isinstance(error, OSError) else "damaged, or not a supported video"
    if source.is_camera:
        return f"{error.strerror}; check that the camera is connected, not in use, and accessible"
    if is_open:
        return f"{error.strerror}; the stream was interrupted"
    if source.address.startswith("rtsps:") and error.errno == errno.EIO:  # how FFmpeg reports a TLS failure
        return (
            f"the TLS connection failed; to trust the camera's own certificate, set {_CERTIFICATE_VARIABLE}"
            f" to its PEM file, and {_HOST_NAME_VARIABLE} to the name in it if that is not the URL's host"
        )
    return f"{error.strerror}; check the address, the user and the password"


def _read_live_frames(
    source: LiveSource, stride: int, timeout: float, thread_count: int | None
) -> Generator[DecodedFrame]:
    reformatter = VideoReformatter()
    next_number = 0
    try:
        with closing(iterate_latest(_read_raw_frames(source, timeout, thread_count), timeout)) as frames:
            for frame in frames:
                if frame.number >= next_number:
                    next_number = frame.number + stride
                    yield frame.convert_to_rgb(reformatter)
    except TimeoutError:
        message = f"{source}: no frame received for {timeout:g} s; check the source, or raise --timeout"
        raise KindofError(message) from None


def _read_file_frames(path: Path, stride: int, thread_count: int | None) -> Generator[DecodedFrame]:
    """Yield every `stride`th frame of `path`, one frame late so that the final one has `is_last` set."""
    reformatter = VideoReformatter()
    pending_frame = deferred_error = None
    with closing(_read_raw_frames(path, None, thread_count)) as frames:
        try:
            for frame in islice(frames, 0, None, stride):
                if pending_frame:
                    yield pending_frame.convert_to_rgb(reformatter)
                pending_frame = frame
        except KindofError as error:
            deferred_error = error
    if pending_frame:
        yield pending_frame.convert_to_rgb(reformatter, is_last=True)
    if deferred_error:
        raise deferred_error


def _read_raw_frames(
    source: Path | LiveSource, timeout: float | None, thread_count: int | None
) -> Generator[_RawFrame]:
    """Yield the timed frames of `source`. An invalid timestamp advances time by one frame interval."""
    is_live = isinstance(source, LiveSource)
    max_threads = _MAX_LIVE_THREADS if is_live else _MAX_FILE_THREADS
    with _open_video(source, timeout) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(thread_count or max_threads, max_threads)
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        if not 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT:
            pixel_aspect = 1
        seconds = 0.0
        previous_timestamp = None
        for number, frame in enumerate(_decode_stream(source, container, stream)):
            timestamp = frame.best_effort_timestamp
            if number == 0:
                transpose_op = _get_transpose_op(frame)
            elif timestamp is not None and previous_timestamp is not None and timestamp > previous_timestamp:
                seconds += float((timestamp - previous_timestamp) * stream.time_base)
            else:
                seconds += 1 / _get_frame_rate(stream)
            previous_timestamp = timestamp
            utc = datetime.now(UTC) if is_live else None
            yield _RawFrame(frame, number, round(seconds, 6), utc, pixel_aspect, transpose_op)


def _decode_stream(
    source: Path | LiveSource, container: InputContainer, stream: av.VideoStream
) -> Iterator[av.VideoFrame]:
    """Yield every decodable frame, then raise `KindofError` if the file was damaged or truncated."""
    frame_count = 0
    is_damaged = False
    end_time = 0.0
    for packet in _demux_packets(container):
        if packet.pts is not None:  # of any stream, since audio may last longer than video
            end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError:
                is_damaged = frame_count > 0  # a recording may start between two key frames
                continue
            frame_count += len(frames)
            yield from frames
    if not frame_count:
        raise KindofError(f"{source}: it has no frame that can be decoded")
    if isinstance(source, Path):
        has_duration = container.duration_estimation_method == "stream"
        if is_damaged or (has_duration and end_time < _get_duration(container) - _DURATION_TOLERANCE_SECONDS):
            raise KindofError(f"{source}: damaged or truncated; only {frame_count} frames could be read")


def _demux_packets(container: InputContainer) -> Iterator["av.Packet[Any]"]:
    while True:
        try:
            yield from container.demux()
            return
        except av.BlockingIOError:  # a macOS camera with no frame ready
            time.sleep(0.005)


def _get_duration(container: InputContainer) -> float:
    return (container.duration or 0) / av.time_base


def _get_frame_rate(stream: av.VideoStream) -> float:
    return float(stream.guessed_rate or _DEFAULT_FRAME_RATE)


def _get_transpose_op(frame: av.VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    signs = np.where(abs(entries) > abs(entries).max() / 4, np.sign(entries), 0)
    return _TRANSPOSE_OPS.get(tuple(signs.astype(int).tolist()))
