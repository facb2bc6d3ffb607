"""Write `discover`'s output directory: sheets, CSV table and COCO data set, without losing a user's edits."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from kindof.discovery.results import Discovery, ImageInfo
from kindof.errors import KindofError
from kindof.results.image_files import save_image
from kindof.system.filesystem import compute_file_digest, list_files, write_atomically
from kindof.system.progress import log

COCO_FILE = "groups.json"
TABLE_FILE = "objects.csv"
SHEETS_DIRECTORY = "sheets"
IMAGES_DIRECTORY = "images"
PASSES_DIRECTORY = ".passes"  # holds the detection stores, and marks a directory as written by `discover`
_IMAGE_DIRECTORIES = SHEETS_DIRECTORY, IMAGES_DIRECTORY
_CSV_COLUMNS = "number", "group", "kind", "image", "left", "top", "right", "bottom", "score", "frames"


def exclude_previous_outputs(paths: Sequence[Path]) -> list[Path]:
    """Remove a previous run's sheets and links from `paths`. Raises `KindofError` if nothing remains."""

    @cache
    def is_output(directory: Path) -> bool:
        ancestors = (directory.resolve() / "*").parents
        return any(d.name in _IMAGE_DIRECTORIES and (d.parent / PASSES_DIRECTORY).is_dir() for d in ancestors)

    input_paths = [path for path in paths if not is_output(path.parent)]
    if not input_paths:
        raise KindofError(f"{paths[0].parent} is a previous run's output; give the original images")
    if len(input_paths) < len(paths):
        log.info("Skipping the %d images that a previous run wrote.", len(paths) - len(input_paths))
    return input_paths


def check_output_directory(output_directory: Path, overwrite: bool) -> None:
    """Raise `KindofError` if writing would replace unrelated files or, without `overwrite`, edited ones."""
    if output_directory.exists() and not output_directory.is_dir():
        raise KindofError(f"{output_directory} is a file; give a directory for --out")
    for path in (output_directory / name for name in _IMAGE_DIRECTORIES):
        if path.exists() and not (output_directory / PASSES_DIRECTORY).is_dir():
            raise KindofError(f"{path} exists and was not written by discover; choose another --out")
    for path in (output_directory / COCO_FILE, output_directory / TABLE_FILE):
        if path.exists() and not overwrite and not _get_marker_path(path).exists():
            raise KindofError(f"{path} was modified; move it, or add --overwrite to replace it")


def write_outputs(directory: Path, discovery: Discovery, sheets: Iterable[tuple[str, Image.Image]]) -> None:
    """Replace the sheets, the table, the data set and its image links in `directory`."""
    for pattern in ("group-[0-9]*.jpg", "rare.jpg", "atypical.jpg"):
        for stale_path in (directory / SHEETS_DIRECTORY).glob(pattern):
            stale_path.unlink()
    stems = {group.name: f"group-{rank:03}" for rank, group in enumerate(discovery.groups, 1)}
    for name, sheet in sheets:
        save_image(sheet, directory / SHEETS_DIRECTORY / f"{stems.get(name, name)}.jpg", quality=90)

    images = sorted({member.picture for group in discovery.groups for member in group.members})
    coco = _encode_coco(discovery, _link_images(directory, images))
    for name, content in (TABLE_FILE, _encode_csv(discovery)), (COCO_FILE, coco):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
            _get_marker_path(temporary_path).touch()


def encode_editable_json(content: Mapping[str, Any]) -> bytes:
    """Encode `content` with one line for each entry of its top-level lists, for manual editing."""
    encode = partial(json.dumps, ensure_ascii=False)
    sections = []
    for key, value in content.items():
        has_entries = value and isinstance(value, list)
        text = "[\n" + ",\n".join(map(encode, value)) + "\n]" if has_entries else encode(value)
        sections.append(f"{encode(key)}: {text}")
    return ("{\n" + ",\n".join(sections) + "\n}\n").encode(errors="backslashreplace")


def _get_marker_path(path: Path) -> Path:
    """Return the path of the marker that exists if `discover` wrote the current content of `path`."""
    return path.parent / PASSES_DIRECTORY / f"{compute_file_digest(path)}.written"


def _get_copy_marker_path(output_directory: Path, path: Path) -> Path:
    """Return the path of the marker that exists if `discover` copied the content of `path` from a source."""
    return output_directory / PASSES_DIRECTORY / f"{compute_file_digest(path)}.copied"


def _link_images(output_directory: Path, images: Sequence[ImageInfo]) -> dict[ImageInfo, str]:
    """Symlink `images`, or else copy them, keeping their subdirectories. Returns their relative paths."""
    for stale_path in list_files(output_directory / IMAGES_DIRECTORY):
        if stale_path.is_symlink() or _get_copy_marker_path(output_directory, stale_path).exists():
            stale_path.unlink()
    sources = [Path(os.path.abspath(image.path)) for image in images]  # noqa: PTH100 (keeps symlinks' names)
    levels = zip(*(source.parent.parts for source in sources), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    file_names = {}
    for image, source in zip(images, sources, strict=True):
        parts = source.parts[common_depth:] if common_depth else (source.drive[:1], *source.parts[1:])
        file_names[image] = Path(IMAGES_DIRECTORY, *parts).as_posix()
        with write_atomically(output_directory / file_names[image]) as temporary_path:
            try:
                temporary_path.symlink_to(image.path.resolve())
            except OSError:
                shutil.copyfile(image.path, temporary_path)
                _get_copy_marker_path(output_directory, temporary_path).touch()
    return file_names


def _encode_csv(discovery: Discovery) -> bytes:
    kinds = {group.name: group.kind for group in discovery.groups}
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_CSV_COLUMNS)
    for name, members in discovery.iter_numbered_lists():
        for number, (image, _, detection, frame_count) in members.items():
            kind = _escape_cell(kinds.get(name, detection.label))
            path = _escape_cell(str(image.path))
            writer.writerow([number, name, kind, path, *detection.box, detection.score, frame_count])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # spreadsheets detect UTF-8 by the BOM


def _escape_cell(cell: str) -> str:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would parse it as a formula or value."""
    return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]|[\d\s.,:/%eE+-]+$", cell) else cell


def _encode_coco(discovery: Discovery, file_names: Mapping[ImageInfo, str]) -> bytes:
    image_ids = {image: image_id for image_id, image in enumerate(file_names, 1)}
    content: dict[str, Any] = {"info": {}, "licenses": [], "categories": [], "images": [], "annotations": []}
    for image, file_name in file_names.items():
        size = {"width": image.width, "height": image.height}
        content["images"].append({"id": image_ids[image], "file_name": file_name} | size)
    members_by_name = dict(discovery.iter_numbered_lists())
    for rank, group in enumerate(discovery.groups, 1):
        category = {"id": rank, "name": group.name, "supercategory": group.kind}
        suggestion = {"suggested_name": group.suggested_name} if group.suggested_name else {}
        content["categories"].append(category | suggestion)
        for number, member in members_by_name[group.name].items():
            left, top, right, bottom = member.detection.box
            bbox = [left, top, round(right - left, 2), round(bottom - top, 2)]
            content["annotations"].append(
                {"id": number, "image_id": image_ids[member.picture], "category_id": rank}
                | {"bbox": bbox, "area": round(bbox[2] * bbox[3], 2), "iscrowd": 0, "segmentation": []}
            )
    return encode_editable_json(content)
