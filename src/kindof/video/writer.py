"""Encode the annotated video as H.264 in MP4, with the source's timestamps."""

from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from kindof.errors import translate_read_errors
from kindof.results.drawing import DrawingOptions
from kindof.video.results import Frame

_TIME_BASE = Fraction(1, 90_000)
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "23", "g": "60"}  # minimal CPU use
_MAX_THREADS = 4
_BT709_MATRIX = 1  # FFmpeg's AVCOL_SPC_BT709, which `av` does not export


class VideoWriter:
    """Writes a fragmented MP4, which stays playable if the process is killed."""

    def __init__(self, path: Path, is_live: bool, thread_count: int | None, drawing: DrawingOptions) -> None:
        self._drawing = drawing
        self._path = path
        self._is_live = is_live
        self._thread_count = min(thread_count or _MAX_THREADS, _MAX_THREADS)
        self._reformatter = VideoReformatter()
        self._container: OutputContainer | None = None
        self._last_pts = -1

    def write(self, frame: Frame) -> None:
        """Draw and encode `frame`. Raises `KindofError` if the file cannot be written."""
        with translate_read_errors(f"{self._path} cannot be written", av.FFmpegError):
            if self._container is None:
                self._container = self._open_container(frame.width, frame.height)
            self._container.mux(self._stream.encode(self._render_frame(frame)))

    def close(self) -> None:
        if self._container is not None:
            with translate_read_errors(f"{self._path} cannot be written", av.FFmpegError), self._container:
                self._container.mux(self._stream.encode(None))

    def _render_frame(self, frame: Frame) -> av.VideoFrame:
        codec = self._stream.codec_context
        video_frame = self._reformatter.reformat(
            av.VideoFrame.from_image(frame.draw(**asdict(self._drawing))),
            codec.width,
            codec.height,
            codec.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        video_frame.pts = self._last_pts = max(self._last_pts + 1, round(frame.time / _TIME_BASE))
        video_frame.time_base = _TIME_BASE
        return video_frame

    def _open_container(self, width: int, height: int) -> OutputContainer:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)  # replace a link instead of writing to its target
        # hybrid_fragmented becomes a regular MP4 on close, but its in-memory index grows without bound.
        flags = "empty_moov+default_base_moof+skip_trailer" if self._is_live else "hybrid_fragmented"
        options = {"movflags": flags, "frag_duration": "1000000", "flush_packets": "1"}
        container = av.open(self._path, "w", format="mp4", container_options=options)
        self._stream = container.add_stream("libx264", options=_ENCODER_OPTIONS, pix_fmt="yuv420p")
        codec = self._stream.codec_context
        codec.width = width + width % 2
        codec.height = height + height % 2
        codec.time_base = _TIME_BASE
        codec.thread_count = self._thread_count
        codec.colorspace = _BT709_MATRIX
        codec.color_range = ColorRange.MPEG
        codec.color_primaries = ColorPrimaries.BT709
        codec.color_trc = ColorTrc.BT709
        return container
