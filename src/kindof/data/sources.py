"""Input sources: files, directories and glob patterns of images and videos, cameras and streams."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kindof.data.layout import DirectoryIndex, is_dangling_directory
from kindof.errors import KindofError
from kindof.portable.image_io import IMAGE_SUFFIXES
from kindof.system.filesystem import PathLike, is_ignored_name

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
)
_URL_PATTERN = re.compile(r"([a-z][a-z\d+]+):/{1,2}(.*)", re.IGNORECASE | re.DOTALL)  # `Path` drops a slash


@dataclass(frozen=True)
class LiveSource:
    """A camera or a network stream. `str` and `repr` omit its credentials."""

    name: str
    address: str = field(repr=False)  # a camera's index, name or device path, or a stream's full URL
    is_camera: bool

    def __str__(self) -> str:
        return self.name


def parse_live_source(source: PathLike) -> LiveSource | None:
    """Return the camera or RTSP stream that `source` names, or None for any other source."""
    text = os.fspath(source)
    url = _URL_PATTERN.fullmatch(text)
    if url and url[1].lower() in ("rtsp", "rtsps"):
        return LiveSource(_redact_credentials(text), f"{url[1].lower()}://{url[2]}", is_camera=False)
    if re.fullmatch(r"camera:.+|/dev/(video\d+|v4l/.+)", text):
        return LiveSource(text, text.removeprefix("camera:"), is_camera=True)
    return None


def is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


def to_path_list(sources: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def find_images(sources: PathLike | Iterable[PathLike], include_videos: bool = False) -> list[Path]:
    """Expand `sources` to a list of distinct image files.

    An unreadable or dangling subdirectory is listed too, so that reading it reports the error.

    Args:
        sources: Files of any suffix, directories to search recursively, or glob patterns.
        include_videos: Also list the videos in directories and patterns.

    Raises:
        KindofError: If a source does not exist or contains no image.
    """
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES if include_videos else IMAGE_SUFFIXES
    images_by_absolute_path: dict[Path, Path] = {}
    for source in to_path_list(sources):
        path = Path(source).expanduser()
        images = [path]
        if not path.is_file():
            matches = _expand_pattern(path)
            if not matches:
                raise make_missing_source_error(source)
            images = [file for match in matches for file in _list_media_files(match, suffixes)]
            images += _find_unreadable_ancestors(path)
            if not images:
                raise KindofError(f"{source}: no {'images or videos' if include_videos else 'images'} there")
        for image in images:
            images_by_absolute_path.setdefault(image.absolute(), image)
    return list(images_by_absolute_path.values())


def _list_media_files(path: Path, suffixes: frozenset[str]) -> list[Path]:
    """Return the files with one of `suffixes` at or under `path`, and then the unreadable directories."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises inside an unreadable directory)
        return [path] if path.suffix.lower() in suffixes or is_dangling_directory(path) else []
    index = DirectoryIndex(path)
    return index.find_files(*suffixes) + index.unreadable_paths


def _find_unreadable_ancestors(pattern: Path) -> list[Path]:
    """Return the unreadable directories that the glob `pattern` would have searched."""
    matches = [path for parent in pattern.parents if not parent.exists() for path in _expand_pattern(parent)]
    directories = filter(os.path.isdir, matches)
    unreadable = [path for path in directories if not os.access(path, os.R_OK | os.X_OK)]
    return unreadable + [path for path in matches if is_dangling_directory(path)]


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the matches of the glob `pattern`, treating its longest existing prefix as literal."""
    root = next((path for path in (pattern, *pattern.parents) if path.exists()), None)
    if root is None or root == pattern:
        return [pattern] if root else []
    names = sorted(glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    literal = set(pattern.parts)
    return [root / name for name in names if not any(map(is_ignored_name, set(Path(name).parts) - literal))]


def make_missing_source_error(source: PathLike) -> KindofError:
    """Return the error for a `source` that matches no file, with URL credentials redacted."""
    text = os.fspath(source)
    message = "no such file or directory"
    if parse_live_source(text):
        message = "only `kindof predict` and `kindof.track` read a camera or a stream"
    elif _URL_PATTERN.fullmatch(text):
        message = "the only URLs read are rtsp:// and rtsps://; download the file first"
    elif text.isdigit():
        message += f"; a camera is camera:{text}"
    return KindofError(f"{_redact_credentials(text)}: {message}")


def _redact_credentials(text: str) -> str:
    """Return the scheme, host and port of the URL `text`, even if it is malformed. The rest may be secret."""
    url = _URL_PATTERN.fullmatch(text)
    if not url and not re.search(r"\w\w:.*@|^rtsps?(:|//)", text, re.IGNORECASE):
        return text
    scheme = f"{url[1]}://" if url else ""
    remainder = url[2] if url else re.sub(r"^\w+(:|:?//)", "", text)
    # An @ after the first delimiter may end a password or be inside a path, so the host is ambiguous.
    match = re.fullmatch(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)(?:[/?#][^@]*)?", remainder)
    return scheme + (match[1] if match else "...")
